"""Run variants of a recipe in one graph, beside its own outputs: a try, a sweep's trials, or a smoke run."""

import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from burnish.errors import BurnishError, UserError
from burnish.recipe.editing import with_setting
from burnish.recipe.graph import Graph, Job, build_graph
from burnish.recipe.loading import load_recipe, read_document
from burnish.recipe.variants import beside, for_smoke
from burnish.recipe.workspace import Workspace
from burnish.runner.display import Display
from burnish.runner.dvc import repo
from burnish.runner.dvc.cache import fetch_past_runs
from burnish.runner.dvc.plan import pinned_graph, read_graph, write_variant_spec
from burnish.runner.dvc.recovery import exclusive_workspace, restore_outputs, set_aside_damaged_lock
from burnish.runner.dvc.remote import Remote
from burnish.runner.dvc.status import Freshness
from burnish.runner.dvc.verify import faults_of
from burnish.runner.job_files import remove
from burnish.runner.pipeline.run import targets_of
from burnish.runner.pipeline.scheduler import JobRunner
from burnish.runner.records.history import describe_run, publish, record_run_outputs, title_of
from burnish.runner.records.mlflow_runs import open_pipeline_run, recipe_params
from burnish.tracking.history import Run
from burnish.tracking.journal import Journal, Outbox, new_uid
from burnish.tracking.shipping import shipping

Schedule = Callable[[JobRunner], None]


@dataclass
class Trial:
    assignments: Sequence[str]
    graph: Graph | None = None  # None if its recipe is wrong
    error: BurnishError | None = None
    run: Run | None = None

    @property
    def flags(self) -> list[str]:
        return [word for one in self.assignments for word in ("--set", one)]


def _require_one(trials: Sequence[Trial]) -> None:
    if not any(trial.graph for trial in trials):
        raise trials[0].error or UserError("There is no trial.")


class VariantRunner(JobRunner):
    """Without DVC: a variant's folder is named by all that it reads, so a step is done once its manifest is there."""

    def _is_due(self, job: Job) -> bool:
        return True

    def _command(self, job: Job) -> tuple[list[str], Path]:
        return [sys.executable, "-P", "-m", "burnish", "stage", job.spec_file], self.graph.recipe.workspace.root

    def _clear_up(self, job: Job, has_succeeded: bool) -> None:
        if has_succeeded:
            remove(self._files(job).work("").folder)


@dataclass(frozen=True)
class Experiments:
    workspace: Workspace
    file: Path
    display: Display
    schedule: Schedule
    stage: str | None = None
    uses_remote: bool = True

    def one(self, assignments: Sequence[str]) -> Trial:
        with self._planned([assignments]) as (trial,):
            assert trial.graph is not None
            run = trial.run = self._describe(trial)
            with self._opened(run, trial.graph) as journal:
                runner = self._runner([trial], run.record.uid)
                self._finish(trial, runner, self._run(runner), journal)
        return trial

    def smoke(self, assignments: Sequence[str]) -> None:
        """Only the steps that it has not cut down stay, for the real run to take over."""
        with self._planned([assignments], is_smoke=True) as (trial,):
            runner = self._runner([trial], uid := new_uid())
            try:
                with open_pipeline_run(self.workspace, f"{self.file.stem} smoke", uid, {}, "burnish run --smoke"):
                    if error := self._run(runner) or next(iter(runner.failures.values()), None):
                        raise error
            finally:
                for job in (job for job in runner.graph.jobs.values() if job.spec.is_smoke):
                    remove(self.workspace.root / job.spec.folder)
                    remove(runner._files(job).work("").folder)

    @contextmanager
    def many(
        self, variants: Sequence[Sequence[str]], command: str, check: Callable[[Graph], object]
    ) -> Iterator[tuple[list[Trial], Journal]]:
        """The trials once they have run, and the journal of the run that holds them."""
        with self._planned(variants) as trials:
            valid = [trial for trial in trials if trial.graph]
            for trial in valid:
                assert trial.graph is not None
                check(trial.graph)
            name, uid = self.file.stem, new_uid()
            for trial in valid:
                trial.run = self._describe(trial, uid)
            with open_pipeline_run(self.workspace, name, uid, {}, command, f"{name} sweep") as journal:
                runner = self._runner(valid, uid)
                runner.keeps_going = True
                ending = self._run(runner)
                for trial in valid:
                    assert trial.run is not None and trial.graph is not None
                    try:
                        with self._opened(trial.run, trial.graph, uid) as own:
                            self._finish(trial, runner, ending, own)
                    except BurnishError as error:
                        trial.error = error
                if ending:
                    raise ending
                yield trials, journal

    @contextmanager
    def _planned(self, variants: Sequence[Sequence[str]], is_smoke: bool = False) -> Iterator[list[Trial]]:
        workspace, say = self.workspace, self.display.say
        with exclusive_workspace(workspace, say):
            repo.set_up(workspace.root)
            (remote := Remote(workspace, say, self.uses_remote)).pull_sources()
            trials = [self._checked(Trial(assignments), remote, is_smoke) for assignments in variants]
            valid = [trial for trial in trials if trial.graph]
            for trial, fault in zip(
                valid, faults_of([trial.graph for trial in valid if trial.graph], say), strict=True
            ):
                trial.graph, trial.error = (None, UserError(fault)) if fault else (trial.graph, None)
            _require_one(trials)
            main = read_graph(workspace, self.file)
            set_aside_damaged_lock(main, say)
            remote.fetch(Freshness(main).missing_hashes(main.jobs))
            restore_outputs(main, main.jobs.values(), say)
            freshness, nonce = Freshness(main), new_uid()
            current = freshness.current()
            for trial in trials:
                if graph := trial.graph:
                    wanted = graph.upstream(targets_of(graph, self.stage)) if self.stage else list(graph.jobs)
                    graph = replace(graph, jobs={name: graph.jobs[name] for name in wanted})
                    try:
                        trial.graph = beside(graph, main, current, freshness.hash_of, nonce)
                    except UserError as error:
                        trial.graph, trial.error = None, error
            _require_one(trials)
            for trial in (trial for trial in trials if trial.graph is None):
                say(f"{' '.join(trial.assignments)} cannot run: {trial.error}")
            with shipping(Outbox(workspace.stores), say):
                yield trials

    def _checked(self, trial: Trial, remote: Remote, is_smoke: bool) -> Trial:
        try:
            document = read_document(self.workspace, self.file)
            for assignment in trial.assignments:
                document = with_setting(document, assignment)
            graph, pins = pinned_graph(load_recipe(self.workspace, self.file, document), self.display.say)
            fetch_past_runs(graph, remote)
            trial.graph = build_graph(for_smoke(graph.recipe), pins) if is_smoke else graph
        except UserError as error:
            trial.error = error
        return trial

    def _describe(self, trial: Trial, sweep: str | None = None) -> Run:
        assert trial.graph is not None
        run = describe_run(trial.graph, new_uid(), self._command(trial), trial.assignments, is_try=True)
        run.record.sweep = sweep
        run.history.save(run.record)
        return run

    def _command(self, trial: Trial) -> str:
        return shlex.join(["burnish", "run", self.workspace.relative(self.file), "--try", *trial.flags])

    @contextmanager
    def _opened(self, run: Run, graph: Graph, parent: str | None = None) -> Iterator[Journal]:
        record, params = run.record, recipe_params(graph.recipe)
        with open_pipeline_run(
            self.workspace, record.recipe, record.uid, params, record.command, title_of(run), parent
        ) as journal:
            journal.write("tags", tags={"burnish.try": " ".join(record.assignments)})
            journal.text(self.file.name, record.text)
            yield journal

    def _runner(self, trials: list[Trial], uid: str) -> VariantRunner:
        graphs, jobs, todo = [trial.graph for trial in trials if trial.graph], {}, []
        for trial, graph in zip(trials, graphs, strict=True):
            for name, job in graph.jobs.items():
                is_done = not job.spec.variant or all((self.workspace.root / path).exists() for path in job.outs)
                if name not in jobs and not is_done:
                    write_variant_spec(graph, job, self._command(trial))
                    todo.append(name)
                jobs[name] = job
        self.display.say(
            f"{self.file.stem}: {len(todo)} steps to run, and {len(jobs) - len(todo)} that have run already"
        )
        return VariantRunner(replace(graphs[0], jobs=jobs), todo, (), self.display, uid)

    def _run(self, runner: VariantRunner) -> BurnishError | None:
        return runner.run_all(self.schedule) if runner.todo else None

    def _finish(self, trial: Trial, runner: JobRunner, ending: BurnishError | None, journal: Journal) -> None:
        assert trial.graph is not None and trial.run is not None
        error = ending or next((runner.failures[name] for name in trial.graph.jobs if name in runner.failures), None)
        record_run_outputs(trial.run, trial.graph, runner.outcomes, error)
        publish(trial.run, trial.graph, journal)
        if error:
            raise error
