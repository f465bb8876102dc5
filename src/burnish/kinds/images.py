"""What kinds share to handle images: which folders a source's images lie in, and what `check` says of them."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from burnish.core.watch import stamp_of
from burnish.data.images import is_image_token
from burnish.data.sources import Source, matching_files
from burnish.errors import UserError
from burnish.system.storage import digest, read_json, write_json


def image_folders(source: Source, root: Path, cache: Path, usual: Mapping[str, str] | None = None) -> list[str]:
    """Return the folders that hold the images which a source of the user's own files names.

    That takes a pass over its rows, so the result is kept until one of its files changes.
    """
    if source.path is None or source.stage:
        return []
    try:
        stamps = [stamp_of(file) for file in matching_files(root, source.path)]
        kept = cache / "image_folders" / f"{digest(source.model_dump(mode='json'), usual, stamps)[:32]}.json"
        if not kept.is_file():
            from burnish.data.readers.image_folders import possible_folders

            write_json(kept, possible_folders(source, root, usual or {}))
    except UserError:
        return []  # the stage will say what is wrong with the source
    return [folder for folder in read_json(kept) if _can_be_watched(root / folder, root)]


def _can_be_watched(folder: Path, root: Path) -> bool:
    """Return whether a folder has files, and is none that a run writes to."""
    # Unlike `Path.is_dir`, this takes any text, however long.
    if not os.path.isdir(folder) or root.is_relative_to(folder) or folder in (root / "out", root / "params"):  # noqa: PTH112
        return False
    return any(not name.startswith(".") for _, _, names in os.walk(folder) for name in names)


def image_notes(token_ids: Iterable[int]) -> tuple[str, ...]:
    """Say how many of these tokens are those of images, if any are."""
    image_tokens = list(filter(is_image_token, token_ids))
    if not image_tokens:
        return ()
    return (f"{len(image_tokens):,} of its tokens are those of {len(set(image_tokens)):,} distinct images.",)
