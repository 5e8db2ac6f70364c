"""L2P (Wang et al., CVPR 2022): each image takes the prompts whose keys are nearest its query.

The pool is {"prompts": [pool, length, width], "keys": [pool, feature_size]}.
"""

import dataclasses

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
    common,
    heads,
    require,
)


@dataclasses.dataclass(frozen=True)
class Options:
    pool: int = 10
    length: int = 5
    chosen: int = 5
    key_weight: float = 0.1


def check(options: Options, network: Branching) -> None:
    network.as_transformer()
    require("l2p.length", options.length, options.length > 0, "a number above 0")
    wanted = f"1 to l2p.pool, which is {options.pool}"
    require("l2p.chosen", options.chosen, 0 < options.chosen <= options.pool, wanted)


def prompted(
    network: Branching, model: Tree, pool: Tree, images: Array, query: Array
) -> tuple[Array, Array]:
    """The mean output of the chosen prompts, and the sum of their keys' cosines with the query.

    The model's "ranks" are 0, 1... for as many prompts as an image takes.
    """
    cosines = heads.project(heads.unit(query), heads.unit(pool["keys"]))
    own, others = cosines[:, :, None], cosines[:, None, :]
    is_earlier = np.tri(len(pool["keys"]), k=-1, dtype=bool)
    ranks = ((others > own) | ((others == own) & is_earlier)).astype(jnp.int32).sum(2)
    # A product with [batch, chosen, pool], since a gather's gradient is a scatter.
    choices = (ranks[:, None] == model["ranks"][:, None]).astype(cosines.dtype)
    size, length, width = pool["prompts"].shape
    tokens = heads.project(choices, pool["prompts"].reshape(size, -1).T)
    blocks = {0: Adaptation(tokens=tokens.reshape(-1, len(model["ranks"]) * length, width))}
    outputs = network.as_transformer().adapted(model["backbone"], images, blocks).tokens
    return outputs.mean(1), (choices.sum(1) * cosines).sum(1)


def forward(
    network: Branching, options: Options, pool: Tree, frozen: Tree, batch: Batch
) -> tuple[Array, Array]:
    query = common.query_of(network, frozen, batch)
    features, closeness = prompted(network, frozen, pool, batch.images, query)
    return features, -options.key_weight * closeness


def train(task: Task, state: State) -> Fit:
    options: Options = task.options
    rng, width = task.rng("pool"), task.network.as_transformer().width
    pool = state.get("pool") or {
        "prompts": rng.uniform(-1, 1, (options.pool, options.length, width)).astype(np.float32),
        "keys": rng.uniform(-1, 1, (options.pool, task.network.feature_size)).astype(np.float32),
    }
    ranks = {"ranks": np.arange(options.chosen, dtype=np.int32)}
    fit = common.fit_with_task_head(
        task, state, pool, forward, lambda pool: {"pool": pool} | ranks, ranks, dim=width
    )
    return common.with_stored_queries(state, fit)


def stages(task: Task) -> list[Stage]:
    return [*common.backbone_stages(task), common.store_queries, train]


def scores(network: Branching, model: Tree, images: Array) -> dict[str, Array]:
    query, _ = network.features(model["backbone"], images)
    features, _ = prompted(network, model, model["pool"], images, query)
    return {"cnn": heads.linear(model["head"], features)}


METHOD = Method(
    stages=stages,
    scores=scores,
    model=common.backbone_with("pool", "ranks", "head"),
    padded=common.padded_heads,
    options=Options,
    check=check,
    trains_backbone=False,
    stale=common.fixed_keys("l2p.pool", "l2p.length", "l2p.chosen"),
)
