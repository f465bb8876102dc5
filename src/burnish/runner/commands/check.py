"""`burnish check`: try the data and the models against each stage, without training."""

import shutil
import tempfile
from dataclasses import dataclass, field, replace
from math import ceil, inf
from pathlib import Path
from typing import TYPE_CHECKING

from burnish.errors import UserError
from burnish.kinds.context import Context, Location
from burnish.kinds.stage import Estimate, Product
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
    recipe: str
    estimates: dict[str, Estimate] = field(default_factory=dict)
    remarks: dict[str, str] = field(default_factory=dict)
    memory: dict[str, int] = field(default_factory=dict)  # what each step's device has
    notes: list[tuple[str, str]] = field(default_factory=list)  # on how a step will use its resources
    warnings: list[str] = field(default_factory=list)


def check_recipe(workspace: Workspace, file: Path, display: Display, gpu_memory: float | None = None) -> CheckReport:
    """With `gpu_memory`, in GB, the stages are planned for such GPUs instead of for this machine."""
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
    def __init__(self, graph: Graph, scratch: Path, display: Display, gpu_memory: float | None = None) -> None:
        self.graph, self.scratch, self.display = graph, scratch, display
        self.planned = None if gpu_memory is None else ceil(gpu_memory * 2**30)
        self.workspace = graph.recipe.workspace
        self.report = CheckReport(graph.recipe.document.name)
        self.statuses = Freshness(graph).by_job()
        # For each step, its output or something that will be like it.
        self.stand_ins: dict[str, Location] = {}
        # For each model that is still to be trained, the type of its files, which may not be its stand-in's.
        self.saved_dtypes: dict[str, torch.dtype] = {}

    def run(self) -> CheckReport:
        for name, job in self.graph.jobs.items():
            if not job.stage.parts():
                with self.graph.recipe.placing(job.spec.stage):
                    self._check(job)
            # For an adapter, the model that it adapts stands in.
            output = f"{job.spec.folder}/{job.stage.product().output}"
            if (self.statuses[name].state == "fresh" or job.stage.always_runs()) and (
                self.workspace.root / output
            ).exists():
                self.stand_ins[name] = Location(stage=name, path=output)
                self.saved_dtypes.pop(name, None)
        stale = [name for name, status in self.statuses.items() if status.state != "fresh"]
        needed = sum(self.report.estimates.get(name, Estimate()).disk for name in stale)
        if not self.planned and needed > (free := shutil.disk_usage(self.workspace.root).free):
            self.report.warnings.append(
                f"The stale stages may need {needed / 2**20:,.0f} MB of disk, and {free / 2**20:,.0f} MB is free. "
                "`burnish clean` shows what can go."
            )
        return self.report

    def _check(self, job: Job) -> None:
        inputs, stage = self._known(job.spec.inputs), job.stage
        unknown = sorted({str(found.stage) for name, found in job.spec.inputs.items() if name not in inputs})
        context = self._context(job, inputs)
        models = [wanted for wanted in stage.inputs() if Product.model in wanted.accepts and not wanted.dataset_type]
        check_datasets(stage, context)
        self._check_outside_models(job, context)
        estimate, bare = Estimate(), self._without_tokenizer([inputs.get(wanted.name) for wanted in models])
        if stage.runs_in_check and self.statuses[job.name].state == "fresh":
            estimate = _counted(read_json(self.workspace.root / job.spec.folder / "metrics.json"))
        elif stage.runs_in_check and not unknown and not bare:
            context.out.mkdir(parents=True)
            estimate = _counted(stage.run(context).metrics)
            self.stand_ins[job.name] = Location(stage=job.name, path=str(context.out / stage.product().output))
        elif all(wanted.name in inputs for wanted in models):
            estimate = stage.estimate_from_config(context) if bare else stage.estimate_on_data(context)
            if models and (work := estimate.workload):
                estimate = self._with_saved_dtypes(job, models[0].name, estimate, work)
                self._check_sampler(models[0].name, context, work)
            # A model's tokenizer and size are those of the model from which it is trained.
            if models and stage.uses_device and stage.product().output == Product.model.output:
                self.stand_ins[job.name] = inputs[models[0].name]
        self.report.estimates[job.name] = estimate
        if bare and estimate.rows is None:
            self.report.remarks[job.name] = f"no rows were read, since {bare} has no tokenizer"
        elif unknown and (stage.uses_device or stage.runs_in_check) and estimate.rows is None:
            verb = "has" if len(unknown) == 1 else "have"
            self.report.remarks[job.name] = f"more is known once {' and '.join(unknown)} {verb} run"
        if stage.uses_device:
            said = devices.checked(stage, job.resources, context.device)
            self.report.notes += [(job.name, remark) for remark in said]
        if estimate.memory:
            self._compare_memory(job, context, estimate)

    def _with_saved_dtypes(self, job: Job, model: str, estimate: Estimate, work: "Workload") -> Estimate:
        """Correct the survey for the type in which its model will be saved, and note the type that it saves."""
        from burnish.training.memory.estimate import disk_for

        if stored := self.saved_dtypes.get(job.spec.inputs[model].stage or ""):
            work = replace(work, model=replace(work.model, stored=stored))
            estimate = replace(estimate, workload=work, disk=disk_for(work) if work.training else estimate.disk)
        if work.training:
            self.saved_dtypes[job.name] = work.saved_dtype()
        return estimate

    def _check_sampler(self, model: str, context: Context, work: "Workload") -> None:
        from burnish.sampling.vllm.start import check_sampler_devices

        if work.uses_vllm(context.resources, context.device):
            check_sampler_devices(context.model(model), context.resources, context.device)

    def _check_outside_models(self, job: Job, context: Context) -> None:
        for wanted in job.stage.inputs():
            if (found := job.spec.inputs[wanted.name]).stage is None and found.base is None and job.stage.uses_device:
                from burnish.models.loading import empty_model

                is_scorer = wanted.accepts == (Product.reward_model,)
                empty_model(context.model(wanted.name), "score" if is_scorer else "language")

    def _without_tokenizer(self, models: list[Location | None]) -> str | None:
        """A plan may be made for a model of which only the config is here."""
        folders = [one.path for one in models if self.planned and one and one.path]
        return next((one for one in folders if not _has_tokenizer(self.workspace.root / one)), None)

    def _compare_memory(self, job: Job, context: Context, estimate: Estimate) -> None:
        from burnish.runner.commands.memory_fit import MemoryFit

        found = MemoryFit(job.stage, context, estimate, self.planned)
        self.report.estimates[job.name] = replace(estimate, memory=found.memory.needed)
        self.report.memory |= {job.name: found.capacity} if found.capacity else {}
        self.report.notes += [(job.name, note) for note in found.notes()]
        self.report.warnings += found.warnings(job.name)

    def _known(self, locations: dict[str, Location]) -> dict[str, Location]:
        found = {
            name: self.stand_ins.get(one.stage) if one.stage else one.chain()[-1] for name, one in locations.items()
        }
        return {name: one for name, one in found.items() if one}

    def _context(self, job: Job, inputs: dict[str, Location]) -> Context:
        resources = devices.resources_of(job.stage, job.resources)
        if not job.stage.uses_device:
            device = "cpu"
        elif self.planned:
            device = "cuda"
            devices.checked(job.stage, job.resources, device)
        else:
            device = devices.devices_for(job.stage, job.resources)[0][0].type
        return context_for(
            self.workspace,
            job.spec,
            resources,
            inputs=inputs,
            training_data=self._known(job.spec.training_data),
            out=self.scratch / job.name / "out",
            scratch=self.scratch / job.name / "scratch",
            reporter=JobReporter(job.name, self.display),
            device=device,
        )


def _has_tokenizer(folder: Path) -> bool:
    return any(word in file.name for file in folder.iterdir() for word in ("token", "vocab"))


def _counted(metrics: dict[str, float]) -> Estimate:
    return Estimate(rows=int(sum(metrics.get(f"rows_{split}", 0) for split in ("train", "validation", "test"))))
