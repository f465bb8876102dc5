"""`burnish run`, apart from Prefect: plan, find what is stale, and hand that to a scheduler."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from burnish.errors import BurnishError, Interrupted, SettingError, UserError, suggest
from burnish.recipe.dvc_file import dvc_path
from burnish.recipe.editing import with_setting
from burnish.recipe.graph import Graph
from burnish.recipe.loading import PLAN, read_document
from burnish.recipe.workspace import Workspace
from burnish.runner.display import Display
from burnish.runner.dvc import repo
from burnish.runner.dvc.cache import DvcCache, past_objects
from burnish.runner.dvc.plan import (
    check_frozen_formats,
    checked_graph,
    drop_undeclared_outputs,
    write_dvc_file,
    write_specs,
)
from burnish.runner.dvc.recovery import exclusive_workspace, restore_outputs, set_aside_damaged_lock
from burnish.runner.dvc.remote import Remote
from burnish.runner.dvc.reuse import offer_locked_results
from burnish.runner.dvc.status import Freshness
from burnish.runner.dvc.upgrade import record_newly_tracked
from burnish.runner.job_files import JobFiles, drop_recorded_work
from burnish.runner.notifications import HookEvent, Hooks, dispatch, pending_verdicts
from burnish.runner.pipeline.scheduler import JobRunner
from burnish.runner.records.history import describe_run, publish, record_run_outputs, title_of
from burnish.runner.records.mlflow_runs import open_pipeline_run, recipe_params
from burnish.runner.release.versions import check_champions, check_registry
from burnish.tracking.journal import Outbox, new_uid
from burnish.tracking.shipping import ship_leftovers, shipping


@dataclass(frozen=True)
class RunRequest:
    stage: str | None = None
    force: bool = False
    assignments: Sequence[str] = ()
    refresh: Collection[str] = ()
    hooks: Hooks = field(default_factory=Hooks)
    uses_remote: bool = True
    waits: bool = False  # for another command in the workspace
    command: str = "burnish run"


def run_recipe(
    workspace: Workspace,
    file: Path,
    request: RunRequest,
    display: Display,
    schedule: Callable[[JobRunner], None],
) -> Graph:
    """Hooks are called once the workspace is free again, so that they can run burnish's commands."""
    news: list[HookEvent] = []
    request.hooks.verify()
    try:
        with exclusive_workspace(workspace, display.say, request.waits):
            graph = _run(workspace, file, request, display, schedule, news)
    except Exception as error:
        news += [] if isinstance(error, Interrupted) else [HookEvent("failure", f"{file.stem} failed: {error}")]
        dispatch(news, request.hooks, workspace, file.stem, display.say)
        raise
    if dispatch(news, request.hooks, workspace, file.stem, display.say):
        raise BurnishError("The run finished, but a hook failed.")
    return graph


def _run(
    workspace: Workspace,
    file: Path,
    request: RunRequest,
    display: Display,
    schedule: Callable[[JobRunner], None],
    news: list[HookEvent],
) -> Graph:
    remote = Remote(workspace, display.say, request.uses_remote)
    remote.pull_sources()
    with _edited(workspace, file, request.assignments):
        graph = checked_graph(workspace, file, display.say, request.refresh, remote)
        targets = targets_of(graph, request.stage)
        wanted = graph.upstream(targets)
        check_registry(graph, wanted)
    _write_plan(graph, wanted, remote, display)
    check_champions(graph, wanted, remote, display.say)
    forced = {name for name in targets if request.force and (request.stage or not graph.jobs[name].is_frozen)}
    runner = JobRunner(graph, _announce(graph, wanted, forced, display), forced, display, new_uid(), remote)
    runner.outcomes = {
        name: "up to date" for name in wanted if name not in runner.todo and not graph.jobs[name].is_frozen
    }
    try:
        if runner.todo:
            _run_jobs(runner, request, schedule)
        else:
            ship_leftovers(Outbox(workspace.stores), display.say)
    finally:
        news += pending_verdicts(graph)
        pinned = {md5 for objects in past_objects(graph).values() for md5 in objects}
        if not runner.stop_reason and (fault := remote.push(dvc_path(graph), pinned)):
            display.say(fault)
            news.append(HookEvent("failure", f"{file.stem}: {fault}"))
    return graph


def plan_recipe(workspace: Workspace, file: Path, note: Callable[[str], None]) -> str:
    """Get a recipe ready for plain `dvc repro`, and give the path of its dvc.yaml."""
    with exclusive_workspace(workspace, note):
        graph = checked_graph(workspace, file, note)
        write_plan_files(graph, note)
        check_champions(graph, (), Remote(workspace, note), note)
    return workspace.relative(dvc_path(graph))


@contextmanager
def _edited(workspace: Workspace, file: Path, assignments: Sequence[str]) -> Iterator[None]:
    """An edit that makes the recipe wrong is undone."""
    original, document = file.read_bytes(), read_document(workspace, file)
    for assignment in assignments:
        document = with_setting(document, assignment)
    if assignments:
        file.write_bytes(document.text.encode())
    try:
        yield
    except UserError as error:
        if not assignments:
            raise
        file.write_bytes(original)
        raise UserError(f"{error} The recipe is as it was before --set.") from error


def targets_of(graph: Graph, stage: str | None) -> list[str]:
    if stage is not None and stage not in graph.recipe.entries:
        hint = suggest(stage, graph.recipe.entries)
        raise UserError(f"--stage {stage}: {graph.recipe.document.name} has no such stage.{hint}")
    return list(graph.jobs) if stage is None else graph.jobs_of(stage)


def write_plan_files(graph: Graph, note: Callable[[str], None]) -> None:
    repo.set_up(graph.recipe.workspace.root)
    set_aside_damaged_lock(graph, note)
    write_dvc_file(graph)
    write_specs(graph)
    drop_undeclared_outputs(graph)
    _adopt_results(graph)


def _adopt_results(graph: Graph) -> None:
    record_newly_tracked(graph)
    offer_locked_results(graph)


def _write_plan(graph: Graph, wanted: list[str], remote: Remote, display: Display) -> None:
    write_plan_files(graph, display.say)
    remote.fetch(Freshness(graph).missing_hashes(wanted))
    _mark_superseded(graph, wanted, remote)
    restore_outputs(graph, graph.jobs.values(), display.say)
    check_frozen_formats(graph)  # again, since a clone had no manifests until now
    drop_recorded_work(graph.recipe.workspace)
    record_plan(graph)


def _mark_superseded(graph: Graph, wanted: list[str], remote: Remote) -> None:
    """Mark for checkout the steps of which dvc.lock names another run's result, as it does after `git pull`.

    To run them again would write this clone's result over the other's in dvc.lock, and so on in turn.
    """
    workspace, lock = graph.recipe.workspace, repo.read_lock(dvc_path(graph))
    objects = DvcCache(workspace.root)
    for job in (graph.jobs[name] for name in wanted if name in lock):
        recorded = {out["path"]: out["md5"] for out in lock[job.name]["outs"] if "md5" in out}
        if objects.hash_of(manifest := f"{job.spec.folder}/manifest.json") in (None, recorded.get(manifest)):
            continue
        # What DVC's cache lacks is an edit, or work that a kill kept DVC from recording.
        if all(objects.is_cached(md5) for md5 in map(objects.hash_of, recorded) if md5):
            remote.fetch(recorded.values())
            if all(map(objects.is_cached, recorded.values())):
                JobFiles(workspace, graph.recipe.name, job.name).mark_unfinished()


def record_plan(graph: Graph) -> None:
    """The specs are written, but DVC has to hear of it, or `dvc status` would disagree with us."""
    _adopt_results(graph)  # again, now that missing outputs are back
    if not Freshness(graph).is_plan_fresh():
        repo.run_dvc(dvc_path(graph).parent, "repro", "--single-item", "--quiet", f"dvc.yaml:{PLAN}")


def _announce(graph: Graph, wanted: list[str], forced: set[str], display: Display) -> list[str]:
    statuses = Freshness(graph).by_job()
    todo = [name for name in wanted if name in forced or statuses[name].state != "fresh"]
    for name in (name for name in todo if graph.jobs[name].is_frozen):
        why = "; ".join(statuses[name].why) or "--force names it"
        with graph.recipe.placing(graph.jobs[name].spec.stage):
            raise SettingError(("frozen",), f"holds a stage that would have to run: {why}. Remove it, and run.")
    if not todo:
        display.say(f"{graph.recipe.name}: everything is up to date.")
        return todo
    display.say(f"{graph.recipe.name}: {len(todo)} of {len(wanted)} steps to run")
    width = max(map(len, todo))
    for name in todo:
        display.say(f"  {name:<{width}}  {'; '.join(statuses[name].why or ['--force'])}")
    return todo


def _run_jobs(runner: JobRunner, request: RunRequest, schedule: Callable[[JobRunner], None]) -> None:
    graph, display, uid = runner.graph, runner.display, runner.parent_run
    recipe, run = graph.recipe, describe_run(graph, uid, request.command, request.assignments)
    run.history.save(run.record)
    with (
        shipping(Outbox(recipe.workspace.stores), display.say),
        open_pipeline_run(
            recipe.workspace, recipe.name, uid, recipe_params(recipe), request.command, title_of(run)
        ) as journal,
    ):
        journal.text(recipe.file.name, recipe.document.text)
        error = runner.run_all(schedule) or next(iter(runner.failures.values()), None)
        record_run_outputs(run, graph, runner.outcomes, error)
        publish(run, graph, journal)
        if error:
            raise error
