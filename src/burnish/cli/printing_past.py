"""Past runs, comparisons and stored answers, for the terminal."""

import shlex
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.text import Text

from burnish.cli.printing import print_table
from burnish.data.records import questions
from burnish.runner.display import Display
from burnish.scoring.tables import comparison, with_interval
from burnish.tracking.history import Run, headline

if TYPE_CHECKING:
    from burnish.runner.rescoring import Rescored
    from burnish.runner.trying import Trial

_ANSWERS_SHOWN, _WIDTH = 3, 160


def print_history(runs: list[Run]) -> None:
    rows = []
    for one in map(headline, runs):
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
