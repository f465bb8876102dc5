"""Rows that would give away a held-out prompt."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from burnish.data.parallel import map_on_all_cores
from burnish.data.prepare.ingest import Locate
from burnish.data.prepare.ngrams import ngrams_of, texts_of, words_of
from burnish.data.prepare.rejections import Rejections
from burnish.data.prepare.row_index import TEST, TRAIN, VALIDATION, DropReason, Mask, RecordSpool, RowIndex
from burnish.data.prepare.settings import PrepareSettings
from burnish.data.readers.read import read_source
from burnish.data.records import Record, prompt_key, questions
from burnish.data.sources import Source
from burnish.data.store import from_batch
from burnish.errors import UserError

# A run of words in more of the protected prompts than this, or in most, is their template.
_BOILERPLATE_PROMPTS = 10


@dataclass(frozen=True)
class _Protected:
    keys: NDArray[np.int64]
    # Sorted.
    ngrams: NDArray[np.uint64]


def drop_contaminated(
    row_index: RowIndex, spool: RecordSpool, curation: PrepareSettings, locate: Locate, rejections: Rejections
) -> dict[str, int]:
    """Returns how many rows each protected set has cost."""
    size = curation.decontaminate.ngram
    dropped: dict[str, int] = {}

    def drop(name: str, protected: _Protected, among: Mask) -> None:
        among = among & row_index.kept
        found = among & row_index.asks(protected.keys)
        if size is not None and len(protected.ngrams) and among.any():
            search = partial(_share_ngrams, protected.ngrams, size)
            found[among] |= np.concatenate(list(map_on_all_cores(search, spool.batches(among))))
        row_index.drop(found, DropReason.contaminated)
        dropped[name] = dropped.get(name, 0) + int(found.sum())

    def prompts_in(split: int) -> _Protected:
        rows = row_index.kept & (row_index["split"] == split)
        if size is not None and split == TEST:
            return _protect(spool.records(rows), size)
        return _Protected(row_index["prompt_key"][rows], np.empty(0, np.uint64))

    for source in curation.decontaminate.sources:
        records = _listed_records(source, locate, rejections, curation.max_rejected)
        drop(source.name, _protect(records, size), ~row_index["is_benchmark"])
    drop("the test split", prompts_in(TEST), row_index["split"] != TEST)
    drop("the validation split", prompts_in(VALIDATION), row_index["split"] == TRAIN)
    return dropped


def _listed_records(source: Source, locate: Locate, rejections: Rejections, max_rejected: float) -> Iterator[Record]:
    rows, rejected = 0, rejections.apart()
    for row in read_source(source, *locate(source)):
        rows += 1
        if row.record is None:
            rejected.add([row])
        else:
            yield row.record
    rejected.check(rows, max_rejected, f"rows of {source.name}")
    if rows == rejected.count:
        raise UserError(f"{source.name} has no prompt to protect. Check its rows and its `where`.")
    rejections.unprotected += rejected.count


def _protect(records: Iterable[Record], size: int | None) -> _Protected:
    prompts: dict[int, NDArray[np.uint64]] = {}
    none = np.empty(0, np.uint64)
    for record in records:
        prompts[prompt_key(record)] = none if size is None else _ngrams(questions(record), size)
    keys = np.array(list(prompts), np.int64)
    return _Protected(keys, _telling(list(prompts.values()), size) if size and prompts else none)


def _telling(prompts: list[NDArray[np.uint64]], size: int) -> NDArray[np.uint64]:
    """The n-grams with no word of a template. Its end and a "What" would match many unrelated rows."""
    ngrams, counts = np.unique(np.concatenate([np.unique(each) for each in prompts]), return_counts=True)
    template = ngrams[counts > min(_BOILERPLATE_PROMPTS, max(1, len(prompts) // 2))]
    if not len(template):
        return ngrams
    telling = []
    for each in prompts:
        if len(each):
            overlaps = np.convolve(_among(template, each), np.ones(2 * size - 1))[size - 1 : 1 - size]
            telling.append(each[overlaps == 0])
    return np.unique(np.concatenate(telling))


def _among(ordered: NDArray[np.uint64], ngrams: NDArray[np.uint64]) -> Mask:
    return ordered.take(ordered.searchsorted(ngrams), mode="clip") == ngrams


def _ngrams(texts: Iterable[str], size: int) -> NDArray[np.uint64]:
    return ngrams_of(words_of("\n".join(texts)), size)


def _share_ngrams(protected: NDArray[np.uint64], size: int, batch: pa.RecordBatch) -> Mask:
    found = np.zeros(len(batch), dtype=bool)
    for row, record in enumerate(from_batch(batch)):
        ngrams = _ngrams((text for _, text in texts_of(record)), size)
        found[row] = _among(protected, ngrams).any()
    return found
