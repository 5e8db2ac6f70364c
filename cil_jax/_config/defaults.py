"""Every config key and its default: score fusion with ResNet-18 on ImageNet 500 + 10x50.

`docs/configuration.md` explains each key. A key added later must default to the earlier
behaviour, because a stored run is read by laying its keys over these.
"""

import dataclasses
import functools

from ml_collections import ConfigDict

from cil_jax._config.keys import Flat, as_config, keys_of
from cil_jax._config.schema import PAPER_RECIPE, DataSet, ModelChoice, Protocol, options_of
from cil_jax._data.images.transform import Transform
from cil_jax._data.memory import Memory
from cil_jax._engine.execution import Execution
from cil_jax._errors import InputError
from cil_jax._methods import BUILT_IN, built_in, find_method, section_of
from cil_jax._models import ARCHITECTURES, COMPUTE_FIELDS

OPTIONAL_BOOLEANS = ("run.static_shapes",)  # Their default is None, which tells no type.
_WHERE_AND_HOW = ("run.", "data.path", "data.max_broken")


def option_keys(name: str) -> Flat:
    """A method's own keys, at their defaults."""
    options = find_method(name).options
    try:
        return keys_of(options(), section_of(name))
    except TypeError as error:
        raise InputError(
            f"The options of {name!r} must be a dataclass whose fields all have defaults ({error})."
        ) from error


def architecture_keys(name: str) -> Flat:
    """An architecture's own keys, at their defaults."""
    kind = ARCHITECTURES[name]
    return keys_of(kind(), kind.section, without=COMPUTE_FIELDS)


@functools.cache
def _defaults() -> Flat:
    flat: Flat = {"method": BUILT_IN[0], "seed": 0}
    flat |= keys_of(DataSet(), "data") | keys_of(Transform(), "data")
    flat |= keys_of(Protocol(), "protocol")
    flat |= keys_of(ModelChoice(), "model")
    flat |= keys_of(Memory(), "memory")
    flat |= keys_of(PAPER_RECIPE, "base") | {"base.freeze_trunk": False}
    flat |= keys_of(dataclasses.replace(PAPER_RECIPE, epochs=30), "incremental")
    flat |= {"incremental.views": 0}
    flat |= keys_of(Execution(), "run")
    for architecture in ARCHITECTURES:
        flat |= architecture_keys(architecture)
    for method in BUILT_IN:
        flat |= option_keys(method)
    return flat


def with_defaults(flat: Flat) -> Flat:
    """Stored keys, and the defaults of those added since."""
    return _defaults() | flat


def default_config() -> ConfigDict:
    """A locked config with every key at its default, for a config file to overlay."""
    return as_config(_defaults())


def affecting_results(flat: Flat) -> Flat:
    """Leaves out the keys that say only where and how a run executes, or that it never reads."""
    flat = with_defaults(flat)
    idle = list(_WHERE_AND_HOW)
    for architecture in ARCHITECTURES.keys() - {flat["model.architecture"]}:
        idle += architecture_keys(architecture)
    name = flat["method"]
    if method := built_in(name):  # A researcher's method may read any method's keys.
        idle += [f"{other}." for other in BUILT_IN if other != name]
        idle += [f"{name}.{option}" for option in method.unused(options_of(method, flat))]
    return {key: value for key, value in flat.items() if not key.startswith(tuple(idle))}


def bounds_of(flat: Flat) -> Flat:
    """The keys that only bound memory. A researcher's own may mean something else."""
    return {k: v for k, v in flat.items() if k.endswith("_bytes") and not k.startswith("options.")}


def fixed_on_resuming(flat: Flat) -> Flat:
    """Lowering a bound is the cure for running out of memory, so a run must go on after it."""
    affecting = affecting_results(flat)
    return {key: affecting[key] for key in affecting.keys() - bounds_of(affecting).keys()}
