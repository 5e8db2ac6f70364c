"""How far a model's confidence, and a measured accuracy, can be trusted."""

import math

import numpy as np

_BINS = 15
_Z = 1.959964  # Of a two-sided 95% interval.


def calibration_error(confidences: np.ndarray, correct: np.ndarray) -> float:
    """The mean gap between the top probability and the accuracy, over 15 bins of equal width."""
    bins = np.clip(np.ceil(confidences * _BINS).astype(int) - 1, 0, _BINS - 1)
    gaps = np.bincount(bins, weights=confidences.astype(float) - correct)
    return float(np.abs(gaps).sum() / len(correct))


def auroc(known: np.ndarray, unknown: np.ndarray) -> float:
    """The chance that a known picture scores above an unknown one, with ties counting half."""
    ordered = np.sort(unknown)
    below = np.searchsorted(ordered, known, "left") + np.searchsorted(ordered, known, "right")
    return float(below.sum() / (2 * len(known) * len(unknown)))


def interval(correct: np.ndarray) -> list[float] | None:
    """Wilson's 95% interval of an accuracy, in percent; None of no images."""
    count = len(correct)
    if not count:
        return None
    right = int(correct.sum())
    centre = right + _Z**2 / 2
    reach = _Z * math.sqrt(right * (count - right) / count + _Z**2 / 4)
    return [min(max(100 * (centre + sign * reach) / (count + _Z**2), 0), 100) for sign in (-1, 1)]
