"""From a recipe's file to a checked graph, and from that to the files that DVC runs."""

import shlex
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from burnish.core.settings import Resources
from burnish.errors import BurnishError, SettingError, UserError
from burnish.recipe.dvc_file import dvc_path, dvc_text, wiring_digest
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
from burnish.system.storage import read_json, write_json, write_text

# What a stage needs to know that is no part of its identity. No step can have this name.
_CIRCUMSTANCES = ".circumstances.json"


def read_graph(workspace: Workspace, file: Path) -> Graph:
    """Quick, offline and without writing."""
    recipe = load_recipe(workspace, file)
    return build_graph(recipe, read_pins(recipe))


def checked_graph(
    workspace: Workspace,
    file: Path,
    note: Callable[[str], None],
    refresh: Collection[str] = (),
    remote: Remote | None = None,
) -> Graph:
    graph, _ = pinned_graph(load_recipe(workspace, file), note, refresh)
    verify_stages(graph, note)
    fetch_past_runs(graph, remote or Remote(workspace, note))
    return graph


def pinned_graph(recipe: Recipe, note: Callable[[str], None], refresh: Collection[str] = ()) -> tuple[Graph, Pins]:
    pins = pin(recipe, build_graph(recipe, read_pins(recipe)).hub_references, refresh, note)
    check_frozen_formats(graph := build_graph(recipe, pins))
    return graph, pins


def write_dvc_file(graph: Graph) -> None:
    workspace, target = graph.recipe.workspace, dvc_path(graph)
    other = workspace.recipe_behind(target)
    if target.exists() and other is None:
        raise UserError(f"{workspace.relative(target)} was not written by burnish. Move it, or rename the recipe.")
    for namesake in (other, workspace.default_recipe()):
        if namesake and namesake != graph.recipe.file and namesake.stem == graph.recipe.name and namesake.exists():
            raise UserError(
                f"{graph.recipe.document.name} has the same name as {workspace.relative(namesake)}, "
                "so they would overwrite each other's outputs. Rename one."
            )
    write_text(target, dvc_text(graph))


def check_frozen_formats(graph: Graph) -> None:
    """Refuse a new chat format while a model is frozen. It would be measured in one and released with the other."""
    root, templates = graph.recipe.workspace.root, template_deps(graph.recipe)
    for job in graph.frozen_models():
        if not (file := root / job.spec.folder / "manifest.json").exists():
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
    root = graph.recipe.workspace.root
    folder = root / "out" / graph.recipe.name / PLAN
    for job in graph.jobs.values():
        write_text(root / job.spec_file, job.spec.text())
    resources = {name: entry.resources.model_dump(exclude_unset=True) for name, entry in graph.recipe.entries.items()}
    circumstances: dict[str, object] = {"recipe": graph.recipe.document.name, "resources": resources}
    if side_effects := graph.side_effect_jobs():
        circumstances["side_effects"] = side_effects
    write_json(folder / _CIRCUMSTANCES, circumstances)
    for file in set(folder.iterdir()) - {
        folder / _CIRCUMSTANCES,
        *(root / job.spec_file for job in graph.jobs.values()),
    }:
        file.unlink()


def write_variant_spec(graph: Graph, job: Job, command: str) -> None:
    root, resources = graph.recipe.workspace.root, {job.spec.stage: job.resources.model_dump(exclude_unset=True)}
    write_text(root / job.spec_file, job.spec.text())
    circumstances: dict[str, object] = {
        "recipe": graph.recipe.document.name,
        "resources": resources,
        "command": command,
    }
    circumstances["named_by"] = job.named_by
    write_json(root / job.spec.plan_folder / _CIRCUMSTANCES, circumstances)


def drop_undeclared_outputs(graph: Graph) -> None:
    """Such as the adapter of a stage that no longer uses LoRA. DVC would leave it beside the new model."""
    root = graph.recipe.workspace.root
    declared = {path for job in graph.jobs.values() for path in job.outs}
    folders = tuple(f"{job.spec.folder}/" for job in graph.jobs.values() if not job.is_frozen)
    for entry in read_lock(dvc_path(graph)).values():
        for path in {out["path"] for out in entry["outs"]} - declared:
            if path.startswith(folders) and ".." not in Path(path).parts:
                remove(root / path)


def read_job_resources(workspace: Workspace, spec: Spec) -> tuple[str, Resources]:
    """The recipe's file and the stage's resources."""
    written = read_json(workspace.root / spec.plan_folder / _CIRCUMSTANCES)
    return written["recipe"], Resources.model_validate(written["resources"][spec.stage])


def has_side_effects(workspace: Workspace, spec: Spec) -> bool:
    return spec.job in read_json(workspace.root / spec.plan_folder / _CIRCUMSTANCES).get("side_effects", ())


def require_as_planned(workspace: Workspace, spec: Spec, hashes: Mapping[Path, str | None]) -> None:
    """A try's result is kept under the hashes that its inputs had when it was planned."""
    for path, planned in read_json(workspace.root / spec.plan_folder / _CIRCUMSTANCES).get("named_by", {}).items():
        if hashes[workspace.root / path] != planned:
            raise BurnishError(f"{path} has changed since this try began. Run it again.")


def command_behind(workspace: Workspace, spec: Spec) -> str:
    """The one that runs this step again."""
    written = read_json(workspace.root / spec.plan_folder / _CIRCUMSTANCES)
    command = written.get("command") or shlex.join(["burnish", "run", written["recipe"]])
    return f"{command} --stage {shlex.quote(spec.stage)}"


def plan_for_dvc(workspace: Workspace, file: Path, expected_wiring: str, note: Callable[[str], None]) -> None:
    """DVC's first stage. DVC has read its graph already, so a new one is of no use to this run."""
    graph = checked_graph(workspace, file, note)
    if wiring_digest(graph) != expected_wiring:
        name = graph.recipe.document.name
        raise UserError(
            f"The wiring of {name} (its stages, their references or their files) has changed since dvc.yaml was "
            f"written. Run `burnish plan {name}` to write it again; `burnish run` and `burnish check` do that too."
        )
    write_specs(graph)
