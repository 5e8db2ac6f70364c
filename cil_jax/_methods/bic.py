"""BiC (Wu et al., CVPR 2019), the official variant: distillation, then a two-scalar correction."""

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np
from jax import Array

from cil_jax import (
    Batch,
    Branching,
    Examples,
    Extract,
    Fit,
    Method,
    Recipe,
    Stage,
    State,
    Table,
    Task,
    Tree,
    Updates,
    common,
    cross_entropy,
    herd,
    named,
    padded,
    require,
)

HELD_OUT = "held_out"
_SHIFT_PENALTY = 0.05


@dataclasses.dataclass(frozen=True)
class Options:
    held_out_share: float = 0.1
    correction_epochs: int = 200


def check(options: Options, network: Branching) -> None:
    share = options.held_out_share
    require("bic.held_out_share", share, 0 < share < 1, "a number between 0 and 1")


def _held_count(task: Task) -> int:
    """How many of a class's exemplars are held out. The rest are herded."""
    return min(task.quota - 1, max(1, round(task.quota * task.options.held_out_share)))


def _require_two_exemplars(task: Task) -> None:
    memory = task.config.memory
    reason = "since BiC trains on one exemplar of a class and fits its correction on another"
    if memory.total:
        least = 2 * task.planned_classes
        require("memory.total", memory.total, memory.total >= least, f"{least} or more, {reason}")
    else:
        require("memory.per_class", memory.per_class, memory.per_class > 1, f"2 or more, {reason}")


def hold_out(task: Task, state: State) -> Updates:
    if task.index == task.first_readable:  # Before anything is trained.
        _require_two_exemplars(task)
    data = task.train.shuffled(task.seed, HELD_OUT)
    spare = ~np.isin(data.ids, data.first_of_each_class(1).ids)  # Each class keeps one to train on.
    return task.remember(state, data[spare], _held_count(task), HELD_OUT)


def _trainable(task: Task, state: State) -> Examples:
    return task.train[~np.isin(task.train.ids, task.exemplars(state, HELD_OUT).ids)]


def corrected(correction: Tree, logits: Array) -> Array:
    """alpha * z + beta on the newest classes."""
    newest = jnp.arange(logits.shape[1]) >= correction["first"]
    return jnp.where(newest, correction["alpha"] * logits + correction["beta"], logits)


def _identity(task: Task) -> dict[str, np.generic]:
    return {"alpha": np.float32(1), "beta": np.float32(0), "first": np.int32(task.old_classes)}


def scores(network: Branching, model: Tree, images: Array) -> dict[str, Array]:
    logits = common.linear_logits(network, model, images)
    return {"cnn": corrected(model["correction"], logits), "uncorrected": logits}


def _model(state: State) -> Tree:
    return state["model"] | {"correction": state["correction"]}


def loss(
    network: Branching, smoothing: float, params: Tree, stats: Tree, frozen: Tree, batch: Batch
) -> tuple[Array, Tree]:
    logits, stats = common.trained_logits(network, params, stats, frozen, batch)
    if "teacher" not in frozen:
        return cross_entropy(logits, batch.labels, smoothing), stats
    teacher = scores(network, frozen["teacher"], batch.images)["cnn"]
    teacher = common.among_classes(frozen, teacher, "old")
    return common.distilled_cross_entropy(logits, batch.labels, teacher, smoothing), stats


def train(task: Task, state: State) -> Fit:
    decay = task.recipe.weight_decay * task.planned_classes / task.seen_classes
    fit = common.fit_network(
        task,
        *common.grown_linear_model(task, state),
        lambda backbone, head: common.as_model(backbone, head) | {"correction": _identity(task)},
        frozen={"teacher": _model(state)} if task.index else {},
        data=_trainable(task, state) + task.exemplars(state),
        loss=functools.partial(loss, task.network, task.recipe.label_smoothing),
        recipe=dataclasses.replace(task.recipe, weight_decay=decay),
        decay_norms=False,
    )
    return common.padded_fit(task, fit)


def _raw_logits(network: Branching, model: Tree, batch: Batch) -> Array:
    return common.linear_logits(network, model, batch.images)


def _for_correction(task: Task, state: State) -> Examples:
    """The held-out images. If all old or all new classes had none to spare, trained ones serve.

    Fitted on one side alone, the correction would only silence the other.
    """
    held = task.exemplars(state, HELD_OUT)
    is_new = held.labels >= task.old_classes
    if not is_new.any():
        held += task.train[task.train.labels >= task.old_classes].first_of_each_class(1)
    if is_new.all():
        held += task.exemplars(state).first_of_each_class(1)
    return held


def score_held_out(task: Task, state: State) -> Extract | Updates:
    held = _for_correction(task, state)
    if not len(held):
        return {}

    def keep(logits: np.ndarray, data: Examples) -> Updates:
        seen = logits[:, : task.seen_classes]
        return {"held_out_scores": {"logits": seen, "labels": data.labels}}

    return Extract(
        data=held,
        forward=functools.partial(_raw_logits, task.network),
        frozen=common.padded_heads(task, state["model"]),
        then=keep,
    )


def correction_loss(params: Tree, stats: Tree, frozen: Tree, batch: Batch) -> tuple[Array, Tree]:
    logits = common.among_classes(frozen, corrected(params | frozen, batch["logits"]))
    losses = cross_entropy(logits, batch.labels)
    return losses + _SHIFT_PENALTY * params["beta"] ** 2, stats


def correct(task: Task, state: State) -> Fit | Updates:
    if "held_out_scores" not in state:
        return {}
    held = state["held_out_scores"]
    labels = held["labels"].astype(np.int32)
    params = _identity(task)
    frozen = {"first": params.pop("first")}
    logits = padded(held["logits"], len(labels), task.padded_classes)
    planned_rows = len(labels) * task.padded_classes // task.seen_classes
    fit = Fit(
        data=Table({"logits": logits[:, None]}, {"labels": labels}, planned_rows),
        params=params,
        frozen=frozen,
        loss=correction_loss,
        recipe=Recipe(task.options.correction_epochs, 256, 0.1, "step", (0.3, 0.6, 0.8, 0.9)),
        then=lambda params, _: {"correction": params | frozen, "held_out_scores": None},
    )
    return common.padded_fit(task, fit)


def herd_the_rest(task: Task, state: State) -> Extract:
    count = task.quota - _held_count(task)

    def choose(features: np.ndarray, data: Examples) -> Updates:
        return task.remember(state, data[herd(features, data.labels, count, repeats=False)], count)

    return common.extract_features(task, state, _trainable(task, state), choose)


def stages(task: Task) -> list[Stage]:
    correcting: list[Stage] = [score_held_out, correct] if task.index else []
    return [hold_out, train, *correcting, named("herd", herd_the_rest)]


METHOD = Method(
    stages=stages,
    scores=scores,
    padded=common.padded_heads,
    model=_model,
    options=Options,
    check=check,
    needs_exemplars=True,
    shelves=("exemplars", HELD_OUT),
)
