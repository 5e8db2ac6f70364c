"""Replay's mathematics, against the regression written out in float64."""

import jax
import numpy as np
import pytest
import reference
import support
from support import assert_close

from cil_jax import Batch
from cil_jax._data import examples
from cil_jax._engine import jobs
from cil_jax._methods.fusion import gaussians, replay, rules, selection
from cil_jax._run.operations import deriving

DIM = 3


def correlated(images, seed=0):
    rng, labels = np.random.default_rng(seed), np.arange(images) % 4
    mixing, centres = np.random.default_rng(9).normal(size=(2, 2 * DIM, 2 * DIM))
    return np.float32(
        rng.normal(size=(images, 2, 2 * DIM)) @ mixing + centres[labels, None]
    ), labels


def test_statistics_hold_the_mean_and_the_largest_part_of_the_covariance():
    features, labels = correlated(80)
    found = gaussians.describe(features, labels, 2)
    rows = features[labels == 1].reshape(-1, 2 * DIM).astype(float)
    values, vectors = np.linalg.eigh(np.cov(rows.T, bias=True))
    factor = found.factors[1].astype(float)
    assert_close(factor.T @ factor, vectors[:, -2:] * values[-2:] @ vectors[:, -2:].T, 1e-2)
    assert_close((found.means[1], found.residuals[1]), (rows.mean(0), values[:-2].sum()), 2e-3)


def test_statistics_and_inference_raise_features_alike():
    features = correlated(5)[0][:, 0].reshape(5, 2, DIM)
    features[0, 0], features[1, 1, 0] = 0, 0
    expected = np.where(features < 0, -1, 1) * np.abs(features.astype(float)) ** 0.8
    expected *= 4 / np.maximum(np.linalg.norm(expected, axis=-1, keepdims=True), 1e-12)
    found = gaussians.raised(features.reshape(5, -1), 0.8, DIM), rules.rule_inputs(features, 0.8)
    assert_close(found, (expected.reshape(5, -1),) * 2, 1e-5)


def test_one_image_and_a_rank_above_it_still_give_a_gaussian():
    features, labels = np.ones((2, 1, 2 * DIM), np.float32), np.arange(2)
    space, means = gaussians.whitening(features, labels)
    found = gaussians.class_gaussians(
        [gaussians.describe(features, labels, 8)], space, means, np.ones(2), DIM
    )
    assert found.basis.shape == (2, 9, 6) and all(np.isfinite(x).all() for x in found)


def test_an_old_class_regresses_the_branch_that_it_never_met():
    (kept, labels), (everything, all_labels) = correlated(24, 1), correlated(400)
    block = gaussians.describe(everything[..., :DIM], all_labels, 2)
    space, means = gaussians.whitening(kept, labels)
    found = gaussians.class_gaussians([block], space, means, np.full(4, np.inf), DIM)

    sigma = np.mean([np.cov(kept[labels == c].reshape(-1, 6).T, bias=True) for c in range(4)], 0)
    sigma += 0.1 * np.trace(sigma) / 6 * np.eye(6)
    seen, cross = sigma[:DIM, :DIM], sigma[DIM:, :DIM]
    slope, own = cross @ np.linalg.inv(seen), 0.5 * 100 / 150
    mean, factor = block.means[2].astype(float), block.factors[2].astype(float)
    few = kept[labels == 2].mean((0, 1))
    expected_mean = np.append(mean, few[DIM:] + slope @ (mean - few[:DIM]))
    spread = own * factor.T @ factor + (1 - own + own * block.residuals[2] / np.trace(seen)) * seen
    lift = np.vstack([np.eye(DIM), slope])
    expected_covariance = lift @ spread @ lift.T
    expected_covariance[DIM:, DIM:] += sigma[DIM:, DIM:] - slope @ cross.T

    basis, lower = found.basis[2], space.lower
    in_z = basis[1:].T @ basis[1:] + np.diag(np.repeat(found.scales[2], DIM) ** 2)
    assert_close(lower @ basis[0] + space.centre, expected_mean, 1e-4)
    assert_close(lower @ in_z @ lower.T, expected_covariance, 1e-4)


def test_denoising_is_the_posterior_mean_and_leaves_exact_means_alone():
    means = np.random.default_rng(0).normal(size=(5, 2, DIM))
    known, counts = np.array([[True, False]] * 3 + [[True, True]] * 2), np.array([2, 5, 20, 9, 9])
    similarity = means[:, 0] @ means[:, 0].T
    prior = 0.3 * similarity / np.diag(similarity).mean() + 1 + 0.03 * np.eye(5)
    posterior = prior @ np.linalg.inv(prior + np.diag([1 / 2, 1 / 5, 1 / 20, 0, 0])) @ means[:, 1]
    found = gaussians.denoised(means, known, counts)
    assert_close(found, np.stack([means[:, 0], posterior], 1), 1e-9)
    assert_close(found[3:], means[3:])


def test_a_map_of_whitened_features_becomes_the_same_map_of_features():
    features, labels = correlated(24)
    space, rng = gaussians.whitening(features, labels)[0], np.random.default_rng(0)
    weight, bias = rng.normal(size=(4, 6)), rng.normal(size=4)
    moved, shifted = space.on_features(weight, bias)
    assert_close(features @ moved.T + shifted, space.points(features) @ weight.T + bias, 1e-4)


def test_the_loss_and_its_gradient_are_those_of_explicit_samples():
    normal, key = np.random.default_rng(0).normal, np.uint32([1, 2])
    batch = {
        "basis": normal(size=(3, 3, 6)),
        "scales": normal(size=(3, 2)),
        "labels": np.array([0, 3, 1]),
        "key": key,
    }
    frozen = {
        "weight": normal(size=(4, 6)),
        "bias": normal(size=4),
        "taught": np.arange(4) != 2,
        "pooling": {},
        "penalties": np.array([[0, 0.3], [0, 0.3], [0, 0], [0, 0]]),
    }
    half = np.array(jax.random.normal(jax.random.wrap_key_data(key), (8, 16)), float).T
    draws = np.concatenate([half, -half])

    def theirs(change):
        weight, losses = frozen["weight"] + change * frozen["taught"][:, None], []
        for basis, scales, label in zip(batch["basis"], batch["scales"], batch["labels"]):
            samples = basis[0] + draws[:, :2] @ basis[1:] + draws[:, 2:] * np.repeat(scales, DIM)
            losses.append(
                reference.cross_entropy(samples @ weight.T + frozen["bias"], [label] * 32).mean()
            )
        return sum(losses) + 3 * 0.3 / 2 * np.sum(change[:2, DIM:] ** 2)

    def ours(change):
        return replay.loss(
            {"weight": change, "bias": np.zeros(4)}, {}, replay.Start(**frozen), Batch(batch)
        )[0].sum()

    change = normal(size=(4, 6))
    found = jax.jit(jax.value_and_grad(ours))(change)
    assert_close(found, (theirs(change), reference.gradient(theirs, change)), 1e-4)


def test_the_offset_sits_on_the_broad_peak_and_at_zero_on_a_tie():
    offsets, peaked = np.arange(-6.0, 7), np.array([0, 0, 9, 0, 0, 0, 0, 6, 7, 8, 7, 6, 0])
    assert selection.smoothed_best(np.stack([peaked, 0 * peaked]), offsets).tolist() == [3, 0]


@pytest.mark.slow
@pytest.mark.xdist_group("replay")
def test_refit_to_replay_reads_no_old_image_beyond_the_exemplars(finished, tmp_path, monkeypatch):
    job_for, seen = jobs.job_for, {}

    def recording(work, label, *rest):
        if isinstance(work.data, examples.Examples) and label.startswith("task 2"):
            seen.update(dict.fromkeys(work.data[work.data.labels < 7].ids.tolist()))
        return job_for(work, label, *rest)

    direct, fusion = finished("replay"), finished("fusion")
    monkeypatch.setattr(jobs, "job_for", recording)
    changes = {"fusion.combiner": "replay", "run.cpu_kernels": False, "run.forward_batch": 16}
    results, state = deriving.refit(fusion, tmp_path, changes), support.state(tmp_path)
    kept = {
        i
        for name in state
        if name.startswith(("exemplars", "kept"))
        for i in state[name]["ids"].tolist()
    }
    assert seen and set(seen) <= kept
    # The last branch differs, because its negatives were each run's own exemplars.
    for name in ("exemplars/0", "exemplars/1", "statistics/1/000004"):
        assert_close(state[name], support.state(direct)[name])
    assert results["variants"]["best_avg"]["steps"][-1]["acc_avg"] >= 90
    assert results["statistics_bytes"] == 2 * 3 * 32 * (4 * 1 + 3 * 2 + 1 * 3) + 12 * 8 + 4
