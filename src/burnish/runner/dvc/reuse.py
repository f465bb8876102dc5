"""Reuse a result that another job made from the same settings and inputs.

DVC's run cache finds a result only under the same command and paths. The index in .burnish/results/ ignores both. So
a recipe can take over the result of `burnish try`, of a recipe that it extends, or of its own stage from before a
rename.
"""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from burnish.errors import Key, UserError
from burnish.kinds.stage import BASE, Result, Stage
from burnish.recipe.dvc_file import dvc_path
from burnish.recipe.graph import Graph, outputs_of
from burnish.recipe.spec import Spec
from burnish.recipe.workspace import Workspace
from burnish.runner.dvc.cache import DvcCache
from burnish.runner.dvc.repo import read_lock
from burnish.runner.job_files import remove
from burnish.system.storage import digest, read_json, write_json

# The fields of a spec that hold names and paths. They do not affect the result, so its key leaves them out.
_PLACE = ("recipe", "stage", "step", "folder", "variant", "inputs", "training_data", "deps")


class SharedResult:
    """One job's entry in the index of results.

    The entry is a JSON file, named after the job's settings and the `hashes` of its dependencies. It lists the hashes
    of the outputs (`outs`), the folders that have held them (`folders`), and the digests of the specs that have had
    them (`specs`).
    """

    def __init__(
        self,
        workspace: Workspace,
        spec: Spec,
        stage: Stage,
        hashes: Mapping[str, str | None],
        has_side_effects: bool = False,
    ) -> None:
        self.spec = spec
        self.stage = stage
        self.objects = DvcCache(workspace.root)
        self.is_shareable = not (stage.always_runs() or has_side_effects or spec.is_smoke)
        fields = {name: value for name, value in spec.data().items() if name not in _PLACE}
        inputs = {
            name: [location.commit, location.is_foreign, location.has_own_format]
            for name, location in spec.inputs.items()
        }
        keys = [(fields, inputs)]
        if not stage.uses_input_names():
            # New entries go under the first key. The key with names is still read, since earlier releases wrote it.
            keys.insert(0, _without_input_names(fields, inputs, spec, stage))
        self.files = [workspace.stores / "results" / f"{digest(*key, list(hashes.values()))[:32]}.json" for key in keys]

    def take(self, draft: Path) -> tuple[Result, dict[str, Any]] | None:
        """Put the indexed outputs into `draft`, and return their result and manifest. Return None if there are none.

        A job does not take a result that it has had before. DVC would have restored that from its run cache, so if the
        job is running anyway, it was told to run again.
        """
        if not self.is_shareable:
            return None
        entry = next((read_json(file) for file in self.files if file.exists()), None)
        if entry is None or self._has_had(entry):
            return None
        sources = {name: (md5, f"{entry['folders'][-1]}/{name}") for name, md5 in entry["outs"].items()}
        if not all(self.objects.has(*source) for source in sources.values()):
            return None
        remove(draft)
        # The manifest stays outside the draft. Its hash may be in a dvc.lock, so that another job's
        # `drop_recorded_work` would take the draft for recorded work and delete it.
        manifest_file = draft.with_name("taken-manifest.json")
        self.objects.fetch(*sources.pop("manifest.json"), manifest_file)
        for name, source in sources.items():
            self.objects.fetch(*source, draft / name)
        self.stage.fix_reused_paths(draft, self.spec.inputs)
        manifest = read_json(manifest_file)
        metrics = read_json(draft / "metrics.json")
        return Result(metrics, manifest["card"], manifest["summary"], manifest.get("facts", {})), manifest

    def _has_had(self, entry: dict[str, Any]) -> bool:
        if "specs" in entry:
            return digest(self.spec.data()) in entry["specs"]
        return self.spec.folder in entry["folders"]  # an entry from an earlier release

    def offer(self) -> None:
        """Add the job's outputs to the index. Call it after they are published.

        DVC remembers the hashes that are computed here, so it does not read the files a second time.
        """
        if self.is_shareable:
            self.record({name: self.objects.hash_of(f"{self.spec.folder}/{name}") for name in outputs_of(self.stage)})

    def record(self, outs: Mapping[str, str | None]) -> None:
        """Write the entry, with `outs` as the hash of each output."""
        file = self.files[0]
        entry = read_json(file) if file.exists() else {"folders": []}
        # The newest folder goes last, where `take` looks for it.
        folders = [folder for folder in entry["folders"] if folder != self.spec.folder] + [self.spec.folder]
        specs = sorted({*entry.get("specs", ()), digest(self.spec.data())})
        write_json(file, {"folders": folders, "specs": specs, "outs": outs})


def offer_locked_results(graph: Graph) -> None:
    """Add the results in dvc.lock that the index lacks, such as those from another clone or an earlier release."""
    workspace = graph.recipe.workspace
    for entry in read_lock(dvc_path(graph)).values():
        outs = {Path(out["path"]).name: out.get("md5") for out in entry["outs"]}
        file = next(
            (workspace.root / out["path"] for out in entry["outs"] if out["path"].endswith("/manifest.json")), None
        )
        if file is None or not file.is_file():
            continue
        if hashlib.md5(file.read_bytes(), usedforsecurity=False).hexdigest() != outs["manifest.json"]:
            continue
        try:
            manifest = read_json(file)
            spec = Spec.model_validate(manifest["spec"])
            shared = SharedResult(workspace, spec, spec.load_stage(), manifest["inputs"])
        except (UserError, ValidationError):  # its kind has changed or is gone, so no job could ask for it
            continue
        if shared.is_shareable and not shared.files[0].exists():
            shared.record(outs)


def _without_input_names(
    fields: dict[str, Any], inputs: dict[str, Any], spec: Spec, stage: Stage
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the two parts of a key, changed so that renaming an input stage leaves them the same.

    The name of each input stage becomes "#N", where N is the position of its output among the spec's `deps`.
    """
    positions = {
        name: f"#{spec.deps.index(str(location.path))}"
        for name, location in spec.inputs.items()
        if location.stage and location.path in spec.deps
    }
    settings = fields["settings"]
    for wanted in stage.inputs():
        if wanted.name in positions and wanted.key:
            settings = _replaced(settings, wanted.key, wanted.name, positions[wanted.name])
    renamed = {name if name == BASE else positions.get(name, name): facts for name, facts in inputs.items()}
    return fields | {"settings": settings}, renamed


def _replaced(value: Any, key: Key, old: str, new: str) -> Any:
    """Return a copy of `value` with `old` replaced by `new` at the path `key`, and everywhere below it."""

    def inner(part: str | int, item: Any) -> Any:
        is_on_path = not key or key[0] == part
        return _replaced(item, key[1:], old, new) if is_on_path else item

    if isinstance(value, dict):
        return {name: inner(name, item) for name, item in value.items()}
    if isinstance(value, list):
        return [inner(index, item) for index, item in enumerate(value)]
    return new if value == old else value
