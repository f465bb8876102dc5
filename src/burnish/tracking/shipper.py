"""The process that sends journals to MLflow. It runs until its standard input closes."""

import json
import select
import sys
import time
from itertools import groupby
from pathlib import Path
from typing import Any

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, Metric, Param, RunTag, ViewType
from mlflow.exceptions import MlflowException

from burnish.system.secrets import redact
from burnish.system.storage import is_locked, read_json, write_json, write_text
from burnish.system.strings import map_strings, storable
from burnish.tracking.journal import Outbox, now
from burnish.tracking.runs_view import save_runs_view
from burnish.tracking.store import CALL_SECONDS, experiment_id, open_client, request_timeout
from burnish.tracking.system_metrics import SystemMetrics
from burnish.tracking.tags import STAGE
from burnish.tracking.traces import log_episode

# Longer values are cut to these numbers of characters, which MLflow accepts.
_LONGEST_PARAM = 6000
_LONGEST_TAG = 5000
_LONGEST_PAUSE = 60  # seconds between two tries while MLflow is down
_UNREADABLE = "unreadable"  # the kind of event that stands for a damaged line
_DAMAGED = ".damaged"  # the suffix under which a journal with such a line is kept


class Shipper:
    """Sends the events in an outbox's journals to MLflow.

    Every call to MLflow must be safe to repeat, because a kill can come after the call and before the shipper has
    saved its position.
    """

    def __init__(self, outbox: Outbox, client: MlflowClient) -> None:
        self.outbox = outbox
        self.client = client
        self._system = SystemMetrics()
        if self._system.gpu_fault:
            write_text(outbox.refusal, f"MLflow gets no metrics of the GPUs: {self._system.gpu_fault}")

    def ship_all(self) -> None:
        """Send all new events. Journals go oldest first, so that a parent run exists before its children."""
        with FileLock(self.outbox.folder / "shipper.lock"):
            for journal in self.outbox.journals():
                self._ship(journal)

    def _ship(self, journal: Path) -> None:
        """Send one journal's new events, and delete the journal if its run has stopped writing."""
        state_file = journal.with_suffix(".state")
        writer = journal.with_suffix(".writer")
        # Check this before reading, or lines that are written in between would be lost.
        is_closed = not is_locked(writer)
        state: dict[str, Any] = {"run_id": None, "offset": 0, "ended": False, "is_damaged": False}
        if state_file.exists():
            state |= read_json(state_file)
        with journal.open("rb") as file:
            file.seek(state["offset"])
            lines = [line for line in file if line.endswith(b"\n")]
        events_with_sizes = ((_parsed(line), len(line)) for line in lines)
        # Consecutive events of one kind go together, so that many metrics take one call.
        for kind, group in groupby(events_with_sizes, key=lambda pair: pair[0]["event"]):
            events, sizes = zip(*group, strict=True)
            if kind == _UNREADABLE:
                state["is_damaged"] = True
                write_text(
                    self.outbox.refusal,
                    "A run's journal has a line that cannot be read, so MLflow lacks that line, or the whole run if "
                    f"it was the first. The journal is kept as {journal.with_suffix(_DAMAGED)}.",
                )
            elif kind == "start":
                state["run_id"] = self._start(events[0])
                state["experiment"] = events[0]["experiment"]
                state["is_job"] = STAGE in events[0]["tags"]
            elif kind == "amend":
                experiment = experiment_id(self.client, events[0]["experiment"], self.outbox.stores)
                state["run_id"] = self._find(experiment, events[0]["uid"])
            elif state["run_id"]:
                self._log(state["run_id"], kind, events)
            if kind in ("start", "end") and state.get("is_job") is False:
                self._save_view(state["experiment"])
            state["offset"] += sum(sizes)
            if kind in ("end", "amend"):  # an amended run has ended already
                state["ended"] = True
            write_json(state_file, state)
        if state.get("is_job") and not (is_closed or state["ended"]):
            self._log_system_metrics(state, state_file)
        if is_closed:
            if state["run_id"] and not state["ended"]:
                self._log(state["run_id"], "end", [{"status": "KILLED", "time": now()}])
            if state["is_damaged"]:
                journal.rename(journal.with_suffix(_DAMAGED))
            for path in (journal, state_file, writer):
                path.unlink(missing_ok=True)

    def _save_view(self, experiment: str) -> None:
        try:
            save_runs_view(self.client, experiment, self.outbox.stores)
        except MlflowException as error:
            if error.error_code not in ("INVALID_PARAMETER_VALUE", "PERMISSION_DENIED"):
                raise
            write_text(self.outbox.refusal, f"MLflow refused to save the view of the runs: {_first_line(error)}")

    def _log_system_metrics(self, state: dict[str, Any], state_file: Path) -> None:
        """Log the machine's load to a running job's run, if it is time for that."""
        if values := self._system.sample_if_due(state.get("sampled", 0)):
            step = state.get("samples", 0)
            self._log(state["run_id"], "metrics", [{"values": values, "time": now(), "step": step}])
            write_json(state_file, state | {"sampled": time.time(), "samples": step + 1})

    def _start(self, event: dict[str, Any]) -> str:
        """Create the run of a "start" event, or reopen it if MLflow has its uid. Return MLflow's id for it."""
        experiment = experiment_id(self.client, event["experiment"], self.outbox.stores)
        tags = {**event["tags"], "burnish.uid": event["uid"]}
        if event["parent"] and (parent := self._find(experiment, event["parent"])):
            tags["mlflow.parentRunId"] = parent
        if run_id := self._find(experiment, event["uid"]):
            self.client.update_run(run_id, status="RUNNING")
        else:
            run_id = self.client.create_run(experiment, event["time"], tags, event["name"]).info.run_id
        self._log(run_id, "tags", [{"tags": tags}])
        self._log(run_id, "params", [event])
        return run_id

    def _find(self, experiment: str, uid: str) -> str | None:
        runs = self.client.search_runs([experiment], f"tags.`burnish.uid` = '{uid}'", ViewType.ACTIVE_ONLY, 1)
        return runs[0].info.run_id if runs else None

    def _log(self, run_id: str, kind: str, events: Any) -> None:
        try:
            if kind == "metrics":
                points = [
                    Metric(name, value, event["time"], event["step"])
                    for event in events
                    for name, value in event["values"].items()
                ]
                self.client.log_batch(run_id, metrics=points)
            else:
                for event in events:
                    self._log_one(run_id, kind, event)
        except MlflowException as error:
            if error.error_code not in ("INVALID_PARAMETER_VALUE", "RESOURCE_DOES_NOT_EXIST"):
                raise
            # MLflow will never accept these events, as when the run was deleted. Retrying would block all later ones.
            write_text(self.outbox.refusal, f"MLflow refused a run's {kind}: {_first_line(error)}")

    def _log_one(self, run_id: str, kind: str, event: dict[str, Any]) -> None:
        match kind:
            case "params":
                params = [Param(_param_name(key), text[:_LONGEST_PARAM]) for key, text in event["params"].items()]
                self.client.log_batch(run_id, params=params)
            case "tags":
                self.client.log_batch(
                    run_id, tags=[RunTag(key, text[:_LONGEST_TAG]) for key, text in event["tags"].items()]
                )
            case "text":
                self.client.log_text(run_id, event["text"], event["name"])
            case "table":
                self._log_table(run_id, event["columns"], event["name"])
            case "trace":
                log_episode(self.client, run_id, event)
            case "dataset":
                dataset = Dataset(event["name"], event["digest"], "local", json.dumps({"uri": event["path"]}))
                self.client.log_inputs(run_id, [DatasetInput(dataset)])
            case "end":
                self.client.set_terminated(run_id, event["status"], event["time"])

    def _log_table(self, run_id: str, columns: dict[str, list[Any]], name: str) -> None:
        """Log a table, or replace the one of that name. MLflow's `log_table` would add the rows to it."""
        if name in [artifact.path for artifact in self.client.list_artifacts(run_id)]:
            self.client.log_dict(run_id, {"columns": list(columns), "data": []}, name)
        self.client.log_table(run_id, columns, name)


def _parsed(line: bytes) -> dict[str, Any]:
    """Return a line's event, or an "unreadable" event. Raising on a bad line would block every later run for ever."""
    try:
        event = json.loads(line)
    except ValueError:
        event = None
    return map_strings(storable, event) if isinstance(event, dict) and "event" in event else {"event": _UNREADABLE}


def _param_name(name: str) -> str:
    """Return `name` with only the characters, and within the length, that MLflow allows for a param's name."""
    return "".join(letter if letter.isalnum() or letter in "_-. " else "_" for letter in name)[:250]


def _first_line(error: Exception) -> str:
    return redact(f"{type(error).__name__}: {error}").splitlines()[0][:200]


def main(stores: Path) -> None:
    """Ship about once a second, and one last time when standard input closes. Back off while MLflow is down."""
    outbox = Outbox(stores)
    shipper = None
    pause = 0.0
    is_last = False
    # A retry library would sleep through its pauses. Here the end of standard input must cut a pause short.
    while not is_last:
        readable, _, _ = select.select([sys.stdin], [], [], pause)
        is_last = bool(readable)
        try:
            with request_timeout(CALL_SECONDS):
                shipper = shipper or Shipper(outbox, open_client(stores))
                shipper.ship_all()
        except Exception as error:  # noqa: BLE001 (whatever it is, the user is told and the journals stay)
            write_text(outbox.trouble, _first_line(error))
            pause = min(_LONGEST_PAUSE, 2 * pause + 1)
        else:
            outbox.trouble.unlink(missing_ok=True)
            pause = 1


if __name__ == "__main__":
    main(Path(sys.argv[1]))
