"""Run one job from its spec: get its result, write its records, and publish its outputs.

The result comes from the first of these that has it: a killed run that had already finished the work, another job
with the same settings and inputs, or the stage's own `run`.
"""

import os
import shutil
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from burnish.core.settings import Resources
from burnish.core.watch import Watch
from burnish.errors import BurnishError, UserError
from burnish.kinds.context import Context
from burnish.kinds.dataset import check_dataset
from burnish.kinds.stage import RECEIPT, Result, Stage
from burnish.recipe.graph import outputs_of
from burnish.recipe.spec import PLANNED_BY_ANOTHER_VERSION, Spec
from burnish.recipe.workspace import Workspace
from burnish.runner.dvc.ignore import refuse_ignored_outputs
from burnish.runner.dvc.plan import has_side_effects
from burnish.runner.dvc.receipts import names_the_champion
from burnish.runner.dvc.remote import Remote
from burnish.runner.dvc.repo import git_state
from burnish.runner.dvc.reuse import SharedResult
from burnish.runner.job_files import JobFiles, WorkFolder, drop_recorded_work, remove
from burnish.runner.launch.launch import launch
from burnish.runner.manifest import settings_of, write_records
from burnish.runner.notifications import mark_pending
from burnish.runner.processes.events import NO_REMOTE, Listener
from burnish.runner.records.mlflow_runs import open_job_run
from burnish.runner.release.registry import ProjectRegistry
from burnish.runner.release.versions import reconcile_stage
from burnish.sampling.endpoint_client import Usage
from burnish.system.retries import with_retries
from burnish.system.storage import digest, read_json, write_text
from burnish.tracking.journal import Journal, new_uid
from burnish.tracking.mirrors import Mirror, MirroredRun, mirroring
from burnish.tracking.outputs import record_curves, record_outputs
from burnish.tracking.registry import MlflowRegistry


@dataclass(frozen=True)
class JobReporter:
    """A job's `Reporter`. Notes and progress go to the listener, and metrics to the journal of its MLflow run."""

    job: str
    listener: Listener
    journal: Journal | None = None  # None while the job is only being checked
    mirrors: Sequence[Mirror] = ()
    send: Callable[..., None] | None = None  # sends an event to the flow

    def note(self, message: str) -> None:
        """Show a message to the user, and write it to the job's log."""
        if self.journal:
            print(message)  # standard output is the job's log
        self.listener.note(self.job, message)

    def progress(self, done: int, total: int, detail: str = "") -> None:
        """Update the job's progress bar."""
        self.listener.progress(self.job, done, total, detail)

    def metrics(self, values: Mapping[str, float], step: int) -> None:
        """Log the metrics of an optimiser step to MLflow and its mirrors."""
        if self.journal:
            self.journal.metrics(values, step)
        for mirror in self.mirrors:
            mirror.log(values, step)
        if self.send and any(name.startswith("validation/") for name in values):
            self.send("validated", logs={**values, "step": step})


def context_for(workspace: Workspace, spec: Spec, resources: Resources, **rest: Any) -> Context:
    """Build the `Context` of a job. `rest` has its other fields, and may replace `inputs` and `training_data`."""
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
    """Raise if an input dataset is not of the type that the stage needs. A stage with parts leaves that to them."""
    for wanted in stage.inputs():
        if wanted.dataset_type and wanted.name in context.inputs and not stage.parts():
            check_dataset(wanted.key, wanted.name, context.path(wanted.name), wanted.dataset_type)


def _origin(spec: Mapping[str, Any]) -> str:
    """Say which job made a result, given the spec in its manifest."""
    return f"{spec['step']} in a try of {spec['recipe']}" if spec.get("variant") else spec["folder"]


@dataclass(frozen=True)
class Execution:
    """One run of one job, in the current process."""

    workspace: Workspace
    spec: Spec
    resources: Resources
    watch: Watch  # watches the spec's file and its dependencies for edits
    listener: Listener
    parent_run: str  # the uid of the pipeline's MLflow run
    command: str | None = None  # the command line that runs the job again
    is_forced: bool = False  # whether to compute it even if another job's result could be reused
    title: str = ""  # of the pipeline's run, such as "support #12"
    label: str = ""  # the job's name for people, if that is not its own
    send: Callable[..., None] = lambda *_, **__: None  # sends an event to the flow

    def run(self) -> str:
        """Run the job, and return its one-line summary."""
        root = self.workspace.root
        stage = self.spec.load_stage()
        if stage.default_revisions() != self.spec.defaults:
            raise UserError(PLANNED_BY_ANOTHER_VERSION)
        hashes = {path: self.watch.hashes[root / path] for path in self.spec.deps}
        fingerprint = digest(self.spec.data(), hashes)
        drop_recorded_work(self.workspace)
        work = JobFiles(self.workspace, self.spec.recipe, self.spec.name).work(fingerprint)
        if not work.run_uid.exists():
            write_text(work.run_uid, new_uid())
        uid = work.run_uid.read_text()
        side_effects = has_side_effects(self.workspace, self.spec)
        shared = SharedResult(self.workspace, self.spec, stage, hashes, side_effects)

        with open_job_run(self.workspace, self.spec, uid, self.parent_run, hashes, self.label) as journal:
            # MLflow may take a while to create the run, and must not hold the job up.
            threading.Thread(target=self._send_run_id, args=[journal], daemon=True).start()
            reporter = JobReporter(self.spec.name, self.listener, journal, send=self.send)
            if work.finished.exists() and self._can_use_finished_work(stage, work, side_effects):
                reporter.note("An earlier run had finished this work, and was stopped before DVC recorded it.")
            else:
                work.finished.unlink(missing_ok=True)
                facts: dict[str, Any] = {"fingerprint": fingerprint, "command": self.command, "git": git_state(root)}
                reused = self._reuse(shared, work, reporter, journal)
                result, how_made = reused or self._compute(stage, work, reporter, journal)
                facts |= how_made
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

    def _send_run_id(self, journal: Journal) -> None:
        if run_id := journal.run_id():
            self.send("mlflow_run", id=run_id)

    def _reuse(
        self, shared: SharedResult, work: WorkFolder, reporter: JobReporter, journal: Journal
    ) -> tuple[Result, dict[str, Any]] | None:
        """Take over another job's result if there is one, and return it with the manifest's facts on its making."""
        if self.is_forced:
            return None
        taken = shared.take(work.draft)
        if taken is None:
            return None
        result, manifest = taken
        reporter.note(f"Taking the cached result of {_origin(manifest['spec'])}.")
        record_curves(journal, work.draft)
        journal.write("tags", tags={"burnish.reused_from": manifest["mlflow_run_id"] or manifest["run_uid"]})
        return result, {
            "made_in": manifest["spec"]["folder"],
            "waited": 0.0,
            "device": manifest["device"],
            "seconds": manifest["seconds"],
            "versions": manifest["versions"],
            "ranks": manifest.get("ranks", 1),
            "precision": manifest.get("precision", "auto"),
        }

    def _can_use_finished_work(self, stage: Stage, work: WorkFolder, has_side_effects: bool) -> bool:
        """Return whether the draft that an earlier run finished can be published as it is.

        A gate's draft cannot if the champion has changed since, as after a rollback.
        """
        if stage.needs_registry():
            return names_the_champion(self.workspace.stores.parent, work.draft / RECEIPT)
        return not (stage.always_runs() or has_side_effects)

    def _open_registry(self, stage: Stage, reporter: JobReporter, journal: Journal) -> ProjectRegistry:
        """Open the model registry. For a gate, first check that the champion's record and MLflow agree."""
        remote = Remote(Workspace(self.workspace.stores.parent), reporter.note, NO_REMOTE not in os.environ)
        mlflow = MlflowRegistry(self.workspace.stores, journal, self.watch.check_inputs)
        registry = ProjectRegistry(self.workspace, self.spec.recipe, reporter.note, remote, mlflow)
        if stage.needs_registry():
            reconcile_stage(registry, self.spec, stage)
        return registry

    def _compute(
        self, stage: Stage, work: WorkFolder, reporter: JobReporter, journal: Journal
    ) -> tuple[Result, dict[str, Any]]:
        """Run the stage, and log its metrics to the mirrors too if it runs a model."""
        spec = self.spec
        names = self.resources.report_to if stage.uses_device and not spec.is_smoke else []
        run = MirroredRun(
            journal.uid, spec.recipe, self.title or spec.recipe, self.label or spec.job, settings_of(spec)
        )
        with mirroring(names, self.workspace.stores, run, reporter.note) as mirrors:
            result, facts = self._launch(stage, work, replace(reporter, mirrors=mirrors), journal)
            for mirror in mirrors:
                mirror.summarize(result.metrics)
        return result, facts

    def _launch(
        self, stage: Stage, work: WorkFolder, reporter: JobReporter, journal: Journal
    ) -> tuple[Result, dict[str, Any]]:
        """Run the stage, and return its result with the manifest's facts on the hardware and the time taken."""
        self._require_inputs()
        work.scratch.mkdir(exist_ok=True)
        context = context_for(
            self.workspace,
            self.spec,
            self.resources,
            out=work.draft,
            scratch=work.scratch,
            reporter=reporter,
            registry=None if self.spec.is_smoke else self._open_registry(stage, reporter, journal),
            watch=self.watch,
        )
        with launch(stage, self.spec, context, self.workspace.stores) as (context, run, waited):
            self.send("working")
            started = time.monotonic()
            check_datasets(stage, context)
            result = self._run_with_retries(run, context)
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
        facts = hardware | {"seconds": round(time.monotonic() - started, 1), "waited": waited}
        if usage := Usage.of_job(work.scratch):
            facts["endpoint_usage"] = usage
            journal.metrics({"endpoint": usage})
            reporter.note(
                f"It paid for {usage['requests']:,} requests, with {usage['prompt_tokens']:,} prompt tokens and "
                f"{usage['completion_tokens']:,} completion tokens."
            )
        return result, facts

    def _require_inputs(self) -> None:
        """Raise if an input is missing. Which checkpoints a stage keeps is known only once it has run."""
        for name, location in self.spec.inputs.items():
            if not location.path:
                continue
            path = self.workspace.root / location.path
            if not path.exists():
                siblings = ", ".join(sorted(sibling.name for sibling in path.parent.glob("*"))) or "nothing"
                raise UserError(f"{name} is missing: {self.workspace.relative(path.parent)} holds {siblings}.")

    def _run_with_retries(self, run: Callable[[], Result], context: Context) -> Result:
        """Call `run` with an empty output folder, and again after each transient network error."""

        def run_in_empty_folder() -> Result:
            remove(context.out)
            context.out.mkdir()
            return run()

        try:
            return with_retries(run_in_empty_folder, "reach the network", context.reporter.note)
        except BaseException:
            shutil.rmtree(context.out, ignore_errors=True)
            raise

    def _drop_scratch(self, work: WorkFolder) -> None:
        """Delete the scratch folder, after moving the checkpoints out of it if the user wants them kept."""
        kept: Path = JobFiles(self.workspace, self.spec.recipe, self.spec.name).kept_checkpoints
        remove(kept)
        if self.resources.keep_checkpoints and (work.scratch / "checkpoints").exists():
            kept.parent.mkdir(parents=True, exist_ok=True)
            (work.scratch / "checkpoints").rename(kept)
        remove(work.scratch)
