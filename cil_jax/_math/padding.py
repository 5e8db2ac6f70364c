"""Gives arrays fixed shapes, so that tasks of any size share a compiled program."""

import numpy as np

NEVER = -1e30  # A logit whose exponential is 0, and that sums stay finite with.


def padded(array: np.ndarray, *sizes: int, fill: float = 0) -> np.ndarray:
    """A host array whose first axes are lengthened to `sizes`. It may be `array` itself."""
    shape = (*sizes, *array.shape[len(sizes) :])
    if shape == array.shape:
        return array
    # Zeros that are never written take no memory.
    whole = np.full(shape, fill, array.dtype) if fill else np.zeros(shape, array.dtype)
    whole[tuple(map(slice, array.shape))] = array
    return whole
