"""Turn a recipe into a graph of jobs. A job is one DVC stage: a stage of the recipe, or a part of one."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import Any

from burnish import plugins
from burnish.core.settings import Resources
from burnish.errors import Key, SettingError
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
# A job that gathers parts reads all of their outputs but these.
_NOT_GATHERED = ("README.md", "manifest.json")


def outputs_of(stage: Stage) -> list[str]:
    """Return the names of all of a stage's outputs, including those that every stage has."""
    return [*stage.outputs(), *COMMON_OUTPUTS]


@dataclass(frozen=True)
class Job:
    """One node of the graph, which runs in a process of its own and is cached on its own."""

    spec: Spec
    stage: Stage
    resources: Resources
    needs: tuple[str, ...]  # the jobs that must finish first
    is_frozen: bool = False
    named_by: Mapping[str, str | None] | None = None  # for a job of a try, the hashes that went into its name

    @property
    def name(self) -> str:
        """The job's name in the graph."""
        return self.spec.name

    @property
    def spec_file(self) -> str:
        """The path at which `burnish plan` writes the job's spec."""
        return f"{self.spec.plan_folder}/{self.spec.job}.json"

    @property
    def receipt(self) -> str:
        """The path of a gate's receipt."""
        return f"{self.spec.folder}/{RECEIPT}"

    @property
    def outs(self) -> list[str]:
        """The paths of the job's outputs, from the workspace."""
        return [f"{self.spec.folder}/{name}" for name in outputs_of(self.stage)]


@dataclass(frozen=True)
class Graph:
    """A recipe's jobs, and everything from outside that its lock file must pin."""

    recipe: Recipe
    jobs: dict[str, Job]  # each after those that it needs
    hub_references: list[HubReference]

    def upstream(self, names: Iterable[str]) -> list[str]:
        """Return these jobs and all that they need, in the graph's order."""
        wanted = set(names)
        for name in reversed(self.jobs):
            if name in wanted:
                wanted.update(self.jobs[name].needs)
        return [name for name in self.jobs if name in wanted]

    def frozen_models(self) -> list[Job]:
        """Return the frozen jobs whose models hold the recipe's chat format as it was when they were trained."""
        frozen = (job for job in self.jobs.values() if job.is_frozen and job.stage.uses_chat)
        return [job for job in frozen if job.stage.product() is Product.model]

    def gates(self) -> list[Job]:
        """Return the jobs that judge a model and may register it as the champion."""
        return [job for job in self.jobs.values() if job.stage.needs_registry()]

    def side_effect_jobs(self) -> list[str]:
        """Return the gates, and the jobs after them that run no model. These must never be taken from a cache."""
        from_gate_on: set[str] = set()
        for name, job in self.jobs.items():
            if job.stage.needs_registry() or from_gate_on.intersection(job.needs) or self._reads_receipt(job):
                from_gate_on.add(name)
        return [
            name
            for name, job in self.jobs.items()
            if name in from_gate_on and (job.stage.needs_registry() or not job.stage.uses_device)
        ]

    def _reads_receipt(self, job: Job) -> bool:
        """Return whether the job's deps hold a receipt or its folder, as when one recipe deploys another's release."""
        paths = (self.recipe.workspace.root / path for path in job.spec.deps)
        return any(
            path.match(f"out/*/*/{RECEIPT}") or (path.match("out/*/*") and (path / RECEIPT).exists()) for path in paths
        )

    def jobs_of(self, stage: str) -> list[str]:
        """Return the names of the jobs that make up a stage of the recipe."""
        return [name for name, job in self.jobs.items() if job.spec.stage == stage]


def build_graph(recipe: Recipe, pins: Pins) -> Graph:
    """Resolve every name and path in a recipe, and return its graph. What `pins` lacks stays unpinned."""
    return _Builder(recipe, pins).graph()


def locate_model(graph: Graph, name: str, pins: Pins) -> Location:
    """Return the location that a stage would get if it named this model."""
    return locate_input(graph, Input((), name, (Product.model, Product.reward_model)), pins)


def locate_input(graph: Graph, wanted: Input, pins: Pins) -> Location:
    """Return the location that a stage would get for this input."""
    builder = _Builder(graph.recipe, pins)
    builder.graph()  # which finds every stage's inputs, as `with_base` needs
    return builder.with_base(builder.locate(wanted.name, wanted))


@dataclass
class _Reads:
    """All that one job reads, while it is being collected."""

    inputs: dict[str, Location]
    files: dict[Key, str]  # the user's files, folders and globs, by the setting that names each
    plugin_uses: list[plugins.Use]
    training_data: dict[str, Location] = field(default_factory=dict)
    # The kind and settings, and the paths of the outputs, of the inputs that are wanted `with_settings`.
    stages: dict[str, tuple[str, dict[str, Any]]] = field(default_factory=dict)
    stage_outputs: list[str] = field(default_factory=list)


class _Builder:
    """Builds a graph in two passes: it locates every stage's inputs, and then makes each stage's jobs in order."""

    def __init__(self, recipe: Recipe, pins: Pins) -> None:
        self.recipe = recipe
        self.pins = pins
        written = {name: entry.stage for name, entry in recipe.entries.items()}
        self.stages = {name: stage.wired(name, written) for name, stage in written.items()}
        self.references: list[HubReference] = []
        self.inputs: dict[str, dict[str, Location]] = {}  # by stage, then by the input's name
        self.lineages: dict[str, list[str]] = {}
        self.past_data: dict[str, dict[str, Location]] = {}  # what trained each past run's model, by its path

    def graph(self) -> Graph:
        """Build the graph, raising a `UserError` for any reference that is wrong."""
        resolve(self.recipe, Input((), BASE, (Product.model,)))  # checked even if no stage reads it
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
        """Return where one of a stage's inputs is, and note it in `references` if it needs a pin."""
        location = resolve(self.recipe, wanted)
        if location.stage and wanted.dataset_type:
            shapes = self.stages[location.stage].shapes() or ()
            check_shapes(wanted.key, location.stage, shapes, wanted.dataset_type)
        is_base = wanted.name == BASE
        key = ("model",) if is_base else ("stages", stage, *wanted.key)
        if _is_from_past_run(location):
            location = self._pinned_past_run(location, key, wanted)
        if location.hub is None:
            return location
        self.references.append(HubReference("model", location.hub, key, (BASE if is_base else stage,)))
        return Location(hub=location.hub.partition("@")[0], commit=self.pins["model"].get(location.hub))

    def _pinned_past_run(self, location: Location, key: Key, wanted: Input) -> Location:
        """Return the real location of a `STAGE@RUN`, or the placeholder `location` if it has no pin yet."""
        name = str(location.path).removeprefix(f"{past_runs.FOLDER}/")
        self.references.append(HubReference("run", name, key, ()))
        pin = self.pins.get("run", {}).get(name)
        if not pin:
            return location
        with self.recipe.document.placing(*key):
            pinned = past_runs.pinned_location(pin, name, wanted.accepts)
        self.past_data[str(pinned.path)] = {
            dataset: Location(path=path) for dataset, path in pin["training_data"].items()
        }
        return pinned

    def with_base(self, location: Location) -> Location:
        """If the location is a bare LoRA adapter, return it with the model into which it is merged.

        Call this only once every stage's inputs are known, and known to form no cycle.
        """
        if not location.stage:
            return location
        output = str(location.path).rpartition("/")[2]
        base = self.stages[location.stage].merges_into(output)
        if not base:
            return location
        return location.model_copy(update={"base": self.with_base(self.inputs[location.stage][base])})

    def _needs(self, stage: str) -> list[str]:
        return [location.stage for location in self.inputs[stage].values() if location.stage]

    def _order(self) -> list[str]:
        """Return the stages in the recipe's order, except that each comes after those that it needs."""
        try:
            TopologicalSorter({name: self._needs(name) for name in self.stages}).prepare()
        except CycleError as error:
            cycle = error.args[1][::-1]
            problem = f"is part of a cycle: {' needs '.join(cycle)}. Change one of these references."
            raise self.recipe.document.error(SettingError(("stages", cycle[0]), problem)) from None
        return list(dict.fromkeys(earlier for name in self.stages for earlier in self._lineage(name)))

    def _lineage(self, stage: str) -> list[str]:
        """Return every stage upstream of this one, in order, and then the stage itself.

        The result is cached, because each round of `sample` and `dpo` doubles the number of paths.
        """
        if stage not in self.lineages:
            upstream = (earlier for need in self._needs(stage) for earlier in self._lineage(need))
            self.lineages[stage] = list(dict.fromkeys([*upstream, stage]))
        return self.lineages[stage]

    def _jobs(self, name: str) -> list[Job]:
        """Return a stage's one job, or else a job for each of its parts and one that gathers them."""
        stage = self.stages[name]
        folder = stage_folder(self.recipe, name)
        parts: dict[str, Job] = {}
        for label, part in stage.parts().items():
            slug = re.sub(r"[^\w-]+", "_", label).strip("_")
            job = self._working_job(name, f"{name}{PART_SEPARATOR}{slug}", f"{folder}/parts/{slug}", part)
            for other_label, other in parts.items():
                if other.name.lower() == job.name.lower():
                    raise SettingError((), f"has {other_label} and {label}, whose names are too alike. Rename one.")
            parts[label] = job
        if not parts:
            return [self._working_job(name, name, folder, stage)]
        return [*parts.values(), self._gathering_job(name, folder, stage, parts)]

    def _gathering_job(self, name: str, folder: str, stage: Stage, parts: dict[str, Job]) -> Job:
        """Return the job that reads only the outputs of a stage's parts."""
        inputs = {label: Location(stage=job.name, path=job.spec.folder) for label, job in parts.items()}
        deps = [path for job in parts.values() for path in job.outs if not path.endswith(_NOT_GATHERED)]
        uses = self._plugin_uses(name, stage)
        origins = plugins.origins(uses)
        deps += [file for file, version in origins.items() if version is None]
        deps += self._imports(plugins.source_files(uses, self.recipe.workspace.root))
        return self._job(name, name, folder, stage, inputs=inputs, deps=deps, plugins=origins)

    def _working_job(self, name: str, job: str, folder: str, stage: Stage) -> Job:
        """Return a job that reads the inputs of the stage `name`. `stage` is that stage, or one of its parts."""
        reads = self._reads(name, stage)
        deps = self._deps(reads)
        commits = {}
        for dataset in stage.hub_datasets():
            self.references.append(HubReference("dataset", dataset.name, ("stages", name, *dataset.key), (name,)))
            commits[dataset.name] = self.pins["dataset"].get(dataset.name)
        return self._job(
            name,
            job,
            folder,
            stage,
            inputs=reads.inputs,
            deps=deps,
            training_data=reads.training_data,
            dataset_commits=commits,
            stages=reads.stages,
            plugins=plugins.origins(reads.plugin_uses),
        )

    def _reads(self, name: str, stage: Stage) -> _Reads:
        inputs = {wanted.name: self.inputs[name][wanted.name] for wanted in stage.inputs()}
        reads = _Reads(inputs, dict(stage.files()), self._plugin_uses(name, stage))
        reads.files |= stage.found_files(self.recipe.workspace.root, self.recipe.workspace.cache)
        for wanted in stage.inputs():
            location = reads.inputs[wanted.name]
            if wanted.with_training_data:
                reads.training_data |= self._training_data(location)
            if location.stage is not None:
                self._add_from_producer(reads, wanted, location.stage)
        for file, version in plugins.origins(reads.plugin_uses).items():
            if version is None:
                reads.files["plugins", file] = file
        template = self.recipe.chat.template_file()
        if stage.uses_chat and template:
            reads.files[("chat_template",)] = str(template)
        reads.inputs = {input_name: self.with_base(location) for input_name, location in reads.inputs.items()}
        return reads

    def _add_from_producer(self, reads: _Reads, wanted: Input, name: str) -> None:
        """Add what a job gets from the stage `name`, which makes one of its inputs. See the flags of `Input`."""
        producer, locations = self.stages[name], self.inputs[name]
        for its_input in producer.inputs():
            if its_input.passed_on:
                reads.inputs[its_input.name] = locations[its_input.name]
                if its_input.with_training_data:
                    reads.training_data |= self._training_data(locations[its_input.name])
        if wanted.with_origin:
            for its_input in producer.inputs():
                if its_input.key == ("model",):
                    reads.inputs[ORIGIN] = locations[its_input.name]
        if wanted.with_settings:
            settings = producer.model_dump(mode="json", exclude_defaults=True)
            reads.stages[name] = (self.recipe.entries[name].kind, settings)
            reads.plugin_uses += self._plugin_uses(name, producer)
            reads.stage_outputs += [f"{stage_folder(self.recipe, name)}/{output}" for output in producer.outputs()]
            reads.files |= {(*wanted.key, *key): pattern for key, pattern in producer.files().items()}

    def _deps(self, reads: _Reads) -> list[str]:
        """Return every path that DVC must watch for a job. Their order is part of the job's identity."""
        inputs = _with_bases(reads.inputs.values())
        training_data = _with_bases(reads.training_data.values())
        paths = [location.path for location in (*inputs, *training_data) if location.path]
        paths += reads.stage_outputs
        for key, pattern in reads.files.items():
            paths += dependencies(self.recipe, key, pattern)
        for location in inputs:
            is_users_folder = location.path and not location.stage and not _is_from_past_run(location)
            if is_users_folder:
                paths += dependencies(self.recipe, (), str(location.path))
        plugin_files = plugins.source_files(reads.plugin_uses, self.recipe.workspace.root)
        paths += self._imports([*reads.files.values(), *plugin_files])
        return list(dict.fromkeys(paths))

    def _imports(self, patterns: Iterable[str]) -> list[str]:
        """Return the paths to watch for the modules that these files import."""
        modules = imported_by(self.recipe.workspace.root, patterns)
        return [path for module in modules for path in dependencies(self.recipe, (), module)]

    def _plugin_uses(self, name: str, stage: Stage) -> list[plugins.Use]:
        kind = self.recipe.entries[name].kind
        return [("kind", kind), ("trainer", kind), *stage.plugin_uses()]

    def _training_data(self, model: Location) -> dict[str, Location]:
        """Return every dataset on which a model was trained, through any number of stages and past runs."""
        datasets = dict(self.past_data.get(str(model.path), {}))
        if not model.stage:
            return datasets
        for name in self._lineage(model.stage):
            if self.stages[name].product().output != "model":
                continue
            for wanted in self.stages[name].inputs():
                location = self.inputs[name][wanted.name]
                if not wanted.is_trained_on:
                    continue
                datasets |= self.past_data.get(str(location.path), {})
                if location.stage and self.stages[location.stage].product() is Product.dataset:
                    datasets[location.stage] = location
        return datasets

    def _job(self, name: str, job: str, folder: str, stage: Stage, **reads: object) -> Job:
        """Return a job of the stage `name`. `reads` are the fields of its spec that say what it reads."""
        recipe = self.recipe
        entry = recipe.entries[name]
        fields = {
            "format": 1,
            "recipe": recipe.name,
            "stage": name,
            "step": job,
            "folder": folder,
            "kind": entry.kind,
            "revision": entry.stage.revision,
            "settings": stage.model_dump(mode="json", exclude_defaults=True),
            "defaults": stage.default_revisions(),
            "is_smoke": recipe.is_smoke and not entry.is_frozen and (stage.uses_device or bool(stage.parts())),
            **reads,
        }
        if stage.uses_chat:
            fields |= {"seed": recipe.seed, "chat": recipe.chat, "trust_remote_code": recipe.trust_remote_code}
        spec = Spec.model_validate(fields)
        # As under DVC, a frozen stage needs nothing, so no change upstream reaches through it.
        inputs = [] if entry.is_frozen else _with_bases(spec.inputs.values())
        needs = dict.fromkeys(location.stage for location in inputs if location.stage)
        return Job(spec, stage, entry.resources, tuple(needs), entry.is_frozen)


def _with_bases(locations: Iterable[Location]) -> list[Location]:
    """Return the locations, with each adapter followed by the models under it."""
    return [link for location in locations for link in location.chain()]


def _is_from_past_run(location: Location) -> bool:
    return location.path is not None and location.path.startswith(f"{past_runs.FOLDER}/")
