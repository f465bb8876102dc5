"""Read every row of a source as a prompt, for predictions. A row that is none is kept, with the reason."""

from collections.abc import Callable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from burnish.data.readers.cells import BadRow
from burnish.data.readers.columns import PARTS
from burnish.data.readers.expressions import columns_in, is_template
from burnish.data.readers.files import SourceFile, source_files
from burnish.data.readers.images import ImageReader, has_image_column
from burnish.data.readers.normalize import RowNormalizer
from burnish.data.readers.read import check_named_columns, row_fields
from burnish.data.records import IMAGE_MARK, IMAGES, TEMPLATE_ARGS, Record, prompt_of
from burnish.data.row_template import columns_read, fill, find_column
from burnish.data.sources import Source
from burnish.errors import UserError

# The parts of a record that a prompt does not need. In a file to be labelled, their cells are often empty.
_NOT_READ = dict.fromkeys(("completion", "chosen", "rejected", "label", "completions", "labels", "solution"))
_ROWS_SURVEYED = 1000


class InputRow(NamedTuple):
    """One row of a file, with its prompt or the reason why it has none."""

    place: str  # its file and number
    fields: dict[str, Any]
    prompt: Record | None
    error: str | None


def read_prompts(
    source: Source,
    root: Path,
    template: str | None,
    usual: Mapping[str, str],
    images: ImageReader,
    note: Callable[[str], None] = lambda _: None,
) -> Iterator[InputRow]:
    """Yield every row, in order.

    `template` made the model's training prompts from columns. `usual` is the `columns` setting of its training data,
    which applies where this source has the same columns.
    """
    # A table's header is recognised by the names that the source mentions.
    names = [*usual.values(), *(columns_read(template) if template else ())]
    mentioning = source.model_copy(update={"columns": {f"usual {name}": name for name in names} | source.columns})
    for file in source_files(mentioning, root, None):
        rows = _fields_of(file, source)
        head = list(islice(rows, _ROWS_SURVEYED))
        if sound := [fields for _, fields in head if isinstance(fields, dict)]:
            check_named_columns(file.name, sound, source)
        reader = _PromptReader(file, source, sound, template, usual, images.beside(file.path))
        for text in reader.notes:
            note(text)
        for number, fields in chain(head, rows):
            place = f"{file.name} row {number}"
            if isinstance(fields, BadRow):
                yield InputRow(place, fields.fields, None, f"{place}: {fields}")
                continue
            try:
                yield InputRow(place, fields, reader.prompt(fields), None)
            except (BadRow, ValueError) as error:
                yield InputRow(place, fields, None, f"{place}: {error}")


def _fields_of(file: SourceFile, source: Source) -> Iterator[tuple[int, dict[str, Any] | BadRow]]:
    for number, raw in file.rows:
        try:
            yield number, row_fields(raw, source)
        except BadRow as error:
            yield number, error


class _PromptReader:
    """Turns the columns of one file's rows into prompts, as the model's training prompts were made."""

    def __init__(
        self,
        file: SourceFile,
        source: Source,
        head: list[dict[str, Any]],
        template: str | None,
        usual: Mapping[str, str],
        images: ImageReader,
    ) -> None:
        columns = dict.fromkeys(name for row in head for name in row)

        def applies(part: str, expression: str) -> bool:
            if is_template(expression) and not columns_in(expression):  # the same text for every row
                return not any(find_column(name, columns) for names in PARTS.get(part, ()) for name in names)
            return any(find_column(name, columns) for name in (expression, *columns_in(expression)))

        mapping: dict[str, str | None] = {part: column for part, column in usual.items() if applies(part, column)}
        if template and applies("prompt", template):
            mapping["prompt"] = template
        mapping |= source.columns
        is_filled = is_template(mapping.get("prompt") or "") or file.is_prepared or "messages" in columns
        self._template = None if is_filled else template  # for a text that still has to go into it
        if self._template and head and len(names := columns_read(self._template)) > 1:
            raise UserError(
                f"{file.name}: the model's prompt is made of the columns {', '.join(names)}, which it lacks."
            )
        self._is_prepared = file.is_prepared
        self._prompt_only, self._whole = (
            RowNormalizer(source.model_copy(update={"columns": own}), None, images, has_image_column(head))
            for own in (mapping | _NOT_READ, mapping)
        )
        self._images = images
        self.notes = [
            f"{file.name}: the model is shown the column `{column}`, as part of its prompt. To leave it out, set "
            f"`{part}` to null among the source's `columns`, or pass --column {part}=null."
            for part in ("system", "history", "tools")
            if part not in mapping and (column := find_column(part, columns))
        ]

    def prompt(self, fields: dict[str, Any]) -> Record:
        """Return the row's prompt, with its tools and its variables for the chat template, or raise `BadRow`."""
        record = self._images.copy_stored(fields) if self._is_prepared else self._record(fields)
        turns = (
            record["messages"]
            if record.get("messages", [{}])[-1].get("role") in ("user", "tool")
            else prompt_of(record)
        )
        if self._template:
            # Images come first, as they did in training, unless the template marks their places.
            marks = IMAGE_MARK * len(turns[-1].get(IMAGES, ()))
            bare = turns[-1]["content"].replace(IMAGE_MARK, "") if marks else turns[-1]["content"]
            text = fill(self._template, {columns_read(self._template)[0]: bare})
            text = text if IMAGE_MARK in text else marks + text
            turns = [*turns[:-1], turns[-1] | {"content": text}]
        return {"prompt": turns} | {name: record[name] for name in ("tools", TEMPLATE_ARGS) if record.get(name)}

    def _record(self, fields: dict[str, Any]) -> Record:
        try:
            return self._prompt_only.record(fields)
        except BadRow:
            if "chosen" not in self._whole.layout(fields).parts:
                raise
            return self._whole.record(fields)  # a pair whose prompt is inside its two sides
