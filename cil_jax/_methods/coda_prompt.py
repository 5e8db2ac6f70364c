"""CODA-Prompt (Smith et al., CVPR 2023): an image's prefixes are a weighted sum of components.

Components are {"prompts": [n, blocks, length, width]}, with "keys" and "masks" of
[n, blocks, feature_size]. Each task adds some, and the earlier ones stay in use, frozen.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cil_jax import (
    Adaptation,
    Batch,
    Branching,
    Fit,
    Method,
    Stage,
    State,
    Task,
    Tree,
    Variables,
    common,
    heads,
    padded,
    require,
)


@dataclasses.dataclass(frozen=True)
class Options:
    components: int = 10
    blocks: int = 5
    length: int = 8


def check(options: Options, network: Branching) -> None:
    transformer = network.as_transformer()
    for name, most in (("components", transformer.width), ("blocks", transformer.depth)):
        value = getattr(options, name)
        require(f"coda_prompt.{name}", value, 0 < value <= most, f"1 to {most}")
    length = options.length
    require("coda_prompt.length", length, length > 0 and length % 2 == 0, "an even number above 0")


def orthonormal(earlier: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """`count` more rows like `earlier` [n, blocks, ...], orthogonal in each block to all before.

    Once those fill the space, the new rows are orthogonal to as many of the latest as leave room.
    """
    blocks, size = earlier.shape[1], int(np.prod(earlier.shape[2:]))
    kept = earlier[max(0, len(earlier) + count - size) :].reshape(-1, blocks, size)
    rows = np.concatenate([kept, rng.standard_normal((count, blocks, size))])
    basis, triangle = np.linalg.qr(rows.transpose(1, 2, 0))
    basis *= np.where(np.diagonal(triangle, 0, 1, 2) < 0, -1, 1)[:, None]  # As Gram-Schmidt's.
    return basis.transpose(2, 0, 1)[-count:].reshape(count, *earlier.shape[1:]).astype(np.float32)


def prompted(
    network: Branching, backbone: Variables, components: Tree, images: Array, query: Array
) -> Array:
    """A component's weight is cos(query * mask, key). One of zeros has no effect."""
    count, depth, length, width = components["prompts"].shape
    blocks = {}
    for block in range(depth):
        prompts, keys, masks = (components[n][:, block] for n in ("prompts", "keys", "masks"))
        lengths = jnp.sqrt(jnp.maximum(heads.project(query * query, masks * masks), 1e-24))
        weights = heads.project(query, masks * heads.unit(keys)) / lengths
        rows = heads.project(weights, prompts.reshape(count, -1).T).reshape(-1, length, width)
        blocks[block] = Adaptation(prefix=(rows[:, : length // 2], rows[:, length // 2 :]))
    return network.as_transformer().adapted(backbone, images, blocks).features


def forward(
    network: Branching, options: Options, new: Tree, frozen: Tree, batch: Batch
) -> tuple[Array, float]:
    components = jax.tree.map(lambda *both: jnp.concatenate(both), frozen["earlier"], new)
    query = common.query_of(network, frozen, batch)
    return prompted(network, frozen["backbone"], components, batch.images, query), 0.0


def _with_room(task: Task, components: Tree, tasks: int) -> Tree:
    return jax.tree.map(lambda rows: padded(rows, tasks * task.options.components), components)


def train(task: Task, state: State) -> Fit:
    options: Options = task.options
    width, dim = task.network.as_transformer().width, task.network.feature_size
    shapes = {"prompts": (options.length, width), "keys": (dim,), "masks": (dim,)}
    none = {name: np.zeros((0, options.blocks, *shapes[name]), np.float32) for name in shapes}
    earlier = state.get("components", none)
    fit = common.fit_with_task_head(
        task,
        state,
        {name: orthonormal(earlier[name], options.components, task.rng(name)) for name in shapes},
        forward,
        lambda new: {"components": common.appended(earlier, new)},
        {"earlier": _with_room(task, earlier, len(task.padded_tasks) - 1)},
    )
    return common.with_stored_queries(state, fit)


def stages(task: Task) -> list[Stage]:
    return [*common.backbone_stages(task), common.store_queries, train]


def scores(network: Branching, model: Tree, images: Array) -> dict[str, Array]:
    query, _ = network.features(model["backbone"], images)
    features = prompted(network, model["backbone"], model["components"], images, query)
    return {"cnn": heads.linear(model["head"], features)}


def _padded(task: Task, model: Tree) -> Tree:
    components = _with_room(task, model["components"], len(task.padded_tasks))
    return common.padded_heads(task, model) | {"components": components}


METHOD = Method(
    stages=stages,
    scores=scores,
    model=common.backbone_with("components", "head"),
    padded=_padded,
    options=Options,
    check=check,
    trains_backbone=False,
    stale=common.fixed_keys("coda_prompt."),
)
