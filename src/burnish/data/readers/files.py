"""Find the files of a source, and pick the reader for each."""

import os
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from xml.etree.ElementTree import ParseError

from burnish.data.readers import arrow, tables
from burnish.data.readers.cells import RawRow, as_raw_row
from burnish.data.readers.images import IMAGE_SUFFIX
from burnish.data.readers.json import json_rows
from burnish.data.readers.text import UTF8, BadFile, format_suffix, guess_encoding, paired_rows, read_head, text_rows
from burnish.data.sources import Source, matching_files, shown_path
from burnish.data.store import SPLITS, is_stored_split, read_stored_file
from burnish.errors import UserError, suggest

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_DELIMITED_SUFFIXES = (".csv", ".tsv")
_PLAIN_SUFFIXES = (".txt", ".md")
_TEXT_SUFFIXES = (*_JSON_SUFFIXES, *_DELIMITED_SUFFIXES, *_PLAIN_SUFFIXES)
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|notice|citation)(\..*)?|.*\.dvc|dataset_infos?\.json|thumbs\.db|desktop\.ini|_success"
    rf"|prompt_template\.jinja|.*{IMAGE_SUFFIX}|[0-9a-f]{{16}}",  # the last is an image in a prepared dataset
    re.IGNORECASE,
)
_DAMAGED_FILE_ERRORS = (OSError, EOFError, ValueError, zlib.error, zipfile.BadZipFile, ParseError)
_CHARACTERS_SHOWN = 12


@dataclass(frozen=True)
class SourceFile:
    """One file of a source, or its Hub dataset. Nothing is read until `rows` is iterated."""

    name: str
    rows: Iterator[RawRow]
    is_prepared: bool = False  # whether burnish wrote it, so that its rows are records already
    into: str | None = None  # the split that all of its rows go to. With None, `prepare` draws a split for each.
    path: Path | None = None  # None for a Hub dataset


def source_files(source: Source, root: Path, commit: str | None) -> list[SourceFile]:
    """Return a source's files in name order. Its `path` is relative to `root`, and `commit` pins a Hub dataset."""
    if source.hub is not None:
        rows = _with_named_errors(source.name, arrow.hub_rows(source, commit))
        return [SourceFile(source.name, rows, into=source.into)]
    pattern = source.path or "."
    paths = matching_files(root, pattern)
    if source.stage is not None and not all(_is_inside(path, root) for path in paths):
        raise UserError(f"{source.name}: the path leaves that stage's output. Give one inside it.")
    if source.paired_with is not None:
        return [_paired_files(source, paths, root)]
    if not (root / pattern).is_file():
        paths = _data_paths(paths)
    files = []
    for path in paths:
        file = _source_file(path, _display_name(path, root, source), source)
        if file is not None:
            files.append(file)
    if not files:
        hint = suggest(source.split, SPLITS) if source.split else " Correct the path."
        raise UserError(f"{source.name}: there is no data file to read.{hint}")
    _refuse_unused_settings(source, paths)
    return files


def encoding_notes(source: Source, root: Path) -> list[str]:
    """Return a note for each file of a source whose encoding is guessed to be something other than UTF-8."""
    if source.encoding is not None:
        return []
    notes = []
    for file in source_files(source, root, None):
        if file.path is not None and (source.paired_with or _has_format(file.path, _TEXT_SUFFIXES)):
            with _naming_file(file.name):
                encoding = guess_encoding(file.path)
                if encoding != UTF8:
                    notes.append(_encoding_note(file.name, encoding, read_head(file.path, encoding)))
    return notes


def _encoding_note(name: str, encoding: str, head: str) -> str:
    """Describe a guess. The decoded characters let someone who knows the language see whether it is right."""
    note = f"{name} is not UTF-8, so burnish guessed that it is {encoding}."
    counts = Counter(character for character in head if not character.isascii() and character.isprintable())
    if counts:
        characters = " ".join(character for character, _ in counts.most_common(_CHARACTERS_SHOWN))
        note += f" Its commonest non-ASCII characters then read as: {characters}."
    return (
        f"{note} Set the source's `encoding:` to {encoding} if that is right, or else to the real encoding, "
        "such as cp1250 for Central European text."
    )


def _refuse_unused_settings(source: Source, paths: list[Path]) -> None:
    for setting, suffixes in (("encoding", _TEXT_SUFFIXES), ("delimiter", _DELIMITED_SUFFIXES)):
        if getattr(source, setting) is not None and not any(_has_format(path, suffixes) for path in paths):
            raise UserError(
                f"{source.name}: `{setting}` applies only to {', '.join(suffixes)} files, and this source has none. "
                "Remove it, or rename the file."
            )


def _has_format(path: Path, suffixes: tuple[str, ...]) -> bool:
    return not path.is_dir() and format_suffix(path) in suffixes


def _data_paths(paths: list[Path]) -> list[Path]:
    """Return the data among the files of a folder or a glob. A folder that `datasets` saved counts as one entry."""
    folders = sorted({path.parent for path in paths})
    saved_datasets = [folder for folder in folders if arrow.is_saved_dataset(folder)]
    entries = set()
    for path in paths:
        enclosing = [folder for folder in saved_datasets if path.is_relative_to(folder)]
        entries.add(enclosing[0] if enclosing else path)
    return sorted(entry for entry in entries if not _NOT_DATA.fullmatch(entry.name))


def _source_file(path: Path, name: str, source: Source) -> SourceFile | None:
    """Return the file with its reader, or None if it holds a split that the source does not ask for.

    A name such as `test.jsonl` says which split a file holds, so that held-out rows stay held out. That goes for a
    stage's output, and for the files of a folder or a glob unless `into` alone says where all of their rows go.
    """
    with _naming_file(name):
        is_prepared = path.suffix == ".parquet" and is_stored_split(path)
    split = path.name.partition(".")[0]
    is_stage_output = is_prepared or source.stage is not None
    is_named_directly = source.path is not None and Path(source.path).name == path.name
    is_in_split_folder = not is_named_directly and (source.into is None or source.split is not None)
    name_gives_split = split in SPLITS and not path.is_dir() and (is_stage_output or is_in_split_folder)

    into: str | None = source.into
    if name_gives_split:
        wanted = source.split or (None if is_named_directly else source.into)
        if wanted and wanted != split:
            return None
        if is_stage_output and into is not None and SPLITS.index(into) < SPLITS.index(split):
            raise UserError(
                f"{name} holds another stage's {split} rows, and `into: {into}` would spoil them as held-out "
                "data. Remove `into`, or read that stage's train split."
            )
        if into is None and split != "train":
            into = split
        # `split` has picked this file, so it must not also pick a sheet or a key inside it.
        source = source.model_copy(update={"split": None})
    rows = _prepared_rows(path) if is_prepared else _raw_rows(path, source)
    return SourceFile(name, _with_named_errors(name, rows), is_prepared, into, path)


def _paired_files(source: Source, paths: list[Path], root: Path) -> SourceFile:
    """Return a source's `path` and its `paired_with` as one file of prompts and completions."""
    others = matching_files(root, str(source.paired_with))
    if len(paths) > 1 or len(others) > 1:
        raise UserError(f"{source.name}: `path` and `paired_with` must each name one file. Make a source of each pair.")
    if source.stage is not None and not _is_inside(others[0], root):
        raise UserError(f"{source.name}: `paired_with` leaves that stage's output. Give a path inside it.")
    name = _display_name(paths[0], root, source)
    rows = paired_rows(paths[0], others[0], source.encoding)
    return SourceFile(name, _with_named_errors(name, rows), into=source.into, path=paths[0])


def _prepared_rows(path: Path) -> Iterator[RawRow]:
    for number, record in enumerate(read_stored_file(path), start=1):
        yield as_raw_row(number, record)


def _raw_rows(path: Path, source: Source) -> Iterator[RawRow]:
    """Yield a file's rows, from the reader that its suffix calls for."""
    suffix = format_suffix(path)
    if path.is_dir():
        yield from arrow.saved_dataset_rows(path, source)
    elif suffix in _JSON_SUFFIXES:
        yield from json_rows(path, source.split, source.encoding)
    elif suffix in (".xlsx", ".xlsm"):
        yield from tables.workbook_rows(path, source)
    elif source.split is not None:
        raise BadFile(f"the file has no parts, so `split: {source.split}` picks nothing. Remove it, or use `into:`.")
    elif suffix in _DELIMITED_SUFFIXES:
        yield from tables.delimited_rows(path, source)
    elif suffix == ".parquet":
        yield from arrow.parquet_rows(path)
    elif suffix in _PLAIN_SUFFIXES:
        yield from text_rows(path, source.encoding)
    else:
        raise BadFile(
            "the name does not say what the file holds. Save it as .jsonl, .json, .csv, .tsv, .xlsx, "
            ".parquet, .txt or .md (with .gz or .zst if compressed), or leave it out with a glob. If its lines "
            "pair with another file's, name that one as the source's `paired_with`."
        )


def _with_named_errors(name: str, rows: Iterator[RawRow]) -> Iterator[RawRow]:
    with _naming_file(name):
        yield from rows


@contextmanager
def _naming_file(name: str) -> Iterator[None]:
    """Turn an error about a whole file into a `UserError` that starts with the file's name."""
    try:
        yield
    except BadFile as error:
        raise UserError(f"{name}: {error}") from error
    except MemoryError as error:
        raise UserError(f"{name}: the file's content does not fit in memory. Save it as JSON Lines.") from error
    except UnicodeError as error:
        raise UserError(
            f"{name}: the file cannot be read as text ({error}). Check that it is complete and, if it is a text file, "
            "set `encoding:` to its real encoding."
        ) from error
    except _DAMAGED_FILE_ERRORS as error:
        raise UserError(
            f"{name}: the file cannot be read ({error}). Check that it is complete, and is what its name says."
        ) from error


def _display_name(path: Path, root: Path, source: Source) -> str:
    name = shown_path(path.relative_to(root) if path.is_relative_to(root) else path)
    return f"{source.stage}/{name}" if source.stage is not None else name


def _is_inside(path: Path, root: Path) -> bool:
    # Not resolved: DVC may link an output's files to its cache.
    return Path(os.path.normpath(path.absolute())).is_relative_to(os.path.normpath(root.absolute()))
