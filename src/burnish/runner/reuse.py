"""Results by what decides them, wherever they were made.

DVC's run cache knows a result only under its own command and paths. This lets a recipe take over the result of a
try, or of a recipe that it extends.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from burnish.kinds.stage import Product, Result, Stage
from burnish.recipe.graph import outputs_of
from burnish.recipe.spec import Spec
from burnish.recipe.workspace import Workspace
from burnish.runner.objects import Objects
from burnish.runner.step_files import remove
from burnish.storage import digest, read_json, write_json

# The fields of a spec that say where things are, and not what they are.
_PLACE = ("recipe", "stage", "step", "folder", "variant", "inputs", "training_data", "deps")


class SharedResult:
    def __init__(self, workspace: Workspace, spec: Spec, stage: Stage, hashes: Mapping[str, str | None]) -> None:
        self.spec, self.stage, self.objects = spec, stage, Objects(workspace.root)
        # The others act on the world.
        self.is_shareable = not (stage.always_runs() or stage.product() is Product.release or spec.is_smoke)
        placeless = {name: value for name, value in spec.data().items() if name not in _PLACE}
        inputs = {name: [one.commit, one.is_foreign, one.has_own_format] for name, one in spec.inputs.items()}
        self.file = workspace.stores / "results" / f"{digest(placeless, inputs, list(hashes.values()))[:32]}.json"

    def take(self, draft: Path) -> tuple[Result, dict[str, Any]] | None:
        """Put its outputs into `draft`, and give it with its manifest.

        Not if this step has had it before: DVC would have restored it then, unless it was told to run again.
        """
        known = read_json(self.file) if self.is_shareable and self.file.exists() else None
        if known is None or self.spec.folder in known["folders"]:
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
            folder, known = self.spec.folder, read_json(self.file) if self.file.exists() else {"folders": []}
            outs = {name: self.objects.hash_of(f"{folder}/{name}") for name in outputs_of(self.stage)}
            write_json(
                self.file, {"folders": [*(one for one in known["folders"] if one != folder), folder], "outs": outs}
            )
