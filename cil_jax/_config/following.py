"""The keys that follow from a pretrained model's own files."""

import logging
from collections.abc import Set

from cil_jax._config import loading, validation
from cil_jax._config.defaults import with_defaults
from cil_jax._config.keys import Flat, flatten
from cil_jax._config.settings import architecture_of
from cil_jax._errors import InputError
from cil_jax._weights.pretrained import Pretrained

_PREPROCESSING = ("data.image_size", "data.crop_fraction", "data.mean", "data.std")
# No tensor depends on these, so the user may give other values than the files do.
_FREE = ("heads", "epsilon", "activation", "antialias", "pooling", "branch_blocks", "style")
_log = logging.getLogger(__name__)


def _require_fitting(model: Pretrained, flat: Flat, given: Set[str], found: Flat) -> None:
    for key, value in found.items():
        if value is None and key not in given and flat[key] == with_defaults({})[key]:
            raise InputError(
                f"The tensors of {model.name!r} don't tell its {key}, and no config.json beside "
                f"them does. Give it with --config.{key}=VALUE."
            )
        decided = value is not None and key.startswith("model.") and not key.endswith(_FREE)
        # With explicit counts of blocks, the depth is a mere default.
        decided &= not (key == "model.depth" and found["model.blocks"])
        if decided and key in given and flat[key] != value:
            raise InputError(
                f"{key} is {flat[key]!r}, but {model.name!r} has {value!r}. Leave the key out: it "
                "follows from the weights."
            )


def implied_keys(model: Pretrained, flat: Flat, given: Set[str]) -> Flat:
    """The architecture, its way of fine-tuning and the preprocessing, less the keys `given`."""
    found = flatten(model.architecture())
    _require_fitting(model, flat, given, found)
    preprocessing = flatten(model.preprocessing())
    implied = {key: value for key, value in (found | preprocessing).items() if value is not None}
    implied = {key: value for key, value in implied.items() if key not in given}
    validation.check_each_key(flat := loading.changed(flat, implied))
    network = architecture_of(flat)
    network.check(flat["data.image_size"])
    model.variables(network)
    for stage in ("base", "incremental"):
        recipe = flatten(network.fine_tuning(), f"{stage}.")
        implied |= {key: value for key, value in recipe.items() if key not in given}
    if not preprocessing and (assumed := [key for key in _PREPROCESSING if key not in given]):
        _log.warning(
            "%r comes without its preprocessing. If it wasn't trained with %s, give those keys",
            model.name,
            ", ".join(f"{key}={flat[key]}" for key in assumed),
        )
    flat = loading.changed(flat, implied)
    return {key: flat[key] for key in implied}
