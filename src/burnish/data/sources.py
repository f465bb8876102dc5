"""The settings that say where a dataset's rows come from, and the files that a path stands for."""

import codecs
import glob
import os
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, field_validator, model_validator

from burnish import plugins
from burnish.core.settings import Shorthand
from burnish.errors import UserError, suggest

Split = Literal["train", "validation", "test"]
Role = Literal["system", "user", "assistant", "tool", "function_call"]
Scalar = bool | int | float | str | None


def _checked_column(column: Any) -> Any:
    """Accept a position, which YAML reads as an integer, and check a template."""
    if type(column) is int:
        return str(column)
    if isinstance(column, dict):
        raise ValueError("YAML reads braces as a mapping. Put a template in quotes")
    if isinstance(column, str) and "{" in column:
        from jinja2 import TemplateError

        from burnish.data.row_template import compiled

        try:
            compiled(column)
        except TemplateError as error:
            raise ValueError(f"the template is not valid Jinja: {error}") from None
    return column


_Column = Annotated[str | None, BeforeValidator(_checked_column, json_schema_input_type=str | int | None)]


class Source(Shorthand):
    """Where rows come from, and how to read them."""

    bare_field: ClassVar[str] = "path"

    path: str | None = Field(
        default=None,
        min_length=1,
        description="A file, a folder or a glob, relative to the workspace. With `stage`, it picks files inside that "
        "stage's output.",
    )
    hub: str | None = Field(
        default=None,
        min_length=1,
        description="The id of a dataset on the Hugging Face Hub, read at its pinned commit.",
    )
    stage: str | None = Field(default=None, min_length=1, description="The name of a stage whose output is read.")
    config: str | None = Field(
        default=None,
        description="The configuration (subset) of a `hub` dataset. Leaving it unset means its default one.",
    )
    revision: str | None = Field(
        default=None,
        description="The branch, tag or commit of a `hub` dataset. Leaving it unset means its main branch.",
    )
    data_files: list[str] | None = Field(
        default=None,
        description="The files of a `hub` dataset to read, as names or globs. By default it reads them all.",
    )
    split: str | None = Field(
        default=None,
        description="The part to read: a split of a dataset, a folder or a stage, a workbook's sheet, or the key of a "
        "JSON file that holds the rows. For a Hub dataset, None means the split that `into` names, or else train, "
        "and a slice such as `train[:10%]` is allowed.",
    )
    encoding: str | None = Field(
        default=None,
        description="The encoding of the source's text files, such as `cp1250` or `shift_jis`. Leaving it unset means "
        "UTF-8 or, for a file that is not, a guess between UTF-16 and Windows-1252 that is reported in a note.",
    )
    delimiter: str | None = Field(
        default=None,
        description="The character between the cells of the source's CSV and TSV files, or `tab`. Leaving it unset "
        "means whichever of comma, semicolon, tab and vertical bar splits the header into known column names.",
    )
    shape: str | None = Field(
        default=None,
        description="The name of a plugin's function that rewrites each row before its columns are read. The "
        "built-in formats need none.",
    )
    columns: dict[str, _Column] = Field(
        default_factory=dict,
        description="Maps burnish's names to the file's columns, as in `{prompt: body}`; a name that burnish does not "
        "know renames the column. A value may also be a path such as `answers.0.text`, or a template such as "
        "`'Classify: {{ text }}'`. `{label: null}` says that no column holds that part, whatever its name.",
    )
    paired_with: str | None = Field(
        default=None,
        min_length=1,
        description="A text file whose lines are the completions of the lines of `path`, as in a parallel corpus.",
    )
    roles: dict[str, Role] = Field(
        default_factory=dict,
        description="Maps the file's speaker names to `system`, `user`, `assistant`, `tool` or `function_call`, as in "
        "`{customer: user}`.",
    )
    where: dict[str, Scalar | list[Scalar]] = Field(
        default_factory=dict,
        description="Keeps only the rows in which every named column has the given value, or one of a list of values, "
        "as in `{stars: [4, 5]}`.",
    )
    limit: PositiveInt | None = Field(
        default=None,
        description="How many rows to keep over all splits, as a seeded sample of those left after cleaning. Leaving "
        "it unset keeps them all.",
    )
    fraction: float | None = Field(
        default=None, gt=0, le=1, description="Like `limit`, but as a share of the source's rows, from 0 to 1."
    )
    weight: PositiveFloat | None = Field(
        default=None,
        description="This source's share of the train split, relative to the other sources' weights. Without weights, "
        "each source gives all of its rows.",
    )
    into: Split | None = Field(
        default=None,
        description="The one split that all of this source's rows go to: `train`, `validation` or `test`. Leaving it "
        "unset lets the stage divide them.",
    )

    @field_validator("roles", mode="before")
    @classmethod
    def _speakers_as_text(cls, value: Any) -> Any:
        """Accept speakers that are numbered, whose keys YAML reads as integers."""
        return {str(name): role for name, role in value.items()} if isinstance(value, dict) else value

    @field_validator("encoding")
    @classmethod
    def _canonical_encoding(cls, name: str | None) -> str | None:
        """Return Python's own name for the encoding, so that another spelling of it does not make a stage stale."""
        if name is None:
            return None
        try:
            "".encode(name)  # unlike `codecs.lookup`, this refuses codecs that are not for text, such as base64
        except (LookupError, ValueError):
            raise ValueError(
                f"{name!r} is not a text encoding. Use a name that Python knows, such as utf-8, cp1250 or shift_jis"
            ) from None
        return codecs.lookup(name).name

    @field_validator("delimiter")
    @classmethod
    def _one_character(cls, delimiter: str | None) -> str | None:
        if delimiter in ("tab", r"\t"):
            return "\t"
        if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
            raise ValueError(
                f"{delimiter!r} cannot separate cells. Give `tab`, or one character that is not a double quote or a "
                "line break"
            )
        return delimiter

    @field_validator("shape")
    @classmethod
    def _known_shape(cls, name: str | None) -> str | None:
        if name is None:
            return None
        known = plugins.added("shape")
        if name not in known:
            raise ValueError(
                f"no plugin adds the shape {name}, and built-in shapes need no name.{suggest(name, known)}"
            )
        return name

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if (self.hub is None) == (self.path is None and self.stage is None):
            raise ValueError("give one of `path`, `hub` and `stage` (`stage` may come with a `path` inside its output)")
        if self.hub is None and (self.config, self.revision, self.data_files) != (None, None, None):
            raise ValueError("`data_files`, `config` and `revision` belong to a `hub` source; remove them")
        if self.hub is not None and (self.encoding is not None or self.delimiter is not None):
            raise ValueError("`encoding` and `delimiter` apply to files, not to a `hub` source; remove them")
        if self.paired_with is not None and (self.path is None or self.split is not None):
            raise ValueError("`paired_with` needs the `path` of one text file, and no `split`")
        return self

    @property
    def name(self) -> str:
        """The name of this source in messages and data cards."""
        if self.hub is not None:
            name = "/".join(filter(None, (self.hub, self.config)))
        elif self.stage is not None:
            name = f"stage {self.stage}: {self.path}" if self.path else f"stage {self.stage}"
        else:
            name = shown_path(Path(str(self.path)))
        return f"{name} [{self.split}]" if self.split else name


def shown_path(path: Path) -> str:
    """Return a path as outputs show it. Outputs are shared, so an absolute path is cut to its last two names."""
    if not path.is_absolute():
        return path.as_posix()
    names = path.parts[1:]
    return Path(*names[-2:]).as_posix()


def matching_files(root: Path, pattern: str) -> list[Path]:
    """Return the files that a file name, a glob or a folder stands for, without hidden files or Office's lock files."""
    path = root / Path(pattern).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        matches = [path]
    else:
        # Path.glob takes no absolute pattern, and matches hidden files.
        names = glob.glob(str(Path(pattern).expanduser()), root_dir=root, recursive=True)  # noqa: PTH207
        matches = [root / name for name in names]
    files: set[Path] = set()
    for match in matches:
        files.update(file for file in _files_under(match) if not file.name.startswith("~$"))
    if files:
        return sorted(files)
    if path.is_dir():
        raise UserError(f"The folder {pattern} holds no files. Put the data there, or correct the path.")
    nearby = [other.name for other in path.parent.iterdir()] if path.parent.is_dir() else []
    hint = suggest(path.name, (name for name in nearby if not name.startswith(".")))
    raise UserError(
        f"No file matches {pattern}, counted from {root}.{hint or ' Put the data there, or correct the path.'}"
    )


def _files_under(path: Path) -> list[Path]:
    """Return the visible files under a folder and its linked folders, reading each real folder once."""
    if not path.is_dir():
        return [path] if path.is_file() else []
    files: list[Path] = []
    visited: set[Path] = set()
    # Linked folders join the end of this list, so that a folder is found under its real name first.
    to_walk = [path]
    for top in to_walk:
        for folder, subfolders, names in os.walk(top):
            real_folder = Path(folder).resolve()
            if real_folder in visited:
                subfolders.clear()
                continue
            visited.add(real_folder)
            subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
            to_walk += [Path(folder, name) for name in subfolders if Path(folder, name).is_symlink()]
            files += [Path(folder, name) for name in names if not name.startswith(".")]
    for file in files:
        if not file.exists():
            raise UserError(f"{file} is a link to {file.readlink()}, which does not exist. Fix or remove the link.")
    return [file for file in files if file.is_file()]
