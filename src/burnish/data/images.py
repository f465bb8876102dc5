"""How images are named and stored, and how they stand in a sequence of tokens.

An image's name is a hash of its file. A record holds names, and a dataset holds the files in `images/`.

Among token ids, each of a model's placeholders for an image is replaced by an *image token*, a number beyond any
vocabulary that holds the image's name. Two sequences are then equal only if their images are, so the prefix tree,
the batches and every cache tell images apart without knowing of them. `models/vision.py` turns the tokens back.
"""

import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from burnish.data.hashing import stable_hash
from burnish.errors import UserError

IMAGES_FOLDER = "images"
FIRST_IMAGE_TOKEN = 1 << 62


def image_name(content: bytes) -> str:
    """Return the name of the image with this content: 62 bits of its hash, as 16 hex digits."""
    return f"{stable_hash(content) >> 1:016x}"


def image_token(name: str) -> int:
    """Return the token that stands for each of an image's places in a sequence."""
    return FIRST_IMAGE_TOKEN + int(name, 16)


def name_of_token(token: int) -> str:
    """Undo `image_token`."""
    return f"{token - FIRST_IMAGE_TOKEN:016x}"


def is_image_token(token: int) -> bool:
    """Return whether a token id stands for a part of an image."""
    return token >= FIRST_IMAGE_TOKEN


def without_images(token_ids: Iterable[int]) -> list[int]:
    """Return the tokens that are text."""
    return [token for token in token_ids if token < FIRST_IMAGE_TOKEN]


@dataclass(frozen=True)
class ImageStore:
    """Where a job finds its images, and where it may keep what a vision tower has made of them."""

    folders: tuple[Path, ...] = ()  # not all of which need exist
    cache: Path | None = None
    cache_bytes: int = 0

    @property
    def has_images(self) -> bool:
        """Whether any of the job's rows may have an image."""
        return any(folder.is_dir() for folder in self.folders)

    def find(self, name: str) -> Path | None:
        """Return an image's file, or None if no folder has it."""
        return next((folder / name for folder in self.folders if (folder / name).is_file()), None)

    def path(self, name: str) -> Path:
        """Return an image's file, which must be there."""
        if file := self.find(name):
            return file
        raise UserError(f"The image {name} is missing from its dataset. Fetch that with `dvc pull`, or make it again.")

    def copy_to(self, dataset: Path, names: Iterable[str]) -> None:
        """Store these images in another dataset."""
        for name in set(names):
            (dataset / IMAGES_FOLDER).mkdir(exist_ok=True)
            shutil.copyfile(self.path(name), dataset / IMAGES_FOLDER / name)
