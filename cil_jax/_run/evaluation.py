"""Scores a method on the test split after each task. No stage sees any of this."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cil_jax._backbones.resnet import Network
from cil_jax._data.examples import Examples, ids_of
from cil_jax._data.feeds import Batch
from cil_jax._engine.stages import Extract, Method, State, Task
from cil_jax._math import metrics

# Offsets on the non-base logits, for the curve of base against novel accuracy.
OFFSETS = np.arange(-8, 8.25, 0.5).tolist()


def _judge(
    scores: Callable[..., Mapping[str, Array]], network: Network, frozen: Any, batch: Batch
) -> dict[str, Any]:
    def judged(logits: Array) -> dict[str, Array]:
        base = jnp.arange(logits.shape[1]) < frozen["base_classes"]
        sides = jnp.stack([jnp.where(side, logits, -jnp.inf) for side in (base, ~base)], 1)
        own = jnp.take_along_axis(logits, batch["labels"][:, None], 1)
        return {
            "correct": logits.argmax(1) == batch["labels"],
            "top5": (logits > own).sum(1) < 5,
            "best": sides.max(2),  # [batch, 2]: among the base classes, and among the rest.
            "best_correct": sides.argmax(2) == batch["labels"][:, None],
        }

    return {k: judged(v) for k, v in scores(network, frozen["model"], batch["images"]).items()}


def _trade_off(judged: Mapping[str, np.ndarray], is_base: np.ndarray) -> list[list[float | None]]:
    curve = []
    for offset in OFFSETS:
        novel_wins = judged["best"][:, 1] + offset > judged["best"][:, 0]
        correct = np.where(novel_wins, judged["best_correct"][:, 1], judged["best_correct"][:, 0])
        curve.append(
            [offset, metrics.percent(correct[is_base]), metrics.percent(correct[~is_base])]
        )
    return curve


def _measure(task: Task, judged: Any, labels: np.ndarray, is_test: np.ndarray) -> dict[str, Any]:
    tested, labels = jax.tree.map(lambda x: x[is_test], judged), labels[is_test]
    is_base = labels < len(task.tasks[0])
    step = metrics.accuracies(tested["correct"], labels, task.tasks) | {
        "top5": metrics.percent(tested["top5"]),
        "base_acc": metrics.percent(tested["correct"][is_base]),
        "novel_acc": metrics.percent(tested["correct"][~is_base]),
        "images": len(labels),
    }
    if not is_test.all():
        step["acc_all_with_dev"] = metrics.percent(judged["correct"])
    return step | ({"trade_off": _trade_off(tested, is_base)} if task.index else {})


def _mean_over_seeds(values: list[Any]) -> Any:
    first = values[0]
    if isinstance(first, dict):
        return {key: _mean_over_seeds([value[key] for value in values]) for key in first}
    if isinstance(first, list):
        return [_mean_over_seeds(list(items)) for items in zip(*values)]
    return first if values.count(first) == len(values) else metrics.mean_of_known(values)


def evaluation(
    method: Method,
    task: Task,
    state: State,
    test: Examples,
    record: Callable[[Any, np.ndarray], None],
) -> Extract | dict[str, Any]:
    """Calls `record` with each variant's accuracies, and the ids of the test images that it read.

    Scores named "x#1" are further seeds of x.
    """
    if not len(test):
        unknown = metrics.accuracies(np.zeros(0, bool), test.labels, task.tasks)
        record(dict.fromkeys(method.variants, unknown), ids_of(test))
        return {}

    def summarise(outputs: Any, data: Examples) -> dict[str, Any]:
        is_test, seeds = np.isin(ids_of(data), ids_of(test)), dict[str, list[Any]]()
        for name, judged in outputs.items():
            measured = _measure(task, judged, data.labels, is_test)
            seeds.setdefault(name.partition("#")[0], []).append(measured)
        steps = {name: _mean_over_seeds(measured) for name, measured in seeds.items()}
        for name, step in steps.items():
            notes = state.get("notes", {}).get(name, {})
            step |= {key: round(float(value), 6) for key, value in notes.items()}
            if len(seeds[name]) > 1:
                step["seeds"] = [{k: one[k] for k in ("acc_all", "acc_avg")} for one in seeds[name]]
        record(steps, ids_of(data)[is_test])
        return {}

    return Extract(
        data=test if method.uses_dev else test + task.dev,
        forward=functools.partial(_judge, method.scores, task.network),
        frozen={"model": method.model(state), "base_classes": np.int32(len(task.tasks[0]))},
        then=summarise,
    )
