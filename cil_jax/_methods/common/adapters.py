"""Parallel adapters (Chen et al., NeurIPS 2022) beside the MLPs of a frozen transformer.

A set of adapters is {"down": [depth, width, bottleneck], "up": [depth, bottleneck, width]}, with
"down_bias" and "up_bias". Several sets are stacked along a new first axis.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cil_jax import Adaptation, Batch, Branching, Fit, Task, Tree, Updates, Variables, heads
from cil_jax._methods.common.task_heads import local_cross_entropy, task_classes

_SCALE = 0.1
_DROPOUT = 0.1


def first_adapters(network: Branching, rng: np.random.Generator, bottleneck: int) -> Tree:
    """A set that changes nothing yet, since its "up" is zero."""
    transformer = network.as_transformer()
    depth, width = transformer.depth, transformer.width
    return {
        "down": (rng.uniform(-1, 1, (depth, width, bottleneck)) / width**0.5).astype(np.float32),
        "down_bias": np.zeros((depth, bottleneck), np.float32),
        "up": np.zeros((depth, bottleneck, width), np.float32),
        "up_bias": np.zeros((depth, width), np.float32),
    }


def adapter_features(
    network: Branching,
    backbone: Variables,
    adapters: Tree,
    images: Array,
    batch: Batch | None = None,
) -> Array:
    """Features [batch, feature_size], when each block adds 0.1 up(relu(down(x))) to its output.

    Given a loss's `batch`, a tenth of the bottleneck is dropped out. An image's draw follows from
    its row, so it is the same on any number of devices.
    """

    def adapter(block: int, x: Array, key: Array | None) -> Array:
        hidden = jax.nn.relu(x @ adapters["down"][block] + adapters["down_bias"][block])
        if batch is not None and key is not None:

            def kept(row: Array) -> Array:
                its_key = jax.random.fold_in(key, row)
                return jax.random.bernoulli(its_key, 1 - _DROPOUT, hidden.shape[1:])

            hidden = jnp.where(jax.vmap(kept)(batch.rows), hidden / (1 - _DROPOUT), 0)
        return _SCALE * (hidden @ adapters["up"][block] + adapters["up_bias"][block])

    transformer = network.as_transformer()
    blocks = {
        block: Adaptation(beside_mlp=functools.partial(adapter, block))
        for block in range(transformer.depth)
    }
    key = None if batch is None else batch.key
    return transformer.adapted(backbone, images, blocks, key).features


def features_of_each(network: Branching, backbone: Variables, sets: Tree, images: Array) -> Array:
    """`adapter_features` under each of some stacked sets in turn, [batch, sets, feature_size]."""
    each = functools.partial(adapter_features, network, backbone, images=images)
    return lax.map(each, sets).swapaxes(0, 1)


def model_features(network: Branching, model: Tree, images: Array) -> Array:
    """The features of a model's "backbone", under its set of "adapters" if it has one."""
    if "adapters" in model:
        return adapter_features(network, model["backbone"], model["adapters"], images)
    return network.features(model["backbone"], images)[0]


def adapter_loss(
    network: Branching, smoothing: float, params: Tree, stats: Tree, frozen: Tree, batch: Batch
) -> tuple[Array, Tree]:
    features = adapter_features(
        network, frozen["backbone"], params["adapters"], batch.images, batch
    )
    logits = params["scale"] * heads.project(heads.unit(features), heads.unit(params["weight"]))
    return local_cross_entropy(logits, frozen["classes"], batch.labels, smoothing), stats


def fit_adapters(
    task: Task, backbone: Variables, adapters: Tree, then: Callable[[Tree], Updates]
) -> Fit | Updates:
    """A Fit of a set of `adapters` on the task's images. `then(adapters)` returns the updates.

    Its cosine head is for the task's classes alone, learns its scale from 1, and is thrown away.
    A lone class has nothing to be told from, so it leaves the adapters as they are.
    """
    classes = task_classes(task)
    if len(classes) < 2:
        return then(adapters)
    rows = heads.cosine_rows(task.rng("head"), len(classes), task.network.feature_size)
    return Fit(
        data=task.train,
        params={"adapters": adapters, "weight": rows, "scale": np.float32(1)},
        frozen={"backbone": backbone, "classes": classes},
        loss=functools.partial(adapter_loss, task.network, task.recipe.label_smoothing),
        recipe=task.recipe,
        views=task.repeated_views(len(task.train)),
        then=lambda params, _: then(params["adapters"]),
    )
