"""What stands behind a stage's output. Each manifest keeps its own copy, since earlier stages may run again."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from burnish.core.settings import flatten
from burnish.system.storage import read_json

# One stage, as JSON. A lineage is a list of them, each after those behind it.
Link = dict[str, Any]
_COUNTS = ("rows", "rows_train", "rows_validation", "rows_test", "steps", "tokens")


def flat_settings(spec: Mapping[str, Any]) -> dict[str, Any]:
    """What the recipe says of a step."""
    shared = {name: spec[name] for name in ("seed", "trust_remote_code") if name in spec}
    return flatten({"kind": spec["kind"], **shared, **spec.get("chat", {}), **spec["settings"]})


def lineage_of(root: Path, name: str, location: Mapping[str, Any]) -> list[Link]:
    """Of an input. A model from outside the recipe is one link that only names it."""
    path = root / location.get("path", "")
    # The path is a kept step's, an output's, or a part's own folder. Parts are measurements, and have no lineage.
    folders = path.parents[: 1 + path.name.startswith("step-")] if "stage" in location else ()
    for file in (folder / "manifest.json" for folder in folders if (folder / "manifest.json").exists()):
        manifest = read_json(file)
        return manifest.get("lineage") or trace(root, manifest, read_json(file.with_name("metrics.json")))
    return [{"base": _outside(name, location)}]


def trace(root: Path, manifest: Mapping[str, Any], metrics: Mapping[str, Any]) -> list[Link]:
    """The lineage of the stage whose manifest this is."""
    spec = manifest["spec"]
    behind = {name: lineage_of(root, name, location) for name, location in spec.get("inputs", {}).items()}
    # A merge has the base of the first model that it merges.
    start = behind.get(spec["settings"].get("model", "base")) or (
        behind[spec["settings"]["models"][0]["model"]] if spec["kind"] == "merge" else None
    )
    link = {
        "stage": spec["stage"],
        "settings": flat_settings(spec),
        "base": start[-1]["base"] if start else {"name": f"made by the stage {spec['stage']}"},
        "datasets": spec.get("dataset_commits", {}),
        "files": {path: found for path, found in manifest["inputs"].items() if not path.startswith("out/")},
        "counts": {name: metrics[name] for name in _COUNTS if isinstance(metrics.get(name), int)},
        **{name: manifest.get(name) for name in ("seconds", "device", "precision", "command", "git")},
    }
    earlier = [one for links in behind.values() for one in links if "stage" in one]
    return [*(one for index, one in enumerate(earlier) if one not in earlier[:index]), link]


def _outside(name: str, location: Mapping[str, Any]) -> dict[str, Any]:
    if "hub" in location:
        return {"name": location["hub"], "commit": location.get("commit")}
    # A card is shared, so it does not say where this machine keeps its files.
    return {"name": Path(location["path"]).name if name == "base" or "/" in name else name}
