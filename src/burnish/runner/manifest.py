"""Write the three files that every job leaves beside its outputs: metrics.json, README.md and manifest.json.

The manifest records how the outputs were made: the spec, the hashes of the inputs, library versions and hardware.
"""

from collections.abc import Mapping
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from burnish.kinds.stage import Product, Result
from burnish.recipe.spec import Spec
from burnish.system import markdown
from burnish.system.storage import write_json, write_text
from burnish.views.cards import model_card
from burnish.views.lineage import flat_settings, trace

FORMAT = 1
# Manifests from earlier releases lack this key. See `burnish.runner.dvc.upgrade`.
TRACKS_ALL_READS = "tracks_all_reads"
_LIBRARIES = (
    "burnish",
    "torch",
    "transformers",
    "tokenizers",
    "trl",
    "peft",
    "accelerate",
    "datasets",
    "dvc",
    "mlflow",
)


def library_versions() -> dict[str, str]:
    """Return the installed versions of burnish and of the main libraries that it uses."""
    return {name: version(name) for name in _LIBRARIES}


def write_records(folder: Path, spec: Spec, result: Result, hashes: Mapping[str, str | None], **facts: Any) -> None:
    """Write metrics.json, the card (README.md) and manifest.json into `folder`.

    `hashes` has the hash of each dependency, and `facts` are further entries for the manifest. The current directory
    must be the workspace's root.
    """
    write_json(folder / "metrics.json", result.metrics)
    manifest: dict[str, Any] = {
        "format": FORMAT,
        "versions": library_versions(),
        **facts,
        "finished": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "summary": result.summary,
        "inputs": hashes,
        TRACKS_ALL_READS: True,
        "spec": spec.data(),
        "card": result.card,
    }
    if result.facts:
        manifest["facts"] = result.facts
    card = _card(spec, result, hashes)
    product = spec.load_stage().product()
    if product not in (Product.evaluation, Product.release):
        manifest["lineage"] = trace(Path.cwd(), manifest, result.metrics)
    if product in (Product.model, Product.reward_model):
        card = model_card(f"{spec.recipe}: {spec.job}", manifest["lineage"], result.card)
    write_text(folder / "README.md", card)
    write_json(folder / "manifest.json", manifest)


def settings_of(spec: Spec) -> dict[str, Any]:
    """Return the settings that the recipe gives a job, as a flat dict with dotted keys."""
    return flat_settings(spec.data())


def _card(spec: Spec, result: Result, hashes: Mapping[str, str | None]) -> str:
    pinned = [(location.hub, location.commit) for location in spec.inputs.values() if location.hub]
    inputs = [*pinned, *spec.dataset_commits.items(), *hashes.items()]
    blocks = [
        f"# {markdown.escape(spec.recipe)}: {markdown.escape(spec.job)}",
        result.card,
        "## Settings",
        markdown.table(("setting", "value"), settings_of(spec).items()),
    ]
    if inputs:
        blocks += ["## Inputs", markdown.table(("input", "commit or hash"), inputs)]
    return "\n\n".join(block.strip() for block in blocks if block) + "\n"
