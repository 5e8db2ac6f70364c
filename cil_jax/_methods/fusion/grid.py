"""Stage II: fits a combiner for every (alpha, beta) at once, and keeps the best three."""

import functools
import itertools
import math
from collections.abc import Callable

import jax
import numpy as np
from jax import Array

from cil_jax import Batch, Examples, Extract, Fit, Stage, State, Task, Updates, named, padded
from cil_jax._methods.fusion import combiners, rules, scoring
from cil_jax._methods.fusion.options import Options
from cil_jax._methods.fusion.rules import VARIANTS


def _chunks(task: Task) -> list[np.ndarray]:
    """The (alpha, beta) cells in the order that wins ties, in groups that fit the budget."""
    options: Options = task.options
    alphas = sorted(set(options.alphas))
    betas = sorted(set(options.betas), reverse=True)
    cells = np.array(list(itertools.product(alphas, betas)), np.float32)
    slots, width = rules.padded_shape(task)
    inputs = slots if options.combiner == "logits" else width
    moments = 2 if options.optimiser in ("adamw", "muon") else 1
    copies = 2 + moments  # Float32, with the weights and the gradient.
    in_a_group = max(1, options.grid_bytes // (copies * 4 * slots * inputs))
    return np.array_split(cells, math.ceil(len(cells) / in_a_group))


def _layouts(task: Task, data: Examples) -> tuple[combiners.Layout, combiners.Layout]:
    """Of delta as it is stored, and as a compiled program has it."""
    dim = None if task.options.combiner == "logits" else task.network.feature_size
    real = combiners.layout_of(task.tasks, dim, task.options.pooling, data.labels)
    if not task.static_shapes:
        return real, real
    return real, combiners.padded_layout(real, task.padded_tasks, dim)


def _fit(
    task: Task, state: State, cells: np.ndarray, draw: int, then: Callable[[np.ndarray], Updates]
) -> Fit:
    options: Options = task.options
    data = scoring.exemplars(task, state, draw)
    real, layout = _layouts(task, data)
    sizes = tuple(map(len, task.padded_tasks))
    delta = combiners.first_delta(real, options.combiner, task.rng(f"delta{draw}"))
    return Fit(
        data=scoring.table(task, state, scoring.shelf_of(task), data, even=True),
        params={"delta": padded(delta, len(layout.slot_task), len(layout.input_task))},
        frozen=layout,
        loss=functools.partial(combiners.loss, sizes, options.label_smoothing),
        recipe=options,
        least_batch=options.batch_size if task.static_shapes else 0,
        grid={"alpha": cells[:, 0], "beta": cells[:, 1]},
        then=lambda params, _: then(params["delta"]),
    )


def fit_grid(task: Task, state: State, cells: np.ndarray) -> Fit:
    return _fit(task, state, cells, 0, lambda deltas: {"candidates": deltas})


def _correct(frozen: tuple[combiners.Layout, Array], batch: Batch) -> Array:
    layout, deltas = frozen

    def one_cell(delta: Array) -> Array:
        logits = rules.pool_slots(layout.pooling, combiners.fused(delta, layout, batch))
        return logits.argmax(1) == batch.labels

    return jax.vmap(one_cell, out_axes=1)(deltas)


def select(task: Task, state: State, cells: np.ndarray) -> Extract | Updates:
    """Lets this group's cells challenge the best so far."""
    dev = scoring.scored_dev(task, state)
    deltas = state["candidates"]

    def challenge(correct: np.ndarray, _: object = None) -> Updates:
        leaders = dict(state.get("leaders", {}))
        for variant, criteria in zip(VARIANTS, scoring.criteria(task, correct, dev)):
            best = criteria.argmax()
            if variant not in leaders or criteria[best] > leaders[variant]["merit"]:
                delta = deltas[best].copy()
                leaders[variant] = {"merit": criteria[best], "cell": cells[best], "delta": delta}
        return {"leaders": leaders, "candidates": None}

    if not len(dev):
        return challenge(np.zeros((0, len(cells)), bool))
    table = scoring.table(task, state, scoring.DEV, dev)
    _, layout = _layouts(task, dev)
    return Extract(data=table, forward=_correct, frozen=(layout, deltas), then=challenge)


def refit_leaders(task: Task, state: State, draw: int) -> Fit:
    """A further stage-II seed: the chosen cells again, on redrawn exemplars."""
    leaders = state["leaders"]
    cells = np.stack([leaders[variant]["cell"] for variant in VARIANTS])
    names = [f"{variant}#{draw}" for variant in VARIANTS]

    def keep(deltas: np.ndarray) -> Updates:
        return {"leaders": leaders | {name: {"delta": d} for name, d in zip(names, deltas)}}

    return _fit(task, state, cells, draw, keep)


def publish(task: Task, state: State) -> Updates:
    plain = rules.concatenation(task, state)
    leaders = state["leaders"]
    slots, width = plain["weight"].shape
    real = np.s_[:slots, : slots if task.options.combiner == "logits" else width]
    chosen = {
        name: combiners.as_rule(leader["delta"][real], task.options.combiner, plain)
        for name, leader in leaders.items()
    }
    notes = {v: dict(zip(("alpha", "beta"), leaders[v]["cell"])) for v in VARIANTS}
    return rules.publish(task, state, chosen) | {"leaders": None, "notes": notes}


def stages(task: Task) -> list[Stage]:
    listed = scoring.stages(task)
    if not task.index:
        return [*listed, rules.publish_base]
    for part, cells in enumerate(_chunks(task)):
        # The text before "#" seeds a stage, so every group sees the same batches.
        suffix = f"#{part}" if part else ""
        listed.append(named(f"grid{suffix}", fit_grid, cells=cells))
        listed.append(named(f"select{suffix}", select, cells=cells))
    for draw in range(1, task.options.seeds):
        listed.append(named(f"seed{draw}", refit_leaders, draw=draw))
    return [*listed, publish]
