"""Run a graph's steps through DVC. The flow decides when each starts."""

import os
import signal
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Collection
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from burnish.errors import BurnishError, Interrupted, UserError
from burnish.kinds.context import Location
from burnish.recipe.dvc_file import dvc_path
from burnish.recipe.graph import Graph, Job
from burnish.runner.display import Display, duration
from burnish.runner.dvc.recovery import restore_outputs
from burnish.runner.dvc.remote import Remote
from burnish.runner.dvc.repo import dvc_command, dvc_environment
from burnish.runner.dvc.shared_weights import require_intact_cache, share_weights
from burnish.runner.dvc.status import Freshness
from burnish.runner.job.execute import JobReporter, check_datasets, context_for
from burnish.runner.job_files import JobFiles, drop_recorded_work
from burnish.runner.launch.devices import devices_for
from burnish.runner.processes.events import FLOW_PID, FORCED, NO_REMOTE, PARENT_RUN, parse_event
from burnish.runner.processes.lifecycle import on_stop_signals
from burnish.runner.processes.reaper import GRACE_SECONDS, reaping
from burnish.runner.records.mlflow_runs import record_restored
from burnish.system.storage import read_json


class JobRunner:
    def __init__(
        self,
        graph: Graph,
        todo: list[str],
        forced: Collection[str],
        display: Display,
        parent_run: str,
        remote: Remote | None = None,
    ) -> None:
        self.graph, self.todo, self.forced = graph, todo, forced
        self.display, self.parent_run, self.remote = display, parent_run, remote
        self.keeps_going = False  # after a failure, with the steps that do not need the failed one
        self.outcomes: dict[str, str] = {}
        self.failures: dict[str, BurnishError] = {}
        self.stop_reason: str | None = None
        self._running: dict[str, subprocess.Popen[str]] = {}
        self._lock = threading.Lock()
        self._checked: set[tuple[str, ...]] = set()  # steps, each with the datasets against which it has passed
        counts = [1]
        for job in (graph.jobs[name] for name in todo if graph.jobs[name].stage.uses_device):
            with graph.recipe.placing(job.spec.stage):
                counts.append(len(devices_for(job.stage, job.resources)[0]))
        # One more than the devices, so that the next stage has done its imports when a device comes free.
        self._device_slots = threading.Semaphore(max(counts) + 1)
        # What needs no model to have run goes first, so that bad data is found before any training.
        late = {name for name in todo if any(graph.jobs[one].stage.uses_device for one in graph.upstream([name]))}
        self.early = [name for name in todo if name not in late]

    def run_all(self, schedule: "Callable[[JobRunner], None]") -> BurnishError | None:
        """What ended the run, unless it was a step's own failure."""
        try:
            with reaping(), self.display.live():
                on_stop_signals(self.stop)
                schedule(self)
                if self.stop_reason:
                    raise Interrupted(f"{self.stop_reason} Run again to go on from where it stopped.")
                # Through the reaper, which ends what a failed step has left.
                for failure in self.failures.values():
                    raise failure
        except BurnishError as error:
            return None if error in self.failures.values() else error
        return None

    def waits_for(self, name: str) -> list[str]:
        job = self.graph.jobs[name]
        first = () if name in self.early or self.keeps_going else self.early
        return [other for other in self.todo if other in job.needs or other in first]

    def run(self, name: str) -> None:
        job = self.graph.jobs[name]
        with self._device_slots if job.stage.uses_device else nullcontext():
            if (self.failures and not self.keeps_going) or self.stop_reason:
                raise Interrupted(f"{name} did not start, since the run is ending.")
            try:
                if name not in self.early and not self.keeps_going:
                    self._check_datasets()
                self._run_if_stale(job)
            except BurnishError as error:
                self.failures[name] = error
                self.outcomes[name] = "stopped" if self.stop_reason else "failed"
                raise

    def stop(self, reason: str) -> None:
        """Each stage saves its work first. A second call, or the grace period's end, kills them."""
        is_main_process, self.stop_reason = self.stop_reason is None, self.stop_reason or reason
        for process in list(self._running.values()):
            _signal_group(process, signal.SIGTERM if is_main_process else signal.SIGKILL)
        if is_main_process:
            timer = threading.Timer(GRACE_SECONDS, self.stop, [reason])
            timer.daemon = True
            timer.start()

    def _check_datasets(self) -> None:
        """Check the datasets that are ready against every step that will read them, so that no training is wasted."""
        workspace = self.graph.recipe.workspace

        def ready(locations: dict[str, Location]) -> dict[str, Location]:
            waiting = set(self.todo) - self.outcomes.keys()
            return {name: one for name, one in locations.items() if one.stage not in waiting}

        for job in (self.graph.jobs[name] for name in self.todo if name not in self.outcomes):
            inputs, training_data = ready(job.spec.inputs), ready(job.spec.training_data)
            datasets = (job.name, *(one.name for one in job.stage.inputs() if one.dataset_type and one.name in inputs))
            if (key := (*datasets, *training_data)) in self._checked:
                continue
            unused = self._files(job).work("").folder
            context = context_for(
                workspace,
                job.spec,
                job.resources,
                inputs=inputs,
                training_data=training_data,
                out=unused,
                scratch=unused,
                reporter=JobReporter(job.name, self.display),
            )
            with self.graph.recipe.placing(job.spec.stage):
                check_datasets(job.stage, context)
                job.stage.check_data(context)
            self._checked.add(key)

    def _run_if_stale(self, job: Job) -> None:
        if not self._is_due(job):
            self.outcomes[job.name] = "up to date"
            self.display.line(job.name, "up to date, since its inputs came out the same", "dim")
            return
        workspace, started = self.graph.recipe.workspace, time.monotonic()
        require_intact_cache(workspace.root)
        self._files(job).mark_unfinished()
        status, events, said = self._repro(job)
        if status:
            error = self._failure(job, events, said)
            self.display.ended(job.name, "stopped" if self.stop_reason else "failed", "red")
            self._clear_up(job, has_succeeded=False)
            raise error
        self._files(job).unfinished.unlink(missing_ok=True)
        share_weights(workspace, self.display.say, job.outs)
        manifest = read_json(workspace.root / job.spec.folder / "manifest.json")
        self.outcomes[job.name] = (
            "restored" if "finished" not in events else "reused" if "made_in" in manifest else "ran"
        )
        if "finished" in events:
            self._clear_up(job, has_succeeded=True)
            waited = manifest["waited"]
            message = (
                f"done in {duration(max(0, time.monotonic() - started - waited))}. {events['finished']['summary']}"
            )
            self.display.ended(job.name, message.strip(), "green")
        else:
            record_restored(workspace, job.spec, self.parent_run)
            self.display.ended(job.name, "restored from DVC's cache", "green")

    def _files(self, job: Job) -> JobFiles:
        return JobFiles(self.graph.recipe.workspace, job.spec.recipe, job.name)

    def _is_due(self, job: Job) -> bool:
        if job.name in self.forced:
            return True
        if (is_stale := bool(Freshness(self.graph).reasons(job))) and self.remote:
            self.remote.fetch_result(dvc_path(self.graph), job.name)
        return is_stale

    def _command(self, job: Job) -> tuple[list[str], Path]:
        """With the folder in which it runs."""
        force = ["--force"] if job.name in self.forced else []
        return dvc_command("repro", "--single-item", *force, f"dvc.yaml:{job.name}"), dvc_path(self.graph).parent

    def _clear_up(self, job: Job, has_succeeded: bool) -> None:
        if has_succeeded:
            with self._lock:
                drop_recorded_work(self.graph.recipe.workspace)
        else:
            restore_outputs(self.graph, [job], self.display.say)

    def _repro(self, job: Job) -> tuple[int, dict[str, Any], str]:
        """DVC's exit status, the stage's last event of each kind, and the end of what DVC said."""
        (command, folder), forced = self._command(job), {FORCED: "1"} if job.name in self.forced else {}
        offline = {} if self.remote and self.remote.name else {NO_REMOTE: "1"}
        process = subprocess.Popen(
            command,
            cwd=folder,
            env=dvc_environment(**{PARENT_RUN: self.parent_run, FLOW_PID: str(os.getpid())}, **forced, **offline),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        )
        self._running[job.name] = process
        events: dict[str, Any] = {}
        said: deque[str] = deque(maxlen=12)
        try:
            if self.stop_reason:
                _signal_group(process, signal.SIGTERM)
            # The pipe closes when the stage has ended too, which after a kill of `dvc` is later.
            for line in process.stdout or ():
                if (event := parse_event(line)) is None:
                    said.append(line)
                    continue
                events[event["event"]] = event
                self._show(job.name, event)
            return process.wait(), events, "".join(said).strip()
        finally:
            if process.poll() != 0:
                _signal_group(process, signal.SIGKILL)
            del self._running[job.name]

    def _show(self, job: str, event: dict[str, Any]) -> None:
        match event["event"]:
            case "started":
                self.display.line(job, "started", "dim")
            case "note":
                self.display.note(job, event["message"])
            case "progress":
                self.display.progress(job, event["done"], event["total"], event["detail"])

    def _failure(self, job: Job, events: dict[str, Any], said: str) -> BurnishError:
        if self.stop_reason:
            return Interrupted(self.stop_reason)
        if failed := events.get("failed"):
            return (UserError if failed["status"] == UserError.exit_status else BurnishError)(
                f"{job.name}: {failed['message']}"
            )
        if "started" in events and "finished" not in events:
            workspace = self.graph.recipe.workspace
            log = workspace.relative(self._files(job).log)
            return BurnishError(
                f"{job.name} was killed, perhaps for want of memory; its log is {log}. Run again to go on from its "
                "last checkpoint, with a smaller `resources.micro_batch` if memory was the cause."
            )
        return BurnishError(f"{job.name}: DVC failed. It said:\n{said}")


def _signal_group(process: subprocess.Popen[str], number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)
