"""Find the files that DVC's hash of a folder leaves out."""

from collections.abc import Iterable
from pathlib import Path

from burnish.errors import UserError


def unhashed_paths(root: Path, folder: Path, files: Iterable[Path]) -> list[Path]:
    """Return the paths that DVC's hash of `folder` leaves out of these files: linked folders and ignored files.

    DVC does hash each of them when it is a dependency of its own.
    """
    if folder.is_file():
        return []
    from dvc.fs import localfs
    from dvc.ignore import DvcIgnoreFilter

    dvcignore, found = DvcIgnoreFilter(localfs, str(root)), set()
    for file in (file for file in files if "__pycache__" not in file.parts):
        subfolders = file.parents[: len(file.parts) - len(folder.parts) - 1]
        if dvcignore.is_ignored_file(str(file)):
            found.add(file)
        elif link := next((one for one in subfolders if one.is_symlink()), None):
            found.add(link)
    return sorted(found)


def refuse_ignored_outputs(root: Path, draft: Path, folder: str) -> None:
    """Refuse outputs that .dvcignore would match once in `folder`. DVC would neither hash nor store them."""
    files = (root / folder / file.relative_to(draft) for file in draft.rglob("[!.]*") if file.is_file())
    for file in unhashed_paths(root, root / folder, files):
        raise UserError(
            f".dvcignore matches the output {file.relative_to(root)}, so DVC would not keep it, nor rerun later "
            "stages when it changes. Add the line !/out/** to .dvcignore, or narrow the pattern, and run again."
        )
