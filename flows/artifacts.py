"""Show a run in Prefect's UI: its logs, each task's progress and link to MLflow, and the flow's results."""

import logging
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from uuid import UUID

import httpx
from prefect import get_run_logger
from prefect.artifacts import create_markdown_artifact, create_table_artifact
from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.context import TaskRunContext

from burnish.runner.display import Display
from burnish.runner.pipeline.scheduler import JobRunner
from burnish.runner.records.history import record_run_outputs, title_of
from burnish.system import markdown
from burnish.system.secrets import redact
from burnish.system.storage import read_json
from burnish.system.strings import storable
from burnish.tracking.links import run_link, runs_link
from burnish.views.summary import description, results


@contextmanager
def logging_to_prefect(display: Display) -> Iterator[None]:
    """Copy the display's lines to the log of the task that prints them, or else to the current flow's."""
    flow_logger = get_run_logger()

    def log(line: str, style: str) -> None:
        logger = get_run_logger() if TaskRunContext.get() else flow_logger
        logger.log(logging.ERROR if style == "red" else logging.INFO, "%s", storable(line))

    before, display.copy_to = display.copy_to, log
    try:
        yield
    finally:
        display.copy_to = before


@contextmanager
def quiet_console() -> Iterator[None]:
    """Keep Prefect's logs off the terminal, where the display has printed the same. They still reach its API."""
    loggers = [logging.root, *(logging.getLogger(name) for name in list(logging.root.manager.loggerDict))]
    levels = {handler: handler.level for logger in loggers for handler in logger.handlers if handler.name == "console"}
    for handler in levels:
        handler.setLevel(logging.CRITICAL + 1)
    try:
        yield
    finally:
        for handler, level in levels.items():
            handler.setLevel(level)


@contextmanager
def surviving_outage(display: Display, what: str) -> Iterator[None]:
    """Report an error of Prefect's API and go on. A page that is out of date is no reason to stop training."""
    try:
        yield
    except httpx.HTTPError as error:
        display.say(f"Prefect did not get {what} ({type(error).__name__}).")


@dataclass
class _Shown:
    """The progress bar and link already sent to Prefect for one task, so that only changes are sent again."""

    run_ids: dict[str, UUID]  # of the task run and its flow run
    bar: UUID | None = None
    progress: tuple[float, str] | None = None
    has_link: bool = False


class TaskArtifacts:
    """The progress bar and the link to MLflow of each running task."""

    def __init__(self, runner: JobRunner) -> None:
        self.runner = runner
        self._running: dict[str, _Shown] = {}
        self._retrying: dict[str, _Shown] = {}
        self._lock = threading.Lock()

    def start(self, name: str) -> None:
        """Begin to show the job `name` on the current task's page. A retry goes on with the same artifacts."""
        task_run = TaskRunContext.get().task_run
        new = _Shown({"task_run_id": task_run.id, "flow_run_id": task_run.flow_run_id})
        with self._lock:
            self._running[name] = self._retrying.pop(name, new)

    def is_idle(self) -> bool:
        """Return whether no task is running."""
        return not self._running

    def refresh(self) -> None:
        """Bring the running tasks' pages up to date."""
        with self._lock:
            for name, shown in self._running.items():
                self._update(name, shown, self.runner.display.progress_of(self.runner.labels[name]))

    def finish(self, name: str, outcome: str | None) -> None:
        """Fill a task's bar and write `outcome` beside it. None means that the job failed, so its bar stays."""
        runner = self.runner
        if outcome and name not in runner.mlflow_runs:
            manifest = read_json(
                runner.graph.recipe.workspace.root / runner.graph.jobs[name].spec.folder / "manifest.json"
            )
            if manifest["mlflow_run_id"]:
                runner.mlflow_runs[name] = manifest["mlflow_run_id"]
        with self._lock:
            shown = self._retrying[name] = self._running.pop(name)
        with surviving_outage(runner.display, f"the artifacts of {runner.labels[name]}"):
            self._update(name, shown, (100.0, outcome) if outcome else None)

    def _update(self, name: str, shown: _Shown, progress: tuple[float, str] | None) -> None:
        label = markdown.escape(self.runner.labels[name])
        run_id = self.runner.mlflow_runs.get(name)
        with get_client(sync_client=True) as client:
            if progress and progress != shown.progress:
                fields: dict[str, Any] = {
                    "data": progress[0],
                    "description": f"{label}: {markdown.escape(progress[1])}",
                }
                if shown.bar:
                    client.update_artifact(shown.bar, ArtifactUpdate(**fields))
                else:
                    shown.bar = client.create_artifact(ArtifactCreate(type="progress", **fields, **shown.run_ids)).id
                shown.progress = progress
            if run_id and not shown.has_link:
                link = f"[{label} in MLflow]({run_link(self.runner.graph.recipe.workspace.stores, run_id)})"
                client.create_artifact(ArtifactCreate(type="markdown", data=link, description=link, **shown.run_ids))
                shown.has_link = True


def show_results(runner: JobRunner) -> None:
    """Give the current flow run a table of the results, and a page with the gate's verdict and the diagnosis."""
    recipe = runner.graph.recipe
    rows, sections = [], []
    for run, graph in runner.runs:
        record_run_outputs(run, graph, runner.outcomes)
        trial = {"trial": run.record.changed} if len(runner.runs) > 1 else {}
        for title, header, cells in results(run):
            rows += [trial | {"evaluation": title} | dict(zip(header, row, strict=True)) for row in cells]
        sections += [f"### {markdown.escape(title_of(run))}", description(run)]
    if not sections:
        return
    sections.append(f"[Compare the runs in MLflow]({runs_link(recipe.workspace.stores, recipe.name)})")
    # Under a key, Prefect lists an artifact's versions from run to run. It allows only these characters.
    key = re.sub(r"[^a-z0-9]+", "-", f"{recipe.name} {'try' if runner.is_experiment else ''}".lower()).strip("-")
    with surviving_outage(runner.display, "the results"):
        create_markdown_artifact(redact("\n\n".join(sections)), f"{key}-verdict", "The verdict, and what changed")
        if rows:
            create_table_artifact(rows, f"{key}-results", "Means with 95% intervals")
