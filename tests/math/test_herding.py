"""Herding against plain numpy and its authors' vector."""

import numpy as np
import pytest
import reference

from cil_jax._math import herding


def test_herding_matches_its_authors_vector(shared):
    v = np.load(shared / "vectors/herding.npz")
    found = herding.herd(np.float32(v["features"]), np.zeros(60), 20)
    np.testing.assert_array_equal(found, v["chosen"])


@pytest.mark.parametrize("repeats", [True, False])
def test_herding_many_uneven_classes_matches_numpy(repeats):
    rng = np.random.default_rng(2)
    labels = rng.permutation(np.repeat([3, 5, 6, 9], [30, 1, 5, 17]))
    features = rng.normal(size=(len(labels), 6))
    herd = reference.herd if repeats else reference.herd_without_repeats
    members = [np.flatnonzero(labels == label) for label in (3, 5, 6, 9)]
    expected = np.concatenate([rows[herd(features[rows], 7)] for rows in members])
    np.testing.assert_array_equal(herding.herd(np.float32(features), labels, 7, repeats), expected)


@pytest.mark.parametrize("repeats", [True, False])
def test_rounding_never_chooses_between_a_classs_only_two_images(repeats):
    features = np.random.default_rng(0).standard_normal((40, 7), np.float32)
    assert herding.herd(features, np.arange(40) // 2, 1, repeats).tolist() == [*range(0, 40, 2)]


def test_herding_fills_the_quota_of_identical_images():
    assert len(set(herding.herd(np.ones((9, 3), np.float32), np.zeros(9), 4))) == 4
