"""ACIL (Zhuang et al., NeurIPS 2022): ridge regression on a random lift of frozen features."""

import dataclasses
import logging

import numpy as np

from cil_jax import (
    Branching,
    Examples,
    Extract,
    Method,
    Stage,
    State,
    Task,
    Updates,
    common,
    heads,
    named,
    require,
)

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Options:
    width: int = 16384
    penalty: float = 0.1


def check(options: Options, network: Branching) -> None:
    require("acil.width", options.width, options.width > 0, "a number above 0")
    require("acil.penalty", options.penalty, options.penalty >= 0, "0 or more")


def draw_lift(task: Task, state: State) -> Updates:
    lift = heads.cosine_rows(task.rng("lift"), task.options.width, task.network.feature_size)
    return {"model": state["model"] | {"lift": lift}}


def solve(task: Task, state: State) -> Extract:
    """Everything is float64, since float32 sums are rounded by more than the published penalty."""
    given = task.options.penalty

    def solved(features: np.ndarray, data: Examples) -> Updates:
        sums = common.lifted_sums(state["model"]["lift"], features, data.labels, task.seen_classes)
        updates = common.solved_ridge(state, sums, given, np.float64)
        if (used := updates["notes"]["ridge"]["lambda"]) > given:
            _log.warning(
                "acil.penalty is %g, which the rounding of this run's sums outweighs. Using %.3g.",
                given,
                used,
            )
        return updates

    return common.extract_features(task, state, task.train, solved)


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
    reads_only_features=True,
)
