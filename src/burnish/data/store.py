"""Write and read a prepared dataset, which is one Parquet file for each split.

Whatever has no fixed type (tools, tool arguments, the user's columns) is stored as JSON text. As Arrow structs, one
tool's arguments would gain every other tool's keys as nulls.
"""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from burnish.data.hashing import seeded_order
from burnish.data.records import FIELDS, PROMPT_TEMPLATE, Message, Record, Shape, extra_columns, shape_of, turn_keys
from burnish.errors import UserError

__all__ = ["read_split"]

SPLITS = ("train", "validation", "test")
FORMAT_VERSION = b"1"
_VERSION_KEY = b"burnish.format"
_BATCH_ROWS = 1024

_CONVERSATIONS = ("messages", "prompt", "chosen", "rejected", "completion")
_TURNS = pa.list_(pa.struct([(name, pa.string()) for name in ("role", "content", "tool_calls", "extra")]))
SCHEMA = pa.schema(
    [
        *((name, _TURNS) for name in _CONVERSATIONS),
        ("label", pa.bool_()),
        ("completions", pa.list_(pa.string())),
        ("labels", pa.list_(pa.bool_())),
        ("text", pa.string()),
        ("tools", pa.string()),
        ("extra", pa.string()),
        ("shape", pa.string()),
        ("prompt_key", pa.int64()),
        ("earlier_keys", pa.list_(pa.int64())),
    ],
    metadata={_VERSION_KEY: FORMAT_VERSION},
)


def write_splits(folder: Path, splits: Mapping[str, Iterable[Record]]) -> None:
    """Write the train, validation and test files. A split that is not given is written empty."""
    if unknown := set(splits) - set(SPLITS):
        raise ValueError(f"{sorted(unknown)} are not among the splits {SPLITS}")
    for split in SPLITS:
        records = iter(splits.get(split, ()))
        with split_writer(folder, split) as writer:
            while chunk := list(islice(records, _BATCH_ROWS)):
                writer.write_batch(to_batch(chunk))


def split_writer(folder: Path, split: str) -> pq.ParquetWriter:
    """Open a split's Parquet file for writing."""
    folder.mkdir(parents=True, exist_ok=True)
    return pq.ParquetWriter(folder / f"{split}.parquet", SCHEMA, use_dictionary=False, write_statistics=False)


def read_split(folder: Path, split: str, *, limit: int | None = None, skip: int = 0, seed: int = 0) -> Iterator[Record]:
    """Yield the records of a split, in stored order.

    With `limit` or `skip`, rows are ranked by a seeded hash of their prompt, and only the ranks from `skip`
    to `skip + limit` are read: a random sample that changes little when rows are appended.
    """
    with _open(folder, split) as file:
        wanted = np.ones(file.metadata.num_rows, dtype=bool)
        if limit is not None or skip:
            keys = file.read(["prompt_key"])["prompt_key"].to_numpy()
            wanted[:] = False
            wanted[seeded_order(keys, seed, "sample")[skip:][:limit]] = True
        start = 0
        for batch in _batches(file):
            yield from from_batch(batch.filter(wanted[start : start + len(batch)]))
            start += len(batch)


def count_rows(folder: Path, split: str) -> int:
    """Return how many rows a split has, without reading them."""
    with _open(folder, split) as file:
        return file.metadata.num_rows


def shapes_in(folder: Path, split: str) -> set[Shape]:
    """Return the shapes of a split's records."""
    with _open(folder, split) as file:
        return {Shape(name) for name in file.read(["shape"])["shape"].unique().to_pylist()}


def prompt_keys(folder: Path, split: str, *, earlier_turns: bool = False) -> set[int]:
    """Return the `prompt_key` of each row. `earlier_turns` adds the keys of a conversation's earlier turns."""
    with _open(folder, split) as file:
        keys = set(file.read(["prompt_key"])["prompt_key"].to_numpy().tolist())
        if earlier_turns:
            keys.update(file.read(["earlier_keys"])["earlier_keys"].combine_chunks().flatten().to_pylist())
    return keys


def read_prompt_template(folder: Path) -> str | None:
    """Return the template over columns that made a dataset's prompts, if one did."""
    file = folder / PROMPT_TEMPLATE
    return file.read_bytes().decode() if file.is_file() else None


def write_prompt_template(folder: Path, template: str | None) -> None:
    """Keep the template that made a dataset's prompts, if one did, for the models that are trained on it."""
    if template is not None:
        (folder / PROMPT_TEMPLATE).write_bytes(template.encode())


def is_stored_split(path: Path) -> bool:
    """Return whether burnish wrote this Parquet file."""
    return _VERSION_KEY in (pq.read_schema(path).metadata or {})


def read_stored_file(path: Path) -> Iterator[Record]:
    """Yield the records of a Parquet file that burnish wrote."""
    with _open_file(path) as file:
        for batch in _batches(file):
            yield from from_batch(batch)


def to_batch(records: list[Record]) -> pa.RecordBatch:
    """Convert records to an Arrow batch of `SCHEMA`."""
    columns: dict[str, list[Any]] = {name: [None] * len(records) for name in SCHEMA.names}
    for row, record in enumerate(records):
        shape = shape_of(record)
        for name in FIELDS[shape]:
            value = record[name]
            columns[name][row] = [_stored_turn(turn) for turn in value] if name in _CONVERSATIONS else value
        if len(record) > len(FIELDS[shape]):
            columns["tools"][row] = _as_json(record.get("tools"))
            columns["extra"][row] = _as_json(extra_columns(record))
        columns["shape"][row] = shape.value
        keys = turn_keys(record)
        columns["earlier_keys"][row] = keys[:-1]
        columns["prompt_key"][row] = keys[-1]
    return pa.RecordBatch.from_pydict(columns, schema=SCHEMA)


def from_batch(batch: pa.RecordBatch) -> list[Record]:
    """Convert an Arrow batch of `SCHEMA` back to records."""
    columns = {
        name: column.to_pylist()
        for name, column in zip(batch.schema.names, batch.columns, strict=True)
        if column.null_count < len(batch) and name not in ("prompt_key", "earlier_keys")
    }
    records = []
    for row, shape in enumerate(columns.get("shape", ())):
        record = {}
        for name in FIELDS[shape]:
            value = columns[name][row]
            record[name] = [_loaded_turn(turn) for turn in value] if name in _CONVERSATIONS else value
        if "tools" in columns and columns["tools"][row]:
            record["tools"] = orjson.loads(columns["tools"][row])
        if "extra" in columns and columns["extra"][row]:
            record.update(orjson.loads(columns["extra"][row]))
        records.append(record)
    return records


def _stored_turn(turn: Message) -> Message:
    if len(turn) == 2:  # only `role` and `content`
        return turn
    extra = {name: value for name, value in turn.items() if name not in ("role", "content", "tool_calls")}
    return {**turn, "tool_calls": _as_json(turn.get("tool_calls")), "extra": _as_json(extra)}


def _loaded_turn(stored: Message) -> Message:
    calls = stored.pop("tool_calls")
    extra = stored.pop("extra")
    if calls:
        stored["tool_calls"] = orjson.loads(calls)
    if extra:
        stored.update(orjson.loads(extra))
    return stored


def _as_json(value: Any) -> str | None:
    return orjson.dumps(value).decode() if value else None


def _batches(file: pq.ParquetFile) -> Iterator[pa.RecordBatch]:
    # One row group at a time: over a whole file, Arrow reads far ahead and holds what it has read.
    for group in range(file.num_row_groups):
        yield from file.read_row_group(group, use_threads=False).to_batches()


def _open(folder: Path, split: str) -> pq.ParquetFile:
    path = folder / f"{split}.parquet"
    if not path.is_file():
        raise UserError(f"{path} is missing. Run the stage that makes it, or fetch it with `dvc pull`.")
    return _open_file(path)


def _open_file(path: Path) -> pq.ParquetFile:
    file = pq.ParquetFile(path)
    if (file.schema_arrow.metadata or {}).get(_VERSION_KEY) != FORMAT_VERSION:
        file.close()
        raise UserError(f"{path} is not a dataset in this version's format. Rerun the stage that made it with --force.")
    return file
