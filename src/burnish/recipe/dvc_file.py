"""Write a graph as dvc.yaml. That file holds only the wiring, so editing a setting leaves it as it is."""

import os
import shlex
from collections.abc import Collection
from io import StringIO
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from burnish.kinds.stage import Product
from burnish.recipe.graph import Graph, Job
from burnish.recipe.loading import PART_SEPARATOR, PLAN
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
    # Every metrics.json counts as a metrics file here, so that a dvc.yaml from an earlier release stays valid.
    return digest(
        list(_job_stages(graph, graph.jobs).values()), bool(graph.hub_references), *parents, *graph.recipe.plugins
    )[:12]


def dvc_stages(graph: Graph) -> dict[str, dict[str, Any]]:
    """Return the DVC stages by name: `plan`, which writes every job's spec, one for each job, and the summary.

    DVC's tables have a column for every number in a metrics file. So the only such file is the summary of the
    evaluations or, without any, those of the jobs that come last.
    """
    summary = summary_stage(graph)
    last_jobs = graph.jobs.keys() - {need for job in graph.jobs.values() for need in job.needs}
    return {PLAN: _plan_stage(graph)} | _job_stages(graph, () if summary else last_jobs) | summary


def summary_stage(graph: Graph) -> dict[str, dict[str, Any]]:
    """Return by name the DVC stage that writes each model's main metric into one file. It needs an evaluation."""
    entries = graph.recipe.entries
    evaluations = [name for name, entry in entries.items() if entry.stage.product() is Product.evaluation]
    if not evaluations:
        return {}
    deps = [f"{graph.jobs[name].spec.folder}/metrics.json" for name in evaluations]
    out = f"out/{graph.recipe.name}/summary.json"
    command = ["burnish", "summarize", out, *deps]
    for gate in graph.gates():
        if metric := getattr(gate.stage, "metric", None):
            command += ["--metric", metric]
    # No stage of a recipe can have the second name.
    name = f"{PLAN}{PART_SEPARATOR}summary" if "summary" in graph.jobs else "summary"
    return {name: {"cmd": shlex.join(command), "deps": deps, "metrics": [out]}}


def plan_digest_file(graph: Graph) -> str:
    """Return the path of the file that holds a hash of all that `plan` writes."""
    return f"out/{graph.recipe.name}/{PLAN}/.digest"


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
    # Declaring every spec would give `dvc dag` a line from here to every job. A job comes after those that it needs
    # anyway, unless they are frozen, and the digest stands for its spec.
    first_jobs = [job for job in graph.jobs.values() if all(graph.jobs[need].is_frozen for need in job.needs)]
    outs = [plan_digest_file(graph), *(job.spec_file for job in first_jobs)]
    # They persist, so that a typo in the recipe deletes nothing.
    stage["outs"] = [{path: {"cache": False, "persist": True}} for path in outs]
    return stage


def _job_stages(graph: Graph, with_metrics: Collection[str]) -> dict[str, dict[str, Any]]:
    side_effects = graph.side_effect_jobs()
    return {name: _job_stage(job, name in side_effects, name in with_metrics) for name, job in graph.jobs.items()}


def _job_stage(job: Job, has_side_effects: bool, shows_metrics: bool) -> dict[str, Any]:
    metrics = f"{job.spec.folder}/metrics.json" if shows_metrics else None
    persisting = None
    if has_side_effects:
        # An output that persists keeps a stage out of DVC's run cache. A receipt must also outlast a failure.
        persisting = job.receipt if job.stage.needs_registry() else f"{job.spec.folder}/manifest.json"
    stage: dict[str, Any] = {
        "cmd": shlex.join(["burnish", "stage", job.spec_file]),
        "deps": [job.spec_file, *job.spec.deps],
        "outs": [{path: {"persist": True}} if path == persisting else path for path in job.outs if path != metrics],
    }
    if metrics:
        stage["metrics"] = [metrics]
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
