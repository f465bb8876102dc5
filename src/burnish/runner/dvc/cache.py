"""Get an output back by its hash: from the path where it was made if it is still there, or else from DVC's cache."""

from collections.abc import Mapping
from pathlib import Path

from burnish.errors import UserError
from burnish.recipe import past_runs
from burnish.recipe.graph import Graph
from burnish.recipe.pins import read_pins
from burnish.runner.dvc.remote import Remote
from burnish.runner.dvc.repo import Hasher
from burnish.runner.dvc.shared_weights import require_intact_cache
from burnish.runner.job_files import link_tree, remove
from burnish.system.storage import read_json


class DvcCache:
    """A workspace's DVC cache, addressed by hash. The hash of a folder ends in `.dir`."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.hash_of = Hasher(root)

    def has(self, md5: str, made_at: str) -> bool:
        """Return whether the output `md5` is still at the path `made_at`, or is in the cache."""
        return self.hash_of(made_at) == md5 or self.is_cached(md5)

    def is_cached(self, md5: str) -> bool:
        """Return whether the cache has every file of the output `md5`."""
        return self._cached_files(md5) is not None

    def fetch(self, md5: str, made_at: str, target: Path) -> None:
        """Put the output `md5` at `target`, whole or not at all. Check first that `has` is true.

        Files that are still at `made_at` are hard-linked. Files from the cache are copied or reflinked.
        """
        from dvc_objects.fs.utils import copyfile

        require_intact_cache(self.root)
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{target.name}.arriving")
        remove(draft)
        if self.hash_of(made_at) == md5:
            link_tree(self.root / made_at, draft)
        else:
            for name, file in (self._cached_files(md5) or {}).items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                copyfile(str(file), str(draft / name))
        remove(target)
        draft.rename(target)

    def add(self, path: str) -> str:
        """Store the file or folder at `path` in the cache, and return its hash."""
        from dvc_data.hashfile.build import build
        from dvc_data.hashfile.transfer import transfer

        with self.hash_of.repo() as repo:
            staging, _, built = build(repo.cache.local, str(self.root / path), repo.fs, "md5", ignore=repo.dvcignore)
            transfer(staging, repo.cache.local, {built.hash_info}, shallow=False)
            return built.hash_info.value

    def _cached_files(self, md5: str) -> Mapping[str, Path] | None:
        """Map each file's path inside the output to its object in the cache. Return None if any is missing."""
        files = {"": self.hash_of.object_path(md5)}
        if md5.endswith(".dir") and files[""].exists():
            files = {entry["relpath"]: self.hash_of.object_path(entry["md5"]) for entry in read_json(files[""])}
        return files if all(file.exists() for file in files.values()) else None


def fetch_past_outputs(root: Path, name: str, objects: Mapping[str, str], remote: Remote) -> None:
    """Put the outputs that the reference `name`, a `STAGE@RUN`, stands for into out/.past.

    `objects` maps the hash of each output to the path where it was made.
    """
    cache = DvcCache(root)
    for md5, made_at in objects.items():
        target = root / past_runs.FOLDER / md5
        if cache.hash_of(target) == md5:
            continue
        if not cache.has(md5, made_at):
            remote.fetch([md5])
        if not cache.has(md5, made_at):
            raise UserError(
                f"{name} needs {made_at} as it was then, which neither DVC's cache nor a remote has any more."
            )
        cache.fetch(md5, made_at, target)
        # The outputs of `burnish try` are not in the cache yet, and only what is in the cache gets pushed.
        if not cache.is_cached(md5):
            cache.add(f"{past_runs.FOLDER}/{md5}")


def past_objects(graph: Graph) -> dict[str, Mapping[str, str]]:
    """Return, for each `STAGE@RUN` in the recipe, the hash of each of its outputs and the path where it was made."""
    pins = read_pins(graph.recipe)["run"]
    return {ref.name: pins[ref.name]["objects"] for ref in graph.hub_references if ref.type == "run"}


def fetch_past_runs(graph: Graph, remote: Remote) -> None:
    """Fetch the outputs of every `STAGE@RUN` in the recipe."""
    for name, objects in past_objects(graph).items():
        fetch_past_outputs(graph.recipe.workspace.root, name, objects, remote)
