"""Stage II: fits a combiner for every (alpha, beta) at once, and keeps the best three."""

import functools
from typing import Any

import jax
import numpy as np
from jax import Array

from cil_jax._data.examples import Examples
from cil_jax._data.feeds import Batch
from cil_jax._engine.stages import Extract, Fit, Stage, State, Task, Updates, named
from cil_jax._math import recipes
from cil_jax._methods.fusion import combiners, rules, scoring
from cil_jax._methods.fusion.rules import VARIANTS


def _chunks(task: Task) -> list[np.ndarray]:
    """The (alpha, beta) cells in the order that wins ties, in groups that fit the budget."""
    options, slots = task.config.fusion, sum(map(len, task.tasks))
    cells = [(a, b) for a in sorted(set(options.alphas)) for b in sorted(set(options.betas))[::-1]]
    inputs = slots if options.combiner == "logits" else len(task.tasks) * task.network.feature_size
    cell_bytes = 3 * 4 * slots * inputs  # Float32 weights, gradient and momentum.
    return np.array_split(
        np.array(cells, np.float32), -(-len(cells) // max(1, options.grid_bytes // cell_bytes))
    )


def _layout(task: Task, data: Examples) -> dict[str, Any]:
    options = task.config.fusion
    dim = None if options.combiner == "logits" else task.network.feature_size
    return combiners.layout_of(list(task.tasks), dim, options.pooling, data.labels)


def _fit(task: Task, state: State, cells: np.ndarray, draw: int, then: Any) -> Fit:
    options, data = task.config.fusion, scoring.exemplars(task, state, draw)
    layout = _layout(task, data)
    return Fit(
        data=scoring.table(task, state, scoring.shelf_of(task), data, even=True),
        params={"delta": combiners.first_delta(layout, options.combiner, task.rng(f"delta{draw}"))},
        frozen=layout,
        loss=functools.partial(combiners.loss, tuple(map(len, task.tasks))),
        recipe=recipes.recipe_of(options),
        grid={"alpha": cells[:, 0], "beta": cells[:, 1]},
        then=lambda params, _: then(params["delta"]),
    )


def fit_grid(task: Task, state: State, cells: np.ndarray) -> Fit:
    return _fit(task, state, cells, 0, lambda deltas: {"candidates": deltas})


def _correct(frozen: Any, batch: Batch) -> Array:
    def one_cell(delta: Array) -> Array:
        logits = rules.pool_slots(frozen["pooling"], combiners.fused(delta, frozen, batch))
        return logits.argmax(1) == batch["labels"]

    return jax.vmap(one_cell, out_axes=1)(frozen["deltas"])


def select(task: Task, state: State, cells: np.ndarray) -> Extract | Updates:
    """Lets this group's cells challenge the best so far."""
    dev, deltas = scoring.scored_dev(task, state), state["candidates"]

    def challenge(correct: np.ndarray, _: Any = None) -> Updates:
        leaders = dict(state.get("leaders", {}))
        for variant, merits in zip(VARIANTS, scoring.merits(task, correct, dev)):
            best = merits.argmax()
            if variant not in leaders or merits[best] > leaders[variant]["merit"]:
                delta = deltas[best].copy()
                leaders[variant] = {"merit": merits[best], "cell": cells[best], "delta": delta}
        return {"leaders": leaders, "candidates": None}

    if not len(dev):
        return challenge(np.zeros((0, len(cells)), bool))
    frozen = _layout(task, dev) | {"deltas": deltas}
    table = scoring.table(task, state, scoring.DEV, dev)
    return Extract(data=table, forward=_correct, frozen=frozen, then=challenge)


def refit_leaders(task: Task, state: State, draw: int) -> Fit:
    """A further stage-II seed: the chosen cells again, on redrawn exemplars."""
    cells = np.stack([state["leaders"][variant]["cell"] for variant in VARIANTS])
    names = [f"{variant}#{draw}" for variant in VARIANTS]

    def keep(deltas: np.ndarray) -> Updates:
        return {"leaders": state["leaders"] | {n: {"delta": d} for n, d in zip(names, deltas)}}

    return _fit(task, state, cells, draw, keep)


def publish(task: Task, state: State) -> Updates:
    plain = rules.concatenation(task, state)
    leaders, combiner = state["leaders"], task.config.fusion.combiner
    chosen = {
        name: combiners.as_rule(one["delta"], combiner, plain) for name, one in leaders.items()
    }
    notes = {v: dict(zip(("alpha", "beta"), leaders[v]["cell"])) for v in VARIANTS}
    return rules.publish(task, state, chosen) | {"leaders": None, "notes": notes}


def stages(task: Task) -> list[Stage]:
    if not task.index:
        return [*scoring.stages(task), rules.publish_base]
    draws, listed = range(task.config.fusion.seeds), scoring.stages(task)
    for part, cells in enumerate(_chunks(task)):
        # The text before "#" seeds a stage, so every group sees the same batches.
        suffix = f"#{part}" if part else ""
        listed += [
            named(f"grid{suffix}", fit_grid, cells=cells),
            named(f"select{suffix}", select, cells=cells),
        ]
    return [
        *listed,
        *(named(f"seed{draw}", refit_leaders, draw=draw) for draw in draws[1:]),
        publish,
    ]
