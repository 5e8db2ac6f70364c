"""Stage II's inputs: the exemplars, and the stored scores of them and of the development split."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from cil_jax._data import examples, memory
from cil_jax._data.examples import Examples
from cil_jax._data.feeds import AUGMENTED, MIRRORED, TEST_VIEW, Table
from cil_jax._engine.stages import Extract, Stage, State, Task, Updates, named
from cil_jax._math import heads
from cil_jax._methods.fusion import rules, selection, store

DEV = "dev"
_log = logging.getLogger(__name__)


def _memory_shelf(draw: int) -> str:
    return f"redrawn{draw}" if draw else memory.EXEMPLARS


def exemplars(task: Task, state: State, draw: int = 0) -> Examples:
    """The exemplars of one stage-II seed."""
    return memory.recall(state, task.index, _memory_shelf(draw))


def sample(task: Task, state: State, draw: int = 0) -> Updates:
    """Keeps random exemplars, or for replay's first seed the ones that it herded."""
    shelf = _memory_shelf(draw)
    if f"{shelf}/{task.index}" in state or (task.index < task._first_readable and not draw):
        return {}
    ranked = memory.shuffled(task.train, task.config.seed + draw * 2**32)
    if "herded" in state:
        row_of = {image: row for row, image in enumerate(examples.ids_of(ranked).tolist())}
        ranked = ranked[np.array([row_of[image] for image in state["herded"].tolist()])]
    quota = memory.quota(task.config, task.seen_classes)
    return memory.remember(state, task.index, ranked, quota, task.config, shelf) | {"herded": None}


def views_of(task: Task) -> tuple[str, int]:
    """The kind and number of views that stage II sees of a training image."""
    options = task.config.fusion
    if options.combiner != "replay":
        return AUGMENTED, options.views or options.epochs
    if options.replay.views:
        return AUGMENTED, options.replay.views
    return MIRRORED, 2 if task.config.data.flip else 1


def shelf_of(task: Task) -> str:
    kind, count = views_of(task)
    return f"views{count}" if kind == AUGMENTED else f"mirrored{count}"


def extract(task: Task, state: State, data: Examples, first: int, then: Any, **how: Any) -> Extract:
    frozen = rules.stacked_branches(state, range(first, task.index + 1))
    forward = functools.partial(rules.branch_features, task.network)
    return Extract(data=data, forward=forward, frozen=frozen, then=then, **how)


def reconcile(task: Task, state: State) -> Extract | Updates:
    """Brings an imported linear head to the scale of the cosine heads that join it."""
    if "bias" not in state["head/0"] or "reconciled_head" in state:
        return {}
    known = exemplars(task, state)

    def keep(features: np.ndarray, _: Examples) -> Updates:
        return {
            "reconciled_head": rules.reconciled(state["head/0"], features[:, 0]),
            "feature_length": np.linalg.norm(features[:, 0], axis=1).mean(),
        }

    return extract(task, state, known[known.labels < len(task.tasks[0])], 0, keep)


def _score(
    task: Task, state: State, images: Callable[[Task, State], Examples], dev: bool, old: bool
) -> Extract | Updates:
    """Runs the newest branch on images that lack it alone, or all branches on the others."""
    data, shelf = images(task, state), DEV if dev else shelf_of(task)
    stored = store.has(state, shelf, examples.ids_of(data), len(task.tasks))
    wanted = ~stored.all(1) & (stored[:, :-1].all(1) == old)
    if not wanted.any():
        return {}
    first = task.index if old else 0

    def keep(features: np.ndarray, data: Examples) -> Updates:
        logits = [
            rules.head_logits(rules.head_of(state, d, task.index), features[:, :, d - first])
            for d in range(first, task.index + 1)
        ]
        scores = heads.on_sphere(features), np.concatenate(logits, -1)
        return store.add(state, shelf, examples.ids_of(data), first, *scores)

    kind, views = (TEST_VIEW, 1) if dev else views_of(task)
    return extract(task, state, data[wanted], first, keep, kind=kind, views=views)


def score_stages(
    name: str, images: Callable[[Task, State], Examples], dev: bool = False
) -> list[Stage]:
    return [
        named(f"score_{age}_{name}", _score, images=images, dev=dev, old=age == "old")
        for age in ("old", "new")
    ]


def stages(task: Task) -> list[Stage]:
    draws = range(task.config.fusion.seeds)
    listed = [named(f"sample{draw or ''}", sample, draw=draw) for draw in draws]
    if task.index:
        listed += [reconcile, *score_stages(DEV, lambda task, _: task.dev, dev=True)]
        for draw in draws:
            listed += score_stages(
                f"exemplars{draw or ''}", functools.partial(exemplars, draw=draw)
            )
    return listed


def stored(task: Task, state: State, shelf: str, data: Examples, kind: str) -> np.ndarray:
    """`features` [rows, views, branches * dim] or `logits` [rows, views, slots] of `data`."""
    widths = [task.network.feature_size if kind == "features" else len(t) for t in task.tasks]
    return store.read(state, shelf, examples.ids_of(data), kind, widths)


def table(task: Task, state: State, shelf: str, data: Examples, even: bool = False) -> Table:
    """With `even`, a class that has few images repeats them, so as not to be outvoted."""
    kinds = ("logits",) if task.config.fusion.combiner == "logits" else ("logits", "features")
    plain = {"labels": data.labels, "tasks": examples.tasks_of(data)}
    rows: np.ndarray | slice = slice(None)  # A slice copies nothing.
    if even:
        order = examples.evened(plain["tasks"] * task.seen_classes + plain["labels"])
        rows = order if len(order) > len(data) else rows
    return Table(
        {kind: stored(task, state, shelf, data, kind)[rows] for kind in kinds},
        {name: values[rows].astype(np.int32) for name, values in plain.items()},
    )


def scored_dev(task: Task, state: State) -> Examples:
    """The readable development images; none, if they could speak for the old or the new only."""
    scored = store.has(state, DEV, examples.ids_of(task.dev), len(task.tasks))
    dev = task.dev[np.flatnonzero(scored.all(1))]
    is_old = dev.labels < task.old_classes
    if is_old.any() and (not is_old.all() or task.old_classes == task.seen_classes):
        return dev
    _log.warning(
        "The %s classes have no development image, so the balance of old against new is not tuned",
        "new" if is_old.any() else "old",
    )
    return dev[:0]


def merits(task: Task, correct: np.ndarray, dev: Examples) -> np.ndarray:
    """After `add`, a class's count says only how many photos were kept, so classes count alike."""
    rows = examples.evened(dev.labels) if task._first_readable else np.arange(len(dev))
    return selection.merits(correct[rows], dev.labels[rows], task.tasks)
