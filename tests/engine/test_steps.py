"""Several steps in one dispatch."""

import re

import numpy as np
import optax
import pytest
from support import assert_close, mesh_of

from cil_jax import Batch, Recipe
from cil_jax._engine import steps
from cil_jax._engine.optimisation.optimisers import optimiser_of

TARGETS = np.float32([[1, 3], [-2, 0], [5, 7]])  # [steps, batch]


def squared_error(params, stats, frozen, batch):
    return (params["x"] - batch["targets"]) ** 2 / 2, {"steps": stats["steps"] + 1}


def as_batch(gathered, targets):
    return Batch(targets=targets, weights=0 * targets + 0.5)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_dispatch_has_a_fixed_length_and_its_spare_steps_change_nothing(count):
    optimiser = optimiser_of(Recipe(1, 2, 0.1))
    program = steps.compile_steps(steps.Step(squared_error, optimiser), as_batch, mesh_of(2), False)
    params = {"x": np.zeros(1, np.float32)}
    state = steps.TrainState(params, optimiser.init(params), {"steps": np.float32(0)})
    rates = np.float32([0.1, 0.2, 0.3])
    schedule = steps.Schedule(rates, 0 * rates, np.zeros((3, 2), np.uint32))
    targets = np.where(np.arange(3)[:, None] < count, TARGETS, np.nan)
    arguments = state, {}, {}, targets, schedule, np.int32(count)
    loops = re.findall(r" while\(.*", program.lower(*arguments).compile().as_text())
    assert loops and all("known_trip_count" in loop for loop in loops)

    x, momentum, expected = 0.0, 0.0, []
    for rate, batch in zip(rates[:count], TARGETS):
        expected.append(np.mean((x - batch) ** 2) / 2)
        momentum = 0.9 * momentum + np.mean(x - batch)
        x -= rate * momentum
    state, losses = program(*arguments)
    assert_close((state.params["x"], losses[:count]), (np.array([x]), np.array(expected)), 1e-6)
    assert state.stats["steps"] == count
    assert optax.tree.sum(state.optimiser) == pytest.approx(momentum)
