"""Find the files that DVC's hash of a folder leaves out."""

from collections.abc import Iterable
from pathlib import Path

from burnish.errors import UserError


def unhashed_paths(root: Path, folder: Path, files: Iterable[Path]) -> list[Path]:
    """Return the paths that DVC skips when it hashes `folder`, which holds `files`.

    DVC skips files that .dvcignore matches, and subfolders that are symbolic links. It does hash such a path when
    the path is a dependency of its own.
    """
    if folder.is_file():
        return []
    from dvc.fs import localfs
    from dvc.ignore import DvcIgnoreFilter

    dvcignore = DvcIgnoreFilter(localfs, str(root))
    skipped = set()
    for file in files:
        if "__pycache__" in file.parts:
            continue
        subfolders = file.parents[: len(file.parts) - len(folder.parts) - 1]
        if dvcignore.is_ignored_file(str(file)):
            skipped.add(file)
        elif link := next((subfolder for subfolder in subfolders if subfolder.is_symlink()), None):
            skipped.add(link)
    return sorted(skipped)


def refuse_ignored_outputs(root: Path, draft: Path, folder: str) -> None:
    """Raise if .dvcignore would match a file of `draft` once it is in `folder`. DVC would not hash or store it."""
    files = (root / folder / file.relative_to(draft) for file in draft.rglob("[!.]*") if file.is_file())
    if ignored := unhashed_paths(root, root / folder, files):
        file = ignored[0]
        raise UserError(
            f".dvcignore matches the output {file.relative_to(root)}, so DVC would not keep it, nor rerun later "
            "stages when it changes. Add the line !/out/** to .dvcignore, or narrow the pattern, and run again."
        )
