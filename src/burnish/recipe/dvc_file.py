"""Write a graph as dvc.yaml. That file holds only the wiring, so editing a setting leaves it as it is."""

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
    """Return where the graph's dvc.yaml belongs."""
    return graph.recipe.workspace.dvc_file(graph.recipe.file)


def wiring_digest(graph: Graph) -> str:
    """Return a digest of the wiring. dvc.yaml passes it to `burnish plan`, which so notices when that file is stale."""
    parents = [document.name for document in graph.recipe.document.chain()[1:]]
    return digest(list(_job_stages(graph).values()), bool(graph.hub_references), *parents, *graph.recipe.plugins)[:12]


def dvc_stages(graph: Graph) -> dict[str, dict[str, Any]]:
    """Return the DVC stages by name: `plan`, which writes every job's spec, and then one for each job."""
    return {PLAN: _plan_stage(graph)} | _job_stages(graph)


def dvc_text(graph: Graph) -> str:
    """Return the text of the graph's dvc.yaml."""
    to_workspace = os.path.relpath(graph.recipe.workspace.root, dvc_path(graph).parent)
    stages = dvc_stages(graph)
    if to_workspace != ".":
        stages = {name: {"wdir": to_workspace} | stage for name, stage in stages.items()}
    content: dict[str, Any] = {"stages": stages}
    curves = [path for job in graph.jobs.values() for path in job.outs if path.endswith("/curves.json")]
    if curves:
        content["plots"] = [{os.path.normpath(f"{to_workspace}/{path}"): {"x": "step", "y": "loss"}} for path in curves]
    yaml = YAML()
    yaml.width = 4096
    yaml.indent(mapping=2, sequence=4, offset=2)
    text = StringIO()
    yaml.dump(_escaped(content), text)
    return f"{GENERATED.format(graph.recipe.document.name)}\n{text.getvalue()}"


def _plan_stage(graph: Graph) -> dict[str, Any]:
    recipe = graph.recipe
    deps = []
    if graph.hub_references:
        deps.append(recipe.workspace.relative(lock_file(recipe)))
    deps += recipe.plugins
    if graph.frozen_models():  # so that plain DVC plans again, and refuses an edited template
        deps += template_deps(recipe)
    command = ["burnish", "plan", recipe.document.name, "--expect", wiring_digest(graph)]
    stage: dict[str, Any] = {"cmd": shlex.join(command)}
    if deps:
        stage["deps"] = deps
    stage["params"] = [{document.name: None} for document in recipe.document.chain()]
    # It persists, so that a typo in the recipe deletes nothing.
    stage["outs"] = [{f"out/{recipe.name}/{PLAN}": {"cache": False, "persist": True}}]
    return stage


def _job_stages(graph: Graph) -> dict[str, dict[str, Any]]:
    side_effects = graph.side_effect_jobs()
    return {name: _job_stage(job, name in side_effects) for name, job in graph.jobs.items()}


def _job_stage(job: Job, has_side_effects: bool) -> dict[str, Any]:
    metrics = f"{job.spec.folder}/metrics.json"
    persisting = None
    if has_side_effects:
        # An output that persists keeps a stage out of DVC's run cache. A receipt must also outlast a failure.
        persisting = job.receipt if job.stage.needs_registry() else f"{job.spec.folder}/manifest.json"
    stage: dict[str, Any] = {
        "cmd": shlex.join(["burnish", "stage", job.spec_file]),
        "deps": [job.spec_file, *job.spec.deps],
        "outs": [{path: {"persist": True}} if path == persisting else path for path in job.outs if path != metrics],
        "metrics": [metrics],
    }
    if job.stage.always_runs():
        stage["always_changed"] = True
    if job.is_frozen:
        stage["frozen"] = True
    return stage


def _escaped(value: Any) -> Any:
    """Escape each ${...} in the data, which DVC would take for one of its variables."""
    if isinstance(value, dict):
        return {_escaped(key): _escaped(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    return value.replace("${", r"\${") if isinstance(value, str) else value
