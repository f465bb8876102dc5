"""The history of a workspace's runs, in .burnish/history/.

For each run it keeps the recipe, the user's code, the metrics, and the hashes under which DVC stores the outputs.
"""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from burnish.core.settings import EffectiveSettings
from burnish.errors import UserError
from burnish.metrics.measurement import ANSWERS, SCORES, Measurement, read_measurements
from burnish.system.storage import read_json, write_bytes, write_json


class JobRecord(BaseModel):
    """What happened to one job in a run."""

    stage: str
    product: str
    folder: str
    after: list[str]  # the jobs whose outputs it reads
    outcome: str = "not run"
    # DVC's hash of each output. Empty unless the outputs were made from this run's inputs.
    outs: dict[str, str] = Field(default_factory=dict)


# The word for people, for each outcome that is stored under another.
OUTCOME_WORDS = {"restored": "cached", "reused": "cached", "up to date": "fresh"}


class RunRecord(BaseModel):
    """One run of a pipeline, as stored in .burnish/history/NUMBER.json."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    format: Literal[1] = 1
    number: int = 0
    uid: str
    recipe: str
    file: str
    text: str  # of the recipe
    command: str
    started: str
    git: dict[str, Any] | None = None
    is_try: bool = False
    sweep: str | None = None  # the uid of the sweep in which it was a trial
    assignments: list[str] = Field(default_factory=list)
    status: Literal["unfinished", "finished", "failed", "stopped"] = "unfinished"
    error: str | None = None
    code: dict[str, str] = Field(default_factory=dict)  # for each of the user's files, the hash of its kept copy
    data: dict[str, str] = Field(default_factory=dict)  # the hash of each other file or folder of the user's
    changed: str = ""  # how it differs from `Run.baseline`, in words
    settings: dict[str, Any] = Field(default_factory=dict)  # those that differ from the defaults, with dotted keys
    jobs: dict[str, JobRecord] = Field(default_factory=dict, alias="steps")  # stored under the key "steps"


@dataclass(frozen=True)
class History:
    """The numbered runs of a workspace, and copies of their small files."""

    stores: Path

    @property
    def folder(self) -> Path:
        """The folder with one JSON file for each run."""
        return self.stores / "history"

    def numbers(self) -> list[int]:
        """Return the numbers of the recorded runs, in order. An empty file only reserves a number, and is skipped."""
        return sorted(int(file.stem) for file in self.folder.glob("[0-9]*.json") if file.stat().st_size)

    def run(self, number: int) -> "Run":
        """Return the run `number`, or raise a `UserError` if there is none."""
        numbers = self.numbers()
        if number not in numbers:
            known = f"They go from {numbers[0]} to {numbers[-1]}" if numbers else "None is recorded yet"
            raise UserError(f"This workspace has no run {number}. {known}; `burnish history` lists them.")
        return self._read(number)

    def runs(self) -> list["Run"]:
        """Return all runs, oldest first."""
        return [self._read(number) for number in self.numbers()]

    def save(self, record: RunRecord) -> None:
        """Write `record`. If it has no number yet, it gets the next one."""
        self.folder.mkdir(parents=True, exist_ok=True)
        if not record.number:
            record.number = self._reserve_number()
        write_json(self.folder / f"{record.number}.json", record.model_dump())

    def keep(self, file: Path) -> str:
        """Store a copy of `file` under its MD5 hash, and return the hash."""
        content = file.read_bytes()
        md5 = hashlib.md5(content, usedforsecurity=False).hexdigest()
        write_bytes(self.kept(md5), content)
        return md5

    def kept(self, md5: str) -> Path:
        """Return the path of the copy that `keep` stored under `md5`."""
        return self.folder / "files" / md5

    def _read(self, number: int) -> "Run":
        return Run(RunRecord.model_validate(read_json(self.folder / f"{number}.json")), self)

    def _reserve_number(self) -> int:
        """Return the next free number. Creating its file is atomic, so two commands never get the same one."""
        number = max(self.numbers(), default=0) + 1
        while True:
            try:
                (self.folder / f"{number}.json").touch(exist_ok=False)
            except FileExistsError:
                number += 1
            else:
                return number


@dataclass(frozen=True)
class Run:
    """A run's record, with access to the files that the history has kept for it."""

    record: RunRecord
    history: History

    def baseline(self) -> "Run | None":
        """Return the last run of the same recipe before this one, leaving out tries.

        One that evaluated its models is preferred to later ones that did not, such as runs of one stage.
        """
        is_evaluated = any(job.product == "evaluation" for job in self.record.jobs.values())
        last = None
        for number in reversed(self.history.numbers()):
            if number < self.record.number or not self.record.number:
                run = self.history.run(number)
                if run.record.recipe == self.record.recipe and not run.record.is_try:
                    if run.stages("evaluation") or not is_evaluated:
                        return run
                    last = last or run
        return last

    def stages(self, *products: str) -> list[str]:
        """Return the stages that have outputs in this run, in order. With `products`, only those that make one."""
        return [
            name
            for name, job in self.record.jobs.items()
            if name == job.stage and job.outs and (not products or job.product in products)
        ]

    def read(self, job: str, output: str) -> Any:
        """Return the content of a job's JSON file `output` as it was in this run, or None if the job had none."""
        md5 = self.record.jobs[job].outs.get(output)
        return None if md5 is None else read_json(self.history.kept(md5))

    def measurements(self, job: str) -> dict[str, Measurement]:
        """Return the per-row scores and completions of each model that `job` evaluated."""
        outs = self.record.jobs[job].outs
        if SCORES not in outs:
            return {}
        return read_measurements(self.history.kept(outs[SCORES]), self.history.kept(outs[ANSWERS]))

    def effective_settings(self) -> dict[str, EffectiveSettings]:
        """Return the settings with which each stage trained. Stages from earlier releases did not record them."""
        facts = {stage: self.read(stage, "manifest.json").get("facts", {}) for stage in self.stages()}
        return {stage: known["settings"] for stage, known in facts.items() if "settings" in known}

    def results_of(self, model: str) -> dict[str, dict[str, Any]]:
        """Return the results of `model` in this run, by evaluation, split and metric."""
        results = {}
        for stage in self.stages("evaluation"):
            by_split = self.read(stage, "metrics.json")
            results[stage] = {split: models[model] for split, models in by_split.items() if model in models}
        return results


def summarize_run(run: Run) -> dict[str, Any]:
    """Return a run's row in `burnish history`, with one metric of one model on each split.

    The model is the gate's candidate, or else the last one in the first evaluation. The metric is the gate's, or
    else that model's first.
    """
    record = run.record
    releases = run.stages("release")
    receipt: dict[str, Any] = run.read(releases[0], "receipt.json") if releases else {}
    # The settings have keys such as "release.kind" and "release.metric".
    gate_prefixes = [key.removesuffix("kind") for key, value in record.settings.items() if value == "promote"]
    model = receipt.get("candidate")
    metric = record.settings.get(f"{gate_prefixes[0]}metric") if gate_prefixes else None
    scores = {}
    for stage in run.stages("evaluation"):
        for split, models in run.read(stage, "metrics.json").items():
            model = model or list(models)[-1]
            measured = models.get(model, {})
            metric = metric or next(iter(measured), None)
            if metric in measured:
                scores[split] = measured[metric]
    facts = record.model_dump(include={"started", "recipe", "command", "is_try", "assignments", "status", "error"})
    release = {name: receipt.get(name) for name in ("outcome", "version")} if receipt else None
    return {"run": record.number, **facts, "model": model, "metric": metric, "figures": scores, "release": release}
