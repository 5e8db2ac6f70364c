"""Builds a recipe's Optax transformation."""

import functools
from collections.abc import Callable

import jax
import numpy as np
import optax
from jax import Array
from optax.contrib import MuonDimensionNumbers

from cil_jax._math.recipes import Recipe
from cil_jax._math.trees import Tree

_MOMENTUM = 0.9
_ADAM_STEP = 0.2  # The usual root mean square of AdamW's steps, at a rate of 1.
Mask = Callable[[optax.Params], optax.Params]  # Which arrays decay.


def _outside_norms(params: optax.Params) -> optax.Params:
    return jax.tree.map_with_path(lambda path, _: "norm" not in jax.tree_util.keystr(path), params)


def _matrices(params: optax.Params) -> optax.Params:
    return jax.tree.map(lambda array: array.ndim > 1, params)


def _kernel_axes(params: optax.Params) -> optax.Params:
    """A layer's kernel is a matrix from all its inputs to its outputs. Other arrays get None."""

    def axes(path: jax.tree_util.KeyPath, array: Array) -> MuonDimensionNumbers | None:
        if array.ndim < 2 or "kernel" not in jax.tree_util.keystr(path[-1:]):
            return None
        return MuonDimensionNumbers(tuple(range(array.ndim - 1)), array.ndim - 1)

    return jax.tree.map_with_path(axes, params)


def _muon(
    rate: Array | float, decay: Array | float, mask: Mask | None
) -> optax.GradientTransformation:
    """Orthogonal steps for kernels (Jordan et al., 2024), and Adam's for the other arrays."""
    directions = optax.contrib.muon(
        -1.0,  # Its two parts would each see only some of the arrays, so the decay comes after.
        beta=_MOMENTUM,
        muon_weight_dimension_numbers=_kernel_axes,
        consistent_rms=_ADAM_STEP,
    )
    return optax.chain(
        directions, optax.add_decayed_weights(decay, mask), optax.scale_by_learning_rate(rate)
    )


@functools.cache  # Equal optimisers are then one object, and share a compiled step.
def _scheduled(name: str, clip: float, mask: Mask | None) -> optax.GradientTransformationExtraArgs:
    def at(rate: Array | float, decay: Array | float) -> optax.GradientTransformation:
        clipping = optax.clip(clip) if clip else optax.identity()
        if name == "adamw":
            return optax.chain(clipping, optax.adamw(rate, weight_decay=decay, mask=mask))
        if name == "muon":
            return optax.chain(clipping, _muon(rate, decay, mask))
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
