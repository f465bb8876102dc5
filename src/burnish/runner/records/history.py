"""Record a run in the history, and show it in MLflow and in a report."""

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
from burnish.tracking.outputs import record_card
from burnish.views.cards import model_card
from burnish.views.lineage import lineage_of

REPORT = "report.html"
_CODE = (".py", ".sh", ".sql", ".js", ".R", ".jinja", ".yaml", ".yml")
_DONE = ("ran", "restored", "reused", "up to date")
_KEPT = ("metrics.json", "manifest.json", "curves.json", RECEIPT)


def describe_run(graph: Graph, uid: str, command: str, assignments: Sequence[str] = (), is_try: bool = False) -> Run:
    """As it starts, before anyone can edit its code."""
    recipe, workspace = graph.recipe, graph.recipe.workspace
    history, jobs = History(workspace.stores), {}
    for job in graph.jobs.values():
        after = [graph.jobs[one.stage].spec.job for one in job.spec.inputs.values() if one.stage in graph.jobs]
        product = job.stage.product().name
        jobs[job.spec.job] = JobRecord(stage=job.spec.stage, product=product, folder=job.spec.folder, after=after)
    settings: dict[str, Any] = {"model": recipe.model}
    # Of the whole recipe, since a try has no steps for its release.
    for spec in (job.spec for job in build_graph(recipe, read_pins(recipe)).jobs.values()):
        if spec.job == spec.stage:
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
    return Run(record, history)


def title_of(run: Run) -> str:
    record = run.record
    return " ".join([f"{record.recipe} #{record.number}", *(["try", *record.assignments] if record.is_try else [])])


def record_run_outputs(run: Run, graph: Graph, outcomes: Mapping[str, str], error: BaseException | None = None) -> None:
    """From the manifests and not from dvc.lock, which under `dvc repro` does not yet have the last step."""
    root, record = graph.recipe.workspace.root, run.record
    hash_of = Hasher(root)
    for job in graph.jobs.values():
        noted, folder = record.jobs[job.spec.job], root / job.spec.folder
        noted.outs = {}
        # An input that was edited after its step had read it takes nothing from this run.
        is_ours = outcomes.get(job.name) in _DONE
        may_follow = all(record.jobs[graph.jobs[name].spec.job].outs for name in job.needs)
        if all((root / one).exists() for one in job.outs) and (is_ours or (may_follow and _is_current(job, hash_of))):
            noted.outs = {name: str(hash_of(folder / name)) for name in outputs_of(job.stage)}
        noted.outcome = outcomes.get(
            job.name, "not run" if not noted.outs else "frozen" if job.is_frozen else "up to date"
        )
        is_measured = noted.product in ("evaluation", "release") and job.spec.job == noted.stage
        for name in noted.outs.keys() & {*_KEPT, *((SCORES, ANSWERS) if is_measured else ())}:
            if not run.history.kept(noted.outs[name]).exists():
                run.history.keep(folder / name)
    record.status = "finished" if error is None else "stopped" if isinstance(error, Interrupted) else "failed"
    record.error = None if error is None else redact(str(error))


def publish(run: Run, graph: Graph, journal: Journal) -> None:
    """The parent run is what people compare, so it gets every stage's figures, whether the stage ran or not."""
    record, workspace = run.record, graph.recipe.workspace
    run.history.save(record)
    # First, in time and in the alphabet, since MLflow's compare view opens on the first.
    top = summarize_run(run)
    journal.metrics({"candidate": {split: {top["metric"]: one.get("mean")} for split, one in top["figures"].items()}})
    for stage in run.stages():
        journal.metrics({stage: run.read(stage, "metrics.json")})
    for stage, card in write_views(run, graph, journal.text).items():
        if record.is_try and stage in graph.jobs:  # the recipe's own
            continue
        for uid in (run.read(stage, "manifest.json")["run_uid"], restored_uid(record.uid, stage)):
            with amending(Outbox(workspace.stores), uid, record.recipe) as amended:
                record_card(amended, card)
    for path, md5 in record.code.items():
        journal.text(f"code/{path.replace('../', '')}", run.history.kept(md5).read_text(errors="replace"))


def write_views(run: Run, graph: Graph, log: Callable[[str, str], None] = lambda *_: None) -> dict[str, str]:
    """The report, and each model's whole card. Gives the cards."""
    from burnish.views.report import run_report

    folder = views_folder(run, graph.recipe.workspace.root)
    cards = {
        stage: whole_card(run, stage, graph.recipe.workspace.root) for stage in run.stages("model", "reward_model")
    }
    for name, text in {REPORT: run_report(run), **{f"{stage}.md": card for stage, card in cards.items()}}.items():
        write_text(folder / name, text)
        log(name, text)
    return cards


def views_folder(run: Run, root: Path) -> Path:
    return root / "out" / run.record.recipe / (f"try.{run.record.number}" if run.record.is_try else "")


def whole_card(run: Run, stage: str, root: Path) -> str:
    """A stage's own README.md cannot hold what is measured after it, nor times, which differ from run to run."""
    manifest = run.read(stage, "manifest.json")
    location = {"stage": stage, "path": f"{run.record.jobs[stage].folder}/model"}
    lineage = manifest.get("lineage") or lineage_of(root, stage, location)
    return model_card(
        f"{run.record.recipe}: {stage}", lineage, manifest.get("card", ""), run.results_of(stage), is_timed=True
    )


def _is_current(job: Job, hash_of: Hasher) -> bool:
    manifest = read_json(hash_of.root / job.spec.folder / "manifest.json")
    inputs = manifest["inputs"].items()
    return job.is_frozen or (manifest["spec"] == job.spec.data() and all(hash_of(path) == md5 for path, md5 in inputs))


def _code_of(graph: Graph) -> list[Path]:
    root = graph.recipe.workspace.root
    found = [lock_file(graph.recipe), *(root / document.name for document in graph.recipe.document.chain()[1:])]
    found += [root / file for file in graph.recipe.plugins]
    for path in {path for job in graph.jobs.values() for path in job.spec.deps if not path.startswith("out/")}:
        inside = [Path(folder, name) for folder, _, names in os.walk(root / path) for name in names]
        found += [file for file in (root / path, *inside) if file.suffix in _CODE or file.name.endswith("schema.json")]
    return sorted({file for file in found if file.is_file()})
