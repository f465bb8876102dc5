"""`burnish inspect`: show how a file's rows are read, and which of their tokens a model is trained on."""

import json
import math
import os
from collections import Counter
from contextlib import chdir
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.text import Text

from burnish.cli.app import to_stderr
from burnish.data.images import IMAGES_FOLDER, ImageStore, is_image_token
from burnish.data.readers.files import encoding_notes
from burnish.data.readers.images import ImageReader
from burnish.data.readers.read import ParsedRow, read_source
from burnish.data.records import DESCRIPTIONS, FIELDS, IMAGES, Record, extra_columns, shape_of, turn_text
from burnish.data.sources import Source, matching_files
from burnish.data.tokenization.chat import ChatFormat, Supervise
from burnish.errors import SettingError, UserError
from burnish.models.source import ModelSource
from burnish.recipe.validation import validated

if TYPE_CHECKING:
    from burnish.data.tokenization.encoder import Encoder, TokenSequence
    from burnish.recipe.graph import Graph

_ROWS_SHOWN = 10


@dataclass
class _Options:
    """How to read and tokenise the file."""

    source: Source
    model: ModelSource | None = None
    chat: ChatFormat = field(default_factory=ChatFormat)
    supervise: Supervise = "assistant"
    root: Path = field(default_factory=Path.cwd)  # the workspace


def show_rows(
    file: str,
    model: str | None,
    max_length: int | None,
    rows: int | None,
    recipe: Path | None,
    as_json: bool,
    encoding: str | None = None,
    delimiter: str | None = None,
) -> None:
    """Print a file's first rows, its first rejected rows and a count or, with `as_json`, a JSON line for each row.

    `model`, `encoding` and `delimiter` override what the recipe says.
    """
    source_flags = _checked_flags(file, encoding=encoding, delimiter=delimiter)
    options = _options_from_recipe(recipe, file) if recipe else _Options(Source(path=file))
    options.source = options.source.model_copy(update=source_flags)
    if model:
        options.model = _parse_model(model)
    if max_length and not options.model:
        raise UserError("--max-length counts a model's tokens. Give --model too.")
    scratch = TemporaryDirectory()  # removed when this function returns
    images = ImageReader((Path.cwd(), options.root), Path(scratch.name, IMAGES_FOLDER) if options.model else None)
    encoder = _load_encoder(options, ImageStore((Path(scratch.name, IMAGES_FOLDER),)))
    for note in encoding_notes(options.source, Path.cwd()):
        to_stderr(f"{note} To try one here, pass --encoding.")

    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    has_many_files = len(matching_files(Path.cwd(), file)) > 1
    limit = rows or (math.inf if as_json else _ROWS_SHOWN)
    counts: Counter[str] = Counter()
    warned: set[str] = set()
    for index, row in enumerate(read_source(options.source, Path.cwd(), images=images)):
        if as_json and index >= limit:
            break
        for note in row.notes:
            if note not in warned:
                warned.add(note)
                to_stderr(note)
        result = _inspect_row(row, encoder, options.supervise, max_length)
        if as_json:
            print(json.dumps({"file": row.file, **result} if has_many_files else result, ensure_ascii=False))
            continue
        is_rejected = "rejected" in result
        counts["rejected" if is_rejected else DESCRIPTIONS[shape_of(result["record"])]] += 1
        if index < limit or (is_rejected and counts["rejected"] <= _ROWS_SHOWN):
            _print_row(console, row, result, encoder)
    if not as_json:
        console.print(f"{counts.total():,} rows: " + ", ".join(f"{count:,} {what}" for what, count in counts.items()))


def _checked_flags(file: str, **flags: str | None) -> dict[str, Any]:
    """Validate flags as the source settings of the same names, and return those that were given."""
    given = {name: value for name, value in flags.items() if value is not None}
    try:
        source = validated(Source, {"path": file, **given}, "source")
    except SettingError as error:
        place = "The file's name" if error.key == ("path",) else f"--{error.key[0]}"
        raise UserError(f"{place} {error.problem}") from error
    return source.model_dump(include=set(given))


def _parse_model(model: str) -> ModelSource:
    """Parse a folder, or a Hub id with an optional `@revision`."""
    if Path(model).is_dir():
        return ModelSource(model, None)
    hub_id, _, revision = model.partition("@")
    return ModelSource(hub_id, revision or None)


def _options_from_recipe(recipe: Path, file: str) -> _Options:
    """Take the chat format, the base model, `supervise` and the file's source settings from a recipe."""
    from burnish.kinds.stage import BASE
    from burnish.recipe.workspace import Workspace
    from burnish.runner.dvc.plan import read_graph

    workspace, recipe = Workspace.of_recipe(recipe)
    inspected_files = _resolved_files(Path.cwd(), file)
    with chdir(workspace.root):
        graph = read_graph(workspace, recipe)

    options = _Options(Source(path=file), chat=graph.recipe.chat, root=workspace.root)
    if template := options.chat.template_file():
        options.chat = options.chat.model_copy(update={"chat_template": str(workspace.root / template)})
    # In reverse, so that the earliest job wins.
    for job in reversed(graph.jobs.values()):
        options.supervise = getattr(job.stage, "supervise", options.supervise)
        if base := job.spec.inputs.get(BASE):
            location = base.hub or str(workspace.root / str(base.path))
            options.model = ModelSource(location, base.commit, graph.recipe.trust_remote_code)
    for source in _sources_by_rising_priority(graph):
        if source.path and not source.stage and inspected_files & _resolved_files(workspace.root, source.path):
            options.source = source.model_copy(update={"path": file})
    return options


def _sources_by_rising_priority(graph: "Graph") -> list[Source]:
    """Return a recipe's sources. Earlier stages outrank later ones, and `sources` outrank `decontaminate.sources`."""
    from burnish.data.prepare.settings import PrepareSettings

    protected: list[Source] = []
    prepared: list[Source] = []
    for job in reversed(graph.jobs.values()):
        if isinstance(job.stage, PrepareSettings):
            protected += job.stage.decontaminate.sources
            prepared += job.stage.sources
    return protected + prepared


def _resolved_files(root: Path, pattern: str) -> set[Path]:
    return {path.resolve() for path in matching_files(root, pattern)}


def _load_encoder(options: _Options, images: ImageStore) -> "Encoder | None":
    if options.model is None:
        return None
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    from burnish.data.tokenization.encoder import Encoder

    return Encoder.load(options.model.location, options.chat, images=images, **options.model.options)


def _inspect_row(
    row: ParsedRow, encoder: "Encoder | None", supervise: Supervise, max_length: int | None
) -> dict[str, Any]:
    """Return a row as `--json` prints it: its record and, with a model, its tokens; or why it is rejected."""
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
    if max_length:
        longest = max(len(sequence.input_ids) for sequence in sequences)
        if longest > max_length:
            return {"row": row.number, "rejected": f"it has {longest} tokens, more than max_length ({max_length})"}
    return {"row": row.number, "record": row.record, "sequences": [_as_shown(one, encoder) for one in sequences]}


def _as_shown(sequence: "TokenSequence", encoder: "Encoder") -> dict[str, Any]:
    """Return a sequence with the model's own placeholders for its images, and their number if it has any."""
    shown: dict[str, Any] = {"input_ids": encoder.with_placeholders(sequence.input_ids), "labels": sequence.labels}
    count = sum(map(is_image_token, sequence.input_ids))
    return shown | {"image_tokens": count} if count else shown


def _print_row(console: Console, row: ParsedRow, result: dict[str, Any], encoder: "Encoder | None") -> None:
    place = f"{row.file} row {row.number}"
    if "rejected" in result:
        console.print(Text.assemble((place, "bold"), (f" is rejected: {result['rejected']}\n", "red")))
        return
    console.print(place, style="bold")
    if encoder:
        has_colour = console.color_system is not None and not console.no_color
        for sequence in result["sequences"]:
            console.print(_mark_trained_tokens(sequence, encoder, has_colour))
    else:
        _print_record(console, result["record"])
    if extras := extra_columns(result["record"]):
        console.print(f"other columns: {json.dumps(extras, ensure_ascii=False):.300}", style="dim")
    console.print()


def _print_record(console: Console, record: Record) -> None:
    for name in FIELDS[shape_of(record)]:
        value = record[name]
        if isinstance(value, list) and isinstance(value[0], dict):
            for turn in value:
                label = turn["role"] if name in ("messages", "prompt") else name
                images = f"  [{len(turn[IMAGES])} image(s)]" if IMAGES in turn else ""
                console.print(Text.assemble((f"{label}: ", "cyan"), turn_text(turn), (images, "dim")))
        else:
            console.print(Text.assemble((f"{name}: ", "cyan"), str(value)))


def _mark_trained_tokens(sequence: dict[str, Any], encoder: "Encoder", has_colour: bool) -> Text:
    """Return a sequence's text, with the trained tokens in green or, without colour, between ⟦ and ⟧."""
    text = Text()
    tokens_and_labels = zip(sequence["input_ids"], sequence["labels"], strict=True)
    for is_trained, run in groupby(tokens_and_labels, lambda pair: pair[1] >= 0):
        words = encoder.readable(token for token, _ in run)
        if is_trained:
            text.append(words if has_colour else f"⟦{words}⟧", "bold green")
        else:
            text.append(words, "dim")
    trained = sum(label >= 0 for label in sequence["labels"])
    of_images = f", {sequence['image_tokens']} of images" if "image_tokens" in sequence else ""
    return text.append(f"\n{len(sequence['input_ids'])} tokens, {trained} trained{of_images}", "cyan")
