"""`burnish inspect`: a file's rows as burnish reads them, and as a model is trained on them."""

import json
import os
from collections import Counter
from contextlib import chdir
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.text import Text

from burnish.data.readers.read import ParsedRow, read_source
from burnish.data.records import DESCRIPTIONS, FIELDS, answer_text, extra_columns, shape_of
from burnish.data.sources import Source, matching_files
from burnish.data.tokenization.chat import ChatFormat, Supervise
from burnish.errors import UserError
from burnish.models.source import ModelSource

if TYPE_CHECKING:
    from burnish.data.tokenization.encoder import Encoder

_ROWS_SHOWN = 10


@dataclass
class _Reading:
    """How to read and encode the file."""

    source: Source
    model: ModelSource | None = None
    chat: ChatFormat = field(default_factory=ChatFormat)
    supervise: Supervise = "assistant"


def show_rows(
    file: str, model: str | None, max_length: int | None, rows: int | None, recipe: Path | None, as_json: bool
) -> None:
    reading = _from_recipe(recipe, file) if recipe else _Reading(Source(path=file))
    if model:
        location, _, revision = (model, "", "") if Path(model).is_dir() else model.partition("@")
        reading.model = ModelSource(location, revision or None)
    if max_length and not reading.model:
        raise UserError("--max-length counts a model's tokens. Give --model too.")
    encoder = _load_encoder(reading)
    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    has_many_files = len(matching_files(Path.cwd(), file)) > 1
    counts: Counter[str] = Counter()
    for shown, row in enumerate(read_source(reading.source, Path.cwd())):
        is_shown = shown < (rows or (float("inf") if as_json else _ROWS_SHOWN))
        if as_json and not is_shown:
            break
        line = {
            **({"file": row.file} if has_many_files else {}),
            **_line(row, encoder, reading.supervise, max_length),
        }
        counts["rejected" if "rejected" in line else DESCRIPTIONS[shape_of(line["record"])]] += 1
        if as_json:
            print(json.dumps(line, ensure_ascii=False))
        elif is_shown or ("rejected" in line and counts["rejected"] <= _ROWS_SHOWN):
            _print_row(console, row, line, encoder)
    if not as_json:
        console.print(f"{counts.total():,} rows: " + ", ".join(f"{count:,} {what}" for what, count in counts.items()))


def _from_recipe(file: Path, data: str) -> _Reading:
    from burnish.data.prepare.settings import PrepareSettings
    from burnish.kinds.stage import BASE
    from burnish.recipe.workspace import Workspace
    from burnish.runner.dvc.plan import read_graph

    workspace, file = Workspace.of_recipe(file)
    reading, files = _Reading(Source(path=data)), {one.resolve() for one in matching_files(Path.cwd(), data)}
    with chdir(workspace.root):
        graph = read_graph(workspace, file)
    reading.chat = graph.recipe.chat
    if template := reading.chat.template_file():
        reading.chat = reading.chat.model_copy(update={"chat_template": str(workspace.root / template)})
    for job in reversed(graph.jobs.values()):
        reading.supervise = getattr(job.stage, "supervise", reading.supervise)
        if base := job.spec.inputs.get(BASE):
            location = base.hub or str(workspace.root / str(base.path))
            reading.model = ModelSource(location, base.commit, graph.recipe.trust_remote_code)
        sources: list[Source] = job.stage.sources if isinstance(job.stage, PrepareSettings) else []
        for source in sources:
            if (
                source.path
                and not source.stage
                and files & {one.resolve() for one in matching_files(workspace.root, source.path)}
            ):
                reading.source = source.model_copy(update={"path": data})
    return reading


def _load_encoder(reading: _Reading) -> "Encoder | None":
    if reading.model is None:
        return None
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    from burnish.data.tokenization.encoder import Encoder

    return Encoder.load(reading.model.location, reading.chat, **reading.model.options)


def _line(row: ParsedRow, encoder: "Encoder | None", supervise: Supervise, max_length: int | None) -> dict[str, Any]:
    if row.record is None:
        return {"row": row.number, "rejected": row.rejected}
    if encoder is None:
        return {"row": row.number, "record": row.record}
    from burnish.data.tokenization.encoder import Unencodable

    try:
        sequences = encoder.sequences(row.record, supervise)
    except Unencodable as reason:
        return {"row": row.number, "rejected": str(reason)}
    except UserError as error:
        raise UserError(f"{row.file} row {row.number}: {error}") from error
    if max_length and (longest := max(len(one.input_ids) for one in sequences)) > max_length:
        return {
            "row": row.number,
            "rejected": f"it has {longest} tokens, more than max_length ({max_length})",
        }
    return {"row": row.number, "record": row.record, "sequences": [one._asdict() for one in sequences]}


def _print_row(console: Console, row: ParsedRow, line: dict[str, Any], encoder: "Encoder | None") -> None:
    place = f"{row.file} row {row.number}"
    if "rejected" in line:
        console.print(Text.assemble((place, "bold"), (f" is rejected: {line['rejected']}\n", "red")))
        return
    record = line["record"]
    console.print(place, style="bold")
    if encoder:
        for sequence in line["sequences"]:
            console.print(
                _coloured(sequence, encoder, has_colour=console.color_system is not None and not console.no_color)
            )
    for name in () if encoder else FIELDS[shape_of(record)]:
        turns = record[name] if isinstance(record[name], list) and isinstance(record[name][0], dict) else None
        for turn in turns or ():
            label = turn["role"] if name in ("messages", "prompt") else name
            console.print(Text.assemble((f"{label}: ", "cyan"), answer_text(turn)))
        if not turns:
            console.print(Text.assemble((f"{name}: ", "cyan"), str(record[name])))
    if extras := extra_columns(record):
        console.print(f"other columns: {json.dumps(extras, ensure_ascii=False):.300}", style="dim")
    console.print()


def _coloured(sequence: dict[str, list[int]], encoder: "Encoder", has_colour: bool) -> Text:
    """Trained tokens are green, or without colour between ⟦ and ⟧."""
    text = Text()
    pairs = zip(sequence["input_ids"], sequence["labels"], strict=True)
    for is_trained, run in groupby(pairs, lambda pair: pair[1] >= 0):
        words = encoder.decode(token for token, _ in run)
        text.append(f"⟦{words}⟧" if is_trained and not has_colour else words, "bold green" if is_trained else "dim")
    trained = sum(label >= 0 for label in sequence["labels"])
    return text.append(f"\n{len(sequence['input_ids'])} tokens, {trained} trained", "cyan")
