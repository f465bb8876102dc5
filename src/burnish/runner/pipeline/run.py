"""`burnish run`: plan a recipe, find its stale jobs, and hand them to a scheduler.

The scheduler is passed in, so that this package need not import Prefect. `burnish.flows.pipeline` has the real one.
"""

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
from burnish.runner.dvc.summary import record_summary
from burnish.runner.dvc.upgrade import record_newly_tracked
from burnish.runner.job_files import JobFiles, drop_recorded_work
from burnish.runner.notifications import HookEvent, Hooks, dispatch, failure_event, pending_verdicts
from burnish.runner.pipeline.scheduler import JobRunner
from burnish.runner.records.history import describe_run, publish, record_run_outputs, title_of
from burnish.runner.records.mlflow_runs import open_pipeline_run, recipe_params, run_params
from burnish.runner.release.versions import check_champions, check_registry
from burnish.tracking.journal import Outbox, new_uid
from burnish.tracking.shipping import ship_leftovers, shipping


@dataclass(frozen=True)
class RunRequest:
    """The options of `burnish run`."""

    stage: str | None = None
    force: bool = False
    assignments: Sequence[str] = ()  # KEY=VALUE, from --set
    refresh: Collection[str] = ()
    hooks: Hooks = field(default_factory=Hooks)
    uses_remote: bool = True
    waits: bool = False  # whether to wait while another command holds the workspace, instead of failing
    command: str = "burnish run"  # as the history records it
    announce: Callable[[HookEvent], None] = lambda _: None  # gets every event, as the hooks do
    after_failure: Callable[[Graph], None] = lambda _: None  # is called before a failed job's error is raised


def run_recipe(
    workspace: Workspace,
    file: Path,
    request: RunRequest,
    display: Display,
    schedule: Callable[[JobRunner], None],
) -> Graph:
    """Run a recipe's stale jobs, call the hooks, and return the recipe's graph.

    The hooks are called once the workspace is unlocked again, so that they can run burnish's commands.
    """
    events: list[HookEvent] = []
    request.hooks.verify()
    try:
        with exclusive_workspace(workspace, display.say, request.waits):
            graph = _run(workspace, file, request, display, schedule, events)
    except Exception as error:
        if not isinstance(error, Interrupted):
            events.append(failure_event(file.stem, error))
        dispatch(events, request.hooks, workspace, file.stem, display.say, request.announce)
        raise
    has_hook_failed = dispatch(events, request.hooks, workspace, file.stem, display.say, request.announce)
    if has_hook_failed:
        raise BurnishError("The run finished, but a hook failed.")
    return graph


def _run(
    workspace: Workspace,
    file: Path,
    request: RunRequest,
    display: Display,
    schedule: Callable[[JobRunner], None],
    events: list[HookEvent],
) -> Graph:
    """Plan, run and push, in a workspace that is locked. What the hooks should be called for is added to `events`."""
    remote = Remote(workspace, display.say, request.uses_remote)
    remote.pull_sources()
    with _edited(workspace, file, request.assignments):
        graph = checked_graph(workspace, file, display.say, request.refresh, remote)
        targets = targets_of(graph, request.stage)
        wanted = graph.upstream(targets)
        check_registry(graph, wanted)
    _write_plan(graph, wanted, remote, display)
    check_champions(graph, wanted, remote, display.say)
    forced = set()
    if request.force:
        # A bare --force passes over frozen stages. To name one with --stage is an error, raised in `_jobs_to_run`.
        forced = {name for name in targets if request.stage or not graph.jobs[name].is_frozen}
    todo = _jobs_to_run(graph, wanted, forced, display)
    runner = JobRunner(graph, list(todo), forced, display, new_uid(), remote)
    runner.reasons = todo
    runner.outcomes = {name: "up to date" for name in wanted if name not in todo and not graph.jobs[name].is_frozen}
    try:
        if todo:
            _run_jobs(runner, request, schedule)
        else:
            ship_leftovers(Outbox(workspace.stores), display.say)
    finally:
        events += pending_verdicts(graph)
        pinned = {md5 for objects in past_objects(graph).values() for md5 in objects}
        fault = None if runner.stop_reason else remote.push(dvc_path(graph), pinned)
        if fault:
            display.say(fault)
            events.append(HookEvent("failure", f"{file.stem}: {fault}"))
    return graph


def plan_recipe(workspace: Workspace, file: Path, note: Callable[[str], None]) -> str:
    """Get a recipe ready for plain `dvc repro`, and return the path of its dvc.yaml."""
    with exclusive_workspace(workspace, note):
        graph = checked_graph(workspace, file, note)
        write_plan_files(graph, note)
        check_champions(graph, (), Remote(workspace, note), note)
    return workspace.relative(dvc_path(graph))


@contextmanager
def _edited(workspace: Workspace, file: Path, assignments: Sequence[str]) -> Iterator[None]:
    """Write the --set assignments into the recipe's file, and undo them if the block finds the recipe wrong."""
    original = file.read_bytes()
    document = read_document(workspace, file)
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
    """Return the jobs of the stage that --stage names, or every job if it is None."""
    if stage is not None and stage not in graph.recipe.entries:
        hint = suggest(stage, graph.recipe.entries)
        raise UserError(f"--stage {stage}: {graph.recipe.document.name} has no such stage.{hint}")
    return list(graph.jobs) if stage is None else graph.jobs_of(stage)


def write_plan_files(graph: Graph, note: Callable[[str], None]) -> None:
    """Write dvc.yaml and the jobs' specs, and bring DVC's records in line with them."""
    repo.set_up(graph.recipe.workspace.root)
    set_aside_damaged_lock(graph, note)
    write_dvc_file(graph)
    write_specs(graph)
    drop_undeclared_outputs(graph)
    _adopt_results(graph)


def _adopt_results(graph: Graph) -> None:
    """Make the results from before an upgrade, or from another clone, count as this workspace's own."""
    record_newly_tracked(graph)
    offer_locked_results(graph)


def _write_plan(graph: Graph, wanted: list[str], remote: Remote, display: Display) -> None:
    """Write the plan, and bring back the outputs that are missing or superseded."""
    write_plan_files(graph, display.say)
    remote.fetch(Freshness(graph).missing_hashes(wanted))
    superseded = _mark_superseded(graph, wanted, remote)
    restore_outputs(graph, graph.jobs.values(), display.say, remote.pulled, superseded)
    check_frozen_formats(graph)  # again, since a clone had no manifests until now
    drop_recorded_work(graph.recipe.workspace)
    record_plan(graph)


def _mark_superseded(graph: Graph, wanted: list[str], remote: Remote) -> list[str]:
    """Mark for checkout, and return, the jobs whose result on disk is not the one in dvc.lock, as after `git pull`.

    Running the job again would overwrite the other clone's result in dvc.lock, and that clone would then do the same.
    """
    workspace = graph.recipe.workspace
    lock = repo.read_lock(dvc_path(graph))
    cache = DvcCache(workspace.root)
    superseded = []
    for name in wanted:
        if name not in lock:
            continue
        recorded = {out["path"]: out["md5"] for out in lock[name]["outs"] if "md5" in out}
        manifest = f"{graph.jobs[name].spec.folder}/manifest.json"
        if cache.hash_of(manifest) in (None, recorded.get(manifest)):
            continue
        # An output that DVC's cache lacks is an edit, or work that a kill kept DVC from recording. It must not be lost.
        hashes_on_disk = (cache.hash_of(path) for path in recorded)
        if not all(cache.is_cached(md5) for md5 in hashes_on_disk if md5):
            continue
        remote.fetch(recorded.values())
        if all(cache.is_cached(md5) for md5 in recorded.values()):
            JobFiles(workspace, graph.recipe.name, name).mark_unfinished()
            superseded.append(name)
    return superseded


def record_plan(graph: Graph) -> None:
    """Record the specs that were just written in dvc.lock, so that `dvc status` agrees with `burnish status`."""
    _adopt_results(graph)  # again, now that missing outputs are back
    if not Freshness(graph).is_plan_fresh():
        repo.run_dvc(dvc_path(graph).parent, "repro", "--single-item", "--quiet", f"dvc.yaml:{PLAN}")
    record_summary(graph)


def _jobs_to_run(graph: Graph, wanted: list[str], forced: set[str], display: Display) -> dict[str, str]:
    """Return the wanted jobs that are stale or forced, each with the reason that it must run, and print them."""
    statuses = Freshness(graph).by_job()
    todo = {
        name: "; ".join(statuses[name].why or ["--force"])
        for name in wanted
        if name in forced or statuses[name].state != "fresh"
    }
    frozen = [graph.jobs[name] for name in todo if graph.jobs[name].is_frozen]
    if frozen:
        why = "; ".join(statuses[frozen[0].name].why) or "--force names it"
        with graph.recipe.placing(frozen[0].spec.stage):
            raise SettingError(("frozen",), f"is set, but the stage has to run: {why}. Remove `frozen`, and run again.")
    if not todo:
        display.say(f"{graph.recipe.name}: everything is up to date.")
        return todo
    display.say(f"{graph.recipe.name}: {len(todo)} of {len(wanted)} jobs to run")
    width = max(map(len, todo))
    for name, why in todo.items():
        display.say(f"  {name:<{width}}  {why}")
    return todo


def _run_jobs(runner: JobRunner, request: RunRequest, schedule: Callable[[JobRunner], None]) -> None:
    """Run the jobs as one run of the history and of MLflow, and write its report even if a job fails."""
    graph = runner.graph
    recipe = graph.recipe
    uid = runner.parent_run
    run = describe_run(graph, uid, request.command, request.assignments)
    run.history.save(run.record)
    runner.title = title_of(run)
    runner.runs = [(run, graph)]
    with (
        shipping(Outbox(recipe.workspace.stores), runner.display.say),
        open_pipeline_run(
            recipe.workspace, recipe.name, uid, recipe_params(recipe) | run_params(run), request.command, title_of(run)
        ) as journal,
    ):
        journal.text(recipe.file.name, recipe.document.text)
        error = runner.run_all(schedule) or runner.first_failure()
        record_run_outputs(run, graph, runner.outcomes, error)
        publish(run, graph, journal)
        if error:
            if not isinstance(error, Interrupted):
                request.after_failure(graph)
            raise error
        record_summary(graph)
