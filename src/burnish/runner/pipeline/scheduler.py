"""Run a graph's jobs, each in a `dvc repro` process of its own. The Prefect flow decides when each one starts."""

import os
import signal
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Collection
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

from burnish.errors import BurnishError, Interrupted, Pruned, ScriptFailed, TimedOut, UserError
from burnish.kinds.context import Location
from burnish.recipe.dvc_file import dvc_path
from burnish.recipe.graph import Graph, Job
from burnish.runner.display import Display, duration
from burnish.runner.dvc.recovery import restore_outputs
from burnish.runner.dvc.remote import Remote
from burnish.runner.dvc.repo import Hasher, dvc_command, dvc_environment
from burnish.runner.dvc.shared_weights import require_intact_cache, share_weights
from burnish.runner.dvc.status import Freshness
from burnish.runner.job.execute import JobReporter, check_datasets, context_for
from burnish.runner.job_files import JobFiles, drop_recorded_work
from burnish.runner.launch.devices import devices_for
from burnish.runner.processes.events import FLOW_PID, FORCED, JOB_LABEL, NO_REMOTE, PARENT_RUN, RUN_TITLE, parse_event
from burnish.runner.processes.reaper import GRACE_SECONDS, reaping
from burnish.runner.records.mlflow_runs import record_restored
from burnish.system.storage import read_json
from burnish.tracking.history import Run

# How many lines from the end of DVC's output go into the error when DVC itself fails.
_LINES_OF_DVC_OUTPUT = 12


class JobRunner:
    """The jobs of one run: what each waits for, how to start and stop it, and how it ended.

    A scheduler calls `run` for each job in `todo`, from any thread, once the jobs that it `waits_for` have succeeded.
    """

    is_experiment = False  # whether the jobs are those of a try, a sweep or a smoke run

    def __init__(
        self,
        graph: Graph,
        todo: list[str],
        forced: Collection[str],
        display: Display,
        parent_run: str,
        remote: Remote | None = None,
    ) -> None:
        self.graph = graph
        self.todo = todo
        self.forced = forced
        self.display = display
        self.parent_run = parent_run  # the uid of the MLflow run that holds the jobs' runs
        self.remote = remote
        self.title = graph.recipe.name  # the run's name for people, such as "support #12"
        self.labels = {name: job.spec.job for name, job in graph.jobs.items()}  # the jobs' names for people
        self.reasons: dict[str, str] = {}  # why each job has to run
        self.runs: list[tuple[Run, Graph]] = []  # the entries in the history that the jobs belong to
        self.keeps_going = False  # whether, after a failure, the jobs that do not need the failed one still start
        self.outcomes: dict[str, str] = {}
        self.failures: dict[str, BurnishError] = {}
        self.working: set[str] = set()  # the jobs that have their devices
        self.mlflow_runs: dict[str, str] = {}  # MLflow's id for each job's run, once that exists
        self.stop_reason: str | None = None
        self._stop_error_class = Interrupted
        self._running: dict[str, subprocess.Popen[str]] = {}
        self._stopped: dict[str, BurnishError] = {}  # the jobs that were stopped one by one, and the errors for that
        self._lock = threading.Lock()
        self.device_types: dict[str, str] = {}  # of the jobs to run that use a device
        self._checked: set[tuple[str, ...]] = set()  # jobs, each with the datasets against which it has passed
        # One more than the devices, so that the next job has done its imports when a device comes free.
        self._device_slots = threading.Semaphore(self._find_devices() + 1)
        # Jobs that need no model to have run go first, so that bad data is found before any training.
        self.early = [name for name in todo if not self._depends_on_a_device(name)]

    def _find_devices(self) -> int:
        """Fill in `device_types`, and return the most devices that any of the jobs to run may choose from."""
        count = 1
        for name in self.todo:
            job = self.graph.jobs[name]
            if job.stage.uses_device:
                with self.graph.recipe.placing(job.spec.stage):
                    usable, _ = devices_for(job.stage, job.resources)
                self.device_types[name] = usable[0].type
                count = max(count, len(usable))
        return count

    def _depends_on_a_device(self, name: str) -> bool:
        """Return whether the job, or any job before it, runs on a device."""
        return any(self.graph.jobs[other].stage.uses_device for other in self.graph.upstream([name]))

    def run_all(self, schedule: "Callable[[JobRunner], None]") -> BurnishError | None:
        """Have `schedule` run the jobs, and return the error that ended the run as a whole, such as a stop signal.

        A job's own failure is not returned. It is in `failures`.
        """
        try:
            with reaping(), self.display.live():
                schedule(self)
                if self.stop_reason:
                    raise self._stop_error_class(f"{self.stop_reason} Run again to go on from where it stopped.")
                # Raised inside `reaping`, which then ends the processes that the failed job has left.
                failure = self.first_failure()
                if failure:
                    raise failure
        except BurnishError as error:
            return None if error in self.failures.values() else error
        return None

    def first_failure(self) -> BurnishError | None:
        """Return the error of the first job that failed, if any did."""
        return next(iter(self.failures.values()), None)

    def waits_for(self, name: str) -> list[str]:
        """Return the jobs that must finish before this one starts: those that it reads, and the early jobs."""
        job = self.graph.jobs[name]
        early = self.early if self._waits_for_early_jobs(name) else ()
        return [other for other in self.todo if other in job.needs or other in early]

    def _waits_for_early_jobs(self, name: str) -> bool:
        return name not in self.early and not self.keeps_going

    def is_ending(self) -> bool:
        """Return whether no further job may start, after a failure or a request to stop."""
        return bool((self.failures and not self.keeps_going) or self.stop_reason)

    def run(self, name: str, has_retries_left: bool = False) -> None:
        """Run one job and record its outcome. Raise its error if it fails.

        An error that the scheduler is going to retry is not recorded, so the other jobs go on.
        """
        job = self.graph.jobs[name]
        with self._device_slots if job.stage.uses_device else nullcontext():
            if self.is_ending():
                raise Interrupted(f"{self.labels[name]} did not start, since the run is ending.")
            try:
                if self._waits_for_early_jobs(name):
                    self._check_datasets()
                self._run_if_stale(job)
            except BurnishError as error:
                if has_retries_left and error.is_worth_retrying and not self.is_ending():
                    self.display.say(str(error))
                    self.display.note(self.labels[name], f"Trying again in {job.resources.retry_delay_seconds:g} s.")
                else:
                    self.failures[name] = error
                    self.outcomes[name] = self._outcome_of(error)
                raise

    def _outcome_of(self, error: BurnishError) -> str:
        return "stopped" if self.stop_reason or isinstance(error, Pruned) else "failed"

    def time_out(self, name: str) -> None:
        """Ask one job to save its work and end with a `TimedOut` error. It is killed after the grace period."""
        job = self.graph.jobs[name]
        message = f"{self.labels[name]} was stopped after its `resources.timeout_minutes` of "
        message += f"{job.resources.timeout_minutes:g}."
        advice = " Its next run goes on from its last checkpoint." if job.stage.uses_device else ""
        self._stop_job(name, TimedOut(message + advice))

    def _stop_job(self, name: str, error: BurnishError) -> None:
        if process := self._running.get(name):
            self._stopped[name] = error
            _signal_group(process, signal.SIGTERM)
            _after_grace(partial(self._kill_if_running, process))

    def _kill_if_running(self, process: subprocess.Popen[str]) -> None:
        if process in self._running.values():
            _signal_group(process, signal.SIGKILL)

    def stop(self, reason: str, error_class: type[Interrupted] = Interrupted) -> None:
        """Ask the running jobs to save their work and end. A second call, or the end of the grace period, kills them.

        The run ends with an `error_class` that gives `reason`, both from the first call.
        """
        is_first_request = self.stop_reason is None
        if is_first_request:
            self.stop_reason = reason
            self._stop_error_class = error_class
        for process in list(self._running.values()):
            _signal_group(process, signal.SIGTERM if is_first_request else signal.SIGKILL)
        if is_first_request:
            _after_grace(partial(self.stop, reason))

    def _check_datasets(self) -> None:
        """Check the datasets that are ready against every job that will read them, so that no training is wasted."""
        for name in self.todo:
            if name in self.outcomes:
                continue
            job = self.graph.jobs[name]
            inputs = self._ready(job.spec.inputs)
            training_data = self._ready(job.spec.training_data)
            datasets = [wanted.name for wanted in job.stage.inputs() if wanted.dataset_type and wanted.name in inputs]
            key = (job.name, *datasets, *training_data)
            if key in self._checked:
                continue
            unused_folder = self._files(job).work("").folder
            context = context_for(
                self.graph.recipe.workspace,
                job.spec,
                job.resources,
                inputs=inputs,
                training_data=training_data,
                out=unused_folder,
                scratch=unused_folder,
                reporter=JobReporter(self.labels[name], self.display),
            )
            with self.graph.recipe.placing(job.spec.stage):
                check_datasets(job.stage, context)
                job.stage.check_data(context)
            self._checked.add(key)

    def _ready(self, locations: dict[str, Location]) -> dict[str, Location]:
        """Return the locations that no unfinished job of this run is going to write."""
        unfinished = set(self.todo) - self.outcomes.keys()
        return {name: location for name, location in locations.items() if location.stage not in unfinished}

    def _run_if_stale(self, job: Job) -> None:
        label = self.labels[job.name]
        if not self._is_due(job):
            self.outcomes[job.name] = "up to date"
            self.display.line(label, "up to date, since its inputs came out the same", "dim")
            return
        workspace = self.graph.recipe.workspace
        started = time.monotonic()
        require_intact_cache(workspace.root)
        self._files(job).mark_unfinished()
        status, events, output = self._run_process(job)
        if status:
            error = self._failure(job, events, output)
            self.display.ended(label, self._outcome_of(error), "red")
            self._clear_up(job, has_succeeded=False)
            raise error
        self._files(job).unfinished.unlink(missing_ok=True)
        share_weights(workspace, self.display.say, job.outs)
        manifest = read_json(workspace.root / job.spec.folder / "manifest.json")
        if "finished" in events:
            self.outcomes[job.name] = "reused" if "made_in" in manifest else "ran"
            self._clear_up(job, has_succeeded=True)
            seconds = max(0, time.monotonic() - started - manifest["waited"])
            how = "cached" if "made_in" in manifest else f"done in {duration(seconds)}"
            self.display.ended(label, f"{how}. {events['finished']['summary']}".strip(), "green")
        else:  # DVC found the result in its run cache, and never started the job
            manifest_hash = Hasher(workspace.root)(f"{job.spec.folder}/manifest.json")
            is_pulled = self.remote is not None and manifest_hash in self.remote.pulled
            self.outcomes[job.name] = "pulled" if is_pulled else "restored"
            if run_id := record_restored(workspace, job.spec, self.parent_run):
                self.mlflow_runs[job.name] = run_id
            self.display.ended(
                label, f"{'pulled' if is_pulled else 'cached'}. {manifest.get('summary', '')}".strip(), "green"
            )

    def _files(self, job: Job) -> JobFiles:
        return JobFiles(self.graph.recipe.workspace, job.spec.recipe, job.name)

    def _is_due(self, job: Job) -> bool:
        """Return whether the job must still run, now that its inputs are made. If so, look for its result remotely."""
        if job.name in self.forced:
            return True
        is_stale = bool(Freshness(self.graph).reasons(job))
        if is_stale and self.remote:
            self.remote.fetch_result(dvc_path(self.graph), job.name)
        return is_stale

    def _command(self, job: Job) -> tuple[list[str], Path]:
        """Return the command that runs the job, and the folder to run it in."""
        force = ["--force"] if job.name in self.forced else []
        return dvc_command("repro", "--single-item", *force, f"dvc.yaml:{job.name}"), dvc_path(self.graph).parent

    def _clear_up(self, job: Job, has_succeeded: bool) -> None:
        """After a success, delete the work that DVC has recorded. After a failure, put the last good outputs back."""
        if has_succeeded:
            with self._lock:
                drop_recorded_work(self.graph.recipe.workspace)
        else:
            restore_outputs(self.graph, [job], self.display.say)

    def _environment(self, job: Job) -> dict[str, str]:
        variables = {PARENT_RUN: self.parent_run, FLOW_PID: str(os.getpid())}
        variables |= {RUN_TITLE: self.title, JOB_LABEL: self.labels[job.name]}
        if job.name in self.forced:
            variables[FORCED] = "1"
        if not (self.remote and self.remote.name):
            variables[NO_REMOTE] = "1"
        return dvc_environment(**variables)

    def _run_process(self, job: Job) -> tuple[int, dict[str, Any], str]:
        """Run the job's command, and show its events as they come.

        Return the exit status, the job's last event of each kind, and the end of the other output.
        """
        command, folder = self._command(job)
        process = subprocess.Popen(
            command,
            cwd=folder,
            env=self._environment(job),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        )
        self._stopped.pop(job.name, None)
        self._running[job.name] = process
        events: dict[str, Any] = {}
        last_lines: deque[str] = deque(maxlen=_LINES_OF_DVC_OUTPUT)
        try:
            if self.stop_reason:  # `stop` was called before the process was in `_running`
                _signal_group(process, signal.SIGTERM)
            # The pipe stays open until the job's own process has ended, even if `dvc` was killed before that.
            for line in process.stdout or ():
                event = parse_event(line)
                if event is None:
                    last_lines.append(line)
                else:
                    events[event["event"]] = event
                    self._receive(job.name, event)
            return process.wait(), events, "".join(last_lines).strip()
        finally:
            if process.poll() != 0:
                _signal_group(process, signal.SIGKILL)
            del self._running[job.name]
            self.working.discard(job.name)

    def _receive(self, name: str, event: dict[str, Any]) -> None:
        label = self.labels[name]
        match event["event"]:
            case "started":
                self.display.line(label, "started", "dim")
            case "working":
                self.working.add(name)
            case "mlflow_run":
                self.mlflow_runs[name] = event["id"]
            case "note":
                self.display.note(label, event["message"])
            case "progress":
                self.display.progress(label, event["done"], event["total"], event["detail"])

    def _failure(self, job: Job, events: dict[str, Any], output: str) -> BurnishError:
        """Return the error that explains why the job's command failed."""
        if self.stop_reason:
            return Interrupted(self.stop_reason)
        label = self.labels[job.name]
        if job.name in self._stopped:
            return self._stopped[job.name]
        if failed := events.get("failed"):
            error_class: type[BurnishError] = BurnishError
            if failed["status"] == UserError.exit_status:
                error_class = ScriptFailed if failed["is_worth_retrying"] else UserError
            return error_class(f"{label}: {failed['message']}")
        if "started" in events and "finished" not in events:
            log = self.graph.recipe.workspace.relative(self._files(job).log)
            return BurnishError(
                f"{label} was killed, perhaps because memory ran out. Its log is {log}. Run again to go on from its "
                "last checkpoint, with a smaller `resources.micro_batch` if memory was the cause."
            )
        return BurnishError(f"{label}: DVC failed. It said:\n{output}")


def _after_grace(call: Callable[[], object]) -> None:
    """Make the call when the grace period is over, unless this process has ended by then."""
    timer = threading.Timer(GRACE_SECONDS, call)
    timer.daemon = True
    timer.start()


def _signal_group(process: subprocess.Popen[str], number: int) -> None:
    """Send a signal to a process and its children, unless they have ended."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)
