"""The exemplar memory: one block of uint8 canvases for each task, best first within a class."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from cil_jax._data import examples
from cil_jax._data.examples import Examples
from cil_jax._data.images.transform import Transform
from cil_jax._errors import require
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

    def require_room(self, classes: int) -> None:
        """No class goes without an exemplar, so a smaller total would be exceeded."""
        wanted = f"{classes} or more, which is one exemplar for each class"
        require("memory.total", self.total, not 0 < self.total < classes, wanted)


def recall(state: Mapping[str, Tree], last_task: int, shelf: str = EXEMPLARS) -> Examples:
    names = (f"{shelf}/{task}" for task in range(last_task + 1))
    return sum((examples.from_block(state[name]) for name in names if name in state), Examples())


def block_of(ranked: Examples, each: int, transform: Transform) -> examples.Block | None:
    chosen = examples.to_block(ranked.first_of_each_class(each), transform, for_training=True)
    return chosen if len(chosen["labels"]) else None


def within_quota(labels: np.ndarray, tasks: np.ndarray, each: int) -> np.ndarray:
    """Which images stay, when a class keeps `each` and several tasks brought some.

    The tasks take turns to give their best, the class's first and then the newest backwards. So
    neither what it looked like at first nor what it looks like now is lost.

    Args:
        labels: [images], best first within a task's class.
        tasks: [images], in rising order.
        each: The quota.

    Returns:
        Bool [images].
    """
    ranks = examples.rank_in_class(tasks * (labels.max(initial=0) + 1) + labels)
    _, firsts, classes = np.unique(labels, return_index=True, return_inverse=True)
    order = np.lexsort((-tasks, tasks != tasks[firsts][classes], ranks))
    stays = np.zeros(len(labels), bool)
    stays[order] = examples.rank_in_class(labels[order]) < each
    return stays


def shelve(
    state: Mapping[str, Tree],
    shelf: str,
    task: int,
    block: examples.Block | None,
    each: int,
    cuts_all: bool = False,
) -> dict[str, Tree]:
    """Updates that store a task's block, and leave `each` images of its classes on the shelf.

    With `cuts_all`, the classes that it lacks are cut down too.
    """
    updates: dict[str, Tree] = {f"{shelf}/{task}": block}
    blocks = {t: state[f"{shelf}/{t}"] for t in range(task) if f"{shelf}/{t}" in state}
    blocks |= {task: block} if block else {}
    if not blocks:
        return updates
    labels = np.concatenate([one["labels"] for one in blocks.values()])
    tasks = np.repeat(list(blocks), [len(one["labels"]) for one in blocks.values()])
    stays = within_quota(labels, tasks, each)
    if not cuts_all:
        stays |= ~np.isin(labels, labels[tasks == task])
    for index in np.unique(tasks[~stays]).tolist():
        rows = stays[tasks == index]
        kept = {key: array[rows] for key, array in blocks[index].items()}
        updates[f"{shelf}/{index}"] = kept if rows.any() else None
    return updates
