"""Chooses the head's shrinkage, temperature and threshold by cross-validation among the photos."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cil_jax._methods.probe import folds, head
from cil_jax._methods.probe.head import Values

_SHRINKAGES = (0.02, 0.1, 0.4)
_MOST_SAMPLED = 3000  # Held-out photos that decide the settings.
_ROWS_AT_ONCE = 4096
_REJECTED_SHARE = 0.05
_TEMPERATURES = (0.005, 1.0)  # Its bounds. The lower keeps rounding from showing in a probability.
_BISECTIONS = 24
# What holds where no photo can be held out, and what few photos are pulled towards.
_USUAL_TEMPERATURE = 0.05
_USUAL_ZERO = 0.3
_USUAL_DEVIATION = 0.15
_MARGIN_WEIGHT = 0.5
_DISTANCE_WEIGHT = 0.25
# The stand-ins for unknown photos understate the distance, since their classes shaped the
# whitening. So it is kept though it costs them this much AUROC.
_AUROC_LEEWAY = 0.005


class Settings(NamedTuple):
    shrinkage: float = _SHRINKAGES[-1]
    temperature: float = _USUAL_TEMPERATURE
    zero: float = _USUAL_ZERO  # The rating that 95% of familiar photos reach.
    deviation: float = _USUAL_DEVIATION
    distance_weight: float = 0.0  # A distance has no usual size, so it counts only once measured.


class Validated(NamedTuple):
    settings: Settings
    guesses: np.ndarray  # [photos]; -1 for one that was never held out.
    confidences: np.ndarray


def rating(cosines: Values) -> Values:
    """The best cosine of [batch, classes], plus half its lead: high only near one class alone."""
    best = cosines.max(1, keepdims=True)
    others = cosines - 2 * (cosines >= best).astype(np.float32)
    second = others.max(1)
    return best[:, 0] + _MARGIN_WEIGHT * (best[:, 0] - (second + abs(second)) / 2)


def _top_probabilities(cosines: np.ndarray, temperature: float) -> np.ndarray:
    return 1 / np.exp((cosines - cosines.max(1, keepdims=True)) / temperature).sum(1)


def temperature_of(cosines: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> float:
    """The one at which the top probability has the least squared error, as a forecast of a hit."""
    # Laplace's rule of succession, or photos that are all right would ask for certainty.
    hits = ((cosines.argmax(1) == labels) * len(labels) + 1) / (len(labels) + 2)
    gaps = cosines.max(1, keepdims=True) - cosines  # [photos, classes]
    low, high = np.log(_TEMPERATURES).tolist()
    for _ in range(_BISECTIONS):  # On the slope's sign, which rounding moves less than the error.
        middle = (low + high) / 2
        odds = np.exp(-gaps / np.exp(middle).item())
        top = 1 / odds.sum(1)
        rises = top**2 * (odds * gaps).sum(1)  # How fast `top` does, with 1 / temperature.
        too_sure = weights @ ((top - hits) * rises) >= 0
        low, high = (middle, high) if too_sure else (low, middle)
    return float(np.exp(low))


def _judged(cosines: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """The cross-entropy that a shrinkage's cosines give, and their temperature."""
    weights = 1 / np.bincount(labels)[labels]
    temperature = temperature_of(cosines, labels, weights)
    shortfalls = (cosines.max(1) - cosines[np.arange(len(labels)), labels]) / temperature
    losses = shortfalls - np.log(_top_probabilities(cosines, temperature))
    return float(np.average(losses, weights=weights)), temperature


def _scale(tests: list[tuple[head.Head, np.ndarray, np.ndarray]]) -> tuple[float, float, float]:
    """The last three settings, from each fold's head and its held-out features and labels.

    Each photo stands for an unknown one too, with its own class taken away. The distance counts
    unless it tells those from the known ones worse, as it does among products that look alike.
    """

    def ratings_of(measured: list[tuple[np.ndarray, np.ndarray]]) -> dict[float, np.ndarray]:
        cosines, log_distances = map(np.concatenate, zip(*measured))
        return {
            weight: rating(cosines) - weight * log_distances for weight in (0, _DISTANCE_WEIGHT)
        }

    known = ratings_of([solved.measure(features) for solved, features, _ in tests])
    unknown = ratings_of([solved.measure(features, labels) for solved, features, labels in tests])
    aurocs = {w: np.searchsorted(np.sort(unknown[w]), x).mean() / len(x) for w, x in known.items()}
    weight = _DISTANCE_WEIGHT * bool(aurocs[_DISTANCE_WEIGHT] >= aurocs[0] - _AUROC_LEEWAY)
    ratings = known[weight]
    zero = np.quantile(ratings, _REJECTED_SHARE, method="weibull")
    deviation = np.sqrt((ratings.var() * len(ratings) + _USUAL_DEVIATION**2) / (len(ratings) + 1))
    return float(zero), float(deviation), weight


def _chunks(rows: np.ndarray) -> Iterator[np.ndarray]:
    return (rows[start : start + _ROWS_AT_ONCE] for start in range(0, len(rows), _ROWS_AT_ONCE))


def cross_validate(
    features: np.ndarray, labels: np.ndarray, digests: np.ndarray, members: head.Members
) -> Validated:
    """`members` has each class's rows, in the order of their digests."""
    fold_of = np.zeros(len(labels), int)
    for rows in members:
        fold_of[rows] = folds.folds_of(features[rows], digests[rows])
    guesses = np.full(len(labels), -1, np.int32)
    confidences = np.zeros(len(labels), np.float32)
    held = np.flatnonzero(fold_of != folds.NEVER_HELD_OUT)
    if not len(held):
        return Validated(Settings(), guesses, confidences)
    sample = held[np.lexsort(digests[held].T)[:_MOST_SAMPLED]]
    cosines = np.zeros((len(_SHRINKAGES), len(sample), len(members)), np.float32)
    heads = {}
    for fold in np.unique(fold_of[held]):
        moments = head.moments_of(features, [rows[fold_of[rows] != fold] for rows in members])
        heads[fold] = [head.solve(moments, shrinkage) for shrinkage in _SHRINKAGES]
        here = fold_of[sample] == fold
        cosines[:, here] = [each.cosines(features[sample[here]]) for each in heads[fold]]
    judged = [_judged(candidate, labels[sample]) for candidate in cosines]
    # Photos that leave no doubt give equal losses, and rounding shouldn't choose among those.
    least = min(loss for loss, _ in judged)
    best = max(index for index, (loss, _) in enumerate(judged) if loss <= least + 1e-3)
    parts = {fold: sample[fold_of[sample] == fold] for fold in heads}
    tests = [(heads[fold][best], features[rows], labels[rows]) for fold, rows in parts.items()]
    settings = Settings(_SHRINKAGES[best], judged[best][1], *_scale(tests))
    for fold, candidates in heads.items():
        for rows in _chunks(np.flatnonzero(fold_of == fold)):
            found = candidates[best].cosines(features[rows])
            guesses[rows] = found.argmax(1)
            confidences[rows] = _top_probabilities(found, settings.temperature)
    return Validated(settings, guesses, confidences)
