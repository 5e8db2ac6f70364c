"""Accuracies, in percent."""

from collections.abc import Sequence
from typing import NotRequired, TypedDict

import numpy as np


class Accuracies(TypedDict):
    """As `results.json` has them; None where there is no image."""

    acc_all: float | None
    acc_avg: float | None
    task_acc: list[float | None]
    shared_acc: NotRequired[float]


def groups_of(tasks: Sequence[np.ndarray], labels: np.ndarray) -> np.ndarray:
    """The task of each label. Classes that several tasks share form group len(tasks)."""
    owners = np.concatenate([np.full(len(classes), t) for t, classes in enumerate(tasks)])
    slots = np.concatenate(tasks)
    group = np.zeros(slots.max() + 1, int)
    group[slots] = owners
    group[np.bincount(slots) > 1] = len(tasks)
    return group[labels]


def percent(correct: np.ndarray) -> float | None:
    """The share of true values, or None of no values."""
    return 100 * int(correct.sum()) / len(correct) if len(correct) else None


def mean_of_known(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None


def accuracies(correct: np.ndarray, labels: np.ndarray, tasks: Sequence[np.ndarray]) -> Accuracies:
    """Measures predictions as a run's table does.

    Args:
        correct: Booleans [images].
        labels: [images].
        tasks: Each task's labels. Classes that several tasks share form a group of their own.

    Returns:
        Percentages: "acc_all" counts images, "task_acc" has each task's, and "acc_avg" is the
        plain mean over the groups that have images.
    """
    groups = groups_of(tasks, labels)
    *task_acc, shared = [percent(correct[groups == group]) for group in range(len(tasks) + 1)]
    found = Accuracies(
        acc_all=percent(correct), acc_avg=mean_of_known([*task_acc, shared]), task_acc=task_acc
    )
    if shared is not None:
        found["shared_acc"] = shared
    return found


def forgetting(task_acc: Sequence[Sequence[float | None]]) -> float | None:
    """The mean over earlier tasks of best earlier accuracy minus final (Chaudhry et al., 2018).

    `task_acc[t][d]` is task d's accuracy after step t.
    """
    drops = []
    for task, final in enumerate(task_acc[-1][:-1]):
        earlier = [acc for step in task_acc[task:-1] if (acc := step[task]) is not None]
        if earlier and final is not None:
            drops.append(max(earlier) - final)
    return mean_of_known(drops)


def backward_transfer(task_acc: Sequence[Sequence[float | None]]) -> float | None:
    """The mean over earlier tasks of final accuracy minus that when just learned.

    This is the measure of Lopez-Paz and Ranzato (2017). It is negative when tasks are forgotten.

    Args:
        task_acc: `task_acc[t][d]` is task d's accuracy after step t, or None if unmeasured.

    >>> backward_transfer([[80], [90, 70], [60, 75, 50]])
    -7.5
    """
    changes = []
    for task, (step, final) in enumerate(zip(task_acc[:-1], task_acc[-1])):
        if task < len(step) and (learned := step[task]) is not None and final is not None:
            changes.append(final - learned)
    return mean_of_known(changes)
