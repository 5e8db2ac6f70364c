"""Stored scores: each branch's features and logits, computed once for each view of an image.

A shelf is a list of blocks in the run's state. A block holds `ids` [rows], and `features`
[rows, views, branches, dim] and `logits` [rows, views, slots] for the branches from `first` on.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from cil_jax import State, Tree, Updates


def _names(state: State, shelf: str) -> list[str]:
    return sorted(name for name in state if name.startswith(f"scores/{shelf}/"))


def _matches(
    state: State, shelf: str, ids: np.ndarray
) -> Iterator[tuple[Tree, np.ndarray, np.ndarray]]:
    """Each block, the positions in `ids` that it holds, and its rows for them."""
    for name in _names(state, shelf):
        _, wanted, rows = np.intersect1d(ids, state[name]["ids"], return_indices=True)
        if len(wanted):
            yield state[name], wanted, rows


def has(state: State, shelf: str, ids: np.ndarray, branches: int) -> np.ndarray:
    """Whether each (image, branch) is stored: bool [len(ids), branches]."""
    stored = np.zeros((len(ids), branches), bool)
    for block, wanted, _ in _matches(state, shelf, ids):
        stored[wanted, block["first"] : block["first"] + block["features"].shape[2]] = True
    return stored


def add(
    state: State, shelf: str, ids: np.ndarray, first: int, features: np.ndarray, logits: np.ndarray
) -> Updates:
    block = {"ids": ids, "first": first, "features": features, "logits": logits}
    return {f"scores/{shelf}/{len(_names(state, shelf)):04d}": block}


def read(state: State, shelf: str, ids: np.ndarray, kind: str, widths: Sequence[int]) -> np.ndarray:
    """The `features` or `logits` of the first len(widths) branches: [rows, views, sum(widths)]."""
    starts = np.cumsum([0, *widths])
    table = None
    for block, wanted, rows in _matches(state, shelf, ids):
        if block["first"] < len(widths):
            values = block[kind].reshape(*block[kind].shape[:2], -1)
            if table is None:
                table = np.zeros((len(ids), values.shape[1], starts[-1]), np.float32)
            start = starts[block["first"]]
            values = values[:, :, : starts[-1] - start]
            table[wanted, :, start : start + values.shape[2]] = values[rows]
    assert table is not None, f"Nothing is stored on the shelf {shelf!r}"
    return table


def locate(
    state: State, shelf: str, ids: np.ndarray, kind: str, counts: Sequence[int], width: int
) -> tuple[list[np.ndarray], np.ndarray]:
    """What `read` joins, as arrays and the numbers [rows, views, sum(counts)] of their pieces.

    Each branch has so many pieces of `width` values.
    """
    starts = np.cumsum([0, *counts])
    arrays: list[np.ndarray] = []
    index = None
    for block, wanted, rows in _matches(state, shelf, ids):
        if block["first"] < len(counts):
            values = block[kind]
            if index is None:
                index = np.full((len(ids), values.shape[1], starts[-1]), -1)
            before = sum(array.size for array in arrays) // width
            numbers = before + np.arange(values.size // width).reshape(*values.shape[:2], -1)
            start = starts[block["first"]]
            numbers = numbers[rows, :, : starts[-1] - start]
            index[wanted, :, start : start + numbers.shape[2]] = numbers
            arrays.append(values)
    assert index is not None, f"Nothing is stored on the shelf {shelf!r}"
    return arrays, index
