"""Seeded random draws that depend only on a row's key, so that adding rows changes no other row's draw."""

import hashlib

import numpy as np
from numpy.typing import NDArray


def stable_hash(content: bytes) -> int:
    """Return a 63-bit hash that is the same in every process and on every machine."""
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest()) >> 1


def uniform_by_key(keys: NDArray[np.int64], seed: int, purpose: str) -> NDArray[np.float64]:
    """Return a number in [0, 1) for each key. Draws for different purposes are independent."""
    # The finaliser of SplitMix64. Changing it moves rows between the splits of every dataset.
    bits = keys.astype(np.uint64) + np.uint64(stable_hash(f"{purpose} {seed}".encode()))
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return (bits >> np.uint64(11)) / 2.0**53


def seeded_order(keys: NDArray[np.int64], seed: int, purpose: str) -> NDArray[np.intp]:
    """Return the indices that shuffle `keys`. Equal keys stay together, in the order given."""
    return np.argsort(uniform_by_key(keys, seed, purpose), kind="stable")
