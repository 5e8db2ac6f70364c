"""A frozen backbone and a closed-form head, which depend only on the photos and their labels.

The state holds `backbone`, every photo's features in `photos`, and the `head` solved from those.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cil_jax import (
    Batch,
    Branching,
    Change,
    Examples,
    Extract,
    InputError,
    Method,
    State,
    Task,
    Tree,
    Updates,
    heads,
    require,
)
from cil_jax._methods.probe import head, tuning

VARIANT = "probe"


@dataclasses.dataclass(frozen=True)
class Options:
    depths: tuple[float, ...] = (0.57, 0.86)


def check(options: Options, network: Branching) -> None:
    shares = all(isinstance(depth, float) and 0 < depth < 1 for depth in options.depths)
    require("probe.depths", list(options.depths), shares, "shares between 0 and 1, or none")


def stale(change: Change) -> list[str]:
    if change.touches("probe.depths"):
        raise InputError("The run keeps only features, so it can't change 'probe.depths'.")
    return ["head", "cross_validation", "notes"]


def features_of(network: Branching, backbone: Tree, images: Array) -> Array:
    """The pooled features and the means of some earlier taps, each at unit length."""
    taps, _ = network.taps(backbone, images)
    parts = [network.pool(taps[-1])]
    for tap in (taps[int(name)] for name in sorted(backbone["taps"])):
        parts.append(tap.astype(jnp.float32).mean(tuple(range(1, tap.ndim - 1))))
    return jnp.concatenate([heads.unit(part) for part in parts], 1)


def _embedded(network: Branching, backbone: Tree, batch: Batch) -> Array:
    # Whitening would magnify the rounding of an accelerator's usual products.
    with jax.default_matmul_precision("highest"):
        return features_of(network, backbone, batch.images)


def load(task: Task, state: State) -> Updates:
    if "backbone" in state:
        return {}
    variables = task.initial_variables()
    parts = len(variables["params"])
    # In the names, since a program's shape can't depend on an array's values.
    taps: Tree = {f"{max(round(depth * parts), 1):03d}": {} for depth in task.options.depths}
    return {"backbone": {**variables, "taps": taps}}


def _first_of_each(digests: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Whether each row is the first with its photo and its label."""
    keys = np.column_stack([digests.view(np.int64), labels])
    first = np.zeros(len(labels), bool)
    first[np.unique(keys, axis=0, return_index=True)[1]] = True
    return first


def embed(task: Task, state: State) -> Extract | Updates:
    """Reads only the photos that the run doesn't have under that label yet."""
    if task.index < task.first_readable:
        return {}
    data = task.train
    digests = task.digests(data)
    old = state.get("photos", {"digests": digests[:0], "labels": data.labels[:0]})
    known = len(old["labels"])
    labels = np.concatenate([old["labels"], data.labels])
    unseen = _first_of_each(np.concatenate([old["digests"], digests]), labels)[known:]
    unseen |= ~digests.any(1)  # So that an unreadable file is reported.
    if not unseen.any():
        return {}

    def keep(features: np.ndarray, read: Examples) -> Updates:
        rows = np.isin(data.ids, read.ids)
        new = {
            "features": features,
            "labels": read.labels.astype(np.int32),
            "digests": digests[rows],
        }
        return {"photos": {k: np.concatenate([old[k], new[k]]) for k in new} if known else new}

    forward = functools.partial(_embedded, task.network)
    return Extract(data=data[unseen], forward=forward, frozen=state["backbone"], then=keep)


def solve(task: Task, state: State) -> Updates:
    photos = state["photos"]
    # A merge or a relabelling may have put one photo in a class twice.
    if not (first := _first_of_each(photos["digests"], photos["labels"])).all():
        photos = {name: column[first] for name, column in photos.items()}
    features = photos["features"]
    labels = photos["labels"]
    digests = photos["digests"]
    order = np.lexsort((*digests.T, labels))
    members = np.split(order, np.cumsum(np.bincount(labels))[:-1])
    settings, guesses, confidences = tuning.cross_validate(features, labels, digests, members)
    solved = head.solve(head.moments_of(features, members), settings.shrinkage)
    notes = settings._asdict()
    if (held := guesses >= 0).any():
        notes["cross_validated"] = 100 * np.mean(guesses[held] == labels[held])
    scalars = {name: np.float32(value) for name, value in settings._asdict().items()}
    return {
        "photos": photos,
        "head": solved._asdict() | scalars,
        "cross_validation": {"labels": labels, "guesses": guesses, "confidences": confidences},
        "notes": {VARIANT: notes},
    }


def scores(network: Branching, model: Tree, images: Array) -> dict[str, Array]:
    solved = model["head"]
    centred = features_of(network, model["backbone"], images) - solved["centre"]
    whitened = heads.project(centred, solved["whitening"])
    cosines = heads.project(heads.unit(whitened), solved["directions"])
    rating = tuning.rating(cosines)
    if "lengths" in solved:  # A stored head without them has its scale for the cosines alone.
        distance = head.log_distance(whitened, cosines, jnp.asarray(solved["lengths"]))
        rating -= solved["distance_weight"] * distance
    return {
        VARIANT: cosines / solved["temperature"],
        "familiarity": (rating - solved["zero"]) / solved["deviation"],
    }


METHOD = Method(
    stages=lambda task: [load, embed, solve],
    scores=scores,
    features=lambda network, model, images: features_of(network, model["backbone"], images),
    variants=(VARIANT,),
    model=lambda state: {"backbone": state["backbone"], "head": state["head"]},
    options=Options,
    check=check,
    stale=stale,
    relearns=True,
    rates_familiarity=True,
    needs_float32=True,
)
