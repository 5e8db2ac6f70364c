"""Accuracies and forgetting against a count."""

import numpy as np
import pytest
import reference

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


@pytest.mark.parametrize("steps", [2, 3, 7])
def test_backward_transfer_is_the_references_and_never_below_minus_forgetting(steps):
    matrix = np.random.default_rng(steps).uniform(0, 100, (steps, steps))
    task_acc = [row[: step + 1].tolist() for step, row in enumerate(matrix)]
    found = metrics.backward_transfer(task_acc)
    assert found == pytest.approx(reference.backward_transfer(matrix))
    assert found >= -metrics.forgetting(task_acc) - 1e-9


def test_backward_transfer_passes_over_tasks_without_test_images():
    assert metrics.backward_transfer([[None], [50, 70], [40, 60, 10]]) == -10
    assert metrics.backward_transfer([[80]]) is None
