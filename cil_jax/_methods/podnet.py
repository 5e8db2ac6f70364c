"""PODNet (Douillard et al., ECCV 2020), as its authors' program computes it."""

import dataclasses
import functools
import math
import warnings
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from cil_jax._backbones.resnet import Network, pool, run_parts, split_variables
from cil_jax._data.examples import Examples
from cil_jax._data.feeds import Batch
from cil_jax._engine.stages import Extract, Fit, Method, Stage, State, Task, Updates, named
from cil_jax._math import heads
from cil_jax._math.losses import flat_distillation, nca, spatial_distillation
from cil_jax._methods import common

_CLIP = 5.0
_TAPS = slice(-4, None)  # The outputs of layer1 to layer4.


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
        rng, length = task.rng("proxies"), np.linalg.norm(old, axis=-1).mean()
        new = heads.normal_rows(rng, task.seen_classes - task.old_classes, *old.shape[1:])
        for label in np.unique(data.labels[data.labels >= task.old_classes]):
            members = heads.on_sphere(features[data.labels == label], 1)
            centres = _centres(members, old.shape[1], int(rng.integers(2**31)))
            new[label - task.old_classes] = length * centres
        return {"new_proxies": new}

    return common.extract_features(task, state, task.train, cluster)


def loss(network: Network, params: Any, stats: Any, frozen: Any, batch: Batch) -> Any:
    taps, stats = common.trained_taps(network, params, stats, frozen, batch)
    features, proxies = pool(taps[-1]), params["head"]["proxies"]
    distilled: Array | float = 0.0
    if "teacher" in frozen:
        teacher = frozen["teacher"]
        proxies = jnp.concatenate([teacher["head"]["proxies"], proxies])
        targets = run_parts(network, teacher["backbone"], batch["images"])[0]
        distilled = frozen["spatial"] * spatial_distillation(taps[_TAPS], targets[_TAPS])
        distilled += frozen["flat"] * flat_distillation(features, pool(targets[-1]))
    similarities = heads.local_similarity(proxies, features)
    return nca(similarities, params["head"]["eta"], batch["labels"]) + distilled, stats


def train(task: Task, state: State) -> Fit:
    options, size = task.config.podnet, task.network.feature_size
    if task.index:
        backbone, old = state["model"]["backbone"], state["model"]["head"]
        new = state["new_proxies"]
        factor = math.sqrt(task.seen_classes / len(task.tasks[-1]))
        frozen = {
            "teacher": state["model"],
            "spatial": np.float32(factor * options.spatial_weight),
            "flat": np.float32(factor * options.flat_weight),
        }
    else:
        backbone, frozen = common.first_backbone(task), {}
        new = heads.normal_rows(task.rng("head"), task.seen_classes, options.proxies, size)
        old = {"proxies": new[:0], "eta": np.float32(1)}

    def with_old_proxies(backbone: Any, head: Any) -> Updates:
        head = head | {"proxies": np.concatenate([old["proxies"], head["proxies"]])}
        return common.as_model(backbone, head) | {"new_proxies": None}

    return common.fit_network(
        task,
        backbone,
        {"proxies": new, "eta": old["eta"]},
        with_old_proxies,
        frozen,
        data=task.train + task.exemplars(state),
        loss=functools.partial(loss, task.network),
        clip=_CLIP,
    )


def proxy_loss(network: Network, params: Any, stats: Any, frozen: Any, batch: Batch) -> Any:
    taps, stats = common.trained_taps(network, frozen, stats, frozen, batch)
    similarities = heads.local_similarity(params["proxies"], pool(taps[-1]))
    return nca(similarities, frozen["eta"], batch["labels"]), stats


def balance(task: Task, state: State) -> Fit:
    """Tunes all proxies on the memory. As in the reference, BatchNorm's statistics still move."""
    options, backbone, head = task.config.podnet, state["model"]["backbone"], state["model"]["head"]
    trunk: Any = {}
    moving = backbone
    if task.config.base.freeze_trunk:
        trunk, moving = split_variables(task.network, backbone)
    return Fit(
        data=task.exemplars(state),
        params={"proxies": head["proxies"]},
        stats=moving["batch_stats"],
        frozen={"trunk": trunk, "backbone": moving["params"], "eta": head["eta"]},
        loss=functools.partial(proxy_loss, task.network),
        recipe=dataclasses.replace(
            task.recipe,
            epochs=options.finetune_epochs,
            learning_rate=options.finetune_rate,
            schedule="constant",
        ),
        clip=_CLIP,
        then=lambda params, stats: common.as_model(
            backbone | {"batch_stats": backbone["batch_stats"] | stats}, head | params
        ),
    )


def stages(task: Task) -> list[Stage]:
    if not task.index:
        return [train, common.herd, common.class_means]
    provisional = named("herd_provisionally", common.herd)
    return [imprint, train, provisional, balance, common.herd, common.class_means]


def scores(network: Network, model: Any, images: Array) -> dict[str, Array]:
    features, head = network.features(model["backbone"], images)[0], model["head"]
    cnn = jnp.abs(head["eta"]) * heads.local_similarity(head["proxies"], features)
    return {"cnn": cnn, "nme": common.nearest_mean(model, features)}


METHOD = Method(
    stages=stages, scores=scores, variants=("cnn", "nme"), model=common.model_with_prototypes
)
