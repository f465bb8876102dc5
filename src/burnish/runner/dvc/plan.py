"""Plan a run: turn a recipe into a checked graph of jobs, and write the files that DVC runs.

Those files are dvc.yaml and one spec for each job. A spec is a dependency of its job, so a change to it makes the job
stale. What must not make a job stale, such as its resources, goes into a separate "circumstances" file.
"""

import shlex
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from burnish.core.settings import Resources
from burnish.errors import BurnishError, SettingError, UserError
from burnish.recipe.dvc_file import dvc_path, dvc_text, plan_digest_file, wiring_digest
from burnish.recipe.graph import Graph, Job, build_graph
from burnish.recipe.loading import PLAN, Recipe, load_recipe
from burnish.recipe.pins import Pins, pin, read_pins
from burnish.recipe.references import template_deps
from burnish.recipe.spec import Spec
from burnish.recipe.workspace import Workspace
from burnish.runner.dvc.cache import fetch_past_runs
from burnish.runner.dvc.remote import Remote
from burnish.runner.dvc.repo import Hasher, read_lock
from burnish.runner.dvc.verify import verify_stages
from burnish.runner.job_files import remove
from burnish.system.storage import digest, read_json, write_json, write_text

# It lies beside the specs. No job's name starts with a dot, so no spec can have this name.
_CIRCUMSTANCES = ".circumstances.json"


def read_graph(workspace: Workspace, file: Path) -> Graph:
    """Return a recipe's graph with the pins that it has now. This is quick, works offline and writes nothing."""
    recipe = load_recipe(workspace, file)
    return build_graph(recipe, read_pins(recipe))


def checked_graph(
    workspace: Workspace,
    file: Path,
    note: Callable[[str], None],
    refresh: Collection[str] = (),
    remote: Remote | None = None,
) -> Graph:
    """Return a recipe's graph, ready to run: pinned, verified, and with the outputs of each `STAGE@RUN` fetched."""
    graph, _ = pinned_graph(load_recipe(workspace, file), note, refresh)
    verify_stages(graph, note)
    fetch_past_runs(graph, remote or Remote(workspace, note))
    return graph


def pinned_graph(recipe: Recipe, note: Callable[[str], None], refresh: Collection[str] = ()) -> tuple[Graph, Pins]:
    """Pin the recipe's references that are new or named in `refresh`, and return its graph and its pins."""
    pins = pin(recipe, build_graph(recipe, read_pins(recipe)).hub_references, refresh, note)
    graph = build_graph(recipe, pins)
    check_frozen_formats(graph)
    return graph, pins


def write_dvc_file(graph: Graph) -> None:
    """Write the recipe's dvc.yaml. Refuse if the file is the user's, or if another recipe has the same name."""
    workspace = graph.recipe.workspace
    target = dvc_path(graph)
    owner = workspace.recipe_behind(target)
    if target.exists() and owner is None:
        raise UserError(f"{workspace.relative(target)} was not written by burnish. Move it, or rename the recipe.")
    for other_recipe in (owner, workspace.default_recipe()):
        if other_recipe is None or other_recipe == graph.recipe.file:
            continue
        if other_recipe.stem == graph.recipe.name and other_recipe.exists():
            raise UserError(
                f"{graph.recipe.document.name} has the same name as {workspace.relative(other_recipe)}, "
                "so they would overwrite each other's outputs. Rename one."
            )
    write_text(target, dvc_text(graph))


def check_frozen_formats(graph: Graph) -> None:
    """Raise if the chat format has changed since a frozen model was trained.

    The model would be evaluated in one format and released with the other.
    """
    root = graph.recipe.workspace.root
    templates = template_deps(graph.recipe)
    for job in graph.frozen_models():
        file = root / job.spec.folder / "manifest.json"
        if not file.exists():
            continue
        manifest = read_json(file)
        is_edited = any(manifest["inputs"].get(path) != Hasher(root)(path) for path in templates)
        if is_edited or manifest["spec"].get("chat") != job.spec.data().get("chat"):
            with graph.recipe.placing(job.spec.stage):
                raise SettingError(
                    ("frozen",),
                    "holds a model that was trained with another `system`, `chat_template` or `template_args`. "
                    "Undo that change, or let the stage run again.",
                )


def write_specs(graph: Graph) -> None:
    """Write each job's spec and the circumstances file, and delete the specs of jobs that are gone."""
    root = graph.recipe.workspace.root
    folder = root / "out" / graph.recipe.name / PLAN
    for job in graph.jobs.values():
        write_text(root / job.spec_file, job.spec.text())
    resources = {name: entry.resources.model_dump(exclude_unset=True) for name, entry in graph.recipe.entries.items()}
    circumstances: dict[str, object] = {"recipe": graph.recipe.document.name, "resources": resources}
    if side_effects := graph.side_effect_jobs():
        circumstances["side_effects"] = side_effects
    write_json(folder / _CIRCUMSTANCES, circumstances)
    digest_file = root / plan_digest_file(graph)
    write_text(digest_file, digest(circumstances, [job.spec.text() for job in graph.jobs.values()]))
    written = {folder / _CIRCUMSTANCES, digest_file, *(root / job.spec_file for job in graph.jobs.values())}
    for file in set(folder.iterdir()) - written:
        file.unlink()


def write_variant_spec(graph: Graph, job: Job, command: str) -> None:
    """Write the spec and the circumstances of one job of a variant, such as `burnish try` runs.

    `command` is the command line that runs the variant again.
    """
    root = graph.recipe.workspace.root
    write_text(root / job.spec_file, job.spec.text())
    circumstances = {
        "recipe": graph.recipe.document.name,
        "resources": {job.spec.stage: job.resources.model_dump(exclude_unset=True)},
        "command": command,
        "named_by": job.named_by,
    }
    write_json(root / job.spec.plan_folder / _CIRCUMSTANCES, circumstances)


def drop_undeclared_outputs(graph: Graph) -> None:
    """Delete the outputs in dvc.lock that their jobs no longer declare.

    An example is the adapter of a stage that no longer uses LoRA. DVC would leave it beside the new model.
    """
    root = graph.recipe.workspace.root
    declared = {path for job in graph.jobs.values() for path in job.outs}
    folders = tuple(f"{job.spec.folder}/" for job in graph.jobs.values() if not job.is_frozen)
    for entry in read_lock(dvc_path(graph)).values():
        for path in {out["path"] for out in entry["outs"]} - declared:
            if path.startswith(folders) and ".." not in Path(path).parts:
                remove(root / path)


def _read_circumstances(workspace: Workspace, spec: Spec) -> dict[str, Any]:
    return read_json(workspace.root / spec.plan_folder / _CIRCUMSTANCES)


def read_job_resources(workspace: Workspace, spec: Spec) -> tuple[str, Resources]:
    """Return the path of the job's recipe, and the job's resources."""
    circumstances = _read_circumstances(workspace, spec)
    return circumstances["recipe"], Resources.model_validate(circumstances["resources"][spec.stage])


def has_side_effects(workspace: Workspace, spec: Spec) -> bool:
    """Return whether the job releases a model or acts on a release, so that no cached result may replace it."""
    return spec.job in _read_circumstances(workspace, spec).get("side_effects", ())


def require_as_planned(workspace: Workspace, spec: Spec, hashes: Mapping[Path, str | None]) -> None:
    """Raise if an input of a variant's job has changed since the job was planned.

    Such a job is named after the hashes that its inputs had then, so its result would be kept under the wrong name.
    """
    for path, planned in _read_circumstances(workspace, spec).get("named_by", {}).items():
        if hashes[workspace.root / path] != planned:
            raise BurnishError(f"{path} has changed since this try began. Run it again.")


def command_behind(workspace: Workspace, spec: Spec) -> str:
    """Return the command line that runs this job again."""
    circumstances = _read_circumstances(workspace, spec)
    command = circumstances.get("command") or shlex.join(["burnish", "run", circumstances["recipe"]])
    return f"{command} --stage {shlex.quote(spec.stage)}"


def plan_for_dvc(workspace: Workspace, file: Path, expected_wiring: str, note: Callable[[str], None]) -> None:
    """Check the recipe and write its specs, as the first stage of a plain `dvc repro`.

    DVC has already read dvc.yaml by now. If the recipe's wiring has changed, it is too late to write a new one for
    this run, so that is an error.
    """
    graph = checked_graph(workspace, file, note)
    if wiring_digest(graph) != expected_wiring:
        name = graph.recipe.document.name
        raise UserError(
            f"The wiring of {name} (its stages, their references or their files) has changed since dvc.yaml was "
            f"written. Run `burnish plan {name}` to write it again; `burnish run` and `burnish check` do that too."
        )
    write_specs(graph)
