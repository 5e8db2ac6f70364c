"""Stage II's inputs: the exemplars, and the stored scores of them and of the development split."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Sequence

import numpy as np

from cil_jax import (
    Examples,
    Extract,
    Pieces,
    Stage,
    State,
    Table,
    Task,
    Updates,
    evened,
    heads,
    named,
    padded,
)
from cil_jax._methods.fusion import rules, selection, store
from cil_jax._methods.fusion.options import Options

DEV = "dev"
Images = Callable[[Task, State], Examples]
_log = logging.getLogger(__name__)


def _memory_shelf(draw: int) -> str:
    return f"redrawn{draw}" if draw else "exemplars"


def exemplars(task: Task, state: State, draw: int = 0) -> Examples:
    """The exemplars of one stage-II seed."""
    return task.exemplars(state, _memory_shelf(draw))


def sample(task: Task, state: State, draw: int = 0) -> Updates:
    """Keeps random exemplars, or for replay's first seed the ones that it herded."""
    shelf = _memory_shelf(draw)
    if f"{shelf}/{task.index}" in state or (task.index < task.first_readable and not draw):
        return {}
    ranked = task.train.shuffled(task.seed + draw * 2**32)
    if "herded" in state:
        row_of = {image: row for row, image in enumerate(ranked.ids.tolist())}
        ranked = ranked[np.array([row_of[image] for image in state["herded"].tolist()])]
    return task.remember(state, ranked, shelf=shelf) | {"herded": None}


def views_of(task: Task) -> tuple[str, int]:
    """The kind and number of views that stage II sees of a training image."""
    options: Options = task.options
    if not options.replays:
        return "augmented", options.views or options.epochs
    if options.replay.views:
        return "augmented", options.replay.views
    return "mirrored", 1 + task.flips


def shelf_of(task: Task) -> str:
    kind, count = views_of(task)
    return f"views{count}" if kind == "augmented" else f"mirrored{count}"


def extract(
    task: Task,
    state: State,
    data: Examples,
    first: int,
    then: Callable[[np.ndarray, Examples], Updates],
    kind: str = "test",
    views: int = 0,
) -> Extract:
    """Raw features under the branches from `first` on."""
    wanted = range(first, task.index + 1)
    pads = task.static_shapes and len(wanted) > 1  # A single branch has its one shape already.
    return Extract(
        data=data,
        forward=functools.partial(rules.branch_features, task.network),
        frozen=rules.stacked_branches(state, wanted, len(task.padded_tasks) if pads else 0),
        then=lambda features, data: then(features[..., : len(wanted), :], data),
        kind=kind,
        views=views,
    )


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


def _score(task: Task, state: State, images: Images, dev: bool, old: bool) -> Extract | Updates:
    """Runs the newest branch on images that lack it alone, or all branches on the others."""
    data = images(task, state)
    shelf = DEV if dev else shelf_of(task)
    stored = store.has(state, shelf, data.ids, len(task.tasks))
    wanted = ~stored.all(1) & (stored[:, :-1].all(1) == old)
    if not wanted.any():
        return {}
    first = task.index if old else 0

    def keep(features: np.ndarray, data: Examples) -> Updates:
        logits = [
            rules.head_logits(rules.head_of(state, d, task.index), features[:, :, d - first])
            for d in range(first, task.index + 1)
        ]
        scaled = heads.on_sphere(features)
        return store.add(state, shelf, data.ids, first, scaled, np.concatenate(logits, -1))

    kind, views = ("test", 1) if dev else views_of(task)
    work = extract(task, state, data[wanted], first, keep, kind, views)
    return dataclasses.replace(work, recurs=dev)


def score_stages(name: str, images: Images, dev: bool = False) -> list[Stage]:
    return [
        named(f"score_{age}_{name}", _score, images=images, dev=dev, old=age == "old")
        for age in ("old", "new")
    ]


def stages(task: Task) -> list[Stage]:
    draws = range(task.options.seeds)
    listed = [named(f"sample{draw or ''}", sample, draw=draw) for draw in draws]
    if task.index:
        listed += [reconcile, *score_stages(DEV, lambda task, _: task.dev, dev=True)]
        for draw in draws:
            drawn = functools.partial(exemplars, draw=draw)
            listed += score_stages(f"exemplars{draw or ''}", drawn)
    return listed


def _widths(task: Task, tasks: Sequence[np.ndarray], kind: str) -> list[int]:
    return [task.network.feature_size if kind == "features" else len(labels) for labels in tasks]


def stored(task: Task, state: State, shelf: str, data: Examples, kind: str) -> np.ndarray:
    """`features` [rows, views, branches * dim] or `logits` [rows, views, slots] of `data`."""
    return store.read(state, shelf, data.ids, kind, _widths(task, task.tasks, kind))


def _column(
    task: Task, state: State, shelf: str, data: Examples, kind: str, rows: np.ndarray
) -> Pieces:
    """What `stored` would give for `data[rows]`, with zeros for the padded tasks."""
    planned = _widths(task, task.planned_tasks, kind)
    width = math.gcd(*planned)
    counts = [each // width for each in planned]
    arrays, index = store.locate(state, shelf, data.ids, kind, counts[: len(task.tasks)], width)
    views = index.shape[1]
    growth = task.planned_classes / task.seen_classes
    if shelf != DEV:
        growth = task.options.seeds * (1 if task.config.memory.total else growth)
    total = sum(counts[: len(task.padded_tasks)])
    return Pieces(
        name=f"{shelf} {kind}",
        arrays=arrays,
        width=width,
        index=padded(index[rows], len(rows), views, total, fill=-1),
        planned=round(growth * len(data) * views * sum(counts)),
    )


def table(task: Task, state: State, shelf: str, data: Examples, even: bool = False) -> Table:
    """With `even`, a class that has few images repeats them, so as not to be outvoted."""
    kinds = ("logits",) if task.options.combiner == "logits" else ("logits", "features")
    rows = evened(data.tasks * task.seen_classes + data.labels) if even else np.arange(len(data))
    return Table(
        {kind: _column(task, state, shelf, data, kind, rows) for kind in kinds},
        {"labels": data.labels[rows].astype(np.int32), "tasks": data.tasks[rows].astype(np.int32)},
    )


def scored_dev(task: Task, state: State) -> Examples:
    """The readable development images; none, if they could speak for the old or the new only."""
    scored = store.has(state, DEV, task.dev.ids, len(task.tasks))
    dev = task.dev[np.flatnonzero(scored.all(1))]
    is_old = dev.labels < task.old_classes
    if is_old.any() and (not is_old.all() or task.old_classes == task.seen_classes):
        return dev
    _log.warning(
        "The %s classes have no development image, so the balance of old against new is not tuned",
        "new" if is_old.any() else "old",
    )
    return dev[:0]


def criteria(task: Task, correct: np.ndarray, dev: Examples) -> np.ndarray:
    """After `add`, a class's count says only how many photos were kept, so classes count alike."""
    rows = evened(dev.labels) if task.first_readable else np.arange(len(dev))
    return selection.criteria(correct[rows], dev.labels[rows], task.tasks)
