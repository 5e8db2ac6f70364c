"""Declares a Flax module's parameters by their shapes alone."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array


def parameter(module: nn.Module, name: str, shape: tuple[int, ...]) -> Array:
    """`module.param` with zeros for an initialiser, since each network's `init` draws the values.

    `module.param` traces the initialiser on every call to check the shape, which takes nearly as
    long as tracing the rest of a network.
    """
    value = module.variable("params", name, jnp.zeros, shape).value
    if value.shape != shape:
        raise ValueError(f"{'/'.join((*module.path, name))} has shape {value.shape}, not {shape}")
    return value
