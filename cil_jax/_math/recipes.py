"""SGD with momentum, and the recipes that size and schedule it."""

import dataclasses
import math
from typing import Any

import jax
import optax
from ml_collections import ConfigDict

_MOMENTUM = 0.9
_SMALLEST_BATCH = 16


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How long and how fast to fit. The fields are the keys of a config's `base` section."""

    epochs: int
    batch_size: int
    learning_rate: float
    schedule: str = "constant"
    drops: tuple[float, ...] = ()
    drop_factor: float = 0.1
    weight_decay: float = 0.0
    min_steps: int = 25
    max_steps: int = 0


def recipe_of(section: ConfigDict) -> Recipe:
    return Recipe(**{field.name: section[field.name] for field in dataclasses.fields(Recipe)})


def scaled_to(recipe: Recipe, examples: int) -> Recipe:
    """Halves the batch, then repeats epochs, until the fit has `min_steps` steps."""
    batch, epochs = recipe.batch_size, recipe.epochs
    while batch // 2 >= _SMALLEST_BATCH and (
        batch >= 2 * examples or epochs * math.ceil(examples / batch) < recipe.min_steps
    ):
        batch //= 2
    per_epoch = math.ceil(examples / batch)
    epochs = max(epochs, math.ceil(recipe.min_steps / per_epoch))
    if recipe.max_steps:
        epochs = min(epochs, max(1, recipe.max_steps // per_epoch))
    return dataclasses.replace(recipe, batch_size=batch, epochs=epochs)


def rate_at(recipe: Recipe, step: int, steps_per_epoch: int) -> float:
    epoch = (
        step / steps_per_epoch if recipe.schedule == "smooth_cosine" else step // steps_per_epoch
    )
    done = epoch / recipe.epochs
    if recipe.schedule == "constant":
        return recipe.learning_rate
    if recipe.schedule == "step":
        drops = sum(done >= drop - 1e-9 for drop in recipe.drops)
        return recipe.learning_rate * recipe.drop_factor**drops
    return recipe.learning_rate * (1 + math.cos(math.pi * done)) / 2


def _outside_batch_norm(params: Any) -> Any:
    return jax.tree.map_with_path(lambda path, _: "norm" not in jax.tree_util.keystr(path), params)


def sgd_update(
    params: Any,
    momentum: Any,
    gradients: Any,
    rate: Any,
    decay: Any,
    clip: float,
    decay_norms: bool,
) -> tuple[Any, Any]:
    """Clips each element (unless `clip` is 0), adds the decay, and takes a momentum step.

    `rate` and `decay` are traced values, so one compiled step serves every task's schedule.
    """
    if clip:
        gradients, _ = optax.clip(clip).update(gradients, optax.EmptyState())
    decayed = optax.add_decayed_weights(decay, None if decay_norms else _outside_batch_norm)
    gradients, _ = decayed.update(gradients, decayed.init(params), params)
    _, state = optax.trace(_MOMENTUM).update(gradients, optax.TraceState(momentum))
    return optax.tree.add_scale(params, -rate, state.trace), state.trace
