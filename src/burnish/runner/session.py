"""`burnish run`, apart from Prefect: plan, find what is stale, and hand that to a scheduler."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from burnish.errors import Interrupted, UserError, suggest
from burnish.kinds.stage import Product
from burnish.recipe.document import Document
from burnish.recipe.dvc_file import dvc_path
from burnish.recipe.editing import with_setting
from burnish.recipe.graph import Graph
from burnish.recipe.loading import PLAN
from burnish.recipe.workspace import Workspace
from burnish.runner import repository
from burnish.runner.display import Display
from burnish.runner.planning import checked_graph, drop_undeclared_outputs, write_dvc_file, write_specs
from burnish.runner.process import on_stop_signals
from burnish.runner.reaper import reaping
from burnish.runner.recovery import alone_in, restore_outputs, set_aside_damaged_lock
from burnish.runner.runs import open_pipeline_run
from burnish.runner.status import Freshness
from burnish.runner.step_files import drop_recorded_work
from burnish.runner.steps import StepRunner
from burnish.storage import read_json
from burnish.tracking.journal import Journal, Outbox, new_uid
from burnish.tracking.shipping import ship_leftovers, shipping


@dataclass(frozen=True)
class Request:
    stage: str | None = None
    force: bool = False
    assignments: Sequence[str] = ()
    refresh: Collection[str] = ()


def run_recipe(
    workspace: Workspace,
    file: Path,
    request: Request,
    display: Display,
    schedule: Callable[[StepRunner], None],
) -> Graph:
    with alone_in(workspace, display.say):
        with _edited(workspace, file, request.assignments):
            graph = checked_graph(workspace, file, display.say, request.refresh)
            targets = _targets(graph, request.stage)
        _write_plan(graph, display)
        forced = set(targets) if request.force else set()
        todo = _announce(graph, graph.upstream(targets), forced, display)
        if todo:
            _run_steps(graph, todo, forced, display, schedule)
        else:
            ship_leftovers(Outbox(workspace.stores), display.say)
    return graph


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


def _targets(graph: Graph, stage: str | None) -> list[str]:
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


def _write_plan(graph: Graph, display: Display) -> None:
    _write_files(graph, display.say)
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


def _run_steps(
    graph: Graph, todo: list[str], forced: set[str], display: Display, schedule: Callable[[StepRunner], None]
) -> None:
    recipe, uid = graph.recipe, new_uid()
    runner = StepRunner(graph, todo, forced, display, uid)
    with (
        shipping(Outbox(recipe.workspace.stores), display.say),
        open_pipeline_run(recipe.workspace, recipe.name, uid, recipe.document.data, "burnish run") as journal,
        reaping(),
        display.live(),
    ):
        journal.write("text", name=recipe.file.name, text=recipe.document.text)
        on_stop_signals(runner.stop)
        schedule(runner)
        if runner.stop_reason:
            raise Interrupted(f"{runner.stop_reason} Run again to go on from where it stopped.")
        for failure in runner.failures.values():
            raise failure
        _record_evaluations(graph, journal)


def _record_evaluations(graph: Graph, journal: Journal) -> None:
    """On the parent run too, which is what people compare."""
    current = Freshness(graph).current()
    for name, entry in graph.recipe.entries.items():
        if entry.stage.product() is Product.evaluation and name in current:
            journal.metrics(
                {name: read_json(graph.recipe.workspace.root / graph.steps[name].spec.folder / "metrics.json")}
            )
