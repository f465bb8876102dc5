"""Past runs: each one's recipe, code and figures, and the hashes under which DVC keeps its outputs."""

import hashlib
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from burnish.errors import UserError
from burnish.metrics.measurement import ANSWERS, SCORES, Measurement, read_measurements
from burnish.system.storage import read_json, write_bytes, write_json


class JobRecord(BaseModel):
    stage: str
    product: str
    folder: str
    after: list[str]
    outcome: str = "not run"
    outs: dict[str, str] = Field(default_factory=dict)  # DVC's hashes. None unless they follow from this run's inputs.


class RunRecord(BaseModel):
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    format: Literal[1] = 1
    number: int = 0
    uid: str
    recipe: str
    file: str
    text: str  # the recipe's
    command: str
    started: str
    git: dict[str, Any] | None = None
    is_try: bool = False
    sweep: str | None = None  # the uid of the sweep in which it was a trial
    assignments: list[str] = Field(default_factory=list)
    status: Literal["unfinished", "finished", "failed", "stopped"] = "unfinished"
    error: str | None = None
    code: dict[str, str] = Field(default_factory=dict)  # the hash of each of the user's files that is kept
    settings: dict[str, Any] = Field(default_factory=dict)  # those that are not defaults, flat
    jobs: dict[str, JobRecord] = Field(default_factory=dict, alias="steps")  # the stored key


@dataclass(frozen=True)
class History:
    stores: Path

    @property
    def folder(self) -> Path:
        return self.stores / "history"

    def numbers(self) -> list[int]:
        """A file that is still empty only holds its number."""
        return sorted(int(file.stem) for file in self.folder.glob("[0-9]*.json") if file.stat().st_size)

    def run(self, number: int) -> "Run":
        if number not in (numbers := self.numbers()):
            known = f"They go from {numbers[0]} to {numbers[-1]}" if numbers else "None is recorded yet"
            raise UserError(f"This workspace has no run {number}. {known}; `burnish history` lists them.")
        return Run(RunRecord.model_validate(read_json(self.folder / f"{number}.json")), self)

    def runs(self) -> list["Run"]:
        return [Run(RunRecord.model_validate(read_json(self.folder / f"{one}.json")), self) for one in self.numbers()]

    def save(self, record: RunRecord) -> None:
        """The first time, it gets the next number."""
        self.folder.mkdir(parents=True, exist_ok=True)
        for number in count(max(self.numbers(), default=0) + 1) if not record.number else ():
            try:
                (self.folder / f"{number}.json").touch(exist_ok=False)
            except FileExistsError:
                continue
            record.number = number
            break
        write_json(self.folder / f"{record.number}.json", record.model_dump())

    def keep(self, file: Path) -> str:
        content = file.read_bytes()
        write_bytes(self.kept(name := hashlib.md5(content, usedforsecurity=False).hexdigest()), content)
        return name

    def kept(self, md5: str) -> Path:
        return self.folder / "files" / md5


@dataclass(frozen=True)
class Run:
    record: RunRecord
    history: History

    def stages(self, *products: str) -> list[str]:
        """Those that have outputs, in order."""
        jobs = self.record.jobs.items()
        return [
            name for name, one in jobs if name == one.stage and one.outs and one.product in (products or [one.product])
        ]

    def read(self, job: str, output: str) -> Any:
        md5 = self.record.jobs[job].outs.get(output)
        return None if md5 is None else read_json(self.history.kept(md5))

    def measurements(self, job: str) -> dict[str, Measurement]:
        outs = self.record.jobs[job].outs
        return (
            read_measurements(*(self.history.kept(outs[name]) for name in (SCORES, ANSWERS))) if SCORES in outs else {}
        )

    def results_of(self, model: str) -> dict[str, dict[str, Any]]:
        """By evaluation, split and metric."""
        every = {name: self.read(name, "metrics.json") for name in self.stages("evaluation")}
        return {
            name: {split: one[model] for split, one in found.items() if model in one} for name, found in every.items()
        }


def summarize_run(run: Run) -> dict[str, Any]:
    """Its figures are the candidate's, or else those of the last model evaluated."""
    record = run.record
    receipt: dict[str, Any] = next((run.read(stage, "receipt.json") for stage in run.stages("release")), {})
    gates = [name.removesuffix("kind") for name, kind in record.settings.items() if kind == "promote"]
    model, metric, figures = (
        receipt.get("candidate"),
        next((record.settings.get(f"{one}metric") for one in gates), None),
        {},
    )
    for found in (run.read(stage, "metrics.json") for stage in run.stages("evaluation")):
        for split, models in found.items():
            measured = models.get(model := model or list(models)[-1], {})
            if (metric := metric or next(iter(measured), None)) in measured:
                figures[split] = measured[metric]
    facts = record.model_dump(include={"started", "recipe", "command", "is_try", "assignments", "status", "error"})
    release = {name: receipt.get(name) for name in ("outcome", "version")} if receipt else None
    return {"run": record.number, **facts, "model": model, "metric": metric, "figures": figures, "release": release}
