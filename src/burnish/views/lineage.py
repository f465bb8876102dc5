"""Trace a stage's lineage: the stages, settings, data and base model from which its output was made.

Each manifest keeps its own copy of the lineage, since the earlier stages may run again.
"""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from burnish.core.settings import flatten
from burnish.system.storage import read_json

# One stage, as JSON. A lineage is a list of links, in which each stage comes after those that it read.
Link = dict[str, Any]
_COUNTS = ("rows", "rows_train", "rows_validation", "rows_test", "steps", "tokens")


def flat_settings(spec: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings in a job's spec, by dotted key."""
    shared = {name: spec[name] for name in ("seed", "trust_remote_code") if name in spec}
    return flatten({"kind": spec["kind"], **shared, **spec.get("chat", {}), **spec["settings"]})


def lineage_of(root: Path, name: str, location: Mapping[str, Any]) -> list[Link]:
    """Return the lineage of the input `name`. For a model from outside the recipe, that is one link with its name."""
    if "stage" in location:
        path = root / location.get("path", "")
        # The manifest is beside an output, and two levels above a kept checkpoint (checkpoints/step-N). The path may
        # also be the folder of an evaluation's part, which is a measurement and has no lineage.
        levels = 2 if path.name.startswith("step-") else 1
        for folder in path.parents[:levels]:
            if (folder / "manifest.json").exists():
                manifest = read_json(folder / "manifest.json")
                return manifest.get("lineage") or trace(root, manifest, read_json(folder / "metrics.json"))
    return [{"base": _outside_model(name, location)}]


def trace(root: Path, manifest: Mapping[str, Any], metrics: Mapping[str, Any]) -> list[Link]:
    """Return the lineage of the stage whose manifest this is: its inputs' links, each once, and then its own."""
    spec = manifest["spec"]
    inputs = {name: lineage_of(root, name, location) for name, location in spec.get("inputs", {}).items()}
    earlier: list[Link] = []
    for lineage in inputs.values():
        for link in lineage:
            if "stage" in link and link not in earlier:
                earlier.append(link)
    own_link = {
        "stage": spec["stage"],
        "settings": flat_settings(spec),
        "base": _base_model(spec, inputs),
        "datasets": spec.get("dataset_commits", {}),
        "files": {path: md5 for path, md5 in manifest["inputs"].items() if not path.startswith("out/")},
        "counts": {name: metrics[name] for name in _COUNTS if isinstance(metrics.get(name), int)},
        **{name: manifest.get(name) for name in ("seconds", "device", "precision", "command", "git")},
    }
    if "facts" in manifest:
        own_link["facts"] = manifest["facts"]
    return [*earlier, own_link]


def labels_of(lineage: list[Link]) -> dict[str, int]:
    """Return how often each label occurs in a model's SFT data, or nothing unless all of that data is labels."""
    counts = [link.get("facts", {}).get("labels") for link in lineage if link.get("settings", {}).get("kind") == "sft"]
    return dict(sum(map(Counter, counts), Counter())) if all(counts) else {}


def _base_model(spec: Mapping[str, Any], inputs: Mapping[str, list[Link]]) -> dict[str, Any]:
    """Return the base model of the model that a stage starts from. For a merge, that is the first model merged."""
    model = spec["settings"].get("model", "base")
    start = inputs.get(model) if isinstance(model, str) else None  # an endpoint is a mapping
    if not start and spec["kind"] == "merge":
        start = inputs[spec["settings"]["models"][0]["model"]]
    return start[-1]["base"] if start else {"name": f"made by the stage {spec['stage']}"}


def _outside_model(name: str, location: Mapping[str, Any]) -> dict[str, Any]:
    """Describe a model that no stage of the recipe made."""
    if "hub" in location:
        return {"name": location["hub"], "commit": location.get("commit")}
    # A card is shared, so it does not say where this machine keeps its files.
    return {"name": Path(location["path"]).name if name == "base" or "/" in name else name}
