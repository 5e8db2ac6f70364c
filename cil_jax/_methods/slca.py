"""SLCA (Zhang et al., ICCV 2023): slow learning, then a head aligned on sampled features.

The next task goes on from `model`. The head in `aligned` serves only to predict.
"""

import dataclasses
import functools
import itertools

import jax.numpy as jnp
import numpy as np
import optax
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
    heads,
    require,
)

_MOMENTS = "statistics/moments"
_INITIAL_SPREAD = 0.02
_LEAST_VARIANCE = 1e-4
_DRAWS = 256  # For each class in an epoch, and in a batch.
_TEMPERATURE = 0.1


@dataclasses.dataclass(frozen=True)
class Options:
    backbone_share: float = 0.01
    alignment_epochs: int = 5


def check(options: Options, network: Branching) -> None:
    share = options.backbone_share
    require("slca.backbone_share", share, share <= 1, "a share from 0 to 1")


def slow_loss(
    network: Branching, smoothing: float, params: Tree, stats: Tree, frozen: Tree, batch: Batch
) -> tuple[Array, Tree]:
    """BatchNorm keeps its statistics, which would otherwise drift at full speed."""
    tuned = Variables(params=params["backbone"], batch_stats=stats)
    shared, _ = network.taps(frozen["trunk"], batch.images)
    features = common.joined_features(network, [tuned], shared[-1])
    old = frozen["old_head"]
    head = {name: jnp.concatenate([old[name], params["head"][name]]) for name in old}
    logits = heads.linear(head, features)
    return common.cross_entropy_among_new(logits, batch.labels, len(old["bias"]), smoothing), stats


def train(task: Task, state: State) -> Fit:
    if not task.index and not task.config.model.pretrained:
        return common.fit_linear_network(task, state, task.train)
    count = task.seen_classes - task.old_classes
    rows = task.rng("head").standard_normal((count, task.network.feature_size), np.float32)
    new = {"weight": _INITIAL_SPREAD * rows, "bias": np.zeros(count, np.float32)}
    old = state["model"]["head"] if task.index else {name: new[name][:0] for name in new}

    def with_old_head(backbone: Variables, head: Tree) -> Updates:
        return common.as_model(backbone, {k: np.concatenate([old[k], head[k]]) for k in old})

    return common.fit_network(
        task,
        state["model"]["backbone"] if task.index else task.initial_variables(),
        new,
        with_old_head,
        frozen={"old_head": old},
        data=task.train,
        loss=functools.partial(slow_loss, task.network, task.recipe.label_smoothing),
        rate_factors={"backbone": task.options.backbone_share},
    )


def measure(task: Task, state: State) -> Extract:
    def pool(features: np.ndarray, data: Examples) -> Updates:
        kept = state.get(_MOMENTS, {})
        return {_MOMENTS: common.pooled_moments(kept, features, data.labels, task.seen_classes)}

    return common.extract_joined(task, [state["model"]["backbone"]], task.train, pool)


def sampled(task: Task, moments: Tree) -> Table:
    """A view for each epoch. A class's mean is shrunk by up to a tenth, the older it is."""
    means = moments["means"]
    latest = np.zeros(len(means))
    for number, labels in enumerate(task.tasks, 1):
        latest[labels] = number
    centres = means * (0.9 + 0.1 * latest / len(task.tasks))[:, None]
    shape = len(means), _DRAWS * task.options.alignment_epochs, means.shape[1]
    samples = task.rng("alignment").standard_normal(shape, np.float32)
    for label, covariance in enumerate(moments["covariances"]):
        values, vectors = np.linalg.eigh(covariance.astype(np.float64))
        # The symmetric root, since a singular covariance leaves its eigenvectors to rounding.
        root = vectors * np.sqrt(values.clip(0) + _LEAST_VARIANCE) @ vectors.T
        samples[label] = samples[label] @ root + centres[label]
    labels = np.repeat(np.arange(len(means), dtype=np.int32), _DRAWS)
    return Table({"features": samples.reshape(len(labels), -1, shape[2])}, {"labels": labels})


def normalised_cross_entropy(logits: Array, labels: Array, edges: tuple[int, ...]) -> Array:
    """Of logits / (0.1 r), where r is the mean length of their blocks between `edges`."""
    blocks = (logits[:, start:end] for start, end in itertools.pairwise(edges))
    lengths = jnp.stack([optax.safe_norm(block, 0.0, axis=1) for block in blocks], 1)
    return cross_entropy(logits / (_TEMPERATURE * (lengths.mean(1, keepdims=True) + 1e-7)), labels)


def alignment_loss(
    edges: tuple[int, ...], params: Tree, stats: Tree, frozen: Tree, batch: Batch
) -> tuple[Array, Tree]:
    logits = heads.linear(params, batch["features"])
    return normalised_cross_entropy(logits, batch.labels, edges), stats


def align(task: Task, state: State) -> Fit:
    ends = itertools.accumulate((int(labels.max()) + 1 for labels in task.tasks), max)
    return Fit(
        data=sampled(task, state[_MOMENTS]),
        params=state["model"]["head"],
        loss=functools.partial(alignment_loss, tuple(sorted({0, *ends}))),
        recipe=Recipe(task.options.alignment_epochs, _DRAWS, 0.01, "cosine", weight_decay=5e-4),
        then=lambda head, _: {"aligned": head},
    )


def stages(task: Task) -> list[Stage]:
    return [train, measure, align] if task.index else [train, measure]


def _model(state: State) -> Tree:
    return state["model"] | {"aligned": state.get("aligned", state["model"]["head"])}


def scores(network: Branching, model: Tree, images: Array) -> dict[str, Array]:
    features = common.joined_features(network, [model["backbone"]], images)
    return {
        "cnn": heads.linear(model["aligned"], features),
        "unaligned": heads.linear(model["head"], features),
    }


METHOD = Method(stages=stages, scores=scores, model=_model, options=Options, check=check)
