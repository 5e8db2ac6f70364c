"""The benchmark that runs the frozen methods on stored features."""

import dataclasses

import frozen_methods
import numpy as np
import pytest
from frozen_methods import Rows

from cil_jax._methods import find_method


def clusters(seed, each):
    """Six classes that overlap, so that a wrong rule changes the accuracy."""
    centres = np.random.default_rng(0).normal(size=(6, 8))
    labels = np.repeat(np.arange(6), each)
    noise = np.random.default_rng(seed).normal(size=(len(labels), 8))
    return Rows((centres[labels] + noise).astype(np.float32), labels.astype(np.int32))


def nearest_mean_accuracy(train, test, classes):
    means = np.array([train.features[train.labels == label].mean(0) for label in range(classes)])
    guesses = (test.features @ (means / np.linalg.norm(means, axis=1)[:, None]).T).argmax(1)
    return 100 * np.mean((guesses == test.labels)[test.labels < classes])


@pytest.mark.parametrize("name", frozen_methods.METHODS)
def test_each_step_is_near_numpys_nearest_mean(name):
    train = clusters(1, 60)
    test = clusters(2, 40)
    method = find_method(name)
    options = method.options()
    if name in ("acil", "ranpac"):
        options = dataclasses.replace(options, width=48)
    if name == "fecam":
        options = dataclasses.replace(options, roots=False)
    found = list(frozen_methods.accuracies(method, options, train, test, tasks=2))
    expected = [nearest_mean_accuracy(train, test, classes) for classes in (3, 6)]
    assert 50 < expected[-1] < 95
    assert found == pytest.approx(expected, abs=1e-4 if name == "ncm" else 6)
