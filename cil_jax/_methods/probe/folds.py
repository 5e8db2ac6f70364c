"""Folds for cross-validation that keep near copies together, whatever order the photos came in."""

import numpy as np

from cil_jax import heads

FOLDS = 3
NEVER_HELD_OUT = -1
# Photos of one scene differ from their class's mean in the same direction.
_LEAST_COSINE = 0.15
_MOST_CLUSTERED = 1000  # Of a class, since clustering takes the square. Others join the nearest.


def _scenes(features: np.ndarray) -> np.ndarray:
    """A number for each of one class's photos, by average linkage of their directions."""
    from scipy.cluster.hierarchy import fcluster, linkage

    directions = heads.on_sphere(features - features.mean(0, dtype=np.float64), 1)
    some = directions[:_MOST_CLUSTERED]
    distances = (1 - some @ some.T)[np.triu_indices(len(some), 1)].clip(0)
    scenes = fcluster(linkage(distances, "average"), 1 - _LEAST_COSINE, "distance")
    nearest = (directions[_MOST_CLUSTERED:] @ some.T).argmax(1)
    return np.concatenate([scenes, scenes[nearest]])


def folds_of(features: np.ndarray, digests: np.ndarray) -> np.ndarray:
    """The fold of each of one class's photos, which are in the order of their digests."""
    folds = np.full(len(features), NEVER_HELD_OUT)
    scenes = _scenes(features) if len(features) > 1 else folds
    members = [np.flatnonzero(scenes == scene) for scene in dict.fromkeys(scenes.tolist())]
    if len(members) == 1:  # Holding it out would leave nothing of the class.
        return folds
    sizes = np.zeros(FOLDS, int)
    first_fold = int(digests[0, -1])  # So that no fold takes every class's largest scene.
    for rows in sorted(members, key=len, reverse=True):
        smallest = sizes.argmin()
        sizes[smallest] += len(rows)
        folds[rows] = (first_fold + smallest) % FOLDS
    return folds
