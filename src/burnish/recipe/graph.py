"""A recipe as steps. A step is one DVC stage: a stage of the recipe, or a part of one."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter

from burnish import plugins
from burnish.core.settings import Resources
from burnish.errors import SettingError
from burnish.kinds.context import Location
from burnish.kinds.dataset import check_shapes
from burnish.kinds.stage import BASE, ORIGIN, RECEIPT, Input, Product, Stage
from burnish.recipe import past_runs
from burnish.recipe.loading import PART_SEPARATOR, Recipe
from burnish.recipe.pins import HubReference, Pins
from burnish.recipe.references import dependencies, resolve, stage_folder
from burnish.recipe.spec import Spec
from burnish.user_code.imports import imported_by

COMMON_OUTPUTS = ("metrics.json", "README.md", "manifest.json")


def outputs_of(stage: Stage) -> list[str]:
    return [*stage.outputs(), *COMMON_OUTPUTS]


@dataclass(frozen=True)
class Job:
    spec: Spec
    stage: Stage
    resources: Resources
    needs: tuple[str, ...]  # steps
    is_frozen: bool = False
    named_by: Mapping[str, str | None] | None = None  # for a step of a try, the hashes that went into its name

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def spec_file(self) -> str:
        return f"{self.spec.plan_folder}/{self.spec.job}.json"

    @property
    def receipt(self) -> str:
        """The path of a gate's receipt."""
        return f"{self.spec.folder}/{RECEIPT}"

    @property
    def outs(self) -> list[str]:
        return [f"{self.spec.folder}/{name}" for name in outputs_of(self.stage)]


@dataclass(frozen=True)
class Graph:
    recipe: Recipe
    jobs: dict[str, Job]  # each after those that it needs
    hub_references: list[HubReference]

    def upstream(self, names: Iterable[str]) -> list[str]:
        """These steps and all that they need, in order."""
        wanted = set(names)
        for name in reversed(self.jobs):
            if name in wanted:
                wanted.update(self.jobs[name].needs)
        return [name for name in self.jobs if name in wanted]

    def frozen_models(self) -> list[Job]:
        """Return the frozen steps whose models hold the recipe's chat format as it was when they were trained."""
        frozen = (job for job in self.jobs.values() if job.is_frozen and job.stage.uses_chat)
        return [job for job in frozen if job.stage.product() is Product.model]

    def gates(self) -> list[Job]:
        """Return the jobs that judge a model and may register it as the champion."""
        return [job for job in self.jobs.values() if job.stage.needs_registry()]

    def side_effect_jobs(self) -> list[str]:
        """Return the releases, and the steps after them that run no model. No cache may stand in for those."""
        after: set[str] = set()
        for name, job in self.jobs.items():
            if job.stage.needs_registry() or after.intersection(job.needs) or self._reads_receipt(job):
                after.add(name)
        return [
            name
            for name, job in self.jobs.items()
            if name in after and (job.stage.needs_registry() or not job.stage.uses_device)
        ]

    def _reads_receipt(self, job: Job) -> bool:
        """Return whether the step's deps hold a receipt or its folder, as when one recipe deploys another's release."""
        paths = (self.recipe.workspace.root / path for path in job.spec.deps)
        return any(
            one.match(f"out/*/*/{RECEIPT}") or (one.match("out/*/*") and (one / RECEIPT).exists()) for one in paths
        )

    def jobs_of(self, stage: str) -> list[str]:
        return [name for name, job in self.jobs.items() if job.spec.stage == stage]


def build_graph(recipe: Recipe, pins: Pins) -> Graph:
    return _Builder(recipe, pins).graph()


def locate_model(graph: Graph, name: str, pins: Pins) -> Location:
    """As a stage that named it would get it."""
    builder = _Builder(graph.recipe, pins)
    builder.graph()
    return builder.with_base(builder.locate(name, Input((), name, (Product.model, Product.reward_model))))


class _Builder:
    def __init__(self, recipe: Recipe, pins: Pins) -> None:
        self.recipe, self.pins = recipe, pins
        self.stages = {name: entry.stage for name, entry in recipe.entries.items()}
        self.references: list[HubReference] = []
        self.inputs: dict[str, dict[str, Location]] = {}
        self.lineages: dict[str, list[str]] = {}
        self.past_data: dict[str, dict[str, Location]] = {}  # what trained each past run's model, by its path

    def graph(self) -> Graph:
        resolve(self.recipe, Input((), BASE, (Product.model,)))
        for name, stage in self.stages.items():
            with self.recipe.placing(name):
                self.inputs[name] = {wanted.name: self.locate(name, wanted) for wanted in stage.inputs()}
                stage.check_wiring(self.stages)
        jobs: dict[str, Job] = {}
        for name in self._order():
            with self.recipe.placing(name):
                jobs |= {job.name: job for job in self._jobs(name)}
        return Graph(self.recipe, jobs, self.references)

    def locate(self, stage: str, wanted: Input) -> Location:
        found = resolve(self.recipe, wanted)
        if found.stage and wanted.dataset_type:
            check_shapes(wanted.key, found.stage, self.stages[found.stage].shapes() or (), wanted.dataset_type)
        is_base = wanted.name == BASE
        key = ("model",) if is_base else ("stages", stage, *wanted.key)
        if found.path and found.path.startswith(f"{past_runs.FOLDER}/"):
            self.references.append(
                HubReference("run", name := found.path.removeprefix(f"{past_runs.FOLDER}/"), key, ())
            )
            if pin := self.pins.get("run", {}).get(name):
                with self.recipe.document.placing(*key):
                    found = past_runs.pinned_location(pin, name, wanted.accepts)
                self.past_data[str(found.path)] = {
                    one: Location(path=path) for one, path in pin["training_data"].items()
                }
        if found.hub is None:
            return found
        self.references.append(HubReference("model", found.hub, key, (BASE if is_base else stage,)))
        return Location(hub=found.hub.partition("@")[0], commit=self.pins["model"].get(found.hub))

    def with_base(self, found: Location) -> Location:
        """Once every stage's inputs are known, and known to form no cycle."""
        base = found.stage and self.stages[found.stage].merges_into(str(found.path).rpartition("/")[2])
        return found.model_copy(update={"base": self.with_base(self.inputs[str(found.stage)][base])}) if base else found

    def _needs(self, stage: str) -> list[str]:
        return [found.stage for found in self.inputs[stage].values() if found.stage]

    def _order(self) -> list[str]:
        """As written, except that a stage comes after those that it needs."""
        try:
            TopologicalSorter({name: self._needs(name) for name in self.stages}).prepare()
        except CycleError as error:
            cycle = error.args[1][::-1]
            problem = f"is part of a cycle: {' needs '.join(cycle)}. Change one of these references."
            raise self.recipe.document.error(SettingError(("stages", cycle[0]), problem)) from None
        return list(dict.fromkeys(before for name in self.stages for before in self._lineage(name)))

    def _lineage(self, stage: str) -> list[str]:
        """Return the stage after everything behind it. It is cached: each round of sample and DPO doubles the paths."""
        if stage not in self.lineages:
            behind = (before for need in self._needs(stage) for before in self._lineage(need))
            self.lineages[stage] = list(dict.fromkeys([*behind, stage]))
        return self.lineages[stage]

    def _jobs(self, name: str) -> Iterator[Job]:
        stage, folder = self.stages[name], stage_folder(self.recipe, name)
        parts: dict[str, Job] = {}
        for label, part in stage.parts().items():
            slug = re.sub(r"[^\w-]+", "_", label).strip("_")
            job = self._reading_job(name, f"{name}{PART_SEPARATOR}{slug}", f"{folder}/parts/{slug}", part)
            for other in (other for other in parts if parts[other].name.lower() == job.name.lower()):
                raise SettingError((), f"has {other} and {label}, whose names are too alike. Rename one.")
            parts[label] = job
        yield from parts.values()
        if not parts:
            yield self._reading_job(name, name, folder, stage)
            return
        inputs = {label: Location(stage=job.name, path=job.spec.folder) for label, job in parts.items()}
        deps = [path for job in parts.values() for path in job.outs if not path.endswith(COMMON_OUTPUTS[1:])]
        origins = plugins.origins(self._plugin_uses(name, stage))
        deps += [file for file, version in origins.items() if version is None]
        deps += self._imports(plugins.source_files(self._plugin_uses(name, stage), self.recipe.workspace.root))
        yield self._job(name, name, folder, stage, inputs=inputs, deps=deps, plugins=origins)

    def _reading_job(self, name: str, job: str, folder: str, stage: Stage) -> Job:
        inputs = {wanted.name: self.inputs[name][wanted.name] for wanted in stage.inputs()}
        training_data: dict[str, Location] = {}
        files, stages, outputs = dict(stage.files()), {}, []
        uses = self._plugin_uses(name, stage)
        for wanted in stage.inputs():
            training_data |= self._training_data(inputs[wanted.name]) if wanted.with_training_data else {}
            if (source := inputs[wanted.name].stage) is None:
                continue
            behind, theirs = self.stages[source], self.inputs[source]
            for one in (one for one in behind.inputs() if one.passed_on):
                inputs[one.name] = theirs[one.name]
                training_data |= self._training_data(theirs[one.name]) if one.with_training_data else {}
            for one in (one for one in behind.inputs() if wanted.with_origin and one.key == ("model",)):
                inputs[ORIGIN] = theirs[one.name]
            if wanted.with_settings:
                stages[source] = self.recipe.entries[source].kind, behind.model_dump(mode="json", exclude_defaults=True)
                uses += self._plugin_uses(source, behind)
                outputs += [f"{stage_folder(self.recipe, source)}/{output}" for output in behind.outputs()]
                files |= {(*wanted.key, *key): pattern for key, pattern in behind.files().items()}
        origins = plugins.origins(uses)
        files |= {("plugins", file): file for file, version in origins.items() if version is None}
        if stage.uses_chat and (template := self.recipe.chat.template_file()):
            files["chat_template",] = str(template)
        inputs = {key: self.with_base(found) for key, found in inputs.items()}
        paths = [one.path for found in (*inputs.values(), *training_data.values()) for one in found.chain() if one.path]
        paths += outputs + [path for key, one in files.items() for path in dependencies(self.recipe, key, one)]
        for model in (one for found in inputs.values() for one in found.chain() if one.path and not one.stage):
            if not str(model.path).startswith(f"{past_runs.FOLDER}/"):
                paths += dependencies(self.recipe, (), str(model.path))
        paths += self._imports([*files.values(), *plugins.source_files(uses, self.recipe.workspace.root)])
        commits = {}
        for dataset in stage.hub_datasets():
            self.references.append(HubReference("dataset", dataset.name, ("stages", name, *dataset.key), (name,)))
            commits[dataset.name] = self.pins["dataset"].get(dataset.name)
        deps = list(dict.fromkeys(paths))
        return self._job(
            name,
            job,
            folder,
            stage,
            inputs=inputs,
            deps=deps,
            training_data=training_data,
            dataset_commits=commits,
            stages=stages,
            plugins=origins,
        )

    def _imports(self, patterns: Iterable[str]) -> list[str]:
        modules = imported_by(self.recipe.workspace.root, patterns)
        return [path for module in modules for path in dependencies(self.recipe, (), module)]

    def _plugin_uses(self, name: str, stage: Stage) -> list[plugins.Use]:
        kind = self.recipe.entries[name].kind
        return [("kind", kind), ("trainer", kind), *stage.plugin_uses()]

    def _training_data(self, model: Location) -> dict[str, Location]:
        data = dict(self.past_data.get(str(model.path), {}))
        trained = (
            [name for name in self._lineage(model.stage) if self.stages[name].product().output == "model"]
            if model.stage
            else []
        )
        for found in (found for name in trained for found in self.inputs[name].values()):
            data |= self.past_data.get(str(found.path), {})
            if found.stage and self.stages[found.stage].product() is Product.dataset:
                data[found.stage] = found
        return data

    def _job(self, name: str, job: str, folder: str, stage: Stage, **reads: object) -> Job:
        recipe, entry = self.recipe, self.recipe.entries[name]
        shared = {"seed": recipe.seed, "chat": recipe.chat, "trust_remote_code": recipe.trust_remote_code}
        spec = Spec.model_validate(
            {
                "format": 1,
                "recipe": recipe.name,
                "stage": name,
                "step": job,
                "folder": folder,
                "kind": entry.kind,
                "revision": entry.stage.revision,
                "settings": stage.model_dump(mode="json", exclude_defaults=True),
                **(shared if stage.uses_chat else {}),
                "is_smoke": recipe.is_smoke and not entry.is_frozen and (stage.uses_device or bool(stage.parts())),
                **reads,
            }
        )
        # As under DVC, nothing upstream reaches through a frozen stage.
        needs = [
            one.stage for found in spec.inputs.values() for one in found.chain() if one.stage and not entry.is_frozen
        ]
        return Job(spec, stage, entry.resources, tuple(dict.fromkeys(needs)), entry.is_frozen)
