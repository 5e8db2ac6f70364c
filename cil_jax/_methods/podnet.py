"""PODNet (Douillard et al., ECCV 2020), as its authors' program computes it."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cil_jax import (
    NEVER,
    Batch,
    Branching,
    Examples,
    Extract,
    Fit,
    InputError,
    Method,
    Stage,
    State,
    Task,
    Tree,
    Updates,
    Variables,
    common,
    heads,
    largest,
    named,
    require,
)

_CLIP = 5.0
_TAPS = slice(-4, None)  # The outputs of the last four parts.


@dataclasses.dataclass(frozen=True)
class Options:
    proxies: int = 10
    spatial_weight: float = 8.0
    flat_weight: float = 10.0
    finetune_epochs: int = 20
    finetune_rate: float = 0.01


def check(options: Options, network: Branching) -> None:
    require("podnet.proxies", options.proxies, options.proxies > 0, "a number above 0")
    if not network.has_feature_maps:
        raise InputError(
            "podnet distils the rows and columns of convolutional feature maps, which this "
            "backbone doesn't have. Use a ResNet, or another method."
        )


def local_similarity(proxies: Array, features: Array) -> Array:
    """sum_k softmax_k(d) d_k, where d_k = -2 (1 - cos(f, proxy_k)), of [classes, k, dim]."""
    rows = heads.unit(proxies).reshape(-1, proxies.shape[2])
    cosines = heads.project(heads.unit(features), rows)
    d = 2 * (cosines.reshape(-1, *proxies.shape[:2]) - 1)
    return jnp.sum(jax.nn.softmax(d, -1) * d, -1)


def nca(
    similarities: Array,
    eta: Array,
    labels: Array,
    smoothing: float = 0.0,
    seen: Array | int | None = None,
) -> Array:
    """With v = eta * s - max(eta * s) for s [batch, classes]: -v_y + log(1 + sum_{c != y} exp v_c).

    Smoothing mixes in that loss's mean over every y. Classes from `seen` on are padding.
    """
    real = jnp.arange(similarities.shape[1]) < (similarities.shape[1] if seen is None else seen)
    v = jnp.where(real, eta * similarities, NEVER)
    v = v - largest(v)[:, None]
    true = jax.nn.one_hot(labels, v.shape[1], dtype=bool)
    plain = jax.nn.logsumexp(jnp.where(true, 0, v), 1) - jnp.where(true, v, 0).sum(1)
    if not smoothing:
        return plain
    others = jnp.exp(v).sum(1, keepdims=True) - jnp.exp(v)
    return (1 - smoothing) * plain + smoothing * jnp.mean(jnp.log1p(others) - v, 1, where=real)


def _safe_norm(x: Array) -> Array:
    """The Euclidean norm of the last axis, with gradient 0 instead of NaN at zero."""
    squares = jnp.sum(x * x, -1)
    return jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))


def spatial_distillation(student: Sequence[Array], teacher: Sequence[Array]) -> Array:
    """POD-spatial: the mean over taps [batch, height, width, channels] of |p - p_teacher|.

    p joins the squared tap's sums over width and over height, and has unit length.
    """

    def pooled(tap: Array) -> Array:
        squares = jnp.square(tap.astype(jnp.promote_types(tap.dtype, jnp.float32)))
        sums = jnp.concatenate([squares.sum(2), squares.sum(1)], 1)
        return heads.unit(sums.reshape(len(tap), -1))

    return jnp.stack([_safe_norm(pooled(s) - pooled(t)) for s, t in zip(student, teacher)]).mean(0)


def _centres(features: np.ndarray, count: int, seed: int) -> np.ndarray:
    from sklearn.cluster import KMeans
    from threadpoolctl import threadpool_limits

    # On one thread, because the order of a threaded sum varies from run to run.
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        found = KMeans(min(count, len(features)), n_init=10, random_state=seed).fit(features)
    return np.resize(found.cluster_centers_, (count, features.shape[1]))


def imprint(task: Task, state: State) -> Extract:
    """Starts each new class's proxies at the k-means centres of its unit features."""
    old = state["model"]["head"]["proxies"]

    def cluster(features: np.ndarray, data: Examples) -> Updates:
        rng = task.rng("proxies")
        length = np.linalg.norm(old, axis=-1).mean()
        new = heads.normal_rows(rng, task.seen_classes - task.old_classes, *old.shape[1:])
        for label in np.unique(data.labels[data.labels >= task.old_classes]):
            members = heads.on_sphere(features[data.labels == label], 1)
            centres = _centres(members, old.shape[1], int(rng.integers(2**31)))
            new[label - task.old_classes] = length * centres
        return {"new_proxies": new}

    return common.extract_features(task, state, task.train, cluster)


def loss(
    network: Branching, smoothing: float, params: Tree, stats: Tree, frozen: Tree, batch: Batch
) -> tuple[Array, Tree]:
    taps, stats = common.trained_taps(network, params, stats, frozen, batch)
    features = network.pool(taps[-1])
    head = params["head"]
    proxies = head["proxies"]
    seen: Array | int = len(proxies)
    distilled: Array | float = 0.0
    if teacher := frozen.get("teacher"):
        old = teacher["head"]["proxies"]
        first_new = common.class_count(frozen, "old", len(old))
        proxies = lax.dynamic_update_slice_in_dim(
            jnp.concatenate([old, proxies]), proxies, first_new, 0
        )
        seen = first_new + len(head["proxies"])
        targets, _ = network.taps(teacher["backbone"], batch.images)
        distilled = frozen["spatial"] * spatial_distillation(taps[_TAPS], targets[_TAPS])
        flat = common.flat_distillation(features, network.pool(targets[-1]))
        distilled += frozen["flat"] * flat
    similarities = local_similarity(proxies, features)
    return nca(similarities, head["eta"], batch.labels, smoothing, seen) + distilled, stats


def train(task: Task, state: State) -> Fit:
    options: Options = task.options
    frozen = {}
    if task.index:
        model = state["model"]
        backbone = model["backbone"]
        old = model["head"]
        new = state["new_proxies"]
        factor = math.sqrt(task.seen_classes / len(task.tasks[-1]))
        frozen = {
            "teacher": model,
            "spatial": np.float32(factor * options.spatial_weight),
            "flat": np.float32(factor * options.flat_weight),
        }
    else:
        backbone = task.initial_variables()
        shape = task.seen_classes, options.proxies, task.network.feature_size
        new = heads.normal_rows(task.rng("head"), *shape)
        old = {"proxies": new[:0], "eta": np.float32(1)}

    def with_old_proxies(backbone: Variables, head: Tree) -> Updates:
        head = head | {"proxies": np.concatenate([old["proxies"], head["proxies"]])}
        return common.as_model(backbone, head) | {"new_proxies": None}

    fit = common.fit_network(
        task,
        backbone,
        {"proxies": new, "eta": old["eta"]},
        with_old_proxies,
        frozen,
        data=task.train + task.exemplars(state),
        loss=functools.partial(loss, task.network, task.recipe.label_smoothing),
        clip=_CLIP,
    )
    return common.padded_fit(task, fit, pads_params=False)


def proxy_loss(
    network: Branching, smoothing: float, params: Tree, stats: Tree, frozen: Tree, batch: Batch
) -> tuple[Array, Tree]:
    taps, stats = common.trained_taps(network, frozen, stats, frozen, batch)
    similarities = local_similarity(params["proxies"], network.pool(taps[-1]))
    seen = common.class_count(frozen, "seen", similarities.shape[1])
    return nca(similarities, frozen["eta"], batch.labels, smoothing, seen), stats


def balance(task: Task, state: State) -> Fit:
    """Tunes all proxies on the memory. As in the reference, BatchNorm's statistics still move."""
    backbone = state["model"]["backbone"]
    head = state["model"]["head"]
    trunk: Mapping[str, Tree] = {}
    moving = backbone
    if task.freeze_trunk:
        trunk, moving = task.network.divide(backbone)
    recipe = dataclasses.replace(
        task.recipe,
        epochs=task.options.finetune_epochs,
        learning_rate=task.options.finetune_rate,
        schedule="constant",
        warmup=0.0,
        sizes=(),
        grow_at=(),
    )
    fit = Fit(
        data=task.exemplars(state),
        params={"proxies": head["proxies"]},
        stats=moving["batch_stats"],
        frozen={"trunk": trunk, "backbone": moving["params"], "eta": head["eta"]},
        loss=functools.partial(proxy_loss, task.network, recipe.label_smoothing),
        recipe=recipe,
        clip=_CLIP,
        then=lambda params, stats: common.as_model(
            backbone | {"batch_stats": backbone["batch_stats"] | stats}, head | params
        ),
    )
    return common.padded_fit(task, fit)


def stages(task: Task) -> list[Stage]:
    closing: list[Stage] = [named("herd", common.herd_exemplars), common.class_means]
    if not task.index:
        return [train, *closing]
    return [imprint, train, named("herd_provisionally", common.herd_exemplars), balance, *closing]


def scores(network: Branching, model: Tree, images: Array) -> dict[str, Array]:
    features, _ = network.features(model["backbone"], images)
    head = model["head"]
    cnn = jnp.abs(head["eta"]) * local_similarity(head["proxies"], features)
    return {"cnn": cnn, "nme": common.nearest_mean(model, features)}


METHOD = Method(
    stages=stages,
    scores=scores,
    padded=common.padded_heads,
    variants=("cnn", "nme"),
    model=common.model_with_prototypes,
    options=Options,
    check=check,
    stale=common.fixed_keys("podnet.proxies"),
    needs_exemplars=True,
)
