"""Hash the words and n-grams of records, for finding the text that two rows share."""

import re
import zlib

import numpy as np
from numpy.typing import NDArray

from burnish.data.records import FIELDS, Record, normalise, shape_of, turn_text

# Thai, Japanese and Chinese put no spaces between words, so each of their characters counts as one.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(f"[{_UNSPACED}]|[^\\W{_UNSPACED}]+")
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def words_of(text: str) -> NDArray[np.uint64]:
    """Return a hash of each word, ignoring case and punctuation."""
    return np.array([zlib.crc32(word.encode()) for word in _WORD.findall(normalise(text))], np.uint64)


def ngrams_of(words: NDArray[np.uint64], size: int) -> NDArray[np.uint64]:
    """Return a hash of each run of `size` words."""
    count = max(len(words) - size + 1, 0)
    hashes = np.zeros(count, np.uint64)
    for offset in range(size):
        hashes = (hashes + words[offset : offset + count]) * _MULTIPLIER
    return hashes


def texts_of(record: Record) -> list[tuple[str, str]]:
    """Return all the text of a record, as (role, text) for each turn."""
    texts = []
    for name in FIELDS[shape_of(record)]:
        if name == "text":
            texts.append(("user", record[name]))
        elif name == "completions":
            texts.append(("assistant", "\n".join(record[name])))
        elif name not in ("label", "labels"):
            texts += [(turn["role"], turn_text(turn)) for turn in record[name]]
    return texts
