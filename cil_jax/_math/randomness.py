"""Randomness as a function of names and counters, so that nothing depends on what ran before."""

import hashlib

import numpy as np


def derive(*parts: object) -> int:
    """A 63-bit seed from strings and integers."""
    text = "\0".join(map(str, parts)).encode(errors="surrogateescape")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest()) >> 1


def generator(*parts: object) -> np.random.Generator:
    return np.random.default_rng(derive(*parts))


def mix(*counters: np.ndarray | int) -> np.ndarray:
    """Hashes broadcast integer arrays to uint64, with SplitMix64's finaliser."""
    state = np.zeros(1, np.uint64)
    for counter in counters:
        state = state + np.asarray(counter).astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ state >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ state >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        state = state ^ state >> np.uint64(31)
    return state


def uniforms(seed: int, ids: np.ndarray, views: np.ndarray, count: int) -> np.ndarray:
    """Draws [len(ids), count] numbers in [0, 1), each row fixed by (seed, id, view)."""
    bits = mix(seed, ids[:, None], views[:, None], np.arange(count))
    return (bits >> np.uint64(11)) * 2.0**-53
