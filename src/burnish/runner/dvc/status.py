"""What is stale and why, from dvc.lock and hashes. `dvc status` fails during a run and sees only direct changes."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from burnish.recipe.dvc_file import dvc_path, dvc_stages
from burnish.recipe.graph import Graph, Job
from burnish.recipe.loading import PLAN
from burnish.recipe.spec import Spec
from burnish.runner.dvc.receipts import names_the_champion
from burnish.runner.dvc.repo import Hasher, has_dvc, read_lock
from burnish.runner.dvc.upgrade import newly_tracked
from burnish.runner.job_files import JobFiles
from burnish.runner.manifest import settings_of
from burnish.system.storage import read_json

_ALWAYS = "it always runs"
State = Literal["fresh", "stale", "running"]


@dataclass(frozen=True)
class Status:
    state: State
    why: list[str]


class Freshness:
    """One look at the workspace."""

    def __init__(self, graph: Graph, ignores_always: bool = False) -> None:
        self.ignores_always = ignores_always  # whether a stage that always runs can count as fresh
        self.graph, self.root = graph, graph.recipe.workspace.root
        self.lock = read_lock(dvc_path(graph)) if has_dvc(self.root) else {}
        self.hash_of = Hasher(self.root)

    def by_job(self) -> dict[str, Status]:
        statuses: dict[str, Status] = {}
        for name, job in self.graph.jobs.items():
            if JobFiles(self.graph.recipe.workspace, job.spec.recipe, name).is_running():
                statuses[name] = Status("running", [])
                continue
            waiting = [need for need in job.needs if statuses[need].state != "fresh"]
            why = self.reasons(job, ignoring=waiting) + [f"it follows {need}" for need in waiting]
            statuses[name] = Status("stale" if why else "fresh", why if name in self.lock else why[:1])
        return statuses

    def by_stage(self) -> dict[str, Status]:
        """By the recipe's names. A stage with parts is as its parts are."""
        jobs, stages = self.by_job(), {}
        for stage in self.graph.recipe.entries:
            names = self.graph.jobs_of(stage)
            states = {jobs[name].state for name in names}
            own = [f"it follows {name}" for name in names]
            why = dict.fromkeys(reason for name in names for reason in jobs[name].why if reason not in own)
            state: State = "running" if "running" in states else "stale" if "stale" in states else "fresh"
            stages[stage] = Status(state, list(why))
        return stages

    def reasons(self, job: Job, ignoring: list[str] | None = None) -> list[str]:
        """Why DVC would run this step now. The outputs of the steps in `ignoring` are about to change anyway."""
        if (entry := self.lock.get(job.name)) is None:
            return ["it has not run"]
        skipped = tuple(f"{self.graph.jobs[name].spec.folder}/" for name in ignoring or ())
        return list(self._reasons(job, entry, skipped))

    def current(self) -> list[str]:
        """The steps whose outputs follow from today's inputs, counting those that always run."""
        changed = {name for name, job in self.graph.jobs.items() if set(self.reasons(job)) - {_ALWAYS}}
        return [name for name in self.graph.jobs if not changed.intersection(self.graph.upstream([name]))]

    def missing_outputs(self, job: Job) -> list[str]:
        """Those that the last good run made, and that DVC's cache can give back."""
        recorded = _hashes(self.lock.get(job.name, {}), "outs")
        return [path for path in job.outs if path in recorded and not (self.root / path).exists()]

    def missing_hashes(self, jobs: Iterable[str]) -> list[str]:
        """Of all the outputs of those steps that lack one."""
        lacking = [name for name in jobs if self.missing_outputs(self.graph.jobs[name])]
        return [out["md5"] for name in lacking for out in self.lock[name]["outs"] if "md5" in out]

    def is_plan_fresh(self) -> bool:
        entry, recipe = self.lock.get(PLAN), self.graph.recipe
        if entry is None or entry.get("cmd", "").replace(r"\${", "${") != dvc_stages(self.graph)[PLAN]["cmd"]:
            return False
        hashes = _hashes(entry, "deps") | _hashes(entry, "outs")
        is_same = entry.get("params") == {one.name: one.data for one in recipe.document.chain()}
        return is_same and all(self.hash_of(path) == recorded for path, recorded in hashes.items())

    def _reasons(self, job: Job, entry: dict[str, Any], skipped: tuple[str, ...]) -> Iterator[str]:
        receipt = self.root / job.receipt
        if job.stage.needs_registry() and not ("deps" in entry and names_the_champion(self.root, receipt)):
            yield "the champion has changed"
            return
        if not job.is_frozen:
            yield from self._input_reasons(job, entry, skipped)
        yield from self._output_reasons(job, _hashes(entry, "outs"))

    def _input_reasons(self, job: Job, entry: dict[str, Any], skipped: tuple[str, ...]) -> Iterator[str]:
        deps = _hashes(entry, "deps")
        if job.stage.always_runs() and not self.ignores_always:
            yield _ALWAYS
        spec_md5 = hashlib.md5(job.spec.text().encode(), usedforsecurity=False).hexdigest()
        if deps.get(job.spec_file) != spec_md5 and not newly_tracked(self.graph, job, entry):
            added = [f"it now reads {path}" for path in job.spec.deps if path not in deps]
            yield from self._spec_changes(job) or added[:3] or ["its settings changed"]
        for path in job.spec.deps:
            if path in deps and not path.startswith(skipped) and self.hash_of(path) != deps[path]:
                yield f"{path} changed"

    def _output_reasons(self, job: Job, outs: dict[str, str]) -> Iterator[str]:
        current = {path: self.hash_of(path) for path in job.outs if path in outs}
        if missing := [path for path, found in current.items() if found is None]:
            yield "its outputs are missing" if len(missing) > 1 else f"{missing[0]} is missing"
        for path, found in current.items():
            if found not in (None, outs[path]):
                yield f"{path} is not as DVC recorded it"

    def _spec_changes(self, job: Job) -> list[str]:
        try:
            old = Spec.model_validate(read_json(self.root / job.spec.folder / "manifest.json")["spec"])
        except (OSError, ValueError, KeyError):
            return []
        before, after = _facts(old), _facts(job.spec)
        return [
            f"{name} changed from {_shown(before, name)} to {_shown(after, name)}"
            for name in after | before
            if before.get(name, ...) != after.get(name, ...)
        ]


def _facts(spec: Spec) -> dict[str, Any]:
    places = {f"the model {name}": found.commit or found.path for name, found in spec.inputs.items() if not found.stage}
    pins = {f"the dataset {name}": commit for name, commit in spec.dataset_commits.items()}
    return settings_of(spec) | places | pins | {f"burnish's {spec.kind} code": spec.revision}


def _shown(facts: dict[str, Any], name: str) -> str:
    text = str(facts.get(name, "its default"))
    return text if len(text) <= 48 else f"{text[:45]}..."


def _hashes(entry: dict[str, Any], section: str) -> dict[str, str]:
    return {item["path"]: item.get("md5") for item in entry.get(section, ())}
