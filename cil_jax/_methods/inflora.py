"""InfLoRA (Liang and Li, CVPR 2024): low-rank updates along inputs that old tasks hardly use.

Each task's updates of the keys and values are folded into the backbone. For each block, the run
keeps the projector [width, width] onto the inputs that are protected.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from cil_jax import (
    Adaptation,
    Batch,
    Branching,
    Extract,
    Fit,
    Method,
    Stage,
    State,
    Task,
    Tree,
    Updates,
    common,
    heads,
    require,
)

_PROTECTED = "statistics/protected"
_UPDATED = ("key", "value")


@dataclasses.dataclass(frozen=True)
class Options:
    rank: int = 10
    first_share: float = 0.95
    tasks: int = 10


def check(options: Options, network: Branching) -> None:
    width, share = network.as_transformer().width, options.first_share
    require("inflora.rank", options.rank, 0 < options.rank < width, f"1 to {width - 1}")
    require("inflora.first_share", share, 0 < share < 1, "a share between 0 and 1")
    require("inflora.tasks", options.tasks, options.tasks > 0, "a number above 0")


def second_moments(network: Branching, backbone: Tree, batch: Batch) -> Array:
    """Each block's sum of x x' over the tokens that it attends to, [depth, width, width]."""
    inputs = network.as_transformer().adapted(backbone, batch.images, {}).attention_inputs
    weights = batch.weights[:, None, None]
    return jnp.stack([jnp.einsum("bti,btj->ij", weights * x, x) for x in inputs])


def _measure(
    task: Task, state: State, then: Callable[[np.ndarray, np.ndarray], Updates]
) -> Extract:
    """`then` gets the second moments and the projectors."""
    return Extract(
        data=task.train,
        forward=functools.partial(second_moments, task.network),
        frozen=state["model"]["backbone"],
        kind="augmented",
        summed=True,
        then=lambda moments, _: then(moments, state.get(_PROTECTED, np.zeros_like(moments))),
    )


def free_directions(moment: np.ndarray, projector: np.ndarray, rank: int) -> np.ndarray:
    """[width, rank]: the leading directions of what is not protected, divided by the root of 3."""
    vectors = np.linalg.svd(moment - projector @ moment)[0][:, :rank]
    # A singular vector's sign is left to rounding, and would change with the number of devices.
    return vectors * np.sign(vectors[np.abs(vectors).argmax(0), np.arange(rank)]) / 3**0.5


def extended(moment: np.ndarray, projector: np.ndarray, share: float, rank: int) -> np.ndarray:
    """A projector that holds `share` of the squared singular values, but leaves `rank` free.

    As in the authors' program, the first one stops a vector short.
    """
    vectors, values, _ = np.linalg.svd(moment - projector @ moment)
    missing = np.cumsum(values[::-1] ** 2)[::-1] / np.sum(moment**2)  # With 0, 1... more vectors.
    count = np.sum(missing > 1 - share)
    held = round(np.trace(projector))
    count = min(count if held else max(count - 1, 1), len(moment) - rank - held)
    added = vectors[:, : max(count, 0)]
    return projector + added @ added.T


def choose_directions(task: Task, state: State) -> Extract:
    def chosen(moments: np.ndarray, projectors: np.ndarray) -> Updates:
        each = [free_directions(*pair, task.options.rank) for pair in zip(moments, projectors)]
        return {"directions": np.array(each, np.float32)}

    return _measure(task, state, chosen)


def _blocks(directions: Array, ups: Tree) -> dict[int, Adaptation]:
    return {
        block: Adaptation(low_rank={name: (directions[block], ups[name][block]) for name in ups})
        for block in range(len(directions))
    }


def forward(
    network: Branching, options: Options, ups: Tree, frozen: Tree, batch: Batch
) -> tuple[Array, float]:
    blocks = _blocks(frozen["directions"], ups)
    return network.as_transformer().adapted(frozen["backbone"], batch.images, blocks).features, 0.0


def train(task: Task, state: State) -> Fit:
    directions, backbone = state["directions"], state["model"]["backbone"]

    def folded(ups: Tree) -> Updates:
        whole = task.network.as_transformer().folded(backbone, _blocks(directions, ups))
        return common.as_model(whole, {}) | {"directions": None}

    ups = {name: np.zeros_like(directions.swapaxes(1, 2), order="C") for name in _UPDATED}
    return common.fit_with_task_head(task, state, ups, forward, folded, {"directions": directions})


def protect(task: Task, state: State) -> Extract:
    options: Options = task.options
    done = min(task.index, options.tasks - 1) / options.tasks
    share = options.first_share + (1 - options.first_share) * done

    def grown(moments: np.ndarray, projectors: np.ndarray) -> Updates:
        each = [extended(*pair, share, options.rank) for pair in zip(moments, projectors)]
        return {_PROTECTED: np.array(each, np.float32)}

    return _measure(task, state, grown)


def stages(task: Task) -> list[Stage]:
    return [*common.backbone_stages(task), choose_directions, train, protect]


def scores(network: Branching, model: Tree, images: Array) -> dict[str, Array]:
    return {"cnn": heads.linear(model["head"], network.features(model["backbone"], images)[0])}


METHOD = Method(
    stages=stages,
    scores=scores,
    model=common.backbone_with("head"),
    padded=common.padded_heads,
    options=Options,
    check=check,
    trains_backbone=False,
)
