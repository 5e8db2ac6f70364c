"""The statistics of `adapter_chain`, against those of the images that it no longer has."""

import numpy as np
import pytest
import reference
from support import assert_close

from cil_jax._methods import adapter_chain

LABELS = np.arange(60) % 3


def moments_of(features, labels):
    groups = [features[labels == label] for label in range(labels.max() + 1)]
    return {
        "counts": np.bincount(labels),
        "means": np.array([group.mean(0) for group in groups]),
        "scatter": sum(len(group) * np.cov(group.T, bias=True) for group in groups),
    }


@pytest.mark.parametrize("seed", range(3))
def test_an_affine_drift_is_followed_exactly_from_other_images(seed):
    rng = np.random.default_rng(seed)
    old, new = rng.normal(0, 1, (60, 5)) + LABELS[:, None], rng.normal(3, 1, (40, 5))
    linear, shift = rng.normal(0, 1, (5, 5)), rng.normal(0, 1, 5)
    found = adapter_chain.carried(moments_of(old, LABELS), new, new @ linear + shift, 1e-9)
    assert_close(found, moments_of(old @ linear + shift, LABELS), 1e-4)


def test_under_a_large_penalty_means_only_shift_and_the_rest_is_noise():
    old, before, after = np.random.default_rng(0).normal(0, 1, (3, 60, 5))
    moments = moments_of(old[:30], LABELS[:30])
    found = adapter_chain.carried(moments, before, after, 1e9)
    assert_close(found["means"], moments["means"] + (after - before).mean(0), 1e-6)
    noise = 30 * np.cov((after - before).T, bias=True)
    assert_close(found["scatter"], moments["scatter"] + noise, 1e-6)


def test_later_images_of_known_and_new_classes_are_pooled_exactly():
    features = np.random.default_rng(0).normal(2, 1, (60, 5))
    labels = np.concatenate([LABELS[:30], LABELS[30:] + 1])
    first = adapter_chain.pooled({}, features[:30], labels[:30], 3)
    found = adapter_chain.pooled(first, features[30:], labels[30:], 4)
    assert_close(found, moments_of(features, labels), 1e-5)


def test_the_head_gives_the_posterior_of_gaussians_with_one_shrunk_covariance():
    features = np.random.default_rng(0).normal(0, 1, (60, 5)) * np.arange(1, 6) + LABELS[:, None]
    moments = moments_of(features, LABELS)
    covariance = moments["scatter"] / 60
    precision = np.linalg.inv(covariance + 0.2 * np.diag(covariance).mean() * np.eye(5))
    offsets = features[:, None] - moments["means"]
    densities = -0.5 * np.einsum("nci,ij,ncj->nc", offsets, precision, offsets)
    head = adapter_chain.discriminant(moments, 0.2)
    for logits, expected in zip(features @ head["weight"].T + head["bias"], densities):
        assert_close(reference.softmax(logits), reference.softmax(expected), 1e-5)
