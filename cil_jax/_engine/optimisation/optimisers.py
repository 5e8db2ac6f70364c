"""Builds a recipe's Optax transformation."""

import functools
from collections.abc import Callable

import jax
import numpy as np
import optax
from jax import Array

from cil_jax._engine.optimisation.muon import scale_by_muon
from cil_jax._engine.optimisation.recipes import Recipe
from cil_jax._math.trees import Tree

_MOMENTUM = 0.9
Mask = Callable[[optax.Params], optax.Params]  # Which arrays decay.


def _outside_norms(params: optax.Params) -> optax.Params:
    return jax.tree.map_with_path(lambda path, _: "norm" not in jax.tree_util.keystr(path), params)


def _matrices(params: optax.Params) -> optax.Params:
    return jax.tree.map(lambda array: array.ndim > 1, params)


@functools.cache  # Equal optimisers are then one object, and share a compiled step.
def _scheduled(name: str, clip: float, mask: Mask | None) -> optax.GradientTransformationExtraArgs:
    def at(rate: Array | float, decay: Array | float) -> optax.GradientTransformation:
        clipping = optax.clip(clip) if clip else optax.identity()
        if name == "adamw":
            return optax.chain(clipping, optax.adamw(rate, weight_decay=decay, mask=mask))
        if name == "muon":
            decayed = scale_by_muon(_MOMENTUM), optax.add_decayed_weights(decay, mask)
            return optax.chain(clipping, *decayed, optax.scale_by_learning_rate(rate))
        descent = optax.sgd(rate, _MOMENTUM, nesterov=name == "nesterov")
        return optax.chain(clipping, optax.add_decayed_weights(decay, mask), descent)

    def update(
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None = None,
        **schedule: Array,
    ) -> tuple[optax.Updates, optax.OptState]:
        return at(**schedule).update(updates, state, params)

    return optax.GradientTransformationExtraArgs(at(0.0, 0.0).init, update)


def optimiser_of(
    recipe: Recipe, clip: float = 0.0, decay_norms: bool = True
) -> optax.GradientTransformationExtraArgs:
    """Clips each element of the gradient, unless `clip` is 0, and then steps.

    Its `update` takes `rate` and `decay` as traced values, so that one compiled step serves
    every task's schedule.
    """
    mask = None if decay_norms else _outside_norms
    return _scheduled(recipe.optimiser, clip, mask if recipe.decay_norms_and_biases else _matrices)


def initial_moments(optimiser: optax.GradientTransformation, params: optax.Params) -> Tree:
    """Its first state, on the host. Zeros need no device, and all but Muon start from them."""
    shapes = jax.eval_shape(optimiser.init, params)
    if optax.tree.get(shapes, "ns_coeffs") is not None:
        return jax.device_get(jax.jit(optimiser.init)(params))
    return jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), shapes)
