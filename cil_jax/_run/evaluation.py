"""Scores a method on the test split after each task. No stage sees any of this."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cil_jax._data.batches import Batch
from cil_jax._data.examples import Examples
from cil_jax._engine.method import FAMILIARITY, Method
from cil_jax._engine.stages import Extract
from cil_jax._engine.task import State, Task, Updates
from cil_jax._math import metrics
from cil_jax._math.padding import NEVER
from cil_jax._math.trees import Tree
from cil_jax._models.interface import Branching
from cil_jax._run.output_classes import Outputs, outputs_of
from cil_jax._run.store.record import Json

# Offsets on the non-base logits, for the curve of base against novel accuracy.
OFFSETS = np.arange(-8, 8.25, 0.5).tolist()


class _Judged(NamedTuple):
    """One variant's verdicts on some images. They travel as a dict, which a checkpoint can hold."""

    correct: np.ndarray
    top5: np.ndarray
    best: np.ndarray  # [images, 2]: the top logit among the base classes, and among the rest.
    best_correct: np.ndarray


def _among_seen(logits: Array, seen: Array, width: int) -> Array:
    """Logits [batch, width], from a model that may or may not be padded."""
    logits = jnp.pad(logits[:, :width], ((0, 0), (0, max(0, width - logits.shape[1]))))
    return jnp.where(jnp.arange(width) < seen, logits, NEVER)


def _judge(
    scores: Callable[..., Mapping[str, Array]],
    network: Branching,
    ignored: tuple[str, ...],
    frozen: tuple[Tree, Outputs, Array, Array],
    batch: Batch,
) -> dict[str, dict[str, Array]]:
    model, outputs, base_classes, seen_classes = frozen
    labels = outputs.of_label[batch.labels][:, None]

    def judged(of_labels: Array) -> dict[str, Array]:
        logits = outputs.logits(_among_seen(of_labels, seen_classes, len(outputs.of_label)))
        base = outputs.members[:, 0] < base_classes
        sides = jnp.stack([jnp.where(side, logits, -jnp.inf) for side in (base, ~base)], 1)
        return {
            "correct": logits.argmax(1) == labels[:, 0],
            "top5": (logits > jnp.take_along_axis(logits, labels, 1)).sum(1) < 5,
            "best": sides.max(2),
            "best_correct": sides.argmax(2) == labels,
        }

    scored = scores(network, model, batch.images)
    return {name: judged(scored[name]) for name in scored if name not in ignored}


def _trade_off(judged: _Judged, is_base: np.ndarray) -> list[list[float | None]]:
    curve = []
    for offset in OFFSETS:
        novel_wins = judged.best[:, 1] + offset > judged.best[:, 0]
        correct = np.where(novel_wins, judged.best_correct[:, 1], judged.best_correct[:, 0])
        curve.append(
            [offset, metrics.percent(correct[is_base]), metrics.percent(correct[~is_base])]
        )
    return curve


def _measure(task: Task, judged: _Judged, labels: np.ndarray, is_test: np.ndarray) -> Json:
    tested = jax.tree.map(lambda x: x[is_test], judged)
    labels = labels[is_test]
    is_base = labels < len(task.tasks[0])
    step = {
        **metrics.accuracies(tested.correct, labels, task.tasks),
        "top5": metrics.percent(tested.top5),
        "base_acc": metrics.percent(tested.correct[is_base]),
        "novel_acc": metrics.percent(tested.correct[~is_base]),
        "images": len(labels),
    }
    if not is_test.all():
        step["acc_all_with_dev"] = metrics.percent(judged.correct)
    return step | ({"trade_off": _trade_off(tested, is_base)} if task.index else {})


def _mean_over_seeds(values: list[Any]) -> Any:
    first = values[0]
    if isinstance(first, dict):
        return {key: _mean_over_seeds([value[key] for value in values]) for key in first}
    if isinstance(first, list):
        return [_mean_over_seeds(list(items)) for items in zip(*values)]
    return first if values.count(first) == len(values) else metrics.mean_of_known(values)


def unmeasured(method: Method, tasks: Sequence[Sequence[int] | np.ndarray]) -> Json:
    """The step of a task that has no test image."""
    nothing = np.zeros(0, int)
    unknown = metrics.accuracies(nothing, nothing, list(map(np.asarray, tasks)))
    return {name: dict(unknown) for name in method.variants}


def _with_notes(steps: Json, state: State) -> Json:
    notes = state.get("notes", {})
    return {
        name: step | {key: round(float(value), 6) for key, value in notes.get(name, {}).items()}
        for name, step in steps.items()
    }


def evaluation(
    method: Method,
    task: Task,
    state: State,
    test: Examples,
    groups: Sequence[Sequence[int]],
    record: Callable[[Json, np.ndarray], None],
) -> Extract | Updates:
    """Calls `record` with each variant's accuracies, and the ids of the test images that it read.

    `groups` has each class's labels. Scores named "x#1" are further seeds of x.
    """
    if not len(test):
        record(_with_notes(unmeasured(method, task.tasks), state), test.ids)
        return {}

    def summarise(outputs: Tree, data: Examples) -> Updates:
        is_test = np.isin(data.ids, test.ids)
        seeds: dict[str, list[Json]] = {}
        for name, judged in outputs.items():
            measured = _measure(task, _Judged(**judged), data.labels, is_test)
            seeds.setdefault(name.partition("#")[0], []).append(measured)
        steps = {name: _mean_over_seeds(measured) for name, measured in seeds.items()}
        steps = _with_notes(steps, state)
        for name, step in steps.items():
            if len(seeds[name]) > 1:
                step["seeds"] = [{k: one[k] for k in ("acc_all", "acc_avg")} for one in seeds[name]]
        record(steps, data.ids[is_test])
        return {}

    ignored = (FAMILIARITY,) if method.rates_familiarity else ()
    shown = outputs_of(groups, task.padded_classes)
    model = method.model(state)
    model = method.padded(task, model) if task.static_shapes else model
    return Extract(
        data=test if method.uses_dev else test + task.dev,
        forward=functools.partial(_judge, method.scores, task.network, ignored),
        frozen=(model, shown, np.int32(len(task.tasks[0])), np.int32(task.seen_classes)),
        then=summarise,
        recurs=True,
    )
