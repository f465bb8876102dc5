"""`burnish check`: try the data and the models against each stage, without training."""

import shutil
import tempfile
from dataclasses import dataclass, field, replace
from math import ceil, inf
from pathlib import Path
from typing import TYPE_CHECKING

from burnish.errors import UserError
from burnish.kinds.context import Context, Location
from burnish.kinds.stage import Product, Estimate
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
    surveys: dict[str, Estimate] = field(default_factory=dict)
    remarks: dict[str, str] = field(default_factory=dict)
    memory: dict[str, int] = field(default_factory=dict)  # what each step's device has
    notes: list[tuple[str, str]] = field(default_factory=list)  # on how a step will use its resources
    warnings: list[str] = field(default_factory=list)


def check_recipe(workspace: Workspace, file: Path, display: Display, gpu_memory: float | None = None) -> CheckReport:
    """With `gpu_memory`, in GB, the stages are planned for such GPUs instead of for this machine."""
    if gpu_memory is not None and not 0 < gpu_memory < inf:
        raise UserError(f"--gpu-memory is {gpu_memory:g}, and must be a number of GB above 0.")
    graph = checked_graph(workspace, file, display.say)
    check_registry(graph, graph.steps)
    recover_if_idle(graph, display.say)
    workspace.state.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="check-", dir=workspace.state) as scratch:
        checkup = _DryRun(graph, Path(scratch), display, gpu_memory).run()
    with unless_busy(workspace) as is_idle:
        if is_idle and has_dvc(workspace.root) and file.is_relative_to(workspace.root):
            write_dvc_file(graph)
    return checkup


class _DryRun:
    def __init__(self, graph: Graph, scratch: Path, display: Display, gpu_memory: float | None = None) -> None:
        self.graph, self.scratch, self.display = graph, scratch, display
        self.planned = None if gpu_memory is None else ceil(gpu_memory * 2**30)
        self.workspace = graph.recipe.workspace
        self.checkup = CheckReport(graph.recipe.document.name)
        self.statuses = Freshness(graph).by_step()
        # For each step, its output or something that will be like it.
        self.stand_ins: dict[str, Location] = {}
        # For each model that is still to be trained, the type of its files, which may not be its stand-in's.
        self.saved_dtypes: dict[str, torch.dtype] = {}

    def run(self) -> CheckReport:
        for name, step in self.graph.steps.items():
            if not step.stage.parts():
                with self.graph.recipe.placing(step.spec.stage):
                    self._check(step)
            # For an adapter, the model that it adapts stands in.
            output = f"{step.spec.folder}/{step.stage.product().output}"
            if (self.statuses[name].state == "fresh" or step.stage.always_runs()) and (
                self.workspace.root / output
            ).exists():
                self.stand_ins[name] = Location(stage=name, path=output)
                self.saved_dtypes.pop(name, None)
        stale = [name for name, status in self.statuses.items() if status.state != "fresh"]
        needed = sum(self.checkup.surveys.get(name, Estimate()).disk for name in stale)
        if not self.planned and needed > (free := shutil.disk_usage(self.workspace.root).free):
            self.checkup.warnings.append(
                f"The stale stages may need {needed / 2**20:,.0f} MB of disk, and {free / 2**20:,.0f} MB is free. "
                "`burnish clean` shows what can go."
            )
        return self.checkup

    def _check(self, step: Job) -> None:
        inputs, stage = self._known(step.spec.inputs), step.stage
        unknown = sorted({str(found.stage) for name, found in step.spec.inputs.items() if name not in inputs})
        context = self._context(step, inputs)
        models = [wanted for wanted in stage.inputs() if Product.model in wanted.accepts and not wanted.view]
        check_datasets(stage, context)
        self._check_outside_models(step, context)
        survey, bare = Estimate(), self._without_tokenizer([inputs.get(wanted.name) for wanted in models])
        if stage.is_rehearsed and self.statuses[step.name].state == "fresh":
            survey = _counted(read_json(self.workspace.root / step.spec.folder / "metrics.json"))
        elif stage.is_rehearsed and not unknown and not bare:
            context.out.mkdir(parents=True)
            survey = _counted(stage.run(context).metrics)
            self.stand_ins[step.name] = Location(stage=step.name, path=str(context.out / stage.product().output))
        elif all(wanted.name in inputs for wanted in models):
            survey = stage.sketch(context) if bare else stage.survey(context)
            if models and (work := survey.workload):
                survey = self._with_saved_dtypes(step, models[0].name, survey, work)
                self._check_sampler(models[0].name, context, work)
            # A model's tokenizer and size are those of the model from which it is trained.
            if models and stage.uses_device and stage.product().output == Product.model.output:
                self.stand_ins[step.name] = inputs[models[0].name]
        self.checkup.surveys[step.name] = survey
        if bare and survey.rows is None:
            self.checkup.remarks[step.name] = f"no rows were read, since {bare} has no tokenizer"
        elif unknown and (stage.uses_device or stage.is_rehearsed) and survey.rows is None:
            verb = "has" if len(unknown) == 1 else "have"
            self.checkup.remarks[step.name] = f"more is known once {' and '.join(unknown)} {verb} run"
        if stage.uses_device:
            said = devices.checked(stage, step.resources, context.device)
            self.checkup.notes += [(step.name, remark) for remark in said]
        if survey.memory:
            self._compare_memory(step, context, survey)

    def _with_saved_dtypes(self, step: Job, model: str, survey: Estimate, work: "Workload") -> Estimate:
        """Correct the survey for the type in which its model will be saved, and note the type that it saves."""
        from burnish.training.memory.estimate import disk_for

        if stored := self.saved_dtypes.get(step.spec.inputs[model].stage or ""):
            work = replace(work, model=replace(work.model, stored=stored))
            survey = replace(survey, workload=work, disk=disk_for(work) if work.training else survey.disk)
        if work.training:
            self.saved_dtypes[step.name] = work.saved_dtype()
        return survey

    def _check_sampler(self, model: str, context: Context, work: "Workload") -> None:
        from burnish.sampling.vllm.start import check_sampler_devices

        if work.uses_vllm(context.resources, context.device):
            check_sampler_devices(context.model(model), context.resources, context.device)

    def _check_outside_models(self, step: Job, context: Context) -> None:
        for wanted in step.stage.inputs():
            if (found := step.spec.inputs[wanted.name]).stage is None and found.base is None and step.stage.uses_device:
                from burnish.models.loading import empty_model

                is_scorer = wanted.accepts == (Product.reward_model,)
                empty_model(context.model(wanted.name), "score" if is_scorer else "language")

    def _without_tokenizer(self, models: list[Location | None]) -> str | None:
        """A plan may be made for a model of which only the config is here."""
        folders = [one.path for one in models if self.planned and one and one.path]
        return next((one for one in folders if not _has_tokenizer(self.workspace.root / one)), None)

    def _compare_memory(self, step: Job, context: Context, survey: Estimate) -> None:
        from burnish.runner.commands.memory_fit import MemoryFit

        found = MemoryFit(step.stage, context, survey, self.planned)
        self.checkup.surveys[step.name] = replace(survey, memory=found.memory.needed)
        self.checkup.memory |= {step.name: found.capacity} if found.capacity else {}
        self.checkup.notes += [(step.name, note) for note in found.notes()]
        self.checkup.warnings += found.warnings(step.name)

    def _known(self, locations: dict[str, Location]) -> dict[str, Location]:
        found = {
            name: self.stand_ins.get(one.stage) if one.stage else one.chain()[-1] for name, one in locations.items()
        }
        return {name: one for name, one in found.items() if one}

    def _context(self, step: Job, inputs: dict[str, Location]) -> Context:
        resources = devices.resources_of(step.stage, step.resources)
        if not step.stage.uses_device:
            device = "cpu"
        elif self.planned:
            device = "cuda"
            devices.checked(step.stage, step.resources, device)
        else:
            device = devices.devices_for(step.stage, step.resources)[0][0].type
        return context_for(
            self.workspace,
            step.spec,
            resources,
            inputs=inputs,
            training_data=self._known(step.spec.training_data),
            out=self.scratch / step.name / "out",
            scratch=self.scratch / step.name / "scratch",
            reporter=JobReporter(step.name, self.display),
            device=device,
        )


def _has_tokenizer(folder: Path) -> bool:
    return any(word in file.name for file in folder.iterdir() for word in ("token", "vocab"))


def _counted(metrics: dict[str, float]) -> Estimate:
    return Estimate(rows=int(sum(metrics.get(f"rows_{split}", 0) for split in ("train", "validation", "test"))))
