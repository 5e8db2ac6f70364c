"""BiC (Wu et al., CVPR 2019), the official variant: distillation, then a two-scalar correction."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from cil_jax._backbones.resnet import Network
from cil_jax._data import examples, memory
from cil_jax._data.examples import Examples
from cil_jax._data.feeds import Batch, Table
from cil_jax._engine.stages import Extract, Fit, Method, Stage, State, Task, Updates
from cil_jax._math import herding
from cil_jax._math.losses import cross_entropy, softened_distillation
from cil_jax._math.recipes import Recipe
from cil_jax._methods import common

HELD_OUT = "held_out"
_SHIFT_PENALTY = 0.05


def _quotas(task: Task) -> tuple[int, int]:
    """How many of a class's exemplars are herded, and how many held out."""
    quota = memory.quota(task.config, task.seen_classes)
    held = min(quota - 1, max(1, round(quota * task.config.bic.held_out_share)))
    return quota - held, held


def hold_out(task: Task, state: State) -> Updates:
    data = memory.shuffled(task.train, task.config.seed, HELD_OUT)
    spare = examples.rank_in_class(data.labels) > 0  # Every class keeps an image to train on.
    return memory.remember(state, task.index, data[spare], _quotas(task)[1], task.config, HELD_OUT)


def _trainable(task: Task, state: State) -> Examples:
    held = examples.ids_of(memory.recall(state, task.index, HELD_OUT))
    return task.train[~np.isin(examples.ids_of(task.train), held)]


def corrected(correction: Any, logits: Array) -> Array:
    """alpha * z + beta on the newest classes."""
    newest = jnp.arange(logits.shape[1]) >= correction["first"]
    return jnp.where(newest, correction["alpha"] * logits + correction["beta"], logits)


def _identity(task: Task) -> dict[str, Any]:
    return {"alpha": np.float32(1), "beta": np.float32(0), "first": np.int32(task.old_classes)}


def _raw_logits(network: Network, model: Any, batch: Batch) -> Array:
    return common.linear_logits(model["head"], common.last_tap(network, model, batch["images"]))


def scores(network: Network, model: Any, images: Array) -> dict[str, Array]:
    logits = _raw_logits(network, model, {"images": images})
    return {"cnn": corrected(model["correction"], logits), "uncorrected": logits}


def _model(state: State) -> Any:
    return state["model"] | {"correction": state["correction"]}


def loss(network: Network, params: Any, stats: Any, frozen: Any, batch: Batch) -> Any:
    taps, stats = common.trained_taps(network, params, stats, frozen, batch)
    logits = common.linear_logits(params["head"], taps[-1])
    losses = cross_entropy(logits, batch["labels"])
    if "teacher" not in frozen:
        return losses, stats
    old = scores(network, frozen["teacher"], batch["images"])["cnn"]
    distilled = softened_distillation(logits[:, : old.shape[1]], old)
    # O / N, but short of 1, or an addition of known classes alone would ignore its labels.
    share = old.shape[1] / max(logits.shape[1], old.shape[1] + 1)
    return (1 - share) * losses + share * distilled, stats


def train(task: Task, state: State) -> Fit:
    decay = task.recipe.weight_decay * task._planned_classes / task.seen_classes
    return common.fit_network(
        task,
        *common.grown_linear_model(task, state),
        lambda *model: common.as_model(*model) | {"correction": _identity(task)},
        frozen={"teacher": _model(state)} if task.index else {},
        data=_trainable(task, state) + task.exemplars(state),
        loss=functools.partial(loss, task.network),
        recipe=dataclasses.replace(task.recipe, weight_decay=decay),
        decay_norms=False,
    )


def score_held_out(task: Task, state: State) -> Extract | Updates:
    held = memory.recall(state, task.index, HELD_OUT)
    if not len(held):
        return {}
    return Extract(
        data=held,
        forward=functools.partial(_raw_logits, task.network),
        frozen=state["model"],
        then=lambda logits, data: {"held_out_scores": {"logits": logits, "labels": data.labels}},
    )


def correction_loss(params: Any, stats: Any, frozen: Any, batch: Batch) -> Any:
    losses = cross_entropy(corrected(params | frozen, batch["logits"]), batch["labels"])
    return losses + _SHIFT_PENALTY * params["beta"] ** 2, stats


def correct(task: Task, state: State) -> Fit | Updates:
    if "held_out_scores" not in state:
        return {}
    held, params = state["held_out_scores"], _identity(task)
    frozen = {"first": params.pop("first")}
    return Fit(
        data=Table(
            {"logits": held["logits"][:, None]}, {"labels": held["labels"].astype(np.int32)}
        ),
        params=params,
        frozen=frozen,
        loss=correction_loss,
        recipe=Recipe(task.config.bic.correction_epochs, 256, 0.1, "step", (0.3, 0.6, 0.8, 0.9)),
        then=lambda params, _: {"correction": params | frozen, "held_out_scores": None},
    )


def herd(task: Task, state: State) -> Extract:
    def choose(features: np.ndarray, data: Examples) -> Updates:
        count = _quotas(task)[0]
        ranked = data[herding.herd(features, data.labels, count, repeats=False)]
        return memory.remember(state, task.index, ranked, count, task.config)

    return common.extract_features(task, state, _trainable(task, state), choose)


def stages(task: Task) -> list[Stage]:
    return (
        [hold_out, train, score_held_out, correct, herd] if task.index else [hold_out, train, herd]
    )


METHOD = Method(stages=stages, scores=scores, model=_model)
