"""Results by what decides them, wherever they were made.

DVC's run cache knows a result only under its own command and paths. This lets a recipe take over the result of a
try, of a recipe that it extends, or of its own from before a stage was renamed.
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

# The fields of a spec that say where things are, and not what they are.
_PLACE = ("recipe", "stage", "step", "folder", "variant", "inputs", "training_data", "deps")


class SharedResult:
    def __init__(
        self,
        workspace: Workspace,
        spec: Spec,
        stage: Stage,
        hashes: Mapping[str, str | None],
        has_side_effects: bool = False,
    ) -> None:
        self.spec, self.stage, self.objects = spec, stage, DvcCache(workspace.root)
        self.is_shareable = not (stage.always_runs() or has_side_effects or spec.is_smoke)
        placeless = {name: value for name, value in spec.data().items() if name not in _PLACE}
        inputs = {name: [one.commit, one.is_foreign, one.has_own_format] for name, one in spec.inputs.items()}
        keys = [(placeless, inputs)]
        if not stage.uses_input_names():
            # Earlier releases offered every result under the key with names.
            keys.insert(0, _without_input_names(placeless, inputs, spec, stage))
        self.files = [workspace.stores / "results" / f"{digest(*key, list(hashes.values()))[:32]}.json" for key in keys]

    def take(self, draft: Path) -> tuple[Result, dict[str, Any]] | None:
        """Put its outputs into `draft`, and give it with its manifest.

        Not if this step has had it before: DVC would have restored it then, unless it was told to run again.
        """
        known = next((read_json(file) for file in self.files if self.is_shareable and file.exists()), None)
        if known is None:
            return None
        if digest(self.spec.data()) in known["specs"] if "specs" in known else self.spec.folder in known["folders"]:
            return None
        sources = {name: (md5, f"{known['folders'][-1]}/{name}") for name, md5 in known["outs"].items()}
        if not all(self.objects.has(*source) for source in sources.values()):
            return None
        remove(draft)
        # Under its own name, the manifest would make another step delete this draft as work that DVC has recorded.
        self.objects.fetch(*sources.pop("manifest.json"), taken := draft.with_name("taken-manifest.json"))
        for name, source in sources.items():
            self.objects.fetch(*source, draft / name)
        self.stage.moved(draft, self.spec.inputs)
        manifest = read_json(taken)
        return Result(read_json(draft / "metrics.json"), manifest["card"], manifest["summary"]), manifest

    def offer(self) -> None:
        """Once the outputs are in their place. DVC remembers these hashes, so it does not read the files again."""
        if self.is_shareable:
            self.record({name: self.objects.hash_of(f"{self.spec.folder}/{name}") for name in outputs_of(self.stage)})

    def record(self, outs: Mapping[str, str | None]) -> None:
        """Note the hashes of the outputs under the step's key."""
        folder, file = self.spec.folder, self.files[0]
        known = read_json(file) if file.exists() else {"folders": []}
        folders = [*(one for one in known["folders"] if one != folder), folder]
        specs = sorted({*known.get("specs", ()), digest(self.spec.data())})
        write_json(file, {"folders": folders, "specs": specs, "outs": outs})


def offer_locked_results(graph: Graph) -> None:
    """Offer the results in dvc.lock that were made in another clone or by an earlier release."""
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
            spec = Spec.model_validate((manifest := read_json(file))["spec"])
            shared = SharedResult(workspace, spec, spec.load_stage(), manifest["inputs"])
        except (UserError, ValidationError):  # its kind has changed or is gone, so no step could ask for it
            continue
        if shared.is_shareable and not shared.files[0].exists():
            shared.record(outs)


def _without_input_names(
    placeless: dict[str, Any], inputs: dict[str, Any], spec: Spec, stage: Stage
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return both parts of a key, with each input stage named by the place of its output among the deps."""
    paths = {name: str(one.path) for name, one in spec.inputs.items() if one.stage and one.path in spec.deps}
    places = {name: f"#{spec.deps.index(path)}" for name, path in paths.items()}
    settings = placeless["settings"]
    for wanted in (wanted for wanted in stage.inputs() if wanted.name in places and wanted.key):
        settings = _replaced(settings, wanted.key, wanted.name, places[wanted.name])
    renamed = {name if name == BASE else places.get(name, name): one for name, one in inputs.items()}
    return placeless | {"settings": settings}, renamed


def _replaced(value: Any, key: Key, old: str, new: str) -> Any:
    """Return a copy of `value` in which `old` is `new` wherever it stands at or under `key`."""

    def inner(part: str | int, item: Any) -> Any:
        return _replaced(item, key[1:], old, new) if key[:1] in ((), (part,)) else item

    if isinstance(value, dict):
        return {name: inner(name, item) for name, item in value.items()}
    if isinstance(value, list):
        return [inner(index, item) for index, item in enumerate(value)]
    return new if value == old else value
