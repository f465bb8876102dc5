"""Where rows come from, as a recipe says it."""

import glob
import os
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from burnish import plugins
from burnish.core.settings import Shorthand
from burnish.errors import UserError, suggest

Split = Literal["train", "validation", "test"]
Role = Literal["system", "user", "assistant", "tool", "function_call"]
Scalar = bool | int | float | str | None


class Source(Shorthand):
    bare_field: ClassVar[str] = "path"

    path: str | None = Field(None, min_length=1)
    hub: str | None = Field(None, min_length=1)
    stage: str | None = Field(None, min_length=1)
    config: str | None = None
    revision: str | None = None
    # The part to read: a dataset's split, a workbook's sheet, or the key of a JSON file that holds the rows.
    split: str | None = None
    shape: str | None = None  # a plugin's, through which each row passes first
    # Ours: theirs. None says that no column plays this part, whatever its name.
    columns: dict[str, str | None] = Field(default_factory=dict)
    # Theirs: ours.
    roles: dict[str, Role] = Field(default_factory=dict)
    # Their column: the value, or the values, of the rows to keep.
    where: dict[str, Scalar | list[Scalar]] = Field(default_factory=dict)
    limit: PositiveInt | None = None
    weight: PositiveFloat | None = None
    into: Split | None = None

    @field_validator("roles", mode="before")
    @classmethod
    def _numbered_speakers(cls, value: Any) -> Any:
        return {str(name): role for name, role in value.items()} if isinstance(value, dict) else value

    @field_validator("shape")
    @classmethod
    def _is_added(cls, name: str | None) -> str | None:
        if name is not None and name not in (known := plugins.added("shape")):
            raise ValueError(f"no plugin adds the shape {name}, and burnish's own need no name.{suggest(name, known)}")
        return name

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if (self.hub is None) == (self.path is None and self.stage is None):
            raise ValueError("give one of `path`, `hub` and `stage` (`stage` may come with a `path` inside its output)")
        if self.hub is None and (self.config is not None or self.revision is not None):
            raise ValueError("`config` and `revision` belong to a `hub` source; remove them")
        return self

    @property
    def name(self) -> str:
        """What messages and cards call this source."""
        if self.hub is not None:
            name = "/".join(filter(None, (self.hub, self.config)))
        elif self.stage is not None:
            name = f"stage {self.stage}" + (f": {self.path}" if self.path else "")
        else:
            name = shown_path(Path(str(self.path)))
        return f"{name} [{self.split}]" if self.split else name


def shown_path(path: Path) -> str:
    """A path as outputs give it. They are shared, so they do not say where this machine keeps its files."""
    return Path(*path.parts[1:][-2:]).as_posix() if path.is_absolute() else path.as_posix()


def matching_files(root: Path, pattern: str) -> list[Path]:
    """The files that a file's name, a glob or a folder stands for, less hidden files and Office's locks."""
    path = root / Path(pattern).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        matches = [path]
    else:
        # Path.glob takes no absolute pattern, and matches hidden files.
        names = glob.glob(str(Path(pattern).expanduser()), root_dir=root, recursive=True)  # noqa: PTH207
        matches = [root / name for name in names]
    files = {file for match in matches for file in _files_under(match) if not file.name.startswith("~$")}
    if files:
        return sorted(files)
    if path.is_dir():
        raise UserError(f"The folder {pattern} holds no files. Put the data there, or correct the path.")
    nearby = [other.name for other in path.parent.iterdir()] if path.parent.is_dir() else []
    hint = suggest(path.name, (name for name in nearby if not name.startswith(".")))
    raise UserError(f"No file matches {pattern}, counted from {root}.{hint or ' Correct the path.'}")


def _files_under(path: Path) -> list[Path]:
    """Return the visible files under a folder and its linked folders. A folder with several names is read once."""
    if not path.is_dir():
        return [path] if path.is_file() else []
    files, tops, visited = [], [path], set()
    for top in tops:
        for folder, subfolders, names in os.walk(top):
            if (real := Path(folder).resolve()) in visited:
                subfolders.clear()
                continue
            visited.add(real)
            subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
            tops += [link for name in subfolders if (link := Path(folder, name)).is_symlink()]
            files += [Path(folder, name) for name in names if not name.startswith(".")]
    for link in (file for file in files if not file.exists()):
        raise UserError(f"{link} is a link to {link.readlink()}, which does not exist. Mend or remove the link.")
    return [file for file in files if file.is_file()]
