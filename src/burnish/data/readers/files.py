"""The files behind a source, each with its reader."""

import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from xml.etree.ElementTree import ParseError

from burnish.data.readers import arrow, tables
from burnish.data.readers.cells import RawRow, as_raw_row
from burnish.data.readers.json import json_rows
from burnish.data.readers.text import BadFile, format_suffix, text_rows
from burnish.data.sources import Source, matching_files, shown_path
from burnish.data.store import SPLITS, is_stored_split, read_stored_file
from burnish.errors import UserError, suggest

_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|notice|citation)(\..*)?|.*\.dvc|dataset_infos?\.json|thumbs\.db|desktop\.ini|_success",
    re.IGNORECASE,
)
_DAMAGE = (OSError, EOFError, ValueError, zlib.error, zipfile.BadZipFile, ParseError)


@dataclass(frozen=True)
class SourceFile:
    name: str
    rows: Iterator[RawRow]
    # Whether burnish wrote it, so that its rows are records already.
    is_prepared: bool = False
    # The split that its rows must go to, if they have no say in it.
    into: str | None = None


def source_files(source: Source, root: Path, commit: str | None) -> list[SourceFile]:
    if source.hub is not None:
        return [SourceFile(source.name, _placed(source.name, arrow.hub_rows(source, commit)), into=source.into)]
    pattern = source.path or "."
    paths = matching_files(root, pattern)
    if source.stage is not None and not all(_is_inside(path, root) for path in paths):
        raise UserError(f"{source.name}: the path leaves that stage's output. Give one inside it.")
    if not (root / pattern).is_file():
        paths = _data_among(paths)
    files = [file for path in paths if (file := _file(path, _name(path, root, source), source)) is not None]
    if not files:
        hint = suggest(source.split, SPLITS) if source.split else " Correct the path."
        raise UserError(f"{source.name}: there is no data file to read.{hint}")
    return files


def _data_among(paths: list[Path]) -> list[Path]:
    """What a folder or a glob holds: its data files, and each folder that `datasets` saved as one entry."""
    saved = [folder for folder in sorted({path.parent for path in paths}) if arrow.is_saved_dataset(folder)]
    entries = {next((folder for folder in saved if path.is_relative_to(folder)), path) for path in paths}
    return sorted(entry for entry in entries if not _NOT_DATA.fullmatch(entry.name))


def _file(path: Path, name: str, source: Source) -> SourceFile | None:
    """The file, or None if it is a split that the source does not ask for."""
    try:
        is_prepared = path.suffix == ".parquet" and is_stored_split(path)
    except _DAMAGE as error:
        raise _damaged(name, error) from error
    split = path.name.partition(".")[0]
    is_named = source.path is not None and Path(source.path).name == path.name
    # A folder's test.jsonl is held out, unless the source says where all of its rows go.
    is_part_of_folder = not is_named and (source.into is None or source.split is not None)
    if split not in SPLITS or path.is_dir() or not (is_prepared or source.stage or is_part_of_folder):
        rows = _prepared_rows(path) if is_prepared else _rows(path, source)
        return SourceFile(name, _placed(name, rows), is_prepared, source.into)

    if (source.split or (None if is_named else source.into) or split) != split:
        return None
    is_a_stages = is_prepared or source.stage is not None
    if is_a_stages and source.into is not None and SPLITS.index(source.into) < SPLITS.index(split):
        raise UserError(
            f"{name} holds another stage's {split} rows, and `into: {source.into}` would spoil them as a "
            "measure. Remove `into`, or read that stage's train split."
        )
    rows = _prepared_rows(path) if is_prepared else _rows(path, source.model_copy(update={"split": None}))
    return SourceFile(name, _placed(name, rows), is_prepared, source.into or (None if split == "train" else split))


def _prepared_rows(path: Path) -> Iterator[RawRow]:
    for number, record in enumerate(read_stored_file(path), start=1):
        yield as_raw_row(number, record)


def _rows(path: Path, source: Source) -> Iterator[RawRow]:
    suffix = format_suffix(path)
    if path.is_dir():
        yield from arrow.saved_dataset_rows(path, source)
    elif suffix in (".jsonl", ".ndjson", ".json"):
        yield from json_rows(path, source.split)
    elif suffix in (".xlsx", ".xlsm"):
        yield from tables.workbook_rows(path, source)
    elif source.split is not None:
        raise BadFile(f"the file has no parts, so `split: {source.split}` picks nothing. Remove it, or use `into:`.")
    elif suffix in (".csv", ".tsv"):
        yield from tables.delimited_rows(path, source)
    elif suffix == ".parquet":
        yield from arrow.parquet_rows(path)
    elif suffix in (".txt", ".md"):
        yield from text_rows(path)
    else:
        raise BadFile(
            "the name does not say what the file holds. Save it as .jsonl, .json, .csv, .tsv, .xlsx, "
            ".parquet, .txt or .md (with .gz or .zst if compressed), or leave it out with a glob."
        )


def _placed(name: str, rows: Iterator[RawRow]) -> Iterator[RawRow]:
    """The rows, with the file's name put before any complaint about the whole file."""
    try:
        yield from rows
    except BadFile as error:
        raise UserError(f"{name}: {error}") from error
    except MemoryError as error:
        raise UserError(f"{name}: the file's content does not fit in memory. Save it as JSON Lines.") from error
    except _DAMAGE as error:
        raise _damaged(name, error) from error


def _damaged(name: str, error: Exception) -> UserError:
    return UserError(f"{name}: the file cannot be read ({error}). Check that it is whole, and is what its name says.")


def _name(path: Path, root: Path, source: Source) -> str:
    name = shown_path(path.relative_to(root) if path.is_relative_to(root) else path)
    return f"{source.stage}/{name}" if source.stage is not None else name


def _is_inside(path: Path, root: Path) -> bool:
    # Not resolved: DVC may link an output's files to its cache.
    return Path(os.path.normpath(path.absolute())).is_relative_to(os.path.normpath(root.absolute()))
