"""Run variants of a recipe without touching its own outputs: a try, a sweep's trials, or a smoke run.

All the variants go into one graph, so a job that several of them share runs once.
"""

import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from burnish.errors import BurnishError, Pruned, UserError
from burnish.recipe.editing import with_setting
from burnish.recipe.graph import Graph, Job, build_graph
from burnish.recipe.loading import load_recipe, read_document
from burnish.recipe.pins import Pins
from burnish.recipe.spec import Spec
from burnish.recipe.variants import for_smoke, for_sweep, place_variant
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
from burnish.runner.records.mlflow_runs import open_pipeline_run, recipe_params, run_params
from burnish.tracking.history import Run
from burnish.tracking.journal import Journal, Outbox, new_uid
from burnish.tracking.shipping import shipping

# Decides when each of a runner's jobs starts, and returns once all have ended.
Schedule = Callable[[JobRunner], None]
# Returns the part of a graph that a smoke run or a sweep needs.
CutDown = Callable[[Graph, Pins], Graph]


@dataclass
class Trial:
    """One variant of the recipe, and what became of it."""

    assignments: Sequence[str]  # KEY=VALUE, as for --set
    graph: Graph | None = None  # None if its recipe is wrong
    error: BurnishError | None = None
    run: Run | None = None  # its entry in the history

    @property
    def flags(self) -> list[str]:
        """The `--set` flags that turn the recipe into this variant."""
        flags = []
        for assignment in self.assignments:
            flags += ["--set", assignment]
        return flags


def _for_smoke(graph: Graph, pins: Pins) -> Graph:
    return build_graph(for_smoke(graph.recipe), pins)


def _reject(trial: Trial, error: UserError) -> None:
    """Mark a trial as one that cannot run."""
    trial.graph = None
    trial.error = error


def _require_a_valid_trial(trials: Sequence[Trial]) -> None:
    if not any(trial.graph for trial in trials):
        raise trials[0].error or UserError("There is no trial.")


def _labels(trials: Sequence[Trial], jobs: dict[str, Job]) -> dict[str, str]:
    """Name each job by the settings that set it apart: those that its trials share, and the other trials do not."""
    in_all_trials = set.intersection(*(set(trial.assignments) for trial in trials))
    labels: dict[str, str] = {}
    for name, job in jobs.items():
        first, *others = (trial.assignments for trial in trials if trial.graph and name in trial.graph.jobs)
        varied = [assignment for assignment in first if assignment not in in_all_trials]
        shared = [assignment for assignment in varied if all(assignment in other for other in others)]
        for settings in (shared, varied):
            label = f"{job.spec.job} ({' '.join(settings)})" if settings else job.spec.job
            if label not in labels.values():
                break
        labels[name] = label
    return labels


class VariantRunner(JobRunner):
    """A runner that starts jobs without DVC.

    A variant's folder is named by everything that the job reads, so the job is done once its outputs are there.
    """

    is_experiment = True
    rivals: Sequence[Spec] = ()  # a training job is stopped if it does worse than these have done

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._steps: dict[str, int] = {}  # how many each job has in all

    def _receive(self, name: str, event: dict[str, Any]) -> None:
        super()._receive(name, event)
        if event["event"] == "progress":
            self._steps[name] = event["total"]
        elif event["event"] == "validated" and self.rivals and event["logs"]["step"]:
            from burnish.runner.pipeline.pruning import is_hopeless

            logs, steps, root = event["logs"], self._steps[name], self.graph.recipe.workspace.root
            if is_hopeless(self.graph.jobs[name].spec, logs, steps, self.rivals, root):
                message = (
                    f"At step {logs['step']} of {steps}, it did worse on validation than half of the finished trials."
                )
                self.display.note(self.labels[name], message)
                self._stop_job(name, Pruned(message))

    def _is_due(self, job: Job) -> bool:
        return True

    def _command(self, job: Job) -> tuple[list[str], Path]:
        return [sys.executable, "-P", "-m", "burnish", "stage", job.spec_file], self.graph.recipe.workspace.root

    def _clear_up(self, job: Job, has_succeeded: bool) -> None:
        if has_succeeded:
            self.remove_work(job)

    def remove_work(self, job: Job) -> None:
        """Delete the job's work folder."""
        remove(self._files(job).work("").folder)


@dataclass(frozen=True)
class Experiments:
    """The tries, sweeps and smoke runs of one recipe."""

    workspace: Workspace
    file: Path
    display: Display
    schedule: Schedule
    stage: str | None = None  # run only this stage and what it needs
    uses_remote: bool = True
    waits: bool = False  # whether to wait while another command holds the workspace, instead of failing
    prunes: bool = False  # whether a sweep stops hopeless trials

    def one(self, assignments: Sequence[str]) -> Trial:
        """Run one variant, as `burnish run --try` does, and record it in the history and in MLflow."""
        with self._planned([assignments]) as (trial,):
            assert trial.graph is not None
            trial.run = self._add_to_history(trial)
            with self._mlflow_run(trial.run, trial.graph) as journal:
                runner = self._runner([trial], trial.run.record.uid, title_of(trial.run))
                run_error = self._run(runner)
                self._finish(trial, runner, run_error, journal)
        return trial

    def smoke(self, assignments: Sequence[str]) -> None:
        """Run a cut-down variant, as `burnish run --smoke` does.

        The outputs of the jobs that were cut down are deleted. The others stay, for the real run to reuse.
        """
        with self._planned([assignments], _for_smoke) as (trial,):
            uid = new_uid()
            runner = self._runner([trial], uid, f"{self.file.stem} smoke")
            try:
                with open_pipeline_run(self.workspace, f"{self.file.stem} smoke", uid, {}, "burnish run --smoke"):
                    error = self._run(runner) or runner.first_failure()
                    if error:
                        raise error
            finally:
                for job in runner.graph.jobs.values():
                    if job.spec.is_smoke:
                        remove(self.workspace.root / job.spec.folder)
                        runner.remove_work(job)

    @contextmanager
    def many(
        self,
        variants: Sequence[Sequence[str]],
        command: str,
        check: Callable[[Graph], object],
        more: Callable[[list[Trial]], Sequence[Sequence[str]]] | None = None,
    ) -> Iterator[tuple[list[Trial], Journal]]:
        """Run a sweep, and yield its trials and the journal of the MLflow run that holds them.

        `check` is called on each trial's graph before anything runs. A trial that fails does not end the others.
        `more` is given the trials that have just ended, and returns further variants to run, or none.
        """
        with self._locked() as remote:
            trials = self._plan(variants, remote, for_sweep)
            _require_a_valid_trial(trials)
            uid = new_uid()
            numbers = self._admit(trials, check, uid)
            title = f"{self.file.stem} sweep " + (f"from #{numbers[0]}" if more else f"#{numbers[0]} to #{numbers[-1]}")
            with open_pipeline_run(self.workspace, self.file.stem, uid, {}, command, title) as journal:
                latest = list(trials)
                while latest:
                    self._run_round([trial for trial in latest if trial.graph], trials, uid, title)
                    further = more(latest) if more else ()
                    latest = self._plan(further, remote, for_sweep) if further else []
                    self._admit(latest, check, uid)
                    trials += latest
                yield trials, journal

    def _admit(self, trials: list[Trial], check: Callable[[Graph], object], sweep: str) -> list[int]:
        """Check the trials that can run, add them to the history, and return their numbers there."""
        for trial in trials:
            if trial.graph is None:
                self.display.say(f"{' '.join(trial.assignments)} cannot run: {trial.error}")
        valid = [(trial, trial.graph) for trial in trials if trial.graph]
        for _, graph in valid:
            check(graph)
        for trial, _ in valid:
            trial.run = self._add_to_history(trial, sweep)
        return [trial.run.record.number for trial in trials if trial.run]

    def _run_round(self, trials: list[Trial], whole_sweep: list[Trial], uid: str, title: str) -> None:
        if not trials:
            return
        runner = self._runner(trials, uid, title)
        runner.keeps_going = True
        runner.labels = _labels(whole_sweep, runner.graph.jobs)
        if self.prunes:
            runner.rivals = [job.spec for trial in whole_sweep if trial.graph for job in trial.graph.jobs.values()]
        run_error = self._run(runner)
        for trial in trials:
            assert trial.run is not None and trial.graph is not None
            try:
                with self._mlflow_run(trial.run, trial.graph, uid) as journal:
                    self._finish(trial, runner, run_error, journal)
            except BurnishError as error:
                trial.error = error
        if run_error:
            raise run_error

    @contextmanager
    def _planned(self, variants: Sequence[Sequence[str]], cut_down: CutDown | None = None) -> Iterator[list[Trial]]:
        """Lock the workspace, and yield a trial for each variant. At least one of them can run."""
        with self._locked() as remote:
            trials = self._plan(variants, remote, cut_down)
            _require_a_valid_trial(trials)
            yield trials

    @contextmanager
    def _locked(self) -> Iterator[Remote]:
        workspace, say = self.workspace, self.display.say
        with exclusive_workspace(workspace, say, self.waits):
            repo.set_up(workspace.root)
            remote = Remote(workspace, say, self.uses_remote)
            remote.pull_sources()
            with shipping(Outbox(workspace.stores), say):
                yield remote

    def _plan(self, variants: Sequence[Sequence[str]], remote: Remote, cut_down: CutDown | None) -> list[Trial]:
        """Return a trial for each variant, with either a graph or an error."""
        trials = [self._load_trial(assignments, remote, cut_down) for assignments in variants]
        self._verify(trials)
        if any(trial.graph for trial in trials):
            self._place_beside_recipe(trials, remote)
        return trials

    def _load_trial(self, assignments: Sequence[str], remote: Remote, cut_down: CutDown | None) -> Trial:
        """Apply the assignments to the recipe in memory. The trial gets either a graph or an error."""
        trial = Trial(assignments)
        try:
            document = read_document(self.workspace, self.file)
            for assignment in assignments:
                document = with_setting(document, assignment)
            graph, pins = pinned_graph(load_recipe(self.workspace, self.file, document), self.display.say)
            fetch_past_runs(graph, remote)
            trial.graph = cut_down(graph, pins) if cut_down else graph
        except UserError as error:
            _reject(trial, error)
        return trial

    def _verify(self, trials: list[Trial]) -> None:
        """Reject the trials whose stages' settings are wrong. One process checks them all."""
        loaded = [trial for trial in trials if trial.graph]
        faults = faults_of([trial.graph for trial in loaded if trial.graph], self.display.say)
        for trial, fault in zip(loaded, faults, strict=True):
            if fault:
                _reject(trial, UserError(fault))

    def _place_beside_recipe(self, trials: list[Trial], remote: Remote) -> None:
        """Let each trial share the recipe's jobs that are the same and up to date, and give its other jobs folders."""
        main = read_graph(self.workspace, self.file)
        set_aside_damaged_lock(main, self.display.say)
        remote.fetch(Freshness(main).missing_hashes(main.jobs))
        restore_outputs(main, main.jobs.values(), self.display.say, remote.pulled)
        freshness = Freshness(main)
        up_to_date = freshness.current()
        nonce = new_uid()
        for trial in trials:
            graph = trial.graph
            if graph is None:
                continue
            wanted = graph.upstream(targets_of(graph, self.stage)) if self.stage else list(graph.jobs)
            graph = replace(graph, jobs={name: graph.jobs[name] for name in wanted})
            try:
                trial.graph = place_variant(graph, main, up_to_date, freshness.hash_of, nonce)
            except UserError as error:
                _reject(trial, error)

    def _add_to_history(self, trial: Trial, sweep: str | None = None) -> Run:
        assert trial.graph is not None
        run = describe_run(trial.graph, new_uid(), self._command(trial), trial.assignments, is_try=True)
        run.record.sweep = sweep
        run.history.save(run.record)
        return run

    def _command(self, trial: Trial) -> str:
        """Return the command that runs this trial alone."""
        return shlex.join(["burnish", "run", self.workspace.relative(self.file), "--try", *trial.flags])

    @contextmanager
    def _mlflow_run(self, run: Run, graph: Graph, parent: str | None = None) -> Iterator[Journal]:
        record = run.record
        with open_pipeline_run(
            self.workspace,
            record.recipe,
            record.uid,
            recipe_params(graph.recipe) | run_params(run),
            record.command,
            title_of(run),
            parent,
        ) as journal:
            journal.write("tags", tags={"burnish.try": " ".join(record.assignments)})
            journal.text(self.file.name, record.text)
            yield journal

    def _runner(self, trials: list[Trial], uid: str, title: str) -> VariantRunner:
        """Return a runner for all the trials' jobs, and write the specs of those that have yet to run."""
        graphs = [trial.graph for trial in trials if trial.graph]
        jobs: dict[str, Job] = {}
        todo = []
        for trial, graph in zip(trials, graphs, strict=True):
            for name, job in graph.jobs.items():
                is_done = not job.spec.variant or all((self.workspace.root / path).exists() for path in job.outs)
                if name not in jobs and not is_done:
                    write_variant_spec(graph, job, self._command(trial))
                    todo.append(name)
                jobs[name] = job
        self.display.say(f"{self.file.stem}: {len(todo)} of {len(jobs)} jobs to run")
        runner = VariantRunner(replace(graphs[0], jobs=jobs), todo, (), self.display, uid)
        runner.title = title
        runner.labels = _labels(trials, jobs)
        runner.runs = [(trial.run, trial.graph) for trial in trials if trial.run and trial.graph]
        runner.outcomes = {name: "up to date" for name, job in jobs.items() if not (name in todo or job.is_frozen)}
        return runner

    def _run(self, runner: VariantRunner) -> BurnishError | None:
        return runner.run_all(self.schedule) if runner.todo else None

    def _finish(self, trial: Trial, runner: JobRunner, run_error: BurnishError | None, journal: Journal) -> None:
        """Record the trial's outputs and write its report. Then raise the error that ended it, if any."""
        assert trial.graph is not None and trial.run is not None
        failures = [runner.failures[name] for name in trial.graph.jobs if name in runner.failures]
        error = run_error or next(iter(failures), None)
        record_run_outputs(trial.run, trial.graph, runner.outcomes, error)
        publish(trial.run, trial.graph, journal)
        if error:
            raise error
