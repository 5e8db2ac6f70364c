"""ACIL (Zhuang et al., NeurIPS 2022): ridge regression on a random lift of frozen features."""

import dataclasses
import functools

from jax import Array

from cil_jax import (
    Batch,
    Branching,
    Extract,
    Method,
    Stage,
    State,
    Task,
    Tree,
    Updates,
    common,
    heads,
    named,
    require,
)


@dataclasses.dataclass(frozen=True)
class Options:
    width: int = 16384
    penalty: float = 0.1


def check(options: Options, network: Branching) -> None:
    require("acil.width", options.width, options.width > 0, "a number above 0")


def draw_lift(task: Task, state: State) -> Updates:
    lift = heads.cosine_rows(task.rng("lift"), task.options.width, task.network.feature_size)
    return {"model": state["model"] | {"lift": lift}}


def _sums(network: Branching, classes: int, model: Tree, batch: Batch) -> dict[str, Array]:
    h = common.lifted(network, model, batch.images)
    return common.ridge_sums(h, batch.labels, batch.weights, classes)


def solve(task: Task, state: State) -> Extract:
    def solved(sums: Tree, _: object) -> Updates:
        seen = sums | {"cross": sums["cross"][: task.seen_classes]}
        return common.solved_ridge(state, seen, task.options.penalty)

    return Extract(
        data=task.train,
        forward=functools.partial(_sums, task.network, task.padded_classes),
        frozen={name: state["model"][name] for name in ("backbone", "lift")},
        summed=True,
        then=solved,
    )


def stages(task: Task) -> list[Stage]:
    return [solve] if task.index else [named("train", common.first_backbone), draw_lift, solve]


METHOD = Method(
    stages=stages,
    scores=common.ridge_scores,
    padded=common.padded_heads,
    variants=("ridge",),
    options=Options,
    check=check,
    stale=common.fixed_keys("acil.width"),
)
