"""The closed form against a ridge regression that is fitted again without each image."""

import numpy as np
import pytest

from cil_jax._math import leave_one_out


@pytest.mark.parametrize("dim", [5, 40])
def test_it_equals_a_fit_without_each_image(dim, monkeypatch):
    monkeypatch.setattr(leave_one_out, "_ROWS_AT_ONCE", 7)
    rng = np.random.default_rng(0)
    own = rng.permutation(np.repeat([0, 1, 2], [11, 3, 5]))
    features = 3 + rng.normal(size=(3, dim))[own] + rng.normal(size=(19, dim))
    x = features / np.linalg.norm(features, axis=1, keepdims=True)
    x = (x - x.mean(0)) / np.sqrt(x.var(0).sum())
    x = np.column_stack([x, np.ones(19)])
    roots = np.sqrt(5 / np.bincount(own)[own])[:, None]
    labels = np.array([2, 5, 9])
    found = leave_one_out.rivals(features, labels[own])
    for row in range(19):
        inputs = np.vstack([np.delete(x * roots, row, 0), np.eye(dim, dim + 1)])
        targets = np.vstack([np.delete(np.eye(3)[own] * roots, row, 0), np.zeros((dim, 3))])
        scores = x[row] @ np.linalg.lstsq(inputs, targets)[0]
        rival = max({0, 1, 2} - {own[row]}, key=scores.__getitem__)
        assert found.labels[row] == labels[rival]
        assert found.leads[row] == pytest.approx(scores[rival] - scores[own[row]], abs=1e-4)


def test_six_wrong_labels_among_150_lead_the_list():
    rng = np.random.default_rng(0)
    truth = np.repeat(np.arange(10), 15)
    features = rng.normal(size=(10, 300))[truth] + 3 * rng.normal(size=(150, 300))
    planted = rng.permutation(150)[:6]
    labels = truth.copy()
    labels[planted] = (truth[planted] + rng.integers(1, 10, 6)) % 10
    found = leave_one_out.rivals(features, labels)
    assert set(np.argsort(-found.leads)[:6]) == set(planted)
    assert (found.labels[planted] == truth[planted]).all()
