"""What methods compute on the host, in closed form, against numpy's direct way."""

import dataclasses
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import reference
from support import assert_close

from cil_jax._methods import acil, common, fecam, foster, ranpac, slca, wa
from cil_jax._models.vit import VisionTransformer


def classes_of(seed, count=60, dim=6):
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % 3
    features = rng.random((count, dim)) @ rng.random((dim, dim)) + rng.random((3, dim))[labels]
    return features.astype(np.float32), labels


def sums_of(h, labels, classes):
    sums = common.ridge_sums(h, labels, np.ones(len(h), np.float32), classes)
    return {name: np.asarray(values, np.float64) for name, values in sums.items()}


def in_parts(labels, seed):
    """Rows for two classes, and then twice for all three, with the count of classes so far."""
    part = np.random.default_rng(seed).integers(labels == 2, 3)
    return [(part == number, classes) for number, classes in enumerate((2, 3, 3))]


@pytest.mark.parametrize("seed", range(3))
def test_moments_do_not_depend_on_how_the_images_were_split(seed):
    features, labels = classes_of(seed)
    kept = {}
    for rows, classes in in_parts(labels, seed):
        kept = common.pooled_moments(kept, features[rows], labels[rows], classes)
    members = [features[labels == label] for label in range(3)]
    expected = {
        "counts": np.full(3, 20),
        "means": np.array([rows.mean(0) for rows in members]),
        "covariances": np.array([np.cov(rows.T) for rows in members]),
    }
    assert_close(kept, expected, 1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_ridge_in_parts_is_ridge_on_all_the_images(seed):
    h, labels = classes_of(seed)
    state = {"model": {}}
    for rows, classes in in_parts(labels, seed):
        sums = common.ridge_sums(h, labels, rows.astype(np.float32), classes)
        state |= common.solved_ridge(state, jax.tree.map(np.asarray, sums), 2.0)
    assert_close(state["model"]["head"]["weight"], reference.ridge(h, labels, 3, 2.0), 2e-4)


def test_ridge_fits_fewer_images_than_features_with_no_penalty():
    h, labels = classes_of(0, count=6, dim=40)
    weight = common.solved_ridge({"model": {}}, sums_of(h, labels, 3), 0)["model"]["head"]["weight"]
    assert_close(h @ weight.T, np.eye(3)[labels], 0.02)


def solved_by_acil(state, features, labels, classes, penalty=0.1):
    options = acil.Options(penalty=penalty)
    task = SimpleNamespace(options=options, seen_classes=classes, network=None, train=None)
    return state | acil.solve(task, state).then(features, SimpleNamespace(labels=labels))


def test_acil_uses_its_penalty_where_float32_sums_would_drown_it(monkeypatch, caplog):
    monkeypatch.setattr(common.ridge, "_ROWS_AT_ONCE", 7)
    features, labels = classes_of(0)
    lift = np.random.default_rng(0).normal(0, 100, (80, 6)).astype(np.float32)
    h = np.maximum(features.astype(float) @ lift.T, 0)
    assert common.least_penalty(h.T @ h) > 10
    state = {"model": {"backbone": {}, "lift": lift}}
    for rows, classes in in_parts(labels, 0):
        state = solved_by_acil(state, features[rows], labels[rows], classes)
    assert_close(state["model"]["head"]["weight"], reference.ridge(h, labels, 3, 0.1), 1e-6)
    assert state["notes"]["ridge"]["lambda"] == 0.1 and not caplog.records

    state["statistics/ridge"] = jax.tree.map(np.float32, state["statistics/ridge"])
    state = solved_by_acil(state, features, labels, 3)
    assert state["notes"]["ridge"]["lambda"] > 10 and "acil.penalty is 0.1" in caplog.text
    assert state["statistics/ridge"]["gram"].dtype == np.float32


@pytest.mark.parametrize("width", [0, 20, 200])  # Only the last is solved in the dual.
@pytest.mark.parametrize("seed", range(3))
def test_ranpac_takes_the_penalty_with_the_least_error_on_the_held_images(seed, width):
    rng = np.random.default_rng(seed)
    labels = np.arange(60) % 3
    features = 10**seed * (rng.normal(size=(60, 30)) + np.eye(3, 30)[labels])
    lift = rng.normal(size=(width, 30)) / 10 if width else None
    h = np.maximum(features @ lift.T, 0) if width else features

    def error(penalty):
        weight = reference.ridge(h[:40], labels[:40], 3, penalty)
        return np.mean((h[40:] @ weight.T - np.eye(3)[labels[40:]]) ** 2)

    found = ranpac.best_penalty(lift, features, labels, np.arange(60) >= 40)
    assert found == min((10.0**power for power in range(-8, 9)), key=error)


def test_fecams_padded_model_has_the_last_tasks_shapes_and_the_same_distances():
    features, labels = classes_of(0)
    classes = fecam.described({}, features, labels, 3, fecam.Options())["classes"]
    longer = fecam.METHOD.padded(SimpleNamespace(padded_classes=5), {"classes": classes})["classes"]
    found, expected = (jax.jit(fecam.distances)(one, features) for one in (longer, classes))
    assert found.shape == (60, 5)
    assert_close(found[:, :3], expected, 1e-6)


def test_ranpacs_modules_scale_and_shift_each_layers_output():
    rng = np.random.default_rng(0)
    network = VisionTransformer(depth=1, width=8, heads=2, hidden=16, patch=4, grid=2)
    params = jax.tree.map(lambda x: rng.normal(size=x.shape), network.shapes()["params"])
    modules = ranpac.first_modules(params, rng)
    assert len(jax.tree.leaves(modules)) == 2 * 8  # The patches, a block's six, and the last norm.
    x = rng.normal(size=(3, 8))
    outputs = {
        "up": lambda p: x @ p["kernel"] + p["bias"],
        "norm1": lambda p: x * p["scale"] + p["bias"],
    }
    for name, output in outputs.items():
        module = modules["block00"][name]
        expected = module["gain"] * output(params["block00"][name]) + module["shift"]
        assert_close(output(ranpac.adapted(params, modules)["block00"][name]), expected, 1e-6)


@pytest.mark.parametrize("options", [fecam.Options(), fecam.Options(False, 1, 2.0, 0.5)])
def test_fecam_in_parts_gives_the_references_distances(options):
    features, labels = classes_of(0)
    features[:, 0] = 0  # A dead channel, whose covariances don't count in the shrinkage.
    state = {}
    for rows, classes in in_parts(labels, 0):
        state |= fecam.described(state, features[rows], labels[rows], classes, options)
    queries = classes_of(1, count=4)[0]
    keys = dataclasses.asdict(options)
    expected = [
        [reference.fecam(features[labels == c], q, **keys) for c in range(3)] for q in queries
    ]
    assert_close(jax.jit(fecam.distances)(state["classes"], queries), np.array(expected), 1e-4)


def test_fecam_measures_a_class_of_one_image_by_plain_distance():
    features = np.float32([[4, 0, -9]])
    classes = fecam.described({}, features, np.array([0]), 1, fecam.Options())["classes"]
    assert_close(classes["inverses"][0], np.eye(3), 1e-6)
    assert_close(classes["centres"][0], reference.unit(np.array([2.0, 0, -3])), 1e-6)


def test_slca_samples_the_stored_covariance_about_a_mean_that_shrinks_with_age():
    features, labels = classes_of(0)
    moments = common.pooled_moments({}, features, labels, 3)
    task = SimpleNamespace(
        tasks=[np.array([0, 1]), np.array([1, 2])],
        options=slca.Options(alignment_epochs=100),
        rng=lambda purpose: np.random.default_rng(0),
    )
    table = slca.sampled(task, moments)
    assert table.viewed["features"].shape == (3 * 256, 100, 6)
    for label, share in enumerate((0.95, 1, 1)):
        rows = table.viewed["features"][table.plain["labels"] == label].reshape(-1, 6)
        assert_close(rows.mean(0), share * moments["means"][label], 0.005)
        assert_close(np.cov(rows.T), moments["covariances"][label], 0.01)


def test_fosters_class_weights_are_the_references_and_finite_for_a_class_with_no_image():
    labels = np.repeat(np.arange(60), [20] * 50 + [500] * 10)
    weights = foster.class_weights(labels, 60, 0.94)
    assert weights[[0, 59]] == pytest.approx([1.051, 0.746], abs=5e-4)
    assert_close(foster.class_weights(labels[labels > 0], 60, 0.94), weights)


def test_weight_aligning_scales_the_new_rows_alone():
    head = {"weight": np.float32([[3, 4], [0, 1], [0, 2], [6, 8]]), "bias": np.ones(4)}
    expected = head | {"weight": np.float32([[3, 4], [0, 1], [0, 1], [3, 4]])}
    assert_close(wa.aligned(head, 2), expected)
    assert_close(wa.aligned(head, 4), head)


def test_weight_alignings_head_scores_by_the_weights_sizes_and_has_no_bias():
    rng = np.random.default_rng(0)
    head = {"weight": rng.normal(size=(4, 3)), "bias": rng.normal(size=4)}
    features = rng.random((5, 3))

    def logits(head):
        used = wa.reflected(head)
        return features @ used["weight"].T + used["bias"]

    assert_close(logits(head), features @ np.abs(head["weight"]).T)
    slopes = jax.grad(lambda head: logits(head).sum())(head)
    assert_close(slopes["weight"], np.sign(head["weight"]) * features.sum(0), 1e-5)
    assert not slopes["bias"].any()
