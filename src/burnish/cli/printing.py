"""Print the commands' results as text and tables."""

import json
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from burnish.data.records import questions
from burnish.kinds.stage import Product
from burnish.metrics.measurement import BENCHMARKS
from burnish.metrics.tables import comparison, with_interval
from burnish.recipe.graph import Graph, Job
from burnish.runner.display import Display, size
from burnish.runner.dvc.repo import Hasher
from burnish.runner.dvc.status import Freshness, Status
from burnish.system.storage import read_json
from burnish.tracking.history import History, Run, summarize_run
from burnish.tracking.links import runs_link
from burnish.tracking.store import is_served
from burnish.views.diagnosis import Finding, diagnose
from burnish.views.effective import settings_table
from burnish.views.gains import changes_from_input, input_models
from burnish.views.teachers import compared_with_endpoints, provenance

if TYPE_CHECKING:
    from burnish.runner.commands.check import CheckReport
    from burnish.runner.commands.clean import Garbage
    from burnish.runner.commands.score import Rescored
    from burnish.runner.pipeline.experiments import Trial

_STATE_COLOURS = {"fresh": "green", "stale": "yellow", "running": "cyan"}
_DIFF_COLOURS = {"+": "green", "-": "red"}
_COMPLETIONS_SHOWN = 3
_LONGEST_LINE = 160


def print_table(console: Console, header: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> None:
    """Print a table. No cell is read as Rich markup."""
    table = Table(box=box.SIMPLE_HEAD if console.is_terminal else None, pad_edge=False, show_edge=False)
    for name in header:
        table.add_column(Text(name), overflow="fold")
    for row in rows:
        table.add_row(*(Text(cell) if isinstance(cell, str) else cell for cell in row))
    if not console.is_terminal:
        console = Console(file=console.file, width=1000)  # so that in a log, a row stays on one line
    console.print(table)


def print_status(statuses: Mapping[str, Status], as_json: bool) -> None:
    """Print each stage's state, and why it is stale."""
    if as_json:
        print(json.dumps({name: asdict(status) for name, status in statuses.items()}, indent=2))
        return
    rows = [
        (name, Text(status.state, _STATE_COLOURS[status.state]), "; ".join(status.why))
        for name, status in statuses.items()
    ]
    print_table(Console(), ("stage", "state", "why"), rows)


def print_results(graph: Graph, display: Display) -> None:
    """Print the evaluations that are up to date, and where to find the model, the report and MLflow."""
    workspace = graph.recipe.workspace
    current = [name for name in Freshness(graph).current() if name in graph.recipe.entries]
    up_to_date = [graph.jobs[name] for name in current]
    run = _run_behind(graph, up_to_date)
    last_model = None
    for job in up_to_date:
        path = f"{job.spec.folder}/{job.stage.main_output()}"
        if job.stage.product() is Product.evaluation:
            _print_evaluation(job.name, read_json(workspace.root / path), display, run)
        elif job.stage.product() is Product.model:
            last_model = path
    if run:
        _print_findings([finding for finding in diagnose(run) if finding.stage in current], display)

    gates = [job for job in up_to_date if job.stage.needs_registry()]
    lines = [_verdict_line(read_json(workspace.root / job.receipt)) for job in gates]
    if last_model and not gates:
        lines.append(f"The last model is in {last_model}.")
    report = f"out/{graph.recipe.name}/report.html"
    if (workspace.root / report).exists():
        lines.append(f"Report: {report}")
    lines.append(mlflow_line(workspace.stores, graph.recipe.name))
    display.say("\n" + "\n".join(lines))


def print_evaluations(graph: Graph, display: Display) -> None:
    """Print the results of a run that failed, if it got as far as an evaluation. They often explain the failure."""
    current = [graph.jobs[name] for name in Freshness(graph).current() if name in graph.recipe.entries]
    if any(job.stage.product() is Product.evaluation for job in current):
        print_results(graph, display)


def mlflow_line(stores: Path, recipe: str) -> str:
    """Return the line with the link to a recipe's runs in MLflow."""
    return f"MLflow{'' if is_served(stores) else ', while `burnish ui` runs'}: {runs_link(stores, recipe)}"


def _run_behind(graph: Graph, jobs: list[Job]) -> Run | None:
    """Return the newest run in the history that ended with the outputs that these jobs have now."""
    workspace = graph.recipe.workspace
    history = History(workspace.stores)
    hash_of = Hasher(workspace.root)
    manifests = {job.name: hash_of(f"{job.spec.folder}/manifest.json") for job in jobs}
    for run in map(history.run, reversed(history.numbers())):
        recorded = {name: job.outs.get("manifest.json") for name, job in run.record.jobs.items()}
        if manifests.items() <= recorded.items() and run.record.recipe == graph.recipe.name and not run.record.is_try:
            return run
    return None


def _print_findings(findings: list[Finding], display: Display) -> None:
    if findings:
        display.say("\nDiagnosis")
    for finding in findings:
        display.note(finding.stage, str(finding))


def _print_evaluation(stage: str, metrics: Mapping[str, Any], display: Display, run: Run | None) -> None:
    """Print an evaluation's metrics.json as a table for each split, with each model's change from its input."""
    measurements = run.measurements(stage) if run else {}
    for split, models in metrics.items():
        label = split if split == BENCHMARKS else f"{split} split"
        display.say(f"\n{stage}, {label}: means with 95% intervals")
        print_table(display.console, *comparison(models))
        scores = {name: model.scores[split] for name, model in measurements.items() if split in model.scores}
        header, rows = changes_from_input(scores, input_models(run) if run else {})
        if rows:
            display.say("")
            print_table(display.console, header, rows)
        for table in compared_with_endpoints(measurements, split):
            display.say("")
            print_table(display.console, *table)
    for sentence in provenance(measurements):
        display.note(stage, sentence)


def _verdict_line(receipt: Mapping[str, Any]) -> str:
    """Say why the gate refused its candidate, or else where the champion is."""
    if receipt.get("outcome") == "refused":
        return receipt["summary"]
    return (
        f"The {receipt['alias']} is {receipt['model']}: {receipt['path']}, "
        f"and models:/{receipt['name']}@{receipt['alias']} (version {receipt['version']}) in MLflow. "
        "Commit champions/ together with dvc.lock."
    )


def print_check_report(checkup: "CheckReport", display: Display) -> None:
    """Print each job's estimates and training settings, and then the notes and warnings."""
    rows = []
    for name, estimate in checkup.estimates.items():
        counts = ["" if count is None else f"{count:,}" for count in (estimate.rows, estimate.tokens, estimate.steps)]
        memory = " of ".join(size(count) for count in (estimate.memory, checkup.memory.get(name)) if count)
        rows.append([name, *counts, memory, checkup.remarks.get(name, "")])
    print_table(display.console, ("job", "rows", "tokens", "steps", "estimated memory", ""), rows)
    header, rows = settings_table({name: estimate.settings for name, estimate in checkup.estimates.items()})
    if rows:
        display.say("")
        print_table(display.console, header, rows)
    for name, note in checkup.notes:
        display.note(name, note)
    for warning in checkup.warnings:
        display.note("warning", warning)
    display.say(f"{checkup.recipe} is valid.")


def print_garbage(litter: "Sequence[Garbage]", is_deleted: bool) -> None:
    """Print what `burnish clean` has freed, or would free."""
    print_table(Console(), ("what", "size"), [(group.what, size(group.size)) for group in litter])
    total = size(sum(group.size for group in litter))
    print(f"Freed {total}." if is_deleted else f"Nothing was deleted. `burnish clean --yes` would free {total}.")


def print_history(runs: list[Run]) -> None:
    """Print one line for each run."""
    if not runs:
        print("No run is recorded yet. `burnish run` is recorded when it computes something in this workspace.")
        return
    header = ("run", "started", "recipe", "command or change", "model: metric", "validation", "test", "outcome")
    print_table(Console(), header, [_history_row(summarize_run(run)) for run in runs])


def _history_row(summary: Mapping[str, Any]) -> list[str]:
    changes = ["try", *summary["assignments"]] if summary["is_try"] else summary["assignments"]
    by_split = summary["figures"]
    return [
        str(summary["run"]),
        summary["started"][:16].replace("T", " "),
        summary["recipe"],
        " ".join(changes) or summary["command"],
        f"{summary['model']}: {summary['metric']}" if by_split else "",
        *(with_interval(by_split[split]) if split in by_split else "" for split in ("validation", "test")),
        _outcome(summary),
    ]


def _outcome(summary: Mapping[str, Any]) -> str:
    """Return the gate's verdict on a finished run, or else how the run ended."""
    if summary["status"] != "finished":
        return summary["status"]
    release = summary["release"] or {}
    if release.get("outcome") == "promoted":
        return f"promoted as v{release['version']}"
    return release.get("outcome") or ""


def print_trial(trial: "Trial", display: Display) -> None:
    """Print a try's evaluations, and the commands that compare it and adopt it."""
    run = trial.run
    assert run is not None
    for stage in run.stages("evaluation"):
        _print_evaluation(stage, run.read(stage, "metrics.json"), display, run)
    _print_findings(diagnose(run), display)
    record = run.record
    display.say(f"\nThis try is run {record.number}. Report: out/{record.recipe}/try.{record.number}/report.html")
    display.say(mlflow_line(run.history.stores, record.recipe))
    if baseline := run.baseline():
        display.say(
            f"To compare it with the recipe's last run: burnish compare {baseline.record.number} {record.number}"
        )
    display.say(f"To adopt it, without training again: {shlex.join(['burnish', 'run', record.file, *trial.flags])}")


def print_comparison(sections: dict[str, Any], display: Display) -> None:
    """Print a short form of the sections that `burnish.views.comparison.compare` returns."""
    display.say(" ".join([f"{sections['title']}.", *sections["facts"]]).strip())
    _print_differences(sections["differences"], display)
    for section in sections["results"]:
        display.say(f"\n{section['title']}")
        # The means and the changes. The breakdowns by column, which follow them, are only on the page.
        for header, rows in section["tables"][:2]:
            print_table(display.console, header, rows)
    for section in sections["completions"]:
        _print_changed_completions(section, display)


def _print_differences(differences: Mapping[str, Any], display: Display) -> None:
    console = display.console
    for header, rows in differences["tables"]:
        console.print()
        print_table(console, header, rows)
    if not differences["tables"]:
        display.say("The settings, code and data are the same.")
    for diff in differences["code"]:
        console.print()
        for line in diff:
            console.print(Text(line, _DIFF_COLOURS.get(line[:1], "dim")), soft_wrap=True)


def _print_changed_completions(section: Mapping[str, Any], display: Display) -> None:
    worse, better, tied = section["counts"]
    display.say(
        f"\n{section['title']}: of the completions that differ, {worse} score worse on {section['metric']}, "
        f"{better} better and {tied} the same"
    )
    for row in section["rows"][:_COMPLETIONS_SHOWN]:
        display.say(f"  {_one_line(row.prompt)}")
        for name, completions, score in zip(section["names"], row.answers, row.scores, strict=True):
            label = name if score is None else f"{name} ({score:.3g})"
            display.say(f"    {label}: {_one_line(completions[0])}")


def print_rescored(found: "Rescored", display: Display) -> None:
    """Print a reward's means, and the completions that it scores lowest and highest."""
    header, rows = comparison({group: {found.metric: series.summary()} for group, series in found.series.items()})
    print_table(display.console, ["completions of", *header[1:]], rows)
    lowest_first = found.answers
    if len({score for score, _ in lowest_first}) == 1:
        display.say("\nEvery completion has the same score, so training would learn nothing from this reward.")
        return
    for title, ranked in (("Lowest", lowest_first), ("Highest", lowest_first[::-1])):
        display.say(f"\n{title}:")
        for score, rollout in ranked[:_COMPLETIONS_SHOWN]:
            display.say(f"  {score:.3g}  {_one_line(questions(rollout.row)[-1])}\n     {_one_line(rollout.text)}")


def _one_line(text: str) -> str:
    """Cut text to one line, without the control characters by which a completion could steer the terminal."""
    line = "".join(letter if letter.isprintable() else " " for letter in text)
    return line if len(line) <= _LONGEST_LINE else f"{line[: _LONGEST_LINE - 1]}…"
