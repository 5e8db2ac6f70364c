"""The pure per-device steps, and their compiled forms."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh

from cil_jax._data.feeds import Batch
from cil_jax._devices.sharding import AXIS, SPLIT, WHOLE, per_device
from cil_jax._math import recipes

TrainState = dict[str, Any]  # params, momentum and stats


@dataclasses.dataclass(frozen=True)
class Bound:
    """A `functools.partial` that compares by value, so that equal ones share a program."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*self.arguments, *arguments)


def by_value(function: Callable[..., Any]) -> Callable[..., Any]:
    if not isinstance(function, functools.partial) or function.keywords:
        return function
    try:
        hash(function.args)
    except TypeError:
        return function
    return Bound(function.func, function.args)


@dataclasses.dataclass(frozen=True)
class Step:
    """`(state, frozen, batch, schedule) -> (state, loss)`, for one device on the axis "data".

    `schedule` holds this step's `rate`, `decay` and random `key`.
    """

    loss: Callable[..., Any]
    clip: float = 0.0
    decay_norms: bool = True

    def __call__(
        self, state: TrainState, frozen: Any, batch: Batch, schedule: Any
    ) -> tuple[TrainState, Array]:
        return self._descend(state, frozen, batch, schedule, lambda sums: lax.psum(sums, AXIS))

    def over_grid(
        self, state: TrainState, frozen: Any, batch: Batch, schedule: Any
    ) -> tuple[TrainState, Array]:
        """Steps this device's cells on the global batch, so that no gradient travels."""
        whole = jax.tree.map(lambda x: lax.all_gather(x, AXIS, tiled=True), batch)

        def one_cell(state: TrainState) -> tuple[TrainState, Array]:
            return self._descend(
                state, frozen, whole | {"cell": state["cell"]}, schedule, lambda x: x
            )

        state, losses = jax.vmap(one_cell)(state)
        return state, lax.pmean(losses.mean(), AXIS)

    def _descend(
        self, state: TrainState, frozen: Any, batch: Batch, schedule: Any, total: Callable[..., Any]
    ) -> tuple[TrainState, Array]:
        def weighted(params: Any) -> tuple[Array, Any]:
            losses, stats = self.loss(
                params, state["stats"], frozen, batch | {"key": schedule["key"]}
            )
            if losses.shape != batch["weights"].shape:
                raise TypeError(f"A loss must give one value an example, not {losses.shape}")
            return jnp.sum(losses * batch["weights"]), stats

        (loss, stats), gradients = jax.value_and_grad(weighted, has_aux=True)(state["params"])
        loss, gradients = total((loss, gradients))
        params, momentum = recipes.sgd_update(
            state["params"],
            state["momentum"],
            gradients,
            schedule["rate"],
            schedule["decay"],
            self.clip,
            self.decay_norms,
        )
        return state | {"params": params, "momentum": momentum, "stats": stats}, loss


# Bounded, because most programs are shaped for one task and never run again.
@functools.lru_cache(maxsize=16)
def compile_step(step: Step, mesh: Mesh, grid: bool) -> Any:
    def fit_step(*arguments: Any) -> Any:
        return step.over_grid(*arguments) if grid else step(*arguments)

    state = SPLIT if grid else WHOLE
    return per_device(fit_step, mesh, (state, WHOLE, SPLIT, WHOLE), (state, WHOLE), donate=(0,))


@functools.lru_cache(maxsize=16)
def compile_forward(forward: Callable[[Any, Batch], Any], mesh: Mesh) -> Any:
    def extract_step(frozen: Any, batch: Batch) -> Any:
        return {"outputs": forward(frozen, batch), "readable": batch["weights"] > 0}

    return per_device(extract_step, mesh, (WHOLE, SPLIT), SPLIT)
