"""`burnish check`: test the data and the models against each stage and estimate its needs, without training."""

import shutil
import tempfile
from dataclasses import dataclass, field, replace
from math import ceil, inf
from pathlib import Path
from typing import TYPE_CHECKING

from burnish.errors import UserError
from burnish.kinds.context import Context, Location
from burnish.kinds.releases import is_release
from burnish.kinds.stage import Estimate, Product
from burnish.kinds.training import TrainingStage
from burnish.recipe.graph import Graph, Job
from burnish.recipe.workspace import Workspace
from burnish.runner.display import Display
from burnish.runner.dvc.plan import checked_graph, write_dvc_file
from burnish.runner.dvc.recovery import recover_if_idle, unless_busy
from burnish.runner.dvc.repo import has_dvc
from burnish.runner.dvc.status import Freshness
from burnish.runner.job.execute import JobReporter, check_datasets, context_for
from burnish.runner.launch import devices
from burnish.runner.release.versions import check_registry
from burnish.system.storage import read_json

if TYPE_CHECKING:
    import torch

    from burnish.training.memory.workload import Workload


@dataclass
class CheckReport:
    """What `burnish check` found out, by job."""

    recipe: str
    estimates: dict[str, Estimate] = field(default_factory=dict)
    remarks: dict[str, str] = field(default_factory=dict)  # why a job's estimate is incomplete
    memory: dict[str, int] = field(default_factory=dict)  # the bytes that each job's device has
    notes: list[tuple[str, str]] = field(default_factory=list)  # a job, and how it will use its resources
    warnings: list[str] = field(default_factory=list)


def check_recipe(workspace: Workspace, file: Path, display: Display, gpu_memory: float | None = None) -> CheckReport:
    """Validate a recipe, dry-run its jobs and bring its dvc.yaml up to date.

    With `gpu_memory`, in GB, the jobs are planned for GPUs of that size instead of for this machine.
    """
    if gpu_memory is not None and not 0 < gpu_memory < inf:
        raise UserError(f"--gpu-memory is {gpu_memory:g}, and must be a number of GB above 0.")
    graph = checked_graph(workspace, file, display.say)
    check_registry(graph, graph.jobs)
    recover_if_idle(graph, display.say)
    workspace.state.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="check-", dir=workspace.state) as scratch:
        report = _DryRun(graph, Path(scratch), display, gpu_memory).run()
    with unless_busy(workspace) as is_idle:
        if is_idle and has_dvc(workspace.root) and file.is_relative_to(workspace.root):
            write_dvc_file(graph)
    return report


class _DryRun:
    """A walk through the graph that checks each job against stand-ins for the inputs that are not made yet.

    A job that prepares data really runs, in scratch space. For a model that is still to be trained, the model that it
    starts from stands in.
    """

    def __init__(self, graph: Graph, scratch: Path, display: Display, gpu_memory: float | None = None) -> None:
        self.graph = graph
        self.scratch = scratch
        self.display = display
        self.planned_gpu_bytes = None if gpu_memory is None else ceil(gpu_memory * 2**30)
        self.workspace = graph.recipe.workspace
        self.report = CheckReport(graph.recipe.document.name)
        self.statuses = Freshness(graph).by_job()
        # For each job, its output or something that will be like it.
        self.stand_ins: dict[str, Location] = {}
        # For each model that is still to be trained, the dtype of its files, which may not be its stand-in's.
        self.saved_dtypes: dict[str, torch.dtype] = {}

    def run(self) -> CheckReport:
        """Check every job in order, and then the free disk space."""
        for job in self.graph.jobs.values():
            if not job.stage.parts():  # a job with parts only gathers their outputs
                with self.graph.recipe.placing(job.spec.stage):
                    self._check(job)
            self._prefer_real_output(job)
        self._check_disk()
        return self.report

    def _prefer_real_output(self, job: Job) -> None:
        """Let later jobs read this job's real output, if that is usable.

        A job that saves only an adapter has no such output, so the model that it adapts goes on standing in.
        """
        output = f"{job.spec.folder}/{job.stage.product().output}"
        is_usable = self.statuses[job.name].state == "fresh" or job.stage.always_runs()
        if is_usable and (self.workspace.root / output).exists():
            self.stand_ins[job.name] = Location(stage=job.name, path=output)
            self.saved_dtypes.pop(job.name, None)

    def _check_disk(self) -> None:
        if self.planned_gpu_bytes:  # the plan is for another machine
            return
        stale = [name for name, status in self.statuses.items() if status.state != "fresh"]
        needed = sum(self.report.estimates.get(name, Estimate()).disk for name in stale)
        free = shutil.disk_usage(self.workspace.root).free
        if needed > free:
            self.report.warnings.append(
                f"The stale stages may need {needed / 2**20:,.0f} MB of disk, and {free / 2**20:,.0f} MB is free. "
                "`burnish clean` shows what can be deleted."
            )

    def _check(self, job: Job) -> None:
        """Check one job, and add its estimate, notes and warnings to the report."""
        stage = job.stage
        inputs = self._available(job.spec.inputs)
        waits_for = sorted({str(location.stage) for name, location in job.spec.inputs.items() if name not in inputs})
        context = self._context(job, inputs)
        model_first = sorted(stage.inputs(), key=lambda wanted: wanted.key != ("model",))
        models = [wanted.name for wanted in model_first if Product.model in wanted.accepts and not wanted.dataset_type]
        models = [name for name in models if not is_release(job.spec.inputs[name])]
        check_datasets(stage, context)
        self._check_outside_models(job, context)
        without_tokenizer = self._model_without_tokenizer([inputs.get(name) for name in models])

        estimate = Estimate()
        if stage.runs_in_check and self.statuses[job.name].state == "fresh":
            estimate = _row_count(read_json(self.workspace.root / job.spec.folder / "metrics.json"))
        elif stage.runs_in_check and not waits_for and not without_tokenizer:
            context.out.mkdir(parents=True)
            estimate = _row_count(stage.run(context).metrics)
            self.stand_ins[job.name] = Location(stage=job.name, path=str(context.out / stage.product().output))
        elif all(name in inputs for name in models):
            estimate = stage.estimate_from_config(context) if without_tokenizer else stage.estimate_on_data(context)
            workload = estimate.workload
            if models and workload:
                estimate = self._with_saved_dtypes(job, models[0], estimate, workload)
                self._check_sampler(models[0], context, workload)
            # A trained model has the tokenizer and the size of the model that it starts from.
            if models and stage.uses_device and stage.product().output == Product.model.output:
                self.stand_ins[job.name] = inputs[models[0]]
        self.report.estimates[job.name] = estimate
        self.report.notes += [(job.name, note) for note in estimate.notes]

        if estimate.rows is None:
            self._explain_missing_rows(job, without_tokenizer, waits_for)
        if stage.uses_device:
            notes = devices.checked(stage, job.resources, context.device)
            self.report.notes += [(job.name, note) for note in notes]
        if estimate.memory:
            self._compare_memory(job, context, estimate)

    def _explain_missing_rows(self, job: Job, without_tokenizer: str | None, waits_for: list[str]) -> None:
        if without_tokenizer:
            self.report.remarks[job.name] = f"no rows were read, since {without_tokenizer} has no tokenizer"
        elif waits_for and (job.stage.uses_device or job.stage.runs_in_check):
            verb = "has" if len(waits_for) == 1 else "have"
            self.report.remarks[job.name] = f"more is known once {' and '.join(waits_for)} {verb} run"

    def _with_saved_dtypes(self, job: Job, model: str, estimate: Estimate, workload: "Workload") -> Estimate:
        """Correct the estimate for the dtype in which the job's input model will be saved, and note the job's own."""
        from burnish.training.memory.estimate import disk_for

        stored = self.saved_dtypes.get(job.spec.inputs[model].stage or "")
        if stored:
            workload = replace(workload, model=replace(workload.model, stored=stored))
            disk = disk_for(workload) if workload.training else estimate.disk
            estimate = replace(estimate, workload=workload, disk=disk)
        if workload.training:
            self.saved_dtypes[job.name] = workload.saved_dtype()
        return estimate

    def _check_sampler(self, model: str, context: Context, workload: "Workload") -> None:
        from burnish.sampling.vllm.start import check_sampler_devices

        if workload.uses_vllm(context.resources, context.device):
            check_sampler_devices(context.model(model), context.resources, context.device)

    def _check_outside_models(self, job: Job, context: Context) -> None:
        """Build each model that comes from outside the recipe, without its weights, to see that it would load."""
        if not job.stage.uses_device:
            return
        for wanted in job.stage.inputs():
            location = job.spec.inputs[wanted.name]
            if location.stage is None and location.base is None:
                from burnish.models.loading import empty_model, is_reward_model, load_config

                source = context.model(wanted.name)
                if wanted.key[:1] == ("rewards",) and is_reward_model(load_config(source)):
                    empty_model(source, "classifier")  # the stage checks its labels
                else:
                    model = empty_model(source, "score" if wanted.accepts == (Product.reward_model,) else "language")
                    if wanted.key == ("model",) and isinstance(job.stage, TrainingStage):
                        job.stage.check_architecture(model, context.resources)

    def _model_without_tokenizer(self, models: list[Location | None]) -> str | None:
        """Return the folder of a model that has no tokenizer. With --gpu-memory, a model's config is enough."""
        if not self.planned_gpu_bytes:
            return None
        for model in models:
            if model and model.path and not _has_tokenizer(self.workspace.root / model.path):
                return model.path
        return None

    def _compare_memory(self, job: Job, context: Context, estimate: Estimate) -> None:
        from burnish.runner.commands.memory_fit import MemoryFit

        fit = MemoryFit(job.stage, context, estimate, self.planned_gpu_bytes)
        self.report.estimates[job.name] = replace(estimate, memory=fit.memory.needed)
        if fit.capacity:
            self.report.memory[job.name] = fit.capacity
        self.report.notes += [(job.name, note) for note in fit.notes()]
        self.report.warnings += fit.warnings(job.name)

    def _available(self, locations: dict[str, Location]) -> dict[str, Location]:
        """Return what to read for each input, leaving out those that have no stand-in yet."""
        available = {}
        for name, location in locations.items():
            stand_in = self.stand_ins.get(location.stage) if location.stage else location.chain()[-1]
            if stand_in:
                available[name] = stand_in
        return available

    def _context(self, job: Job, inputs: dict[str, Location]) -> Context:
        resources = devices.resources_of(job.stage, job.resources)
        if not job.stage.uses_device:
            device = "cpu"
        elif self.planned_gpu_bytes:
            device = "cuda"
            devices.checked(job.stage, job.resources, device)
        else:
            usable, _ = devices.devices_for(job.stage, job.resources)
            device = usable[0].type
        return context_for(
            self.workspace,
            job.spec,
            resources,
            inputs=inputs,
            training_data=self._available(job.spec.training_data),
            out=self.scratch / job.name / "out",
            scratch=self.scratch / job.name / "scratch",
            reporter=JobReporter(job.name, self.display),
            device=device,
        )


def _has_tokenizer(folder: Path) -> bool:
    return any("token" in file.name or "vocab" in file.name for file in folder.iterdir())


def _row_count(metrics: dict[str, float]) -> Estimate:
    """Return an estimate that holds the rows that a data job counted in its splits."""
    return Estimate(rows=int(sum(metrics.get(f"rows_{split}", 0) for split in ("train", "validation", "test"))))
