"""Drop rows that repeat an earlier one, exactly or nearly.

The earlier row always stays, so appending rows to a source never displaces one that was kept before.
"""

from functools import cache
from itertools import chain
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
from numpy.typing import NDArray

from burnish.data.hashing import stable_hash
from burnish.data.parallel import map_on_all_cores
from burnish.data.prepare.ngrams import ngrams_of, texts_of, words_of
from burnish.data.prepare.row_index import DropReason, RecordSpool, RowIndex
from burnish.data.records import Record, Shape, images_of, shape_of
from burnish.data.store import from_batch

_SHINGLE_WORDS = 3
_ROW_HASHES = 128
_COMPLETION_HASHES = 32
# The completions must be this alike too, or rows that share only a long prompt would count as duplicates.
_COMPLETION_SIMILARITY = 0.5
_ROWS_AT_ONCE = 1 << 16
# Sixteen bits of each MinHash value are enough, and four of them read as one number make an LSH band.
_SIGNATURE = np.dtype(
    [("row", np.uint16, _ROW_HASHES), ("completions", np.uint16, _COMPLETION_HASHES), ("labels", np.int64)]
)


def drop_exact_duplicates(row_index: RowIndex) -> None:
    """Drop each row whose content equals an earlier row's. Benchmark rows take no part."""
    rows = np.flatnonzero(row_index.kept & ~row_index["is_benchmark"])
    _, first = np.unique(row_index["content_key"][rows], return_index=True)
    row_index.drop(np.delete(rows, first), DropReason.duplicate)


def drop_near_duplicates(row_index: RowIndex, spool: RecordSpool, similarity: float) -> None:
    """Drop each row whose MinHash signature is at least `similarity` alike to an earlier row's.

    Benchmark rows are put first and all stay, so it is their copies that are dropped.
    """
    benchmark = row_index.kept & row_index["is_benchmark"]
    others = row_index.kept & ~benchmark
    rows = np.concatenate([np.flatnonzero(benchmark), np.flatnonzero(others)])
    batches = chain(spool.batches(benchmark), spool.batches(others))
    # Import datasketch before the workers fork, so that each does not import it again.
    _empty_minhash(_ROW_HASHES)
    signatures = np.empty(len(rows), _SIGNATURE)
    start = 0
    for batch_signatures in map_on_all_cores(_signatures, batches):
        signatures[start : start + len(batch_signatures)] = batch_signatures
        start += len(batch_signatures)
    signatures["labels"] ^= row_index["prose_key"][rows]
    row_index.drop(rows[_resembles_earlier(signatures, similarity) & ~benchmark[rows]], DropReason.near_duplicate)


def _resembles_earlier(signatures: NDArray[np.void], similarity: float) -> NDArray[np.bool_]:
    """Return which rows resemble an earlier one, by locality-sensitive hashing.

    In each band a row is compared only with the first row of its bucket, which keeps the time linear. datasketch's
    own index would hold several kilobytes a row.
    """
    is_duplicate = np.zeros(len(signatures), dtype=bool)
    for band in signatures["row"].view(np.int64).T:
        _, first, bucket = np.unique(band ^ signatures["labels"], return_index=True, return_inverse=True)
        earliest = first[bucket]
        candidates = np.flatnonzero((earliest < np.arange(len(signatures))) & ~is_duplicate)
        for start in range(0, len(candidates), _ROWS_AT_ONCE):
            rows = candidates[start : start + _ROWS_AT_ONCE]
            later, earlier = signatures[rows], signatures[earliest[rows]]
            row_similarity = (later["row"] == earlier["row"]).mean(axis=1)
            completion_similarity = (later["completions"] == earlier["completions"]).mean(axis=1)
            is_duplicate[rows] = (row_similarity >= similarity) & (completion_similarity >= _COMPLETION_SIMILARITY)
    return is_duplicate


def _signatures(batch: pa.RecordBatch) -> NDArray[np.void]:
    return np.array([_signature(record) for record in from_batch(batch)], _SIGNATURE)


def _signature(record: Record) -> tuple[NDArray[np.uint16], NDArray[np.uint16], int]:
    """Return the MinHash of the whole row, the MinHash of its completions, and a hash of what must match exactly."""
    # A system prompt that all rows share would make them all alike.
    turns = [(role, _shingles(text)) for role, text in texts_of(record) if role != "system"]
    shape = shape_of(record)
    if shape is Shape.pair:
        # Alter the rejected side's shingles, so that the same two completions in the other order are another row.
        role, rejected = turns[-1]
        turns[-1] = (role, [shingle ^ 1 for shingle in rejected])
    row_shingles: list[int] = []
    completion_shingles: list[int] = []
    for role, shingles in turns:
        row_shingles += shingles
        if role == "assistant":
            completion_shingles += shingles
    labels: list[Any] = [shape, record.get("label"), record.get("labels"), record.get("solution")]
    labels += images_of(record)
    if not row_shingles:
        # With no text to compare, only an identical record is a duplicate.
        labels.append(record)
    return (
        _minhash(row_shingles, _ROW_HASHES),
        _minhash(completion_shingles, _COMPLETION_HASHES),
        stable_hash(orjson.dumps(labels)),
    )


def _shingles(text: str) -> list[int]:
    """Return a 32-bit hash of each run of three words. A text with fewer words has one shingle."""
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
