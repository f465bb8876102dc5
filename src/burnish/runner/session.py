"""`burnish run`, apart from Prefect: plan, find what is stale, and hand that to a scheduler."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from burnish.errors import BurnishError, Interrupted, UserError, suggest
from burnish.kinds.stage import Product
from burnish.recipe.document import Document
from burnish.recipe.dvc_file import dvc_path
from burnish.recipe.editing import with_setting
from burnish.recipe.graph import Graph
from burnish.recipe.loading import PLAN
from burnish.recipe.workspace import Workspace
from burnish.runner import repository
from burnish.runner.display import Display
from burnish.runner.hooks import Hooks
from burnish.runner.planning import checked_graph, drop_undeclared_outputs, write_dvc_file, write_specs
from burnish.runner.recording import describe_run, note_outputs, publish, title_of
from burnish.runner.recovery import alone_in, restore_outputs, set_aside_damaged_lock
from burnish.runner.remote import Remote
from burnish.runner.runs import open_pipeline_run, recipe_params
from burnish.runner.status import Freshness
from burnish.runner.step_files import drop_recorded_work
from burnish.runner.steps import StepRunner
from burnish.tracking.history import Run
from burnish.tracking.journal import Outbox, new_uid
from burnish.tracking.shipping import ship_leftovers, shipping

# Events for the hooks, each with its facts.
News = list[tuple[str, dict[str, Any]]]


@dataclass(frozen=True)
class Request:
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
    request: Request,
    display: Display,
    schedule: Callable[[StepRunner], None],
) -> Graph:
    """Hooks are called once the workspace is free again, so that they can run burnish's commands."""
    news: News = []
    request.hooks.verify()
    try:
        with alone_in(workspace, display.say, request.waits):
            graph = _run(workspace, file, request, display, schedule, news)
    except Exception as error:
        news += [] if isinstance(error, Interrupted) else [("failure", {"text": f"{file.stem} failed: {error}"})]
        _tell(news, request.hooks, workspace, file.stem, display)
        raise
    if _tell(news, request.hooks, workspace, file.stem, display):
        raise BurnishError("The run finished, but a hook failed.")
    return graph


def _run(
    workspace: Workspace,
    file: Path,
    request: Request,
    display: Display,
    schedule: Callable[[StepRunner], None],
    news: News,
) -> Graph:
    remote = Remote(workspace, display.say, request.uses_remote)
    remote.pull_sources()
    with _edited(workspace, file, request.assignments):
        graph = checked_graph(workspace, file, display.say, request.refresh)
        targets = targets_of(graph, request.stage)
    _write_plan(graph, wanted := graph.upstream(targets), remote, display)
    forced = set(targets) if request.force else set()
    runner = StepRunner(graph, _announce(graph, wanted, forced, display), forced, display, new_uid(), remote)
    try:
        if runner.todo:
            _run_steps(runner, request, schedule, news)
        else:
            ship_leftovers(Outbox(workspace.stores), display.say)
    finally:
        if not runner.stop_reason and (fault := remote.push(dvc_path(graph))):
            display.say(fault)
            news.append(("failure", {"text": f"{file.stem}: {fault}"}))
    return graph


def _tell(news: News, hooks: Hooks, workspace: Workspace, recipe: str, display: Display) -> bool:
    """Whether a hook failed. That is news too."""
    has_failed = False
    for event, facts in news:
        for fault in hooks.call(event, {"recipe": recipe, **facts}, workspace.root, display.say):
            display.say(fault)
            has_failed = True
            if event != "failure":
                news.append(("failure", {"text": f"{recipe}: {fault}"}))
    return has_failed


def plan_recipe(workspace: Workspace, file: Path, note: Callable[[str], None]) -> str:
    """Get a recipe ready for plain `dvc repro`, and give the path of its dvc.yaml."""
    with alone_in(workspace, note):
        graph = checked_graph(workspace, file, note)
        _write_files(graph, note)
    return workspace.relative(dvc_path(graph))


@contextmanager
def _edited(workspace: Workspace, file: Path, assignments: Sequence[str]) -> Iterator[None]:
    """An edit that makes the recipe wrong is undone."""
    original, document = file.read_bytes(), Document.read(file, workspace.relative(file))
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
    return list(graph.steps) if stage is None else graph.steps_of(stage)


def _write_files(graph: Graph, note: Callable[[str], None]) -> None:
    repository.set_up(graph.recipe.workspace.root)
    set_aside_damaged_lock(graph, note)
    write_dvc_file(graph)
    write_specs(graph)
    drop_undeclared_outputs(graph)


def _write_plan(graph: Graph, wanted: list[str], remote: Remote, display: Display) -> None:
    _write_files(graph, display.say)
    freshness = Freshness(graph)
    lacking = [name for name in wanted if freshness.missing_outputs(graph.steps[name])]
    remote.fetch(out["md5"] for name in lacking for out in freshness.lock[name]["outs"] if "md5" in out)
    restore_outputs(graph, graph.steps.values(), display.say)
    drop_recorded_work(graph.recipe.workspace)
    # The specs are written, but DVC has to hear of it, or `dvc status` would disagree with us.
    if not Freshness(graph).is_plan_fresh():
        repository.run_dvc(dvc_path(graph).parent, "repro", "--single-item", "--quiet", f"dvc.yaml:{PLAN}")


def _announce(graph: Graph, wanted: list[str], forced: set[str], display: Display) -> list[str]:
    statuses = Freshness(graph).by_step()
    todo = [name for name in wanted if name in forced or statuses[name].state != "fresh"]
    if not todo:
        display.say(f"{graph.recipe.name}: everything is up to date.")
        return todo
    display.say(f"{graph.recipe.name}: {len(todo)} of {len(wanted)} steps to run")
    width = max(map(len, todo))
    for name in todo:
        display.say(f"  {name:<{width}}  {'; '.join(statuses[name].why or ['--force'])}")
    return todo


def _run_steps(runner: StepRunner, request: Request, schedule: Callable[[StepRunner], None], news: News) -> None:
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
        note_outputs(run, graph, runner.outcomes, error)
        news += _verdicts(run)
        publish(run, graph, journal)
        if error:
            raise error


def _verdicts(run: Run) -> Iterator[tuple[str, dict[str, Any]]]:
    for stage in (stage for stage in run.stages("release") if run.record.steps[stage].outcome == "ran"):
        receipt = run.read(stage, Product.release.output)
        if event := {"promoted": "promotion", "refused": "refusal"}.get(receipt.get("outcome")):
            facts = {name: receipt[name] for name in ("name", "version", "candidate")}
            yield event, {"text": f"{run.record.recipe}: {receipt['summary']}", "run": run.record.number, **facts}
