"""Results, as tables for people."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from burnish.kinds.stage import Product
from burnish.recipe.graph import Graph
from burnish.runner.display import Display, size
from burnish.runner.status import Freshness, Status
from burnish.scoring.measurement import BENCHMARKS
from burnish.scoring.tables import comparison
from burnish.secrets import redact
from burnish.storage import read_json
from burnish.tracking.store import tracking_uri

if TYPE_CHECKING:
    from burnish.runner.checkup import Checkup
    from burnish.runner.cleaning import Litter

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
    ready = [graph.steps[name] for name in Freshness(graph).current() if name in graph.recipe.entries]
    places = []
    for step in ready:
        product = step.stage.product()
        path = f"{step.spec.folder}/{step.stage.main_output()}"
        if product is Product.evaluation:
            for split, models in read_json(root / path).items():
                display.say(f"\n{step.name}, {split}{' split' * (split != BENCHMARKS)}: means with 95% intervals")
                print_table(display.console, *comparison(models))
        elif product is Product.model:
            places = [f"The last model is in {path}."]
    for step in (step for step in ready if step.stage.product() is Product.release):
        receipt = read_json(root / step.spec.folder / Product.release.output)
        places = [place for place in places if not place.startswith("The last")]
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


def print_checkup(checkup: "Checkup", display: Display) -> None:
    rows = []
    for name, found in checkup.surveys.items():
        counts = ["" if count is None else f"{count:,}" for count in (found.rows, found.tokens, found.steps)]
        memory = " of ".join(size(count) for count in (found.memory, checkup.memory.get(name)) if count)
        rows.append([name, *counts, memory, checkup.remarks.get(name, "")])
    print_table(display.console, ("stage", "rows", "tokens", "steps", "memory, about", ""), rows)
    for name, note in checkup.notes:
        display.note(name, note)
    for warning in checkup.warnings:
        display.note("warning", warning)
    display.say(f"{checkup.recipe} is valid.")


def print_litter(litter: "Sequence[Litter]", is_deleted: bool) -> None:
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
