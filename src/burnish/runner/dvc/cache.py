"""Get an output back by its hash: from where it was made, if it is still there, or else from DVC's cache."""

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
    def __init__(self, root: Path) -> None:
        self.root, self.hash_of = root, Hasher(root)

    def has(self, md5: str, made_at: str) -> bool:
        return self.hash_of(made_at) == md5 or self.is_cached(md5)

    def is_cached(self, md5: str) -> bool:
        return self._cached(md5) is not None

    def fetch(self, md5: str, made_at: str, target: Path) -> None:
        """Put an output at `target`, whole or not at all. From the cache it is a copy or a reflink."""
        from dvc_objects.fs.utils import copyfile

        require_intact_cache(self.root)
        target.parent.mkdir(parents=True, exist_ok=True)
        remove(draft := target.with_name(f".{target.name}.arriving"))
        if self.hash_of(made_at) == md5:
            link_tree(self.root / made_at, draft)
        else:
            for name, file in (self._cached(md5) or {}).items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                copyfile(str(file), str(draft / name))
        remove(target)
        draft.rename(target)

    def add(self, path: str) -> str:
        """Put an output into DVC's cache, and give its hash."""
        from dvc_data.hashfile.build import build
        from dvc_data.hashfile.transfer import transfer

        with self.hash_of.repo() as repo:
            staging, _, found = build(repo.cache.local, str(self.root / path), repo.fs, "md5", ignore=repo.dvcignore)
            transfer(staging, repo.cache.local, {found.hash_info}, shallow=False)
            return found.hash_info.value

    def _cached(self, md5: str) -> Mapping[str, Path] | None:
        """Each file by its path in the output, if the cache has them all."""
        files = {"": self.hash_of.object_path(md5)}
        if md5.endswith(".dir") and files[""].exists():
            files = {one["relpath"]: self.hash_of.object_path(one["md5"]) for one in read_json(files[""])}
        return files if all(file.exists() for file in files.values()) else None


def fetch_past_outputs(root: Path, name: str, objects: Mapping[str, str], remote: Remote) -> None:
    """The outputs behind a `STAGE@RUN`. `objects` says where each was made."""
    store = DvcCache(root)
    for md5, made_at in objects.items():
        if store.hash_of(target := root / past_runs.FOLDER / md5) == md5:
            continue
        remote.fetch([] if store.has(md5, made_at) else [md5])
        if not store.has(md5, made_at):
            raise UserError(
                f"{name} needs {made_at} as it was then, which neither DVC's cache nor a remote has any more."
            )
        store.fetch(md5, made_at, target)
        if not store.is_cached(md5):  # as a try's outputs are not, and only what is there gets pushed
            store.add(f"{past_runs.FOLDER}/{md5}")


def past_objects(graph: Graph) -> dict[str, Mapping[str, str]]:
    """Of each `STAGE@RUN` that the recipe names."""
    pins = read_pins(graph.recipe)["run"]
    return {one.name: pins[one.name]["objects"] for one in graph.hub_references if one.type == "run"}


def fetch_past_runs(graph: Graph, remote: Remote) -> None:
    for name, objects in past_objects(graph).items():
        fetch_past_outputs(graph.recipe.workspace.root, name, objects, remote)
