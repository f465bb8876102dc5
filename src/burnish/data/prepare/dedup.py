"""Rows that repeat an earlier one, exactly or nearly. The earlier row stays, so appending displaces none."""

from functools import cache
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
from numpy.typing import NDArray

from burnish.data.hashing import stable_hash
from burnish.data.parallel import map_on_all_cores
from burnish.data.prepare.ngrams import ngrams_of, texts_of, words_of
from burnish.data.prepare.row_index import DropReason, RecordSpool, RowIndex
from burnish.data.records import Record, Shape, shape_of
from burnish.data.store import from_batch

_SHINGLE_WORDS = 3
_ROW_HASHES, _ANSWER_HASHES = 128, 32
# Below this, rows that are alike only through a long prompt count as different.
_ANSWER_SIMILARITY = 0.5
_ROWS_AT_ONCE = 1 << 16
# Sixteen bits of each MinHash value are enough, and four of them read as one number make an LSH band.
_SIGNATURE = np.dtype([("row", np.uint16, _ROW_HASHES), ("answers", np.uint16, _ANSWER_HASHES), ("verdict", np.int64)])


def drop_exact_duplicates(row_index: RowIndex) -> None:
    rows = np.flatnonzero(row_index.kept & ~row_index["is_benchmark"])
    _, first = np.unique(row_index["content_key"][rows], return_index=True)
    row_index.drop(np.delete(rows, first), DropReason.duplicate)


def drop_near_duplicates(row_index: RowIndex, spool: RecordSpool, similarity: float) -> None:
    """Benchmark rows come first and all stay, so it is their copies that go."""
    benchmark = row_index.kept & row_index["is_benchmark"]
    masks = (benchmark, row_index.kept & ~benchmark)
    rows = np.concatenate([np.flatnonzero(mask) for mask in masks])
    signatures, start = np.empty(len(rows), _SIGNATURE), 0
    # Before the workers start, so that they share the import.
    _empty_minhash(_ROW_HASHES)
    for part in map_on_all_cores(_signatures, (batch for mask in masks for batch in spool.batches(mask))):
        signatures[start : start + len(part)] = part
        start += len(part)
    row_index.drop(rows[_resembles_earlier(signatures, similarity) & ~benchmark[rows]], DropReason.near_duplicate)


def _resembles_earlier(signatures: NDArray[np.void], similarity: float) -> NDArray[np.bool_]:
    """In each band a row is compared with the first of its bucket alone, which keeps the time linear.

    datasketch's own index would hold several kilobytes a row.
    """
    found = np.zeros(len(signatures), dtype=bool)
    for band in signatures["row"].view(np.int64).T:
        _, first, bucket = np.unique(band ^ signatures["verdict"], return_index=True, return_inverse=True)
        earliest = first[bucket]
        candidates = np.flatnonzero((earliest < np.arange(len(found))) & ~found)
        for start in range(0, len(candidates), _ROWS_AT_ONCE):
            rows = candidates[start : start + _ROWS_AT_ONCE]
            ours, theirs = signatures[rows], signatures[earliest[rows]]
            is_alike = (ours["row"] == theirs["row"]).mean(axis=1) >= similarity
            answers_alike = (ours["answers"] == theirs["answers"]).mean(axis=1) >= _ANSWER_SIMILARITY
            found[rows] = is_alike & answers_alike
    return found


def _signatures(batch: pa.RecordBatch) -> NDArray[np.void]:
    return np.array([_signature(record) for record in from_batch(batch)], _SIGNATURE)


def _signature(record: Record) -> tuple[NDArray[np.uint16], NDArray[np.uint16], int]:
    # A system prompt that all rows share would make them all alike.
    texts = [(role, _shingles(text)) for role, text in texts_of(record) if role != "system"]
    shape = shape_of(record)
    if shape is Shape.pair:
        # The same two answers ranked the other way round are another row.
        texts[-1] = (texts[-1][0], [shingle ^ 1 for shingle in texts[-1][1]])
    row = [shingle for _, shingles in texts for shingle in shingles]
    answers = [shingle for role, shingles in texts if role == "assistant" for shingle in shingles]
    verdict = [shape, *(record.get(name) for name in ("label", "labels", "solution"))]
    if not row:
        verdict.append(record)
    return _minhash(row, _ROW_HASHES), _minhash(answers, _ANSWER_HASHES), stable_hash(orjson.dumps(verdict))


def _shingles(text: str) -> list[int]:
    words = words_of(text)
    if not len(words):
        return [stable_hash(text.encode()) >> 31]
    return (ngrams_of(words, min(_SHINGLE_WORDS, len(words))) >> np.uint64(32)).tolist()


def _minhash(shingles: list[int], size: int) -> NDArray[np.uint16]:
    minhash = _empty_minhash(size).copy()
    if shingles:
        minhash.update_batch(shingles)
    return minhash.hashvalues.astype(np.uint16)


@cache
def _empty_minhash(size: int) -> Any:
    from datasketch import MinHash  # slow to import, and few recipes need it

    # The shingles are hashes already.
    return MinHash(num_perm=size, hashfunc=int)
