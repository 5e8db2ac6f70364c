"""Chooses the three operating points on the development split."""

from collections.abc import Sequence

import numpy as np

from cil_jax import accuracies
from cil_jax._methods.fusion.rules import VARIANTS


def criteria(correct: np.ndarray, labels: np.ndarray, tasks: Sequence[np.ndarray]) -> np.ndarray:
    """What each variant maximises, [variants, candidates], from `correct` [images, candidates]."""
    measured = [accuracies(column, labels, tasks) for column in correct.T]
    acc_all = np.array([one["acc_all"] or 0 for one in measured])
    acc_avg = np.array([one["acc_avg"] or 0 for one in measured])
    by_variant = {"best_all": acc_all, "best_balanced": acc_all * acc_avg, "best_avg": acc_avg}
    # Rounded, so that equal accuracies tie however they were summed.
    return np.stack([by_variant[name] for name in VARIANTS]).round(9)


def smoothed_best(criteria: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Each variant's best offset, by the mean merit of five neighbours. Ties go to the smallest."""
    padded = np.pad(criteria, ((0, 0), (2, 2)), "edge")
    smooth = np.lib.stride_tricks.sliding_window_view(padded, 5, 1).mean(2).round(9)
    order = np.argsort(np.abs(offsets), kind="stable")
    return offsets[order][smooth[:, order].argmax(1)]
