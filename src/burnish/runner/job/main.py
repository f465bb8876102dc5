"""`burnish stage SPEC`: the command that DVC runs for each job.

Under `burnish run` it reports to the flow through events. Under plain `dvc repro` there is no flow, so it shows its
own progress and records the run itself.
"""

import os
import time
import traceback
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import IO, Any

from burnish.core.watch import Watch
from burnish.errors import BurnishError, SettingError, UserError
from burnish.recipe.graph import Graph
from burnish.recipe.loading import read_document
from burnish.recipe.spec import Spec
from burnish.recipe.workspace import Workspace
from burnish.runner.display import Display, duration
from burnish.runner.dvc.plan import command_behind, read_graph, read_job_resources, require_as_planned
from burnish.runner.dvc.repo import Hasher
from burnish.runner.dvc.shared_weights import require_intact_cache, share_weights
from burnish.runner.job.execute import Execution
from burnish.runner.job_files import JobFiles
from burnish.runner.processes import lifecycle
from burnish.runner.processes.events import FORCED, JOB_LABEL, PARENT_RUN, RUN_TITLE, EventWriter, Listener
from burnish.runner.processes.reaper import reaping
from burnish.runner.records.history import describe_run, publish, record_run_outputs, title_of
from burnish.runner.records.mlflow_runs import open_pipeline_run, recipe_params, run_params
from burnish.system.secrets import redact
from burnish.system.storage import digest, try_lock
from burnish.tracking.history import History, Run
from burnish.tracking.journal import Outbox
from burnish.tracking.shipping import shipping
from burnish.views.diagnosis import Finding, diagnose


def run_stage(workspace: Workspace, spec_file: Path) -> int:
    """Run the job whose spec is in `spec_file`, and return the exit status for the process."""
    spec = Spec.read(spec_file)
    files = JobFiles(workspace, spec.recipe, spec.name)
    with try_lock(files.lock) as is_ours:
        if not is_ours:
            raise BurnishError(f"{spec.job} is running already. Wait for it, then run again.")
        with lifecycle.logging_to(files.log) as stdout:
            if PARENT_RUN in os.environ:
                return _under_flow(files, spec, spec_file, stdout)
            return _under_plain_dvc(files, spec, spec_file, stdout)


def _under_flow(files: JobFiles, spec: Spec, spec_file: Path, stdout: IO[str]) -> int:
    events = EventWriter(stdout)
    events.send("started")
    try:
        summary, _ = _execute(
            files,
            spec,
            spec_file,
            events,
            os.environ.pop(PARENT_RUN),
            title=os.environ.pop(RUN_TITLE, ""),
            label=os.environ.pop(JOB_LABEL, ""),
            send=events.send,
        )
        files.mark_succeeded()
        events.send("finished", summary=summary)
    except BurnishError as error:
        message = redact(str(error))
        events.send("failed", message=message, status=error.exit_status, is_worth_retrying=error.is_worth_retrying)
        return error.exit_status
    return 0


def _under_plain_dvc(files: JobFiles, spec: Spec, spec_file: Path, stdout: IO[str]) -> int:
    display = Display(stdout)
    started = time.monotonic()
    # All jobs of one `dvc repro` derive the same uid from its process, and so share one parent run in MLflow.
    dvc = lifecycle.starting_dvc()
    uid = digest(dvc.pid, dvc.create_time(), str(files.workspace.root))[:32]
    findings: list[Finding] = []  # those that this job has brought to light
    try:
        with ExitStack() as stack:
            stack.enter_context(shipping(Outbox(files.workspace.stores), display.say))
            graph, run = _pipeline_of(files.workspace, spec, uid, display)
            params = recipe_params(graph.recipe) | run_params(run) if graph and run else {}
            title = title_of(run) if run else ""
            journal = stack.enter_context(
                open_pipeline_run(files.workspace, spec.recipe, uid, params, "dvc repro", title)
            )
            stack.enter_context(display.live())
            _, resources = read_job_resources(files.workspace, spec)
            if resources.retries or resources.timeout_minutes:
                display.note(spec.job, "Prefect does the retries and timeouts, so plain DVC has none.")
            summary, watch = _execute(files, spec, spec_file, display, uid, title=title)
            if graph and run:
                earlier = {name: "ran" for name, job in run.record.jobs.items() if job.outcome == "ran"}
                told = diagnose(run) if earlier else []
                record_run_outputs(run, graph, earlier | {spec.job: "ran"})
                publish(run, graph, journal)
                findings = [finding for finding in diagnose(run) if finding not in told]
        # Waiting for MLflow can take a while. DVC hashes the inputs only after we exit, so check them once more.
        watch.check_inputs()
        files.mark_succeeded()
    except BurnishError as error:
        display.ended(spec.job, str(error), "red")
        return error.exit_status
    display.ended(spec.job, f"done in {duration(time.monotonic() - started)}. {summary}".strip(), "green")
    for finding in findings:
        display.note(finding.stage, str(finding))
    return 0


def _pipeline_of(workspace: Workspace, spec: Spec, uid: str, display: Display) -> tuple[Graph | None, Run | None]:
    """Return the graph, and the entry in the history that all jobs of one `dvc repro` share.

    The first job creates the entry. Both are None if the recipe cannot be read, or has been edited since then.
    """
    try:
        graph = read_graph(workspace, workspace.root / read_job_resources(workspace, spec)[0])
    except (UserError, OSError) as error:
        display.note(spec.job, f"This run gets no report, since its recipe cannot be read now: {error}")
        return None, None
    history = History(workspace.stores)
    for run in map(history.run, history.numbers()[-10:]):
        if run.record.uid == uid and run.record.recipe == spec.recipe:
            return (graph, run) if run.record.text == graph.recipe.document.text else (None, None)
    run = describe_run(graph, uid, "dvc repro")
    history.save(run.record)
    return graph, run


def _execute(
    files: JobFiles, spec: Spec, spec_file: Path, listener: Listener, parent_run: str, **options: Any
) -> tuple[str, Watch]:
    """Run the job, and return its summary and the watch on its inputs. `options` are those of `Execution`.

    Every error comes out as a `BurnishError` that the user can act on.
    """
    workspace = files.workspace
    recipe_file, resources = read_job_resources(workspace, spec)
    command = command_behind(workspace, spec)
    is_forced = os.environ.pop(FORCED, None) is not None
    try:
        files.mark_unfinished()
        # The copies that `dvc exp run --temp` makes use the real workspace's cache.
        require_intact_cache(workspace.stores.parent)
        share_weights(workspace, partial(listener.note, spec.name), spec.deps)
        watch = Watch([spec_file.absolute(), *(workspace.root / path for path in spec.deps)], Hasher(workspace.root))
        require_as_planned(workspace, spec, watch.hashes)
        spec.activate_plugins(workspace.root)
        lifecycle.on_stop_signals(watch.stop)
        lifecycle.end_with_starters()
        execution = Execution(workspace, spec, resources, watch, listener, parent_run, command, is_forced, **options)
        with reaping():
            return execution.run(), watch
    except Exception as error:
        if full := lifecycle.disk_full(error, workspace.root):
            raise full from error
        traceback.print_exc()
        if isinstance(error, SettingError):
            document = read_document(workspace, workspace.root / recipe_file)
            # The error's key is relative to the stage, except for these settings of the whole recipe.
            is_top_level = error.key[:1] in (("chat_template",), ("template_args",))
            key = error.key if is_top_level else ("stages", spec.stage, *error.key)
            raise document.error(SettingError(key, error.problem)) from error
        if isinstance(error, BurnishError):
            raise
        raise BurnishError(
            f"{type(error).__name__}: {error} (the traceback is in {workspace.relative(files.log)})"
        ) from error
