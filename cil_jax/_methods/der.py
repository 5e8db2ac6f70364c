"""DER (Yan et al., CVPR 2021), without pruning: a backbone for each task, and one head on all.

The state holds `backbone/<t>` for each task, which never changes once trained, and `head`.
"""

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
    Variables,
    common,
    cross_entropy,
    evened,
    heads,
    require,
)


@dataclasses.dataclass(frozen=True)
class Options:
    temperature: float = 1.0
    balance_epochs: int = 30
    balance_views: int = 10


def check(options: Options, network: Branching) -> None:
    for name in ("temperature", "balance_views"):
        value = getattr(options, name)
        require(f"der.{name}", value, value > 0, "a number above 0")


def _backbones(state: State) -> list[Variables]:
    count = sum(name.startswith("backbone/") for name in state)
    return [state[f"backbone/{task}"] for task in range(count)]


def objective(head: Tree, older: Array, newest: Array, labels: Array, smoothing: float) -> Array:
    """Cross-entropy on all the features, and on the newest with the old classes taken as one."""
    logits = heads.project(jnp.concatenate([older, newest], 1), head["weight"])
    auxiliary = heads.project(newest, head["auxiliary"])
    own_labels = jnp.maximum(labels - logits.shape[1] + auxiliary.shape[1], 0)
    losses = cross_entropy(logits, labels, smoothing)
    return losses + cross_entropy(auxiliary, own_labels, smoothing)


def loss(
    network: Branching, smoothing: float, params: Tree, stats: Tree, frozen: Tree, batch: Batch
) -> tuple[Array, Tree]:
    newest, stats = common.trained_features(network, params, stats, frozen, batch)
    older = common.joined_features(network, frozen["older"], batch.images)
    return objective(params["head"], older, newest, batch.labels, smoothing), stats


def train(task: Task, state: State) -> Fit:
    def keep(backbone: Variables, head: Tree) -> Updates:
        # After the base, the head is `balance`'s to fit.
        return {f"backbone/{task.index}": backbone, "head": None if task.index else head}

    if not task.index:
        return common.fit_linear_network(task, state, task.train, keep)
    older = _backbones(state)
    dim = task.network.feature_size
    rng = task.rng("head")
    head = {
        "weight": heads.cosine_rows(rng, task.seen_classes, len(task.tasks) * dim),
        "auxiliary": heads.cosine_rows(rng, task.seen_classes - task.old_classes + 1, dim),
    }
    return common.fit_network(
        task,
        older[-1],
        head,
        keep,
        frozen={"older": older},
        data=task.train + task.exemplars(state),
        loss=functools.partial(loss, task.network, task.recipe.label_smoothing),
    )


def score_balanced(task: Task, state: State) -> Extract:
    """Stores the features of as many images of each class as an old class has."""
    old = task.exemplars(state)
    counts = np.unique(old.labels, return_counts=True)[1]
    each = int(np.median(counts)) if len(old) else task.quota
    data = (task.train + old).shuffled(task.seed, task.index).first_of_each_class(each)

    def keep(features: np.ndarray, data: Examples) -> Updates:
        return {"balanced": {"features": features, "labels": data.labels.astype(np.int32)}}

    views = task.options.balance_views
    return common.extract_joined(
        task, _backbones(state), data, keep, kind="augmented", views=views, feeds_fit=True
    )


def balance_loss(params: Tree, stats: Tree, temperature: Array, batch: Batch) -> tuple[Array, Tree]:
    logits = heads.project(batch["features"], params["weight"])
    return cross_entropy(logits / temperature, batch.labels), stats


def balance(task: Task, state: State) -> Fit:
    options: Options = task.options
    features = state["balanced"]["features"]
    labels = state["balanced"]["labels"]
    rows = evened(labels)
    temperature = np.float32(options.temperature)

    def keep(params: Tree, _: Tree) -> Updates:
        bias = np.zeros(task.seen_classes, np.float32)
        return {"head": {"weight": params["weight"] / temperature, "bias": bias}, "balanced": None}

    weight = heads.cosine_rows(task.rng("balance"), task.seen_classes, features.shape[-1])
    batch = task.recipe.batch_size
    return Fit(
        data=Table({"features": features[rows]}, {"labels": labels[rows]}),
        params={"weight": weight},
        frozen=temperature,
        loss=balance_loss,
        recipe=Recipe(options.balance_epochs, batch, 0.1, "step", (0.5,), weight_decay=5e-4),
        then=keep,
    )


def herd(task: Task, state: State) -> Extract:
    return common.herd_joined(task, state, _backbones(state))


def stages(task: Task) -> list[Stage]:
    return [train, score_balanced, balance, herd] if task.index else [train, herd]


def features_of(network: Branching, model: Tree, images: Array) -> Array:
    return common.joined_features(network, model["backbones"], images)


def scores(network: Branching, model: Tree, images: Array) -> dict[str, Array]:
    return {"cnn": heads.linear(model["head"], features_of(network, model, images))}


METHOD = Method(
    stages=stages,
    scores=scores,
    features=features_of,
    model=lambda state: {"backbones": _backbones(state), "head": state["head"]},
    options=Options,
    check=check,
    needs_exemplars=True,
)
