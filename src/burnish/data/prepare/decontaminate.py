"""Drop rows that would leak a held-out prompt into training."""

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
from burnish.data.readers.images import ImageReader
from burnish.data.readers.read import ParsedRow, read_source
from burnish.data.records import Record, image_key, prompt_key, questions
from burnish.data.sources import Source
from burnish.data.store import from_batch
from burnish.errors import UserError

# An n-gram that is in more of the protected prompts than this, or in most of them, belongs to their template.
_BOILERPLATE_PROMPTS = 10


@dataclass(frozen=True)
class _Protected:
    """A set of held-out prompts, as their `prompt_key`s and their n-grams."""

    keys: NDArray[np.int64]
    ngrams: NDArray[np.uint64]  # sorted


def drop_contaminated(
    row_index: RowIndex,
    spool: RecordSpool,
    curation: PrepareSettings,
    locate: Locate,
    rejections: Rejections,
    images: ImageReader | None = None,
) -> dict[str, int]:
    """Drop rows that overlap a protected set of prompts, and return how many rows each set has removed.

    The sets are the sources under `decontaminate`, then the test split, then the validation split. Validation prompts
    are only matched whole, never by n-grams.
    """
    ngram_size = curation.decontaminate.ngram
    dropped: dict[str, int] = {}

    def drop(name: str, protected: _Protected, among: Mask) -> None:
        among = among & row_index.kept
        overlapping = among & row_index.asks(protected.keys)
        if ngram_size is not None and len(protected.ngrams) and among.any():
            search = partial(_rows_with_ngrams, protected.ngrams, ngram_size)
            overlapping[among] |= np.concatenate(list(map_on_all_cores(search, spool.batches(among))))
        row_index.drop(overlapping, DropReason.contaminated)
        dropped[name] = dropped.get(name, 0) + int(overlapping.sum())

    def prompts_in(split: int) -> _Protected:
        rows = row_index.kept & (row_index["split"] == split)
        if ngram_size is not None and split == TEST:
            return _protect(spool.records(rows), ngram_size)
        return _Protected(row_index["prompt_key"][rows], np.empty(0, np.uint64))

    for source in curation.decontaminate.sources:
        records = _read_protected(
            source, read_source(source, *locate(source), images), rejections, curation.max_rejected
        )
        drop(source.name, _protect(records, ngram_size), ~row_index["is_benchmark"])
    drop("the test split", prompts_in(TEST), row_index["split"] != TEST)
    drop("the validation split", prompts_in(VALIDATION), row_index["split"] == TRAIN)
    return dropped


def _read_protected(
    source: Source, parsed: Iterable[ParsedRow], rejections: Rejections, max_rejected: float
) -> Iterator[Record]:
    """Yield the records of a source under `decontaminate`. Too many bad rows, or no good one, is an error."""
    rows = 0
    rejected = rejections.apart()
    for row in parsed:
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
    no_ngrams = np.empty(0, np.uint64)
    for record in records:
        prompts[prompt_key(record)] = no_ngrams if size is None else _ngrams(questions(record), size, record)
    keys = np.array(list(prompts), np.int64)
    return _Protected(keys, _distinctive_ngrams(list(prompts.values()), size) if size and prompts else no_ngrams)


def _distinctive_ngrams(prompts: list[NDArray[np.uint64]], size: int) -> NDArray[np.uint64]:
    """Return the prompts' n-grams, sorted, without those that hold any word of the prompts' template.

    Leaving out only the template's own n-grams is not enough: its last words followed by a common opening, such as
    "What", would still match many unrelated rows.
    """
    ngrams, counts = np.unique(np.concatenate([np.unique(prompt) for prompt in prompts]), return_counts=True)
    template = ngrams[counts > min(_BOILERPLATE_PROMPTS, max(1, len(prompts) // 2))]
    if not len(template):
        return ngrams
    distinctive = []
    for prompt in prompts:
        if len(prompt):
            # For each n-gram, count the template's n-grams that start fewer than `size` words away from it.
            overlaps = np.convolve(_is_in(template, prompt), np.ones(2 * size - 1))[size - 1 : 1 - size]
            distinctive.append(prompt[overlaps == 0])
    return np.unique(np.concatenate(distinctive))


def _is_in(sorted_ngrams: NDArray[np.uint64], ngrams: NDArray[np.uint64]) -> Mask:
    """Return which of `ngrams` are in `sorted_ngrams`, by binary search."""
    return sorted_ngrams.take(sorted_ngrams.searchsorted(ngrams), mode="clip") == ngrams


def _ngrams(texts: Iterable[str], size: int, record: Record) -> NDArray[np.uint64]:
    """Return the n-grams of a record's texts. They match another record's only if its images are the same."""
    return ngrams_of(words_of("\n".join(texts)), size) ^ np.uint64(image_key(record))


def _rows_with_ngrams(protected: NDArray[np.uint64], size: int, batch: pa.RecordBatch) -> Mask:
    """Return which rows have a protected n-gram in any turn."""
    matches = np.zeros(len(batch), dtype=bool)
    for row, record in enumerate(from_batch(batch)):
        ngrams = _ngrams((text for _, text in texts_of(record)), size, record)
        matches[row] = _is_in(protected, ngrams).any()
    return matches
