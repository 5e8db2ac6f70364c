import functools

import jax
import numpy as np
import pytest
import reference
from support import assert_close, mesh_of

from cil_jax import Batch, Recipe
from cil_jax._devices import sharding
from cil_jax._engine import steps
from cil_jax._engine.optimisation.optimisers import optimiser_of
from cil_jax._math import heads
from cil_jax._methods.fusion import combiners, rules, selection, store

SCHEDULE = steps.Schedule(np.float32(0.1), np.float32(1e-4), np.zeros(2, np.uint32))
SGD = optimiser_of(Recipe(1, 1, 0.1))


def stored(rows, sizes, raw, combiner="transfer"):
    parts = np.split(rows, np.cumsum(sizes)[:-1])
    logits = [rules.head_logits({"weight": part}, raw[:, d]) for d, part in enumerate(parts)]
    features = {"features": heads.on_sphere(raw).reshape(len(raw), -1)}
    return {"logits": np.concatenate(logits, 1)} | (features if combiner == "transfer" else {})


def layout_of(sizes, dim):
    return combiners.layout_of(np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1]), dim, "max")


def fit(v, cells, combiner="transfer", devices=1):
    """Three steps of the product's grid. Returns each step's mean loss, and the deltas."""
    sizes, mesh = tuple(map(int, v["task_sizes"])), mesh_of(devices)
    layout = layout_of(sizes, v["heads"].shape[1] if combiner == "transfer" else None)
    delta = np.stack([v["transfer"] * layout.free] * len(cells))
    cell = {name: v[name][cells] for name in ("alpha", "beta")}
    state = steps.TrainState({"delta": delta}, SGD.init({"delta": delta}), {}, cell)
    state, losses = sharding.split(jax.device_get(state), mesh), []
    step = steps.Step(functools.partial(combiners.loss, sizes, 0), SGD)
    split, whole = sharding.SHARDED, sharding.REPLICATED
    program = sharding.jit_shard_map(step, mesh, (split, whole, split, whole), (split, whole))
    for raw, labels in zip(v["features"], v["labels"]):
        batch = stored(v["heads"], sizes, raw, combiner) | {
            "labels": labels,
            "tasks": layout.slot_task[labels],
            "weights": np.full(len(labels), 1 / len(labels)),
        }
        state, loss = program(state, layout, Batch(batch), SCHEDULE)
        losses.append(loss)
    return np.array(losses), np.array(state.params["delta"])[: len(cells)]


def problem(combiner):
    rng = np.random.default_rng(0)
    return {
        "task_sizes": [3, 2, 1],
        "features": rng.normal(size=(3, 8, 3, 2)),
        "labels": rng.integers(0, [[6], [5], [6]], (3, 8)),
        "heads": rng.normal(size=(6, 2)),
        "transfer": rng.normal(0, 0.3, (6, 6)) * (combiner == "transfer"),
        "alpha": np.array([0.4, 0.0, 1.0]),
        "beta": np.array([0.6, 1.0, 0.2]),
    }


def test_three_steps_match_the_authors_vectors(shared):
    v = np.load(shared / "vectors/fusion.npz")
    layout = layout_of(v["task_sizes"], 8)
    for cell in range(4):
        losses, (delta,) = fit(v, [cell])
        logits = combiners.fused(
            delta, layout, stored(v["heads"], v["task_sizes"], v["features"][0])
        )
        transfer = v["final_transfer"][cell] * layout.free
        expected = v["losses"][cell], transfer, v["final_logits"][cell]
        assert_close((losses, delta, logits), expected, 1e-5)


@pytest.mark.parametrize("combiner", ["transfer", "logits"])
def test_three_steps_and_the_stored_rule_match_numpy(combiner):
    v = problem(combiner)
    owner = np.repeat(range(3), v["task_sizes"])
    column = np.repeat(range(3), 2) if combiner == "transfer" else owner
    delta, velocity, losses = v["transfer"] * (owner[:, None] != column), 0, []
    for features, labels in zip(v["features"], v["labels"]):
        given = v["heads"], v["task_sizes"], features, labels, 0.4, 0.6, combiner
        losses.append(reference.fusion_loss(delta, *given))
        pull = reference.gradient(lambda d, given=given: reference.fusion_loss(d, *given), delta)
        velocity = 0.9 * velocity + pull + 1e-4 * delta
        delta = delta - 0.1 * velocity
    assert_close(fit(v, [0], combiner), (np.array(losses), delta[None]), 1e-5)

    blocks = owner[:, None] == np.repeat(range(3), 2)
    plain = {"weight": np.tile(4 * reference.unit(v["heads"]), 3) * blocks, "bias": np.zeros(6)}
    found = rules.apply_rule(combiners.as_rule(delta, combiner, plain), features)
    expected = [reference.fused(delta, v["heads"], v["task_sizes"], f, combiner) for f in features]
    assert_close(found, np.array(expected), 1e-5)


@pytest.mark.parametrize("devices", [1, 4])
def test_the_grid_equals_its_cells_trained_one_by_one(devices):
    v = problem("transfer")
    alone = np.concatenate([fit(v, [cell])[1] for cell in range(3)])
    assert np.abs(alone[0] - alone[1]).max() > 0.01
    assert_close(fit(v, [0, 1, 2], devices=devices)[1], alone, 1e-5)


def test_pooling_matches_the_authors_vector(shared):
    v = np.load(shared / "vectors/overlap.npz")
    layout = combiners.layout_of(np.split(v["slot_class"], [6]), 8, "max")
    batch = stored(v["heads"], v["task_sizes"], v["features"])
    slots = combiners.fused(v["transfer"] * layout.free, layout, batch)
    assert_close(rules.pool_slots(layout.pooling, slots), v["logits"], 1e-5)


@pytest.mark.parametrize("how", ["max", "mean"])
def test_a_shared_class_pools_its_slots(how):
    tasks = [np.array([0, 1, 2]), np.array([1, 3]), np.array([0, 1])]
    logits = np.random.default_rng(0).normal(size=(5, 7))
    expected = [getattr(np, how)(logits[:, np.concatenate(tasks) == c], 1) for c in range(4)]
    assert_close(
        rules.pool_slots(rules.pooling_of(tasks, how), logits), np.stack(expected, 1), 1e-6
    )


def test_each_operating_point_maximises_its_own_merit():
    labels = np.repeat([0, 1], [90, 10])
    cells = [(90, 2), (82, 8), (65, 10)]  # Right answers among the base's and the novel images.
    correct = np.stack([np.r_[np.arange(90) < b, np.arange(10) < n] for b, n in cells], 1)
    criteria = selection.criteria(correct, labels, [np.array([0]), np.array([1])])
    assert dict(zip(rules.VARIANTS, criteria.argmax(1))) == {
        "best_all": 0,
        "best_balanced": 1,
        "best_avg": 2,
    }


def test_an_imported_head_is_rescaled_without_changing_its_ranking():
    rng = np.random.default_rng(0)
    head = {"weight": rng.normal(size=(7, 5)), "bias": rng.normal(size=7) - 9}
    features = 30 * rng.random((40, 5))
    before, after = (
        rules.head_logits(h, features) for h in (head, rules.reconciled(head, features))
    )
    np.testing.assert_array_equal(before.argsort(1), after.argsort(1))
    assert after.max(1).mean() == pytest.approx(8) and np.abs(after.mean(1)).max() < 1e-9


def test_the_store_joins_old_rows_new_columns_and_new_rows():
    whole, ids = np.random.default_rng(0).normal(size=(5, 2, 3, 4)), np.array([50, 10, 40, 20, 30])
    state = {}
    for rows, branches in (
        (slice(3), slice(0, 2)),
        (slice(3), slice(2, 3)),
        (slice(3, 5), slice(0, 3)),
    ):
        assert not store.has(state, "s", ids, 3)[rows, branches].any()
        part = whole[rows, :, branches]
        state |= store.add(state, "s", ids[rows], branches.start, part, part[..., 0])
    found = store.read(state, "s", ids[::-1], "features", [4, 4, 4])
    assert_close(found, jax.numpy.asarray(whole[::-1].reshape(5, 2, 12)))
