"""Record a pipeline run in the workspace's history, and show it in MLflow and in a report."""

import os
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from burnish.errors import Interrupted
from burnish.kinds.stage import RECEIPT
from burnish.metrics.measurement import ANSWERS, SCORES
from burnish.recipe.graph import Graph, Job, build_graph, outputs_of
from burnish.recipe.pins import lock_file, read_pins
from burnish.runner.dvc.repo import Hasher, git_state
from burnish.runner.manifest import settings_of
from burnish.runner.records.mlflow_runs import restored_uid
from burnish.system.secrets import redact
from burnish.system.storage import read_json, write_text
from burnish.tracking.history import History, JobRecord, Run, RunRecord, summarize_run
from burnish.tracking.journal import Journal, Outbox, amending
from burnish.tracking.outputs import record_card, record_defaults
from burnish.tracking.tags import DESCRIPTION
from burnish.views.cards import model_card
from burnish.views.lineage import lineage_of
from burnish.views.summary import changes_since_baseline, completions_table, description, main_curves, what_changed

REPORT = "report.html"
# The history keeps a copy of each dependency with one of these suffixes, and of these outputs of each job.
_CODE = (".py", ".sh", ".sql", ".js", ".R", ".jinja", ".yaml", ".yml")
_KEPT = ("metrics.json", "manifest.json", "curves.json", RECEIPT)
# The outcomes after which a job's outputs belong to this run.
_DONE = ("ran", "restored", "pulled", "reused", "up to date")


def describe_run(graph: Graph, uid: str, command: str, assignments: Sequence[str] = (), is_try: bool = False) -> Run:
    """Return the history's entry for a run that is starting. Its code is copied now, before anyone can edit it."""
    recipe = graph.recipe
    workspace = recipe.workspace
    history = History(workspace.stores)
    jobs = {}
    for job in graph.jobs.values():
        inputs = job.spec.inputs.values()
        after = [graph.jobs[location.stage].spec.job for location in inputs if location.stage in graph.jobs]
        product = job.stage.product().name
        jobs[job.spec.job] = JobRecord(stage=job.spec.stage, product=product, folder=job.spec.folder, after=after)
    settings: dict[str, Any] = {"model": recipe.model}
    # Build the whole recipe's graph, since the graph of a try leaves out the release.
    for job in build_graph(recipe, read_pins(recipe)).jobs.values():
        spec = job.spec
        if spec.job == spec.stage:  # the stage itself, and not one of its parts
            settings |= {f"{spec.stage}.{key}": value for key, value in settings_of(spec).items()}
    record = RunRecord(
        uid=uid,
        recipe=recipe.name,
        file=recipe.document.name,
        text=recipe.document.text,
        command=command,
        started=datetime.now().astimezone().isoformat(timespec="seconds"),
        git=git_state(workspace.root),
        is_try=is_try,
        assignments=list(assignments),
        code={workspace.relative(file): history.keep(file) for file in _code_of(graph)},
        settings=settings,
        jobs=jobs,
    )
    hash_of = Hasher(workspace.root)
    for path in sorted({path for job in graph.jobs.values() for path in job.spec.deps} - record.code.keys()):
        if not path.startswith("out/") and (md5 := hash_of(path)):
            record.data[path] = md5
    run = Run(record, history)
    record.changed = what_changed(run)
    return run


def title_of(run: Run) -> str:
    """Return a run's title, such as "support #12" or "support #13 try seed=1"."""
    record = run.record
    words = [f"{record.recipe} #{record.number}"]
    if record.is_try:
        words += ["try", *record.assignments]
    return " ".join(words)


def record_run_outputs(run: Run, graph: Graph, outcomes: Mapping[str, str], error: BaseException | None = None) -> None:
    """Fill in how the run ended, and each job's outcome and output hashes. `publish` saves them.

    This reads the outputs and their manifests. Under `dvc repro`, dvc.lock does not have the last job yet.
    """
    root = graph.recipe.workspace.root
    record = run.record
    hash_of = Hasher(root)
    for job in graph.jobs.values():
        entry = record.jobs[job.spec.job]
        folder = root / job.spec.folder
        entry.outs = {}
        if _belongs_to_run(job, outcomes.get(job.name), record, graph, hash_of):
            entry.outs = {name: str(hash_of(folder / name)) for name in outputs_of(job.stage)}

        if job.name in outcomes:
            entry.outcome = outcomes[job.name]
        elif not entry.outs:
            entry.outcome = "not run"
        else:
            entry.outcome = "frozen" if job.is_frozen else "up to date"

        kept = set(_KEPT)
        if entry.product in ("evaluation", "release") and job.spec.job == entry.stage:
            kept |= {SCORES, ANSWERS}
        for name in entry.outs.keys() & kept:
            if not run.history.kept(entry.outs[name]).exists():
                run.history.keep(folder / name)

    if error is None:
        record.status = "finished"
        record.error = None
    else:
        record.status = "stopped" if isinstance(error, Interrupted) else "failed"
        record.error = redact(str(error))


def _belongs_to_run(job: Job, outcome: str | None, record: RunRecord, graph: Graph, hash_of: Hasher) -> bool:
    """Return whether the job's outputs exist, and were made from the inputs of the run in `record`."""
    if not all((hash_of.root / path).exists() for path in job.outs):
        return False
    # The outputs of a job that this run completed count even if one of its inputs has been edited since.
    if outcome in _DONE:
        return True
    needs_belong = all(record.jobs[graph.jobs[name].spec.job].outs for name in job.needs)
    return needs_belong and _is_current(job, hash_of)


def publish(run: Run, graph: Graph, journal: Journal) -> None:
    """Save the run in the history, write its report and cards, and log them to its MLflow run.

    People compare the pipeline's run in MLflow, so it gets the metrics of every stage, even one that did not run.
    """
    record = run.record
    run.history.save(record)
    # MLflow's compare view opens on the first metric. "candidate" is logged first, and is early in the alphabet.
    summary = summarize_run(run)
    means = {split: {summary["metric"]: score.get("mean")} for split, score in summary["figures"].items()}
    journal.metrics({"candidate": means})
    changes = changes_since_baseline(run)
    journal.metrics({"change": {split: {summary["metric"]: change["mean"]} for split, change in changes.items()}})
    journal.write("tags", tags={DESCRIPTION: description(run)})
    if completions := completions_table(run):
        journal.write("table", name="completions.json", columns=completions)
    for step, values in main_curves(run):
        journal.metrics({"curves": values}, step)
    for stage in run.stages():
        journal.metrics({stage: run.read(stage, "metrics.json")})
    for stage, settings in run.effective_settings().items():
        # A frozen stage may have trained with a default that the recipe has set since, and a param has one value.
        left_out = [name for name in settings if "." in name and f"{stage}.{name}" not in record.settings]
        record_defaults(journal, {f"stages.{stage}.{name}": settings[name] for name in left_out})
    for stage, card in write_views(run, graph, journal.text).items():
        if record.is_try and stage in graph.jobs:  # a job that the try shares with the recipe keeps its own card
            continue
        # Update the card in the MLflow run that made the model, and in the one that restored it, if there is one.
        for uid in (run.read(stage, "manifest.json")["run_uid"], restored_uid(record.uid, stage)):
            with amending(Outbox(graph.recipe.workspace.stores), uid, record.recipe) as amended:
                record_card(amended, card)
    for path, md5 in record.code.items():
        journal.text(f"code/{path.replace('../', '')}", run.history.kept(md5).read_text(errors="replace"))


def write_views(run: Run, graph: Graph, log: Callable[[str, str], None] = lambda *_: None) -> dict[str, str]:
    """Write the run's report and each model's complete card, and return the cards by stage.

    `log` is called with the name and the text of each file.
    """
    from burnish.views.report import run_report

    root = graph.recipe.workspace.root
    cards = {stage: whole_card(run, stage, root) for stage in run.stages("model", "reward_model")}
    files = {REPORT: run_report(run)} | {f"{stage}.md": card for stage, card in cards.items()}
    for name, text in files.items():
        write_text(views_folder(run, root) / name, text)
        log(name, text)
    return cards


def views_folder(run: Run, root: Path) -> Path:
    """Return the folder of a run's report and cards: out/RECIPE, or for a try out/RECIPE/try.NUMBER."""
    return root / "out" / run.record.recipe / (f"try.{run.record.number}" if run.record.is_try else "")


def whole_card(run: Run, stage: str, root: Path) -> str:
    """Return a model's card with its evaluation results and its training times.

    The stage's own README.md has neither: the results come after it, and the times differ from run to run.
    """
    manifest = run.read(stage, "manifest.json")
    location = {"stage": stage, "path": f"{run.record.jobs[stage].folder}/model"}
    lineage = manifest.get("lineage") or lineage_of(root, stage, location)
    return model_card(
        f"{run.record.recipe}: {stage}", lineage, manifest.get("card", ""), run.results_of(stage), is_timed=True
    )


def _is_current(job: Job, hash_of: Hasher) -> bool:
    """Return whether the job is frozen, or its manifest shows the present spec and inputs."""
    manifest = read_json(hash_of.root / job.spec.folder / "manifest.json")
    inputs = manifest["inputs"].items()
    return job.is_frozen or (manifest["spec"] == job.spec.data() and all(hash_of(path) == md5 for path, md5 in inputs))


def _code_of(graph: Graph) -> list[Path]:
    """Return the user's files to keep with a run: pins, extended recipes, plugins, and code among the dependencies."""
    root = graph.recipe.workspace.root
    files = [lock_file(graph.recipe), *(root / document.name for document in graph.recipe.document.chain()[1:])]
    files += [root / file for file in graph.recipe.plugins]
    for path in {path for job in graph.jobs.values() for path in job.spec.deps if not path.startswith("out/")}:
        inside = [Path(folder, name) for folder, _, names in os.walk(root / path) for name in names]
        files += [file for file in (root / path, *inside) if file.suffix in _CODE or file.name.endswith("schema.json")]
    return sorted({file for file in files if file.is_file()})
