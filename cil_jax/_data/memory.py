"""The exemplar memory: one block of uint8 canvases for each task, best first within a class."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from cil_jax._data import examples
from cil_jax._data.examples import Examples
from cil_jax._data.transform import transform_of
from cil_jax._math import randomness

EXEMPLARS = "exemplars"


def quota(config: ConfigDict, classes: int) -> int:
    """Exemplars for each class, once this many are seen."""
    return (
        max(1, config.memory.total // classes) if config.memory.total else config.memory.per_class
    )


def shuffled(data: Examples, *seed: object) -> Examples:
    """A random order that depends on each image alone, so a larger quota extends a smaller."""
    return data[np.argsort(randomness.mix(randomness.derive(*seed), examples.ids_of(data)))]


def first_of_each_class(data: Examples, count: int) -> Examples:
    return data[examples.rank_in_class(data.labels) < count]


def recall(state: Mapping[str, Any], last_task: int, shelf: str = EXEMPLARS) -> Examples:
    names = (f"{shelf}/{task}" for task in range(last_task + 1))
    return sum((examples.from_block(state[name]) for name in names if name in state), Examples())


def remember(
    state: Mapping[str, Any],
    task: int,
    ranked: Examples,
    each: int,
    config: ConfigDict,
    shelf: str = EXEMPLARS,
) -> dict[str, Any]:
    """Updates that keep `each` images a class of this task, and cut earlier ones to a total."""
    chosen = examples.to_block(first_of_each_class(ranked, each), transform_of(config), True)
    updates = {f"{shelf}/{task}": chosen if len(chosen["labels"]) else None}
    for name in (f"{shelf}/{earlier}" for earlier in range(task)):
        if config.memory.total and name in state:
            stays = examples.rank_in_class(state[name]["labels"]) < each
            if not stays.all():
                updates[name] = {key: array[stays] for key, array in state[name].items()}
    return updates
