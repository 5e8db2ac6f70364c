"""Familiarity, on one scale for every method: 0 or more for about 95% of familiar photos.

Where a method rates none itself, it is the top logit, set beside those of the held-out photos.
"""

import math
from contextlib import suppress
from typing import NamedTuple, TypeVar

import numpy as np
from jax import Array

from cil_jax._data.sources.catalog import DEV, TEST
from cil_jax._errors import InputError
from cil_jax._inference.predictor import Predictor, finite
from cil_jax._storage import fileio

FILE = "familiarity.json"
FORMAT = 1
_MOST_PHOTOS = 96
_REJECTED_SHARE = 0.05
# Pictures flatter or grainier than this show nothing, unless the run's own photos are like that.
_LEAST_CONTRAST = 3.0
_MOST_GRAIN = 0.55
_LEEWAY = 1.3
_FEATURELESS_PENALTY = 10.0
# A known image's class is twelve times as likely as any retired one. Logits that aren't calibrated
# may be flatter, so they need only the lead that all but this share of held-out images have.
_RETIRED_LEAD = 2.5
_SHARE_LOST_TO_RETIRED = 0.02
Values = TypeVar("Values", np.ndarray, Array)  # The same lines serve the host and an export.


def _texture(pixels: Values) -> tuple[Values, Values]:
    """Each picture's mean deviation in levels, and its neighbours' difference as a share of it."""
    levels = pixels.astype(np.float32)
    contrast = abs(levels - levels.mean((1, 2), keepdims=True)).mean((1, 2, 3))
    step = abs(levels[:, 1:] - levels[:, :-1]).mean((1, 2, 3))
    return contrast, step / (contrast + 1)


def _positive_part(values: Values) -> Values:
    return (values + abs(values)) / 2


class Scale(NamedTuple):
    """By default it leaves a method's own familiarity as it is."""

    zero: float = 0.0
    deviation: float = 1.0
    least_contrast: float = 0.0
    most_grain: float = math.inf
    retired_lead: float = _RETIRED_LEAD

    def familiarity(self, rating: Values, pixels: Values, lead: Values | None = None) -> Values:
        """[batch], from the fields of `Scored` and the uint8 views that they are of."""
        if self != Scale():
            # A network can be sure of a blank or of noise, so those are told by their pixels.
            contrast, grain = _texture(pixels)
            scaled = (rating - self.zero) / self.deviation
            featureless = (contrast < self.least_contrast) | (grain > self.most_grain)
            penalty = _positive_part(scaled) + _FEATURELESS_PENALTY
            rating = scaled - featureless.astype(np.float32) * penalty
        if lead is None:
            return rating
        return rating - _positive_part(rating - (lead - self.retired_lead))  # The lower of the two.


def _typical(predictor: Predictor, split: int) -> np.ndarray:
    """Held-out views. Where few imported classes have any, the added ones would outvote them."""
    views, classes = predictor.kept(split)
    manifest = predictor.run.manifest
    first = manifest.history[0]["command"] if manifest.history else manifest.command
    is_imported = predictor.outputs.members[:, 0] < len(manifest.tasks[0])
    if first == "import" and 0 < is_imported[np.unique(classes)].sum() < is_imported.sum():
        return views[is_imported[classes]]
    return views


def _measured(predictor: Predictor) -> Scale:
    views = _typical(predictor, DEV)
    if not len(views):  # A class of two photos keeps only a test one.
        views = _typical(predictor, TEST)
    if not len(views):
        return Scale(least_contrast=_LEAST_CONTRAST, most_grain=_MOST_GRAIN)
    views = views[:_MOST_PHOTOS]
    _, top_logits, leads = predictor.scored(views)
    usual_lead = _RETIRED_LEAD if leads is None else np.quantile(leads, _SHARE_LOST_TO_RETIRED)
    contrast, grain = _texture(views)
    return Scale(
        zero=float(np.quantile(top_logits, _REJECTED_SHARE, method="weibull")),
        deviation=float(top_logits.std()) or 1.0,
        least_contrast=min(_LEAST_CONTRAST, float(contrast.min()) / _LEEWAY),
        most_grain=max(_MOST_GRAIN, float(grain.max()) * _LEEWAY),
        retired_lead=float(np.clip(usual_lead, 0, _RETIRED_LEAD)),
    )


def _owner(predictor: Predictor) -> dict[str, object]:
    return {"format": FORMAT, "id": predictor.run.identity(), "variant": predictor.variant}


def scale_for(predictor: Predictor) -> Scale:
    """The stored one. A run without one, or another variant, has it measured."""
    if predictor.method.rates_familiarity:
        return Scale()
    with suppress(InputError, KeyError):
        stored = fileio.read_versioned(predictor.run.path / FILE, FORMAT)
        stored.setdefault("retired_lead", _RETIRED_LEAD)  # Earlier runs have no retired class.
        if _owner(predictor).items() <= stored.items():
            return Scale(*(finite(name, stored[name]) for name in Scale._fields))
    return _measured(predictor)


def store(predictor: Predictor) -> None:
    fileio.write_json(predictor.run.path / FILE, _owner(predictor) | scale_for(predictor)._asdict())
