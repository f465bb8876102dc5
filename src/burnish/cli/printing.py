"""Results, as tables for people."""

import json
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from burnish.data.records import questions
from burnish.kinds.stage import Product
from burnish.metrics.measurement import BENCHMARKS
from burnish.metrics.tables import comparison, with_interval
from burnish.recipe.graph import Graph
from burnish.runner.display import Display, size
from burnish.runner.dvc.status import Freshness, Status
from burnish.system.secrets import redact
from burnish.system.storage import read_json
from burnish.tracking.history import Run, summarize_run
from burnish.tracking.store import tracking_uri

if TYPE_CHECKING:
    from burnish.runner.commands.check import CheckReport
    from burnish.runner.commands.clean import Garbage

_COLOURS = {"fresh": "green", "stale": "yellow", "running": "cyan"}


def print_status(statuses: Mapping[str, Status], as_json: bool) -> None:
    if as_json:
        print(json.dumps({name: asdict(status) for name, status in statuses.items()}, indent=2))
        return
    rows = [(name, Text(one.state, _COLOURS[one.state]), "; ".join(one.why)) for name, one in statuses.items()]
    print_table(Console(), ("stage", "state", "why"), rows)


def print_results(graph: Graph, display: Display) -> None:
    """The evaluations that are up to date, and where the model is."""
    root = graph.recipe.workspace.root
    ready = [graph.jobs[name] for name in Freshness(graph).current() if name in graph.recipe.entries]
    gates = [job for job in ready if job.stage.needs_registry()]
    places = []
    for job in ready:
        product = job.stage.product()
        path = f"{job.spec.folder}/{job.stage.main_output()}"
        if product is Product.evaluation:
            for split, models in read_json(root / path).items():
                display.say(f"\n{job.name}, {split}{' split' * (split != BENCHMARKS)}: means with 95% intervals")
                print_table(display.console, *comparison(models))
        elif product is Product.model and not gates:
            places = [f"The last model is in {path}."]
    for job in gates:
        receipt = read_json(root / job.receipt)
        if receipt.get("outcome") == "refused":
            places.append(receipt["summary"])
        else:
            places.append(
                f"The {receipt['alias']} is {receipt['model']}: {receipt['path']}, "
                f"and models:/{receipt['name']}@{receipt['alias']} (version {receipt['version']}) in MLflow. "
                "Its record is in champions/, to be committed with dvc.lock."
            )
    if (root / (report := f"out/{graph.recipe.name}/report.html")).exists():
        places.append(f"Report: {report}")
    display.say("\n".join(["", *places, f"MLflow: {redact(tracking_uri(graph.recipe.workspace.stores))}"]))


def print_check_report(checkup: "CheckReport", display: Display) -> None:
    rows = []
    for name, found in checkup.estimates.items():
        counts = ["" if count is None else f"{count:,}" for count in (found.rows, found.tokens, found.steps)]
        memory = " of ".join(size(count) for count in (found.memory, checkup.memory.get(name)) if count)
        rows.append([name, *counts, memory, checkup.remarks.get(name, "")])
    print_table(display.console, ("stage", "rows", "tokens", "steps", "memory, about", ""), rows)
    for name, note in checkup.notes:
        display.note(name, note)
    for warning in checkup.warnings:
        display.note("warning", warning)
    display.say(f"{checkup.recipe} is valid.")


def print_garbage(litter: "Sequence[Garbage]", is_deleted: bool) -> None:
    print_table(Console(), ("what", "size"), [(one.what, size(one.size)) for one in litter])
    total = size(sum(one.size for one in litter))
    print(f"Freed {total}." if is_deleted else f"`burnish clean --yes` would free {total}.")


def print_table(console: Console, header: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> None:
    table = Table(box=box.SIMPLE_HEAD if console.is_terminal else None, pad_edge=False, show_edge=False)
    for name in header:
        table.add_column(Text(name), overflow="fold")
    for row in rows:
        table.add_row(*(Text(cell) if isinstance(cell, str) else cell for cell in row))
    # In a log, a row stays on one line.
    (console if console.is_terminal else Console(file=console.file, width=1000)).print(table)


if TYPE_CHECKING:
    from burnish.runner.commands.score import Rescored
    from burnish.runner.pipeline.experiments import Trial

_ANSWERS_SHOWN, _WIDTH = 3, 160


def print_history(runs: list[Run]) -> None:
    rows = []
    for one in map(summarize_run, runs):
        what = " ".join(["try"] * one["is_try"] + one["assignments"]) or one["command"]
        figures = [
            with_interval(one["figures"][split]) if split in one["figures"] else "" for split in ("validation", "test")
        ]
        release = one["release"] or {}
        ending = (
            f"promoted as v{release['version']}"
            if release.get("outcome") == "promoted"
            else release.get("outcome") or ""
        )
        measured = f"{one['model']}: {one['metric']}" if one["figures"] else ""
        started = one["started"][:16].replace("T", " ")
        rows.append(
            [
                str(one["run"]),
                started,
                one["recipe"],
                what,
                measured,
                *figures,
                ending if one["status"] == "finished" else one["status"],
            ]
        )
    if not rows:
        print("No run is recorded yet.")
        return
    print_table(Console(), ("run", "started", "recipe", "what", "of", "validation", "test", ""), rows)


def print_trial(trial: "Trial", display: Display) -> None:
    run = trial.run
    assert run is not None
    for stage in run.stages("evaluation"):
        for split, models in run.read(stage, "metrics.json").items():
            display.say(f"\n{stage}, {split}: means with 95% intervals")
            print_table(display.console, *comparison(models))
    record = run.record
    own = [
        one.record.number for one in run.history.runs() if one.record.recipe == record.recipe and not one.record.is_try
    ]
    display.say(f"\nThis try is run {record.number}. Report: out/{record.recipe}/try.{record.number}/report.html")
    if own:
        display.say(f"To set it against the recipe's last run: burnish compare {own[-1]} {record.number}")
    display.say(f"To adopt it, without training again: {shlex.join(['burnish', 'run', record.file, *trial.flags])}")


def print_comparison(sections: dict[str, Any], display: Display) -> None:
    console = display.console
    display.say(" ".join([f"{sections['title']}.", *sections["facts"]]).strip())
    for header, rows in sections["differences"]["tables"]:
        console.print()
        print_table(console, header, rows)
    if not sections["differences"]["tables"]:
        display.say("No setting, code or data differs.")
    for lines in sections["differences"]["code"]:
        console.print()
        for line in lines:
            console.print(Text(line, {"+": "green", "-": "red"}.get(line[:1], "dim")), soft_wrap=True)
    for section in sections["results"]:
        display.say(f"\n{section['title']}")
        for header, rows in section["tables"][:2]:
            print_table(console, header, rows)
    for section in sections["answers"]:
        worse, better, level = section["counts"]
        display.say(
            f"\n{section['title']}: by {section['metric']}, {worse} answers are worse, {better} better, {level} level"
        )
        for row in section["rows"][:_ANSWERS_SHOWN]:
            display.say(f"  {_short(row.prompt)}")
            for name, texts, score in zip(section["names"], row.answers, row.scores, strict=True):
                display.say(f"    {name}{'' if score is None else f' ({score:.3g})'}: {_short(texts[0])}")


def print_rescored(found: "Rescored", display: Display) -> None:
    header, rows = comparison({group: {found.metric: series.figure()} for group, series in found.series.items()})
    print_table(display.console, ["of", *header[1:]], rows)
    if found.answers[0][0] == found.answers[-1][0]:
        display.say("\nEvery answer has the same score, so training would learn nothing from it.")
        return
    for title, answers in (
        ("Lowest", found.answers[:_ANSWERS_SHOWN]),
        ("Highest", found.answers[::-1][:_ANSWERS_SHOWN]),
    ):
        display.say(f"\n{title}:")
        for score, attempt in answers:
            display.say(f"  {score:.3g}  {_short(questions(attempt.row)[-1])}\n     {_short(attempt.text)}")


def _short(text: str) -> str:
    """One line, without the characters by which an answer could steer the terminal."""
    line = "".join(letter if letter.isprintable() else " " for letter in text)
    return line if len(line) <= _WIDTH else f"{line[: _WIDTH - 1]}…"
