"""Run one step from its spec: check, compute, publish."""

import os
import shutil
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from burnish.core.settings import Resources
from burnish.core.watch import Watch
from burnish.errors import BurnishError, UserError
from burnish.kinds.context import Context
from burnish.kinds.dataset import check_dataset
from burnish.kinds.stage import RECEIPT, Result, Stage
from burnish.recipe.graph import outputs_of
from burnish.recipe.spec import Spec
from burnish.recipe.workspace import Workspace
from burnish.runner.dvc.ignore import refuse_ignored_outputs
from burnish.runner.dvc.plan import has_side_effects
from burnish.runner.dvc.receipts import names_the_champion
from burnish.runner.dvc.remote import Remote
from burnish.runner.dvc.repo import git_state
from burnish.runner.dvc.reuse import SharedResult
from burnish.runner.job_files import JobFiles, WorkFolder, drop_recorded_work, remove
from burnish.runner.launch.launch import launch
from burnish.runner.manifest import write_records
from burnish.runner.notifications import mark_pending
from burnish.runner.processes.events import NO_REMOTE, Listener
from burnish.runner.records.mlflow_runs import open_job_run
from burnish.runner.release.registry import ProjectRegistry
from burnish.runner.release.versions import reconcile_stage
from burnish.system.retries import with_retries
from burnish.system.storage import digest, read_json, write_text
from burnish.tracking.journal import Journal, new_uid
from burnish.tracking.outputs import record_curves, record_outputs
from burnish.tracking.registry import MlflowRegistry


@dataclass(frozen=True)
class JobReporter:
    job: str
    listener: Listener
    journal: Journal | None = None

    def note(self, message: str) -> None:
        if self.journal:
            print(message)  # a running stage's output is its log
        self.listener.note(self.job, message)

    def progress(self, done: int, total: int, detail: str = "") -> None:
        self.listener.progress(self.job, done, total, detail)

    def metrics(self, values: Mapping[str, float], step: int) -> None:
        if self.journal:
            self.journal.metrics(values, step)


def context_for(workspace: Workspace, spec: Spec, resources: Resources, **rest: Any) -> Context:
    return Context(
        recipe=spec.recipe,
        root=workspace.root,
        cache=workspace.cache,
        training_data=rest.pop("training_data", spec.training_data),
        inputs=rest.pop("inputs", spec.inputs),
        dataset_commits=spec.dataset_commits,
        seed=spec.seed,
        chat=spec.chat,
        trust_remote_code=spec.trust_remote_code,
        resources=resources,
        stages=spec.load_input_stages(),
        is_smoke=spec.is_smoke,
        **rest,
    )


def check_datasets(stage: Stage, context: Context) -> None:
    for wanted in stage.inputs():
        if wanted.dataset_type and wanted.name in context.inputs and not stage.parts():
            check_dataset(wanted.key, wanted.name, context.path(wanted.name), wanted.dataset_type)


@dataclass(frozen=True)
class Execution:
    workspace: Workspace
    spec: Spec
    resources: Resources
    watch: Watch  # of the spec's file and its deps
    listener: Listener
    parent_run: str
    command: str | None = None  # that reproduces it
    is_forced: bool = False

    def run(self) -> str:
        """The line that sums the step up."""
        root, stage = self.workspace.root, self.spec.load_stage()
        hashes = {path: self.watch.hashes[root / path] for path in self.spec.deps}
        fingerprint = digest(self.spec.data(), hashes)
        drop_recorded_work(self.workspace)
        work = JobFiles(self.workspace, self.spec.recipe, self.spec.name).work(fingerprint)
        if not work.run_uid.exists():
            write_text(work.run_uid, new_uid())
        acts = has_side_effects(self.workspace, self.spec)
        uid, shared = work.run_uid.read_text(), SharedResult(self.workspace, self.spec, stage, hashes, acts)
        with open_job_run(self.workspace, self.spec, uid, self.parent_run, hashes) as journal:
            reporter = JobReporter(self.spec.name, self.listener, journal)
            if work.finished.exists() and self._still_holds(stage, work, acts):
                reporter.note("An earlier run had finished this work, and was stopped before DVC recorded it.")
            else:
                work.finished.unlink(missing_ok=True)
                facts: dict[str, Any] = {"fingerprint": fingerprint, "command": self.command, "git": git_state(root)}
                if taken := not self.is_forced and shared.take(work.draft):
                    result, made = taken
                    reporter.note(f"Taking the same result from {made['spec']['folder']}.")
                    record_curves(journal, work.draft)
                    journal.write("tags", tags={"burnish.reused_from": made["mlflow_run_id"] or made["run_uid"]})
                    facts |= {"made_in": made["spec"]["folder"], "waited": 0.0}
                    facts |= {name: made[name] for name in ("device", "seconds", "versions")}
                    facts["ranks"] = made.get("ranks", 1)
                    facts["precision"] = made.get("precision", "auto")
                else:
                    result, measured = self._compute(stage, work, reporter, journal)
                    facts |= measured
                write_records(
                    work.draft, self.spec, result, hashes, **facts, mlflow_run_id=journal.run_id(), run_uid=uid
                )
                work.finished.touch()
                self._drop_scratch(work)
            self.watch.check()
            refuse_ignored_outputs(root, work.draft, self.spec.folder)
            if stage.needs_registry():
                mark_pending(self.workspace, uid)
            work.publish(outputs_of(stage), root / self.spec.folder)
            shared.offer()
            record_outputs(journal, work.draft)
        return read_json(work.draft / "manifest.json")["summary"]

    def _still_holds(self, stage: Stage, work: WorkFolder, has_side_effects: bool) -> bool:
        """Return whether work that an earlier run finished can be used. A rollback may have come in between."""
        if stage.needs_registry():
            return names_the_champion(self.workspace.stores.parent, work.draft / RECEIPT)
        return not (stage.always_runs() or has_side_effects)

    def _registry(self, stage: Stage, reporter: JobReporter, journal: Journal) -> ProjectRegistry:
        remote = Remote(Workspace(self.workspace.stores.parent), reporter.note, NO_REMOTE not in os.environ)
        mlflow = MlflowRegistry(self.workspace.stores, journal, self.watch.check_inputs)
        registry = ProjectRegistry(self.workspace, self.spec.recipe, reporter.note, remote, mlflow)
        if stage.needs_registry():
            reconcile_stage(registry, self.spec, stage)
        return registry

    def _compute(
        self, stage: Stage, work: WorkFolder, reporter: JobReporter, journal: Journal
    ) -> tuple[Result, dict[str, Any]]:
        """With the device and the time that it took."""
        self._require_inputs()
        work.scratch.mkdir(exist_ok=True)
        context = context_for(
            self.workspace,
            self.spec,
            self.resources,
            out=work.draft,
            scratch=work.scratch,
            reporter=reporter,
            registry=None if self.spec.is_smoke else self._registry(stage, reporter, journal),
            watch=self.watch,
        )
        with launch(stage, self.spec, context, self.workspace.stores) as (context, run, waited):
            started = time.monotonic()
            check_datasets(stage, context)
            result = self._attempt(run, context)
        if not self.watch.has_read_all:
            self.watch.check_inputs()
        for name in stage.outputs():
            if not (work.draft / name).exists():
                raise BurnishError(f"The {self.spec.kind} kind did not write its output {name}.")
        hardware = {
            "device": context.device,
            "ranks": context.resources.ranks,
            "precision": context.resources.precision,
        }
        return result, hardware | {"seconds": round(time.monotonic() - started, 1), "waited": waited}

    def _require_inputs(self) -> None:
        """Which steps a stage keeps is known only once it has run."""
        for name, found in self.spec.inputs.items():
            if found.path and not (path := self.workspace.root / found.path).exists():
                there = ", ".join(sorted(one.name for one in path.parent.glob("*"))) or "nothing"
                raise UserError(f"{name} is missing: {self.workspace.relative(path.parent)} holds {there}.")

    def _attempt(self, run: Callable[[], Result], context: Context) -> Result:
        def afresh() -> Result:
            remove(context.out)
            context.out.mkdir()
            return run()

        try:
            return with_retries(afresh, "reach the network", context.reporter.note)
        except BaseException:
            shutil.rmtree(context.out, ignore_errors=True)
            raise

    def _drop_scratch(self, work: WorkFolder) -> None:
        kept: Path = JobFiles(self.workspace, self.spec.recipe, self.spec.name).kept_checkpoints
        remove(kept)
        if self.resources.keep_checkpoints and (work.scratch / "checkpoints").exists():
            kept.parent.mkdir(parents=True, exist_ok=True)
            (work.scratch / "checkpoints").rename(kept)
        remove(work.scratch)
