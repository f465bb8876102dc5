"""Find which jobs are stale and why, by comparing dvc.lock with the files.

`dvc status` cannot do this: it fails while a job runs, and it lists only the jobs whose own inputs have changed.
"""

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
    """Whether a job or a stage is fresh, stale or running, with the reasons if it is stale."""

    state: State
    why: list[str]


class Freshness:
    """The freshness of a graph's jobs. It reads dvc.lock once, so make a new one after a job has run."""

    def __init__(self, graph: Graph, ignores_always: bool = False) -> None:
        self.ignores_always = ignores_always  # whether a stage that always runs can count as fresh
        self.graph = graph
        self.root = graph.recipe.workspace.root
        self.lock = read_lock(dvc_path(graph)) if has_dvc(self.root) else {}
        self.hash_of = Hasher(self.root)

    def by_job(self, names_own_stage: bool = True) -> dict[str, Status]:
        """Return each job's status. A job that needs a stale or running job is stale too.

        Without `names_own_stage`, the reasons leave out that a job follows another of the same stage.
        """
        stage_of = {job: stage for stage in self.graph.recipe.entries for job in self.graph.jobs_of(stage)}
        statuses: dict[str, Status] = {}
        for name, job in self.graph.jobs.items():
            if JobFiles(self.graph.recipe.workspace, job.spec.recipe, name).is_running():
                statuses[name] = Status("running", [])
                continue
            waiting = [need for need in job.needs if statuses[need].state != "fresh"]
            named = [need for need in waiting if names_own_stage or stage_of.get(need) != stage_of.get(name)]
            why = self.reasons(job, ignoring=waiting) + [f"it follows {need}" for need in named]
            if name not in self.lock:
                why = why[:1]  # "it has not run" says enough
            statuses[name] = Status("stale" if why or waiting else "fresh", why)
        return statuses

    def by_stage(self) -> dict[str, Status]:
        """Return the status of each stage of the recipe. A stage is running or stale if one of its jobs is."""
        jobs = self.by_job(names_own_stage=False)
        stages = {}
        for stage in self.graph.recipe.entries:
            names = self.graph.jobs_of(stage)
            why = list(dict.fromkeys(reason for name in names for reason in jobs[name].why))
            states = {jobs[name].state for name in names}
            if "running" in states:
                stages[stage] = Status("running", why)
            else:
                stages[stage] = Status("stale" if "stale" in states else "fresh", why)
        return stages

    def reasons(self, job: Job, ignoring: list[str] | None = None) -> list[str]:
        """Return why DVC would run `job` now, or nothing if it would not.

        Changes to the outputs of the jobs in `ignoring` are left out, since those jobs are about to run anyway.
        """
        if (entry := self.lock.get(job.name)) is None:
            return ["it has not run"]
        skipped = tuple(f"{self.graph.jobs[name].spec.folder}/" for name in ignoring or ())
        return list(self._reasons(job, entry, skipped))

    def current(self) -> list[str]:
        """Return the jobs whose outputs were made from the present inputs. A job that always runs can be among them."""
        changed = {name for name, job in self.graph.jobs.items() if set(self.reasons(job)) - {_ALWAYS}}
        return [name for name in self.graph.jobs if not changed.intersection(self.graph.upstream([name]))]

    def missing_outputs(self, job: Job) -> list[str]:
        """Return the job's outputs that dvc.lock records but that are not on disk."""
        recorded = _hashes(self.lock.get(job.name, {}), "outs")
        return [path for path in job.outs if path in recorded and not (self.root / path).exists()]

    def missing_hashes(self, jobs: Iterable[str]) -> list[str]:
        """Return the hashes of all outputs of each of `jobs` that has an output missing."""
        lacking = [name for name in jobs if self.missing_outputs(self.graph.jobs[name])]
        return [out["md5"] for name in lacking for out in self.lock[name]["outs"] if "md5" in out]

    def is_plan_fresh(self) -> bool:
        """Return whether DVC considers the `plan` stage, which writes the specs, up to date."""
        entry = self.lock.get(PLAN)
        if entry is None:
            return False
        # dvc.lock holds the command with `${` escaped.
        stage = dvc_stages(self.graph)[PLAN]
        if entry.get("cmd", "").replace(r"\${", "${") != stage["cmd"]:
            return False
        if _hashes(entry, "outs").keys() != {path for out in stage["outs"] for path in out}:
            return False
        if entry.get("params") != {document.name: document.data for document in self.graph.recipe.document.chain()}:
            return False
        hashes = _hashes(entry, "deps") | _hashes(entry, "outs")
        return all(self.hash_of(path) == recorded for path, recorded in hashes.items())

    def _reasons(self, job: Job, entry: dict[str, Any], skipped: tuple[str, ...]) -> Iterator[str]:
        receipt = self.root / job.receipt
        # `lock_receipts` removes a gate's "deps" when the champion changes without the gate running.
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
                yield f"{path} changed" if (self.root / path).exists() else f"{path} is missing"

    def _output_reasons(self, job: Job, outs: dict[str, str]) -> Iterator[str]:
        current = {path: self.hash_of(path) for path in job.outs if path in outs}
        if missing := [path for path, md5 in current.items() if md5 is None]:
            yield "its outputs are missing" if len(missing) > 1 else f"{missing[0]} is missing"
        for path, md5 in current.items():
            if md5 not in (None, outs[path]):
                yield f"{path} is not as DVC recorded it"

    def _spec_changes(self, job: Job) -> list[str]:
        """Describe each setting that differs from the job's last run. Return nothing if its manifest cannot be read."""
        try:
            old = Spec.model_validate(read_json(self.root / job.spec.folder / "manifest.json")["spec"])
        except (OSError, ValueError, KeyError):
            return []
        before, after = _facts(old), _facts(job.spec)
        changes = [
            f"{name} changed from {_shown(before, name)} to {_shown(after, name)}"
            for name in after | before
            if before.get(name, ...) != after.get(name, ...)
        ]
        if defaults := _changed_defaults(old, job.spec):
            changes.append(f"burnish has a new default for {', '.join(sorted(defaults))}")
        return changes


def _changed_defaults(old: Spec, new: Spec) -> list[str]:
    """Return the settings that both specs leave to a default, where that default has changed."""

    def was_left_out(name: str) -> bool:
        section, _, field = name.partition(".")
        # A stage without `trainer` leaves all of it out, while one without `lora` uses none of it.
        given = old.settings.get(section, {} if section == "trainer" else None)
        return given is not None and field not in given

    return [
        name for name, revision in new.defaults.items() if old.defaults.get(name) != revision and was_left_out(name)
    ]


def _facts(spec: Spec) -> dict[str, Any]:
    """Return what a spec holds, under names that suit a message."""
    models = {
        f"the model {name}": location.commit or location.path
        for name, location in spec.inputs.items()
        if not location.stage
    }
    datasets = {f"the dataset {name}": commit for name, commit in spec.dataset_commits.items()}
    return settings_of(spec) | models | datasets | {f"burnish's {spec.kind} code": spec.revision}


def _shown(facts: dict[str, Any], name: str) -> str:
    text = str(facts.get(name, "its default"))
    return text if len(text) <= 48 else f"{text[:45]}..."


def _hashes(entry: dict[str, Any], section: str) -> dict[str, str]:
    """Return the hash of each path in the "deps" or "outs" of an entry in dvc.lock."""
    return {item["path"]: item.get("md5") for item in entry.get(section, ())}
