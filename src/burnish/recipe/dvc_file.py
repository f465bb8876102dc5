"""A graph as dvc.yaml. It holds the wiring alone, so editing a setting leaves it as it is."""

import os
import shlex
from io import StringIO
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from burnish.recipe.graph import Graph, Job
from burnish.recipe.loading import PLAN
from burnish.recipe.pins import lock_file
from burnish.recipe.references import template_deps
from burnish.recipe.workspace import GENERATED
from burnish.system.storage import digest


def dvc_path(graph: Graph) -> Path:
    return graph.recipe.workspace.dvc_file(graph.recipe.file)


def wiring_digest(graph: Graph) -> str:
    parents = [document.name for document in graph.recipe.document.chain()[1:]] + list(graph.recipe.plugins)
    return digest(list(_stages(graph).values()), bool(graph.hub_references), *parents)[:12]


def dvc_stages(graph: Graph) -> dict[str, dict[str, Any]]:
    recipe = graph.recipe
    deps = [*[recipe.workspace.relative(lock_file(recipe))] * bool(graph.hub_references), *recipe.plugins]
    if graph.frozen_models():  # so that plain DVC plans again, and refuses an edited template
        deps += template_deps(recipe)
    plan = {
        "cmd": shlex.join(["burnish", "plan", recipe.document.name, "--expect", wiring_digest(graph)]),
        **({"deps": deps} if deps else {}),
        "params": [{document.name: None} for document in recipe.document.chain()],
        # It persists, so that a typo in the recipe deletes nothing.
        "outs": [{f"out/{recipe.name}/{PLAN}": {"cache": False, "persist": True}}],
    }
    return {PLAN: plan} | _stages(graph)


def dvc_text(graph: Graph) -> str:
    folder = os.path.relpath(graph.recipe.workspace.root, dvc_path(graph).parent)
    stages = {name: ({} if folder == "." else {"wdir": folder}) | stage for name, stage in dvc_stages(graph).items()}
    curves = [path for job in graph.jobs.values() for path in job.outs if path.endswith("/curves.json")]
    plots = [{os.path.normpath(f"{folder}/{path}"): {"x": "step", "y": "loss"}} for path in curves]
    yaml, text = YAML(), StringIO()
    yaml.width = 4096
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.dump(_literal({"stages": stages} | ({"plots": plots} if plots else {})), text)
    return f"{GENERATED.format(graph.recipe.document.name)}\n{text.getvalue()}"


def _stages(graph: Graph) -> dict[str, dict[str, Any]]:
    side_effects = graph.side_effect_jobs()
    return {name: _stage(job, name in side_effects) for name, job in graph.jobs.items()}


def _stage(job: Job, has_side_effects: bool) -> dict[str, Any]:
    metrics = f"{job.spec.folder}/metrics.json"
    # An output that persists keeps a stage out of DVC's run cache. A receipt must also outlast a failure.
    kept = job.receipt if job.stage.needs_registry() else f"{job.spec.folder}/manifest.json"
    persisting = kept if has_side_effects else None
    return {
        "cmd": shlex.join(["burnish", "stage", job.spec_file]),
        "deps": [job.spec_file, *job.spec.deps],
        "outs": [{path: {"persist": True}} if path == persisting else path for path in job.outs if path != metrics],
        "metrics": [metrics],
        **({"always_changed": True} if job.stage.always_runs() else {}),
        **({"frozen": True} if job.is_frozen else {}),
    }


def _literal(value: Any) -> Any:
    """DVC would take ${...} in a path for one of its variables."""
    if isinstance(value, dict):
        return {_literal(key): _literal(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_literal(item) for item in value]
    return value.replace("${", r"\${") if isinstance(value, str) else value
