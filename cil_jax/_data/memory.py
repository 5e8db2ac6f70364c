"""The exemplar memory: one block of uint8 canvases for each task, best first within a class."""

import dataclasses
from collections.abc import Mapping

from cil_jax._data import examples
from cil_jax._data.examples import Examples
from cil_jax._data.transform import Transform
from cil_jax._math.trees import Tree

EXEMPLARS = "exemplars"


@dataclasses.dataclass(frozen=True)
class Memory:
    """The `memory.*` keys."""

    per_class: int = 20
    total: int = 0
    held_out: int = 20

    def quota(self, classes: int) -> int:
        """Exemplars for each class, once this many are seen."""
        return max(1, self.total // classes) if self.total else self.per_class


def recall(state: Mapping[str, Tree], last_task: int, shelf: str = EXEMPLARS) -> Examples:
    names = (f"{shelf}/{task}" for task in range(last_task + 1))
    return sum((examples.from_block(state[name]) for name in names if name in state), Examples())


def block_of(ranked: Examples, each: int, transform: Transform) -> examples.Block | None:
    chosen = examples.to_block(ranked.first_of_each_class(each), transform, for_training=True)
    return chosen if len(chosen["labels"]) else None


def cut(state: Mapping[str, Tree], last_task: int, each: int, shelf: str) -> dict[str, Tree]:
    """Updates that leave `each` images of a class, where a task has more."""
    updates = {}
    for name in filter(state.__contains__, (f"{shelf}/{task}" for task in range(last_task + 1))):
        stays = examples.rank_in_class(state[name]["labels"]) < each
        if not stays.all():
            updates[name] = {key: array[stays] for key, array in state[name].items()}
    return updates
