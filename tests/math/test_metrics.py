"""Accuracies and forgetting against a count."""

import numpy as np
import pytest

from cil_jax._math import metrics


@pytest.mark.parametrize("seed", range(5))
def test_accuracies_match_a_count(seed):
    rng = np.random.default_rng(seed)
    labels, correct = rng.integers(0, 6, 200), rng.random(200) < 0.6
    found = metrics.accuracies(correct, labels, [np.arange(4), np.array([3, 4]), np.array([5])])
    groups = [100 * correct[np.isin(labels, own)].mean() for own in ([0, 1, 2], [4], [5], [3])]
    assert found["acc_all"] == pytest.approx(100 * correct.mean())
    assert [*found["task_acc"], found["shared_acc"]] == pytest.approx(groups)
    assert found["acc_avg"] == pytest.approx(np.mean(groups))


def test_forgetting_is_the_fall_from_the_best_earlier_accuracy():
    assert metrics.forgetting([[80], [90, 70], [60, 75, 50]]) == (30 - 5) / 2
    assert metrics.forgetting([[80]]) is None
