"""FeCAM (Goswami et al., NeurIPS 2023): Mahalanobis distances to classes of frozen features."""

import dataclasses

import jax.numpy as jnp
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
    padded,
)

_SPREADS = "statistics/spreads"
_RAW_MEANS = "statistics/raw_means"
_LOGIT_SCALE = 16.0  # Turns distances into usable probabilities.
_LEAST_VARIANCE = 1e-12  # So that a class of one image has the identity for its correlations.


@dataclasses.dataclass(frozen=True)
class Options:
    roots: bool = True
    shrinkages: int = 2
    diagonal: float = 1.0
    off_diagonal: float = 1.0


def _roots(x: np.ndarray) -> np.ndarray:
    """They keep their sign, since some networks' features are negative."""
    return np.sign(x) * np.sqrt(np.abs(x))


def inverse_correlation(covariance: np.ndarray, options: Options) -> np.ndarray:
    """The pseudo-inverse of a shrunk covariance [dim, dim] that is scaled to a diagonal of ones."""
    on_diagonal = np.eye(len(covariance), dtype=bool)
    shrunk = covariance.astype(np.float64)
    for _ in range(options.shrinkages):
        others = shrunk[~on_diagonal]
        off = options.off_diagonal * others.sum() / max(np.count_nonzero(others), 1)
        shrunk += np.where(on_diagonal, options.diagonal * shrunk.diagonal().mean(), off)
    shrunk[on_diagonal] += _LEAST_VARIANCE
    deviations = np.sqrt(shrunk.diagonal())
    return np.linalg.pinv(shrunk / np.outer(deviations, deviations), hermitian=True)


def described(
    state: State, features: np.ndarray, labels: np.ndarray, classes: int, options: Options
) -> Updates:
    """The updates that pool these images into their classes."""
    shaped = _roots(features) if options.roots else heads.on_sphere(features, 1)
    spreads = common.pooled_moments(state.get(_SPREADS, {}), shaped, labels, classes)
    inverses = np.zeros_like(spreads["covariances"])
    if "classes" in state:
        kept = state["classes"]["inverses"]
        inverses[: len(kept)] = kept
    for label in np.unique(labels):
        inverses[label] = inverse_correlation(spreads["covariances"][label], options)
    if not options.roots:
        return {_SPREADS: spreads, "classes": {"centres": spreads["means"], "inverses": inverses}}
    raw = common.pooled_moments(state.get(_RAW_MEANS, {}), features, labels, classes, False)
    centres = heads.on_sphere(_roots(raw["means"]), 1)
    found = {"centres": centres, "inverses": inverses, "power": np.float32(0.5)}
    return {_SPREADS: spreads, _RAW_MEANS: raw, "classes": found}


def measure(task: Task, state: State) -> Extract:
    def pool(features: np.ndarray, data: Examples) -> Updates:
        return described(state, features, data.labels, task.seen_classes, task.options)

    return common.extract_features(task, state, task.train, pool)


def distances(classes: Tree, features: Array) -> Array:
    """e' R e [batch, classes], where e runs from a class's centre to the unit feature."""
    if "power" in classes:
        features = jnp.sign(features) * jnp.abs(features) ** classes["power"]
    # [classes, batch, dim]. One product for each class reads its matrix once, where it lies.
    errors = heads.unit(features)[None] - classes["centres"][:, None]
    pulled = jnp.matmul(errors, classes["inverses"], precision="highest")
    return (pulled * errors).sum(2).T


def scores(network: Branching, model: Tree, images: Array) -> dict[str, Array]:
    features, _ = network.features(model["backbone"], images)
    return {"mahalanobis": -_LOGIT_SCALE * distances(model["classes"], features)}


def padded_model(task: Task, model: Tree) -> Tree:
    classes = model["classes"]
    rows = {name: padded(classes[name], task.padded_classes) for name in ("centres", "inverses")}
    return model | {"classes": classes | rows}


def stages(task: Task) -> list[Stage]:
    return [measure] if task.index else [named("train", common.first_backbone), measure]


METHOD = Method(
    stages=stages,
    scores=scores,
    padded=padded_model,
    variants=("mahalanobis",),
    model=lambda state: {"backbone": state["model"]["backbone"], "classes": state["classes"]},
    options=Options,
    stale=common.fixed_keys("fecam."),
    reads_only_features=True,
)
