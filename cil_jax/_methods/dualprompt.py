"""DualPrompt (Wang et al., ECCV 2022): shared prefixes in the first blocks, and then a task's own.

Prefixes are [blocks, 2, length, width], for the keys and the values. The entry `shared` has the
first blocks', and `experts` has "prefixes" and "keys" with a first axis of tasks.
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
    Updates,
    Variables,
    common,
    heads,
    require,
)


@dataclasses.dataclass(frozen=True)
class Options:
    shared_blocks: int = 2
    task_blocks: int = 3
    shared_length: int = 5
    task_length: int = 5
    key_weight: float = 0.1


def check(options: Options, network: Branching) -> None:
    for name in ("shared_blocks", "task_blocks", "shared_length", "task_length"):
        value = getattr(options, name)
        require(f"dualprompt.{name}", value, value > 0, "a number above 0")
    blocks, depth = options.shared_blocks + options.task_blocks, network.as_transformer().depth
    wanted = f"at most this transformer's {depth} blocks"
    require("dualprompt.shared_blocks + task_blocks", blocks, blocks <= depth, wanted)


def prompted(
    network: Branching, backbone: Variables, shared: Array, own: Array, images: Array
) -> Array:
    """`own` is one task's prefixes, or with an axis of images before the length, each image's."""
    prefixes = [each[block] for each in (shared, own) for block in range(len(each))]
    blocks = {block: Adaptation(prefix=(p[0], p[1])) for block, p in enumerate(prefixes)}
    return network.as_transformer().adapted(backbone, images, blocks).features


def forward(
    network: Branching, options: Options, trained: Tree, frozen: Tree, batch: Batch
) -> tuple[Array, Array]:
    query = common.query_of(network, frozen, batch)
    closeness = jnp.sum(heads.unit(query) * heads.unit(trained["keys"]), 1)
    shared, own = trained["shared"], trained["prefixes"]
    features = prompted(network, frozen["backbone"], shared, own, batch.images)
    return features, -options.key_weight * closeness


def train(task: Task, state: State) -> Fit:
    options: Options = task.options
    rng, width = task.rng("prompts"), task.network.as_transformer().width

    def drawn(*shape: int) -> np.ndarray:
        return rng.uniform(-1, 1, shape).astype(np.float32)

    start = {"keys": drawn(task.network.feature_size)}
    if task.index:
        start |= {"shared": state["shared"], "prefixes": state["experts"]["prefixes"][-1]}
    else:
        start["shared"] = drawn(options.shared_blocks, 2, options.shared_length, width)
        start["prefixes"] = drawn(options.task_blocks, 2, options.task_length, width)

    def with_expert(trained: Tree) -> Updates:
        expert = {name: trained[name][None] for name in ("prefixes", "keys")}
        experts = common.appended(state.get("experts"), expert)
        return {"shared": trained["shared"], "experts": experts}

    fit = common.fit_with_task_head(task, state, start, forward, with_expert)
    return common.with_stored_queries(state, fit)


def stages(task: Task) -> list[Stage]:
    return [*common.backbone_stages(task), common.store_queries, train]


def scores(network: Branching, model: Tree, images: Array) -> dict[str, Array]:
    backbone, experts = model["backbone"], model["experts"]
    query, _ = network.features(backbone, images)
    nearest = heads.project(query, heads.unit(experts["keys"])).argmax(1)
    own = jnp.take(experts["prefixes"], nearest, axis=0).transpose(1, 2, 0, 3, 4)
    features = prompted(network, backbone, model["shared"], own, images)
    return {"cnn": heads.linear(model["head"], features)}


def _padded(task: Task, model: Tree) -> Tree:
    """The last expert is repeated, which changes no image's prefixes."""
    rows = np.minimum(np.arange(len(task.padded_tasks)), task.index)
    experts = jax.tree.map(lambda array: array[rows], model["experts"])
    return common.padded_heads(task, model) | {"experts": experts}


METHOD = Method(
    stages=stages,
    scores=scores,
    model=common.backbone_with("shared", "experts", "head"),
    padded=_padded,
    options=Options,
    check=check,
    trains_backbone=False,
    stale=common.fixed_keys("dualprompt.shared_", "dualprompt.task_"),
)
