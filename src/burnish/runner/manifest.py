"""The record that every stage leaves of how its outputs came about."""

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
TRACKS_ALL_READS = "tracks_all_reads"  # the manifests of earlier releases lack this key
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
    return {name: version(name) for name in _LIBRARIES}


def write_records(folder: Path, spec: Spec, result: Result, hashes: Mapping[str, str | None], **facts: Any) -> None:
    """metrics.json, the card and the manifest. The working folder must be the workspace."""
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
    card, product = _card(spec, result, hashes), spec.load_stage().product()
    if product not in (Product.evaluation, Product.release):
        manifest["lineage"] = trace(Path.cwd(), manifest, result.metrics)
    if product in (Product.model, Product.reward_model):
        card = model_card(f"{spec.recipe}: {spec.job}", manifest["lineage"], result.card)
    write_text(folder / "README.md", card)
    write_json(folder / "manifest.json", manifest)


def settings_of(spec: Spec) -> dict[str, Any]:
    """What the recipe says of a step, flat."""
    return flat_settings(spec.data())


def _card(spec: Spec, result: Result, hashes: Mapping[str, str | None]) -> str:
    pinned = [(found.hub, found.commit) for found in spec.inputs.values() if found.hub]
    inputs = [*pinned, *spec.dataset_commits.items(), *hashes.items()]
    blocks = [
        f"# {markdown.escape(spec.recipe)}: {markdown.escape(spec.job)}",
        result.card,
        "## Settings",
        markdown.table(("setting", "value"), settings_of(spec).items()),
        *(["## Inputs", markdown.table(("input", "commit or hash"), inputs)] if inputs else []),
    ]
    return "\n\n".join(block.strip() for block in blocks if block) + "\n"
