"""The probe's head, temperature and folds against plain numpy."""

import numpy as np
import pytest

from cil_jax._methods.probe import folds, head, tuning

pytestmark = pytest.mark.xdist_group("probe")


def made_up_features(seed, counts, dim=6):
    rng = np.random.default_rng(seed)
    labels = np.repeat(np.arange(len(counts)), counts)
    features = rng.normal(size=(len(counts), dim))[labels] + rng.normal(size=(len(labels), dim))
    members = [np.flatnonzero(labels == label) for label in range(len(counts))]
    return features.astype(np.float32), labels, members


def test_the_head_matches_plain_numpy_and_weighs_classes_equally():
    features, labels, members = made_up_features(0, [30, 1, 7])
    means = np.array([features[rows].mean(0) for rows in members])
    within = np.mean([np.cov(features[rows].T, bias=True) for rows in members[::2]], 0) * 2 / 3
    centre = means.mean(0)
    variance = np.trace(within) / 6 + 0.01 * means.var(0).mean()
    metric = np.linalg.inv(0.9 * within + 0.1 * variance * np.eye(6))

    def cosine(a, b):
        return a @ metric @ b / np.sqrt((a @ metric @ a) * (b @ metric @ b))

    expected = [[cosine(x - centre, mean - centre) for mean in means] for x in features]
    for rows in (members, [members[0], members[1], np.tile(members[2], 9)]):
        solved = head.solve(head.moments_of(features, rows), 0.1)
        np.testing.assert_allclose(solved.cosines(features), expected, atol=1e-5)
    squares = [
        min((x - mean) @ metric @ (x - mean) for mean in means)
        + 0.01 * (x - centre) @ metric @ (x - centre)
        for x in features
    ]
    found = solved.measure(features)[1]
    np.testing.assert_allclose(found, np.log(variance * np.array(squares)) / 2, atol=1e-3)
    ordered = np.sort(expected)
    lead = ordered[:, -1] - ordered[:, -2].clip(0)
    np.testing.assert_allclose(tuning.rating(np.array(expected)), ordered[:, -1] + lead / 2)


def test_the_temperature_is_the_one_that_the_labels_were_drawn_at():
    rng = np.random.default_rng(0)
    cosines = rng.uniform(0, 0.5, (4000, 5))
    labels = (cosines / 0.07 + rng.gumbel(size=cosines.shape)).argmax(1)  # Draws from the softmax.
    assert tuning.temperature_of(cosines, labels, np.ones(4000)) == pytest.approx(0.07, rel=0.06)


@pytest.mark.parametrize("noise", [0.02, 0.1, 0.2])
def test_the_temperature_has_the_least_squared_error(noise):
    rng = np.random.default_rng(0)
    labels = np.arange(200) % 4
    cosines = np.float32(0.3 * np.eye(4)[labels] + rng.normal(0, noise, (200, 4)))
    weights = rng.uniform(0.5, 2, 200)
    hits = np.where(cosines.argmax(1) == labels, 201 / 202, 1 / 202)

    def error(temperature):
        odds = np.exp(np.float64(cosines) / temperature)
        return weights @ (odds.max(1) / odds.sum(1) - hits) ** 2

    least = min(np.geomspace(0.005, 1, 2000), key=error)
    assert tuning.temperature_of(cosines, labels, weights) == pytest.approx(least, rel=0.003)


def test_an_image_far_out_in_a_classs_direction_is_not_familiar():
    features, labels, members = made_up_features(0, [40] * 5, dim=30)
    digests = np.random.default_rng(0).integers(0, 256, (200, 16), np.uint8)
    settings = tuning.cross_validate(features, labels, digests, members).settings
    solved = head.solve(head.moments_of(features, members), settings.shrinkage)

    def known(queries):
        cosines, log_distance = solved.measure(queries)
        rating = tuning.rating(cosines) - settings.distance_weight * log_distance
        return np.mean(rating >= settings.zero)

    assert known(features) > 0.9 and known(solved.centre + 10 * (features - solved.centre)) < 0.25


def test_the_distance_is_left_out_where_it_says_only_how_noisy_an_image_is():
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(8), 40)
    features = rng.normal(size=(8, 30))[labels] + rng.normal(size=(320, 30))
    features = np.float32(features * np.exp(rng.normal(size=(320, 1))))
    members = list(np.arange(320).reshape(8, 40))
    digests = rng.integers(0, 256, (320, 16), np.uint8)
    assert tuning.cross_validate(features, labels, digests, members).settings.distance_weight == 0


def test_a_burst_stays_in_one_fold():
    rng = np.random.default_rng(0)
    scenes = np.repeat(np.arange(6), 5)
    features = rng.normal(size=(6, 200))[scenes] + 0.3 * rng.normal(size=(30, 200))
    found = folds.folds_of(features, rng.integers(0, 256, (30, 16))).reshape(6, 5)
    assert (found == found[:, :1]).all() and np.bincount(found[:, 0]).tolist() == [2, 2, 2]
