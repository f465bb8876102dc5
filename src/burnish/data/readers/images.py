"""Read a row's images, and give each its place in a turn."""

import os
import re
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from burnish.data.image_files import BadImage, data_url_content, read_image, upright_size
from burnish.data.images import IMAGES_FOLDER, image_name
from burnish.data.readers.cells import BadRow, parse_cell, quote_value
from burnish.data.records import IMAGE_MARK, IMAGES, Record, images_of
from burnish.data.row_template import fold_name
from burnish.errors import UserError
from burnish.system.storage import write_bytes

IMAGE_SUFFIX = r"\.(?:png|jpe?g|jfif|gif|webp|bmp|tiff?|avif|heic)"
IMAGE_FILE = re.compile(rf"[^\n]*{IMAGE_SUFFIX}\s*", re.IGNORECASE)
IMAGE_COLUMNS = ("image", "images")
_WEB_ADDRESS = re.compile(r"(?!file:)\w+://")
# How JPEG, PNG, GIF and WebP files begin in base64.
_BARE_BASE64 = re.compile(r"(/9j/|iVBORw0KGgo|R0lGOD|UklGR)[\w+/=\s]{40}")
_LIST_IN_CELL = re.compile(r"""\s*\[\s*[]{'"]""")
# The keys under which formats nest an image or its address, from the most to the least preferred.
_NESTING_KEYS = ("bytes", "url", "path", "image_url", "image", "source", "inline_data", "inlineData", "data")
_BASE64_KEYS = ("bytes", "data")


class _NotAFile(BadImage):
    """An image's address names no file."""


@dataclass
class ImageReader:
    """Checks the images that rows hold or name, and stores each distinct one."""

    # From where a path may count, in order. Without any, as in a server, no path is read.
    folders: tuple[Path, ...] = ()
    store: Path | None = None
    watched: tuple[Path, ...] = ()  # if any are given, a file must lie in one
    _known: dict[str, str] = field(default_factory=dict, init=False)  # names, by the path as written

    def beside(self, file: Path | None) -> Self:
        """Return a reader for the rows of one data file, whose paths may count from that file's folder."""
        return replace(self, folders=(file.parent, *self.folders) if file else self.folders)

    def name_of(self, reference: Any) -> str:
        """Return the name of an image that is given as a path, as a data URL or in an object, or raise `BadRow`."""
        address = address_of(reference)
        is_inline = address.startswith("data:")
        try:
            if is_inline:
                return self._stored(data_url_content(address))
            if address not in self._known:
                self._known[address] = self._stored(self._content_of(address))
            return self._known[address]
        except BadImage as error:
            shown = "in the row" if is_inline else quote_value(address[-40:])
            otherwise = ", or remove the row" if self.folders else ""
            if self.folders and isinstance(error, _NotAFile):
                otherwise = ". If the text stands alone, set `columns: {image: null}`"
            raise BadRow(f"the image {shown} {error}{otherwise}.") from None

    def copy_stored(self, record: Record) -> Record:
        """Store the images of a record that comes from a prepared dataset, and return the record."""
        for name in images_of(record):
            self.name_of(f"{IMAGES_FOLDER}/{name}")
        return record

    def _content_of(self, address: str) -> bytes:
        if not self.folders:
            raise BadImage("is not in the request. Send it as a data URL")
        if _WEB_ADDRESS.match(address):
            raise _NotAFile("is on the web, where it can change. Download it and give its path")
        # Unlike `Path.is_file`, this takes any text, however long.
        file = next(filter(os.path.isfile, candidates(address, self.folders)), None)
        if file is None:
            raise _NotAFile("is neither beside the data file nor in the workspace. Correct its path")
        if self.watched and not any(map(file.is_relative_to, self.watched)):
            is_in_root = file.parent == self.folders[-1]
            advice = "Move the images into a folder" if is_in_root else "Add its folder to the stage's `deps`"
            raise UserError(
                f"The stage reads the image {quote_value(address[-40:])}, and would not notice a change to it. "
                f"{advice}."
            )
        upright_size(file)  # refuses a huge file before it is read
        return file.read_bytes()

    def _stored(self, content: bytes) -> str:
        name = image_name(content)
        if not (self.store and (self.store / name).is_file()):
            read_image(content)
            if self.store:
                write_bytes(self.store / name, content)
        return name


class UnreadImages(ImageReader):
    """A reader that opens nothing, for when only the shape of rows matters."""

    def name_of(self, reference: Any) -> str:
        return image_name(b"")


def candidates(address: str, folders: tuple[Path, ...]) -> list[Path]:
    """Return the files that a path may mean. It may have been written on Windows."""
    return [Path(os.path.normpath(folder.absolute() / address.replace("\\", "/"))) for folder in folders]


def address_of(reference: Any) -> str:
    """Return the path or the URL in any of the objects in which formats give an image."""
    key = None
    while isinstance(reference, dict) and (key := next(filter(reference.get, _NESTING_KEYS), None)):
        reference = reference[key]
    if not isinstance(reference, str) or not reference.strip():
        raise BadRow(f"the image {quote_value(reference)} is neither a path nor a data URL. Make it one.")
    if _BARE_BASE64.match(reference) or (key in _BASE64_KEYS and not reference.startswith("data:")):
        return f"data:;base64,{reference}"
    return reference.strip().removeprefix("file://")


def is_image(value: Any) -> bool:
    """Return whether a value can only be meant as an image. Other text in a column `image` may be anything."""
    if isinstance(value, list):
        return any(map(is_image, value))
    if isinstance(value, dict):
        return not value.keys().isdisjoint(_NESTING_KEYS)
    if not isinstance(value, str):
        return False
    return value.startswith(("data:", "http://", "https://")) or bool(
        IMAGE_FILE.fullmatch(value) or _BARE_BASE64.match(value)
    )


def is_list(value: Any) -> bool:
    """Return whether a column's value is a list, or a list that a table's cell holds as text."""
    return isinstance(value, list) or (isinstance(value, str) and bool(_LIST_IN_CELL.match(value)))


def has_image_column(rows: Iterable[Mapping[str, Any]]) -> bool:
    """Return whether a file's column `image` is one of images, so that no value in it is mere text."""
    return any(is_image(value) for row in rows for name, value in row.items() if fold_name(name) in IMAGE_COLUMNS)


def listed_images(value: Any) -> list[Any]:
    """Return the images in a column's value, which is one image or a list of them."""
    if isinstance(value, str) and is_list(value):
        value = parse_cell(value, "the list of images")
    if value is None or (isinstance(value, str) and not value.strip()):
        return []
    return value if isinstance(value, list) else [value]


def place_images(record: Record, from_column: list[Any] | None, reader: ImageReader) -> None:
    """Give each of the user's turns, in place, the names of its images and a mark in its text for each.

    A turn comes with the images that its own parts gave, where None is a part that only shows the place of one.
    `from_column` has the row's other images, and is None if the row has no such column.
    """
    if any(IMAGES in turn for side in ("chosen", "rejected", "completion") for turn in _turns(record, side)):
        raise BadRow("a completion has an image, and a model writes only text. Move it to the prompt.")
    turns = [turn for turn in _turns(record, "messages") or _turns(record, "prompt") if turn["role"] == "user"]
    if from_column is None:
        turns = [turn for turn in turns if IMAGES in turn]
    elif not turns and from_column:
        raise BadRow(
            "the row has an image and no prompt. Give every row one, as in "
            "`columns: {prompt: \"{{ 'Describe it.' }}\", completion: YOUR_COLUMN}`."
        )
    waiting = deque(from_column or ())
    if waiting and not any(IMAGE_MARK in turn["content"] for turn in turns):
        turns[0]["content"] = IMAGE_MARK * len(waiting) + turns[0]["content"]

    by_turn = [turn.pop(IMAGES, None) or [None] * turn["content"].count(IMAGE_MARK) for turn in turns]
    places = sum(turn["content"].count(IMAGE_MARK) for turn in turns)
    given = len(waiting) + sum(reference is not None for references in by_turn for reference in references)
    if places != given:
        raise BadRow(f"the row has {given} image(s), and {places} place(s) marked for one. Make the two agree.")
    if places != sum(map(len, by_turn)):
        raise BadRow(f"a turn has both image parts and {IMAGE_MARK} in its text. Keep one of the two.")
    for turn, references in zip(turns, by_turn, strict=True):
        if references:
            turn[IMAGES] = [reader.name_of(waiting.popleft() if one is None else one) for one in references]


def _turns(record: Record, name: str) -> list[dict[str, Any]]:
    return record.get(name) or []
