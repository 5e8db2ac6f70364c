"""Plain replay: at each task, train one network on the new images and the exemplars.

Run it with: cil-jax train --config=quickstart --config.method=docs/plain_replay.py
"""

import functools
from typing import Any

import numpy as np

from cil_jax import Fit, Method, Task, cross_entropy


def scores(network: Any, model: Any, images: Any) -> dict[str, Any]:
    features, _ = network.features(model, images)
    return {"cnn": features @ model["head"].T}


def loss(network: Any, smoothing: float, params: Any, stats: Any, frozen: Any, batch: Any) -> Any:
    features, stats = network.features(params | {"batch_stats": stats}, batch["images"], train=True)
    logits = features @ params["head"].T
    return cross_entropy(logits, batch["labels"], smoothing), stats


def train(task: Task, state: Any) -> Fit:
    model = state["model"] if task.index else task.initial_variables()
    head = np.zeros((task.seen_classes, task.network.feature_size), np.float32)
    head[: task.old_classes] = model.get("head", 0)
    return Fit(
        data=task.train + task.exemplars(state),
        params={"params": model["params"], "head": head},
        stats=model["batch_stats"],
        loss=functools.partial(loss, task.network, task.recipe.label_smoothing),
        recipe=task.recipe,
        then=lambda params, stats: {"model": params | {"batch_stats": stats}},
    )


def remember(task: Task, state: Any) -> dict[str, Any]:
    return task.remember(state)


METHOD = Method(stages=lambda task: [train, remember], scores=scores)
