"""The keys that follow from a pretrained model's own files."""

import dataclasses
import functools
import logging
from collections.abc import Set

from cil_jax._config import loading, validation
from cil_jax._config.defaults import with_defaults
from cil_jax._config.keys import Flat, flatten
from cil_jax._config.schema import architecture_of, options_of
from cil_jax._errors import InputError
from cil_jax._methods import find_method
from cil_jax._models import ARCHITECTURES
from cil_jax._models.interface import Architecture, Variables
from cil_jax._models.pretrained.reading import Pretrained

_PREPROCESSING = ("data.image_size", "data.crop_fraction", "data.mean", "data.std")
# A config's other sizes were chosen for its own data.image_size.
_ONE_SIZE: Flat = {"data.test_size": 0, "data.canvas_size": 0} | {
    f"{stage}.{key}": [] for stage in ("base", "incremental") for key in ("sizes", "grow_at")
}
_log = logging.getLogger(__name__)


@dataclasses.dataclass
class ModelReader:
    """Reads a pretrained model's files once, for both its keys and its weights."""

    name: str
    prefix: str

    @functools.cached_property
    def model(self) -> Pretrained:
        return Pretrained(self.name, self.prefix)

    def take_variables(self, network: Architecture) -> Variables:
        """Returns the weights, and lets go of the files' tensors, which are as large again."""
        variables = self.model.variables(network)
        del self.model
        return variables


def _require_fitting(model: Pretrained, flat: Flat, given: Set[str], found: Flat) -> None:
    kind = ARCHITECTURES[found["model.architecture"]]
    free = {f"{kind.section}.{name}" for name in kind.tensorless}
    for key, value in found.items():
        if value is None and key not in given and flat[key] == with_defaults({})[key]:
            raise InputError(
                f"The tensors of {model.name!r} don't tell its {key}, and no config.json beside "
                f"them does. Give it with --config.{key}=VALUE."
            )
        decided = value is not None and key.startswith("model.") and key not in free
        if decided and key in given and flat[key] != value:
            raise InputError(
                f"{key} is {flat[key]!r}, but {model.name!r} has {value!r}. Leave the key out: it "
                "follows from the weights."
            )


def _listed(keys: Flat) -> str:
    return ", ".join(f"{key}={value}" for key, value in keys.items())


def _trains_backbone(flat: Flat) -> bool:
    method = find_method(flat["method"])
    trains = method.trains_backbone
    return trains(options_of(method, flat)) if callable(trains) else trains


def implied_keys(model: Pretrained, flat: Flat, given: Set[str]) -> Flat:
    """The architecture, its way of fine-tuning and the preprocessing, less the keys `given`."""
    found = flatten(model.architecture())
    _require_fitting(model, flat, given, found)
    preprocessing = flatten(model.preprocessing())
    implied = {key: value for key, value in (found | preprocessing).items() if value is not None}
    size = implied.get("data.image_size")
    if size not in (None, flat["data.image_size"]) and "data.image_size" not in given:
        implied |= {key: value for key, value in _ONE_SIZE.items() if flat[key]}
    implied = {key: value for key, value in implied.items() if key not in given}
    validation.check_each_key(flat := loading.apply_overrides(flat, implied))
    network = architecture_of(flat)
    network.check(flat["data.image_size"])
    model.variables(network)
    fine_tuning = network.fine_tuning() if _trains_backbone(flat) else {}
    for stage in ("base", "incremental"):
        recipe = flatten(fine_tuning, f"{stage}.")
        taken = {key: value for key, value in recipe.items() if key not in given}
        implied |= taken
        if taken and taken != recipe:
            _log.warning("Beside your keys, %r brings %s", model.name, _listed(taken))
    if not preprocessing and (assumed := [key for key in _PREPROCESSING if key not in given]):
        _log.warning(
            "%r comes without its preprocessing. If it wasn't trained with %s, give those keys",
            model.name,
            _listed({key: flat[key] for key in assumed}),
        )
    if preprocessing:
        _log.info("%r is read with %s", model.name, _listed({k: flat[k] for k in preprocessing}))
    flat = loading.apply_overrides(flat, implied)
    return {key: flat[key] for key in implied}
