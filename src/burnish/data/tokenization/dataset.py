"""Tokenise a split of a prepared dataset for one model, and cache the result by its content."""

import hashlib
import json
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from filelock import FileLock

from burnish.data.parallel import map_on_all_cores
from burnish.data.records import Record
from burnish.data.store import count_rows, read_split
from burnish.data.tokenization.chat import Supervise
from burnish.data.tokenization.encoder import IGNORED, Encoder
from burnish.data.tokenization.packing import Packing, bounds_of, flat, pack, row_lengths
from burnish.data.tokenization.rows import MARGIN_BITS, REWARD_BITS, EncodedChunk, Overlong, RowEncoder, TokenFormat
from burnish.errors import UserError

if TYPE_CHECKING:
    from datasets import Dataset

# Raise this when a change of code alters the rows or the files.
_REVISION = 3
CHUNK_RECORDS = 500
_ROWS_FILE = "rows.arrow"
_COUNTS_FILE = "counts.json"


@dataclass(frozen=True)
class EncodedSplit:
    """A tokenised split in the cache, with its counts.

    `rows` counts the rows after packing. `truncated` and `dropped` count the split's records.
    """

    folder: Path
    digest: str
    rows: int
    tokens: int
    supervised_tokens: int
    truncated: int
    dropped: dict[str, int]  # by reason
    faults: dict[str, int]  # those of `dropped` that `max_length` does not explain

    def prompt_tokens(self) -> Iterator[int]:
        """Yield every token of the columns that hold prompts, as often as `tokens` counts it."""
        table = self.dataset().data.table
        sides = [name for name in table.column_names if name.endswith("_ids") and name != "prompt_ids"]
        for name in sides:
            yield from flat(table, "prompt_ids" if "prompt_ids" in table.column_names else name).tolist()

    def dataset(self) -> "Dataset":
        """Open the rows as a memory-mapped `Dataset`."""
        from datasets import Dataset  # slow to import, and `check` needs only the counts

        dataset = Dataset.from_file(str(self.folder / _ROWS_FILE))
        if REWARD_BITS in dataset.column_names:
            rewards = flat(dataset.data.table, REWARD_BITS).astype(np.int32).view(np.float32)
            return dataset.remove_columns(REWARD_BITS).add_column("reward", rewards)
        if MARGIN_BITS not in dataset.column_names:
            return dataset
        margins = flat(dataset.data.table, MARGIN_BITS).astype(np.int32).view(np.float32)
        dataset = dataset.remove_columns(MARGIN_BITS)
        return dataset.add_column("margin", margins) if margins.any() else dataset


def encode_split(
    folder: Path,
    split: str,
    encoder: Encoder,
    *,
    token_format: TokenFormat,
    cache: Path,
    max_length: int,
    overlong: Overlong = "drop",
    supervise: Supervise = "assistant",
    packing: Packing | None = None,
    limit: int | None = None,
    skip: int = 0,
    seed: int = 0,
    keyed: bool = False,
    keyed_by_image: bool = False,
) -> EncodedSplit:
    """Tokenise a split on all cores, or find it in `cache`. It is an error if no row is left.

    `limit`, `skip` and `seed` choose rows as in `read_split`. `keyed` adds a column that identifies each row's prompt,
    or with `keyed_by_image` its images.
    """
    if packing is not None and token_format != "demonstrations":
        raise UserError("Only demonstrations can be packed. Remove `packing` from this stage.")
    if packing == "wrapped" and encoder.images:
        raise UserError("`packing: wrapped` would cut images in two. Use `packing: bfd`.")
    stored = count_rows(folder, split)
    with (folder / f"{split}.parquet").open("rb") as file:
        content = hashlib.file_digest(file, "sha256").hexdigest()
    sample = [limit, skip, seed] if limit is not None or skip else None
    key = [_REVISION, content, sample, encoder.digest, token_format, max_length, overlong, supervise, packing]
    if keyed:
        key.append("keyed by image" if keyed_by_image else "keyed")
    digest = hashlib.sha256(json.dumps(key).encode()).hexdigest()

    entry = cache / digest
    cache.mkdir(parents=True, exist_ok=True)
    # Stages and ranks that want the same tokens wait for the first, instead of repeating its work.
    with FileLock(entry.with_suffix(".lock")):
        if not ((entry / _COUNTS_FILE).is_file() and (entry / _ROWS_FILE).is_file()):
            # Wrapped packing splits long examples across rows, so none is too long for it.
            example_limit = None if packing == "wrapped" else max_length
            row_encoder = RowEncoder(encoder, token_format, example_limit, overlong, supervise, keyed, keyed_by_image)
            records = read_split(folder, split, limit=limit, skip=skip, seed=seed)
            draft = entry.with_suffix(".draft")
            draft.mkdir(exist_ok=True)
            try:
                batches = _in_chunks(records)
                with closing(map_on_all_cores(row_encoder, batches)) as chunks:
                    counts = _write_rows(draft / _ROWS_FILE, chunks, row_encoder, packing, max_length)
                if not counts["rows"]:
                    raise UserError(_why_nothing_is_left(folder, split, stored, counts["dropped"]))
                (draft / _COUNTS_FILE).write_text(json.dumps(counts))
                shutil.rmtree(entry, ignore_errors=True)
                draft.rename(entry)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
    return EncodedSplit(entry, digest, **json.loads((entry / _COUNTS_FILE).read_text()))


def _in_chunks(records: Iterator[Record]) -> Iterator[list[Record]]:
    while chunk := list(islice(records, CHUNK_RECORDS)):
        yield chunk


def _write_rows(
    path: Path, chunks: Iterable[EncodedChunk], row_encoder: RowEncoder, packing: Packing | None, max_length: int
) -> dict[str, Any]:
    """Pack the chunks if asked, write them to an Arrow file, and return the counts of an `EncodedSplit`."""
    counts = Counter(rows=0, tokens=0, supervised_tokens=0, truncated=0)
    dropped: Counter[str] = Counter()
    faults: Counter[str] = Counter()

    def tables() -> Iterator[pa.Table]:
        for chunk in chunks:
            counts["truncated"] += chunk.truncated
            dropped.update(chunk.dropped)
            faults.update(chunk.faults)
            yield chunk.table

    names = list(row_encoder.columns)
    final_tables = tables()
    if packing:
        names.append("seq_lengths")
        final_tables = pack(final_tables, packing, max_length)
    schema = pa.schema((name, pa.list_(pa.int64() if row_encoder.has_images else pa.int32())) for name in names)
    with pa.ipc.new_stream(path, schema) as writer:
        for table in final_tables:
            if len(table):
                writer.write_table(table.cast(schema))
                tokens, supervised = _count_tokens(table)
                counts.update(rows=len(table), tokens=tokens, supervised_tokens=supervised)
    return {**counts, "dropped": dict(dropped.most_common()), "faults": dict(faults.most_common())}


def _count_tokens(table: pa.Table) -> tuple[int, int]:
    """Return how many tokens the table has, and how many are supervised. A pair's prompt counts once for each side."""
    if "labels" in table.column_names:
        is_labelled = flat(table, "labels") != IGNORED
        # Nothing predicts a row's first token.
        is_labelled[bounds_of(row_lengths(table))[:-1]] = False
        return len(is_labelled), int(is_labelled.sum())
    sides = [name for name in ("chosen_ids", "rejected_ids", "completion_ids") if name in table.column_names]
    completion_tokens = sum(len(flat(table, name)) for name in sides)
    prompt_tokens = len(flat(table, "prompt_ids")) if "prompt_ids" in table.column_names else 0
    return len(sides) * prompt_tokens + completion_tokens, completion_tokens


def _why_nothing_is_left(folder: Path, split: str, stored: int, dropped: dict[str, int]) -> str:
    place = f"No row of the {split} split of {folder} is left"
    if dropped:
        reasons = "; ".join(f"{count} because {reason}" for reason, count in islice(dropped.items(), 3))
        return f"{place}. Dropped: {reasons}."
    return f"{place}: it has {stored} rows. Give it more data, or check `limit`, `skip` and `max_length`."
