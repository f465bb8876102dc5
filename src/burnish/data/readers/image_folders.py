"""Find the folders that hold the images which a source's rows name, so that DVC can watch them."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from burnish.data.images import IMAGES_FOLDER
from burnish.data.readers.cells import BadRow
from burnish.data.readers.expressions import value_of
from burnish.data.readers.files import SourceFile, source_files
from burnish.data.readers.images import IMAGE_COLUMNS, IMAGE_SUFFIX, address_of, candidates, is_image, listed_images
from burnish.data.readers.read import row_fields
from burnish.data.row_template import fold_name
from burnish.data.sources import Source

_MAY_NAME_IMAGES = re.compile(IMAGE_SUFFIX, re.IGNORECASE)
# Beyond this many, the folders above them are watched instead.
_MOST_FOLDERS = 20


def possible_folders(source: Source, root: Path, usual: Mapping[str, str]) -> list[str]:
    """Return the folders in which the source's images would be looked for, whether or not they exist.

    Those inside the workspace count from `root`. `usual` are further `columns`, which the files need not have.
    """
    folders: set[Path] = set()
    for file in source_files(source, root, None):
        assert file.path is not None
        if file.is_prepared:
            written = {IMAGES_FOLDER}
        else:
            written = {str(path.parent) for path in written_paths(file, source, {**usual, **source.columns})}
        while len(written) > _MOST_FOLDERS and (above := set(map(_folder_above, written))) != written:
            written = above
        bases = (file.path.parent,) if file.is_prepared else (file.path.parent, root)
        folders.update(path for folder in written for path in candidates(folder, bases))
    return sorted(str(path.relative_to(root) if path.is_relative_to(root) else path) for path in folders)


def written_paths(file: SourceFile, source: Source, columns: Mapping[str, str | None]) -> Iterator[PurePosixPath]:
    """Yield the path of each image that a file's rows name, as they write it."""
    expressions = list(filter(None, map(columns.get, IMAGE_COLUMNS)))
    left_out = [name for name, column in columns.items() if column is None]
    for _, raw in file.rows:
        text = raw.decode() if isinstance(raw, bytes) else raw
        if isinstance(text, str) and (expressions or source.shape or _MAY_NAME_IMAGES.search(text)):
            with suppress(BadRow):  # the stage reports it
                fields = {name: value for name, value in row_fields(raw, source).items() if name not in left_out}
                mapped = [one for expression in expressions for one in listed_images(value_of(expression, fields))]
                paths = [address_of(reference) for reference in (*mapped, *_images_inside(fields))]
                yield from (
                    PurePosixPath(path.replace("\\", "/"))
                    for path in paths
                    if not path.startswith("data:") and "://" not in path
                )


def _images_inside(value: Any) -> Iterator[Any]:
    """Yield the images in a row's columns, messages and parts, without reading the row as a record."""
    if isinstance(value, list):
        for item in value:
            yield from _images_inside(item)
    elif isinstance(value, dict):
        for key, item in value.items():
            if fold_name(key) in (*IMAGE_COLUMNS, "image_url") or (
                value.get("type") == "image" and key in ("url", "path")
            ):
                yield from filter(is_image, listed_images(item))
            elif key != "tool_calls":
                yield from _images_inside(item)


def _folder_above(folder: str) -> str:
    """Return a folder's parent, unless that would take in the whole workspace or the whole disk."""
    parent = PurePosixPath(folder).parent
    return str(parent) if parent.name not in ("", "..") else folder
