"""The nearest class mean on a frozen backbone, known as SimpleCIL (Zhou et al., IJCV 2024)."""

import numpy as np
from jax import Array

from cil_jax import (
    Branching,
    Examples,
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
)

_MEANS = "statistics/means"


def measure(task: Task, state: State) -> Extract:
    def pool(features: np.ndarray, data: Examples) -> Updates:
        kept = state.get(_MEANS, {})
        return {
            _MEANS: common.pooled_moments(kept, features, data.labels, task.seen_classes, False)
        }

    return common.extract_features(task, state, task.train, pool)


def _model(state: State) -> Tree:
    return {"backbone": state["model"]["backbone"], "means": state[_MEANS]["means"]}


def scores(network: Branching, model: Tree, images: Array) -> dict[str, Array]:
    features, _ = network.features(model["backbone"], images)
    return {"nme": heads.cosine(model["means"], features)}


def stages(task: Task) -> list[Stage]:
    return [measure] if task.index else [named("train", common.first_backbone), measure]


METHOD = Method(
    stages=stages,
    scores=scores,
    padded=common.padded_heads,
    variants=("nme",),
    model=_model,
    reads_only_features=True,
)
