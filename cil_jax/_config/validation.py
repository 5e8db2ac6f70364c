"""Refuses a config whose values can't work, before any data is read."""

from collections.abc import Callable, Set
from fnmatch import fnmatch
from typing import Any, NamedTuple

from cil_jax._config.defaults import bounds_of, with_defaults
from cil_jax._config.keys import Flat
from cil_jax._config.schema import Settings, options_of, settings_of
from cil_jax._errors import InputError, require
from cil_jax._methods import find_method
from cil_jax._models import ARCHITECTURES


class _Rule(NamedTuple):
    accepts: Callable[[Any], bool]
    wanted: str


def _one_of(*choices: str) -> _Rule:
    return _Rule(choices.__contains__, "one of " + ", ".join(choices))


def _shares(values: list[float]) -> bool:
    return all(not isinstance(value, str) and 0 <= value <= 1 for value in values)


def _is_size(size: object) -> bool:
    return isinstance(size, int) and 8 <= size <= 4096


def _up_to(most: int) -> _Rule:
    return _Rule(lambda count: 0 <= count <= most, f"a number from 0 to {most}")


_LARGEST_COUNT = 2**31 - 1  # Devices count in 32 bits.
_LARGEST_FLOAT = 3.4e38  # And compute in them.
_POSITIVE = _Rule(lambda value: value > 0, "a number above 0")
_SHARE = _Rule(lambda value: 0 < value <= 1, "a number above 0 and at most 1")
_CHANCE = _Rule(lambda share: 0 <= share <= 1, "a share from 0 to 1")
_BELOW_ONE = _Rule(lambda share: 0 <= share < 1, "a share from 0 to below 1")
_OPTIONAL_SIZE = _Rule(lambda size: size == 0 or _is_size(size), "0, or a size from 8 to 4096")
# The first pattern that matches a key is its rule. Methods and architectures add their own checks.
_RULES = {
    "options.*": _Rule(lambda _: True, ""),
    "seed": _Rule(lambda seed: 0 <= seed < 2**32, "a seed from 0 to 4294967295"),
    "data.image_size": _Rule(_is_size, "a size from 8 to 4096"),
    "data.test_size": _OPTIONAL_SIZE,
    "data.canvas_size": _OPTIONAL_SIZE,
    "data.crop_fraction": _SHARE,
    "data.interpolation": _one_of("bilinear", "bicubic"),
    "data.resize": _one_of("region", "torchvision", "transformers", "squash"),
    "data.max_aspect": _Rule(lambda ratio: ratio == 0 or ratio >= 1, "0, or a ratio of 1 or more"),
    "data.augment": _one_of("resized_crop", "pad_crop", "none"),
    "data.min_area": _SHARE,
    "data.jitter": _Rule(
        lambda amounts: len(amounts) == 4 and _shares(amounts) and amounts[3] <= 0.5,
        "brightness, contrast and saturation from 0 to 1, then hue from 0 to 0.5",
    ),
    "data.erasing": _CHANCE,
    "data.mean": _Rule(lambda mean: len(mean) == 3 and _shares(mean), "three numbers from 0 to 1"),
    "data.std": _Rule(
        lambda std: len(std) == 3 and min(std) >= 1e-6, "three numbers of at least 0.000001"
    ),
    "data.max_broken": _CHANCE,
    "data.held_out_share": _Rule(lambda share: 0 < share < 1, "a number between 0 and 1"),
    "data.dev_from": _one_of("test", "train"),
    "protocol.increment": _POSITIVE,
    "protocol.order_seed": _Rule(lambda seed: -1 <= seed < 2**32, "a seed, or -1 for sorted names"),
    "protocol.order": _Rule(
        lambda order: isinstance(order, list) and set(map(type, order)) in (set(), {int}, {str}),
        "class names, or whole numbers, between commas",
    ),
    "model.architecture": _one_of(*ARCHITECTURES),
    "model.precision": _one_of("auto", "float32", "bfloat16"),
    "run.threads": _up_to(4096),
    "run.workers": _up_to(1024),
    "run.forward_batch": _up_to(1 << 24),
    "run.dispatch_steps": _up_to(1 << 16),
    "run.static_shapes": _Rule(lambda value: value in (None, False, True), "true or false"),
    "*epochs": _POSITIVE,
    "*.batch_size": _POSITIVE,
    "*_rate": _POSITIVE,
    "*.schedule": _one_of(
        "step", "cosine", "quarter_cosine", "smooth_cosine", "linear", "constant"
    ),
    "*.drops": _Rule(_shares, "shares of the epochs, from 0 to 1"),
    "*.optimiser": _one_of("sgd", "nesterov", "adamw", "muon"),
    "*.warmup": _BELOW_ONE,
    "*.label_smoothing": _BELOW_ONE,
    "*.sizes": _Rule(lambda sizes: all(map(_is_size, sizes)), "sizes from 8 to 4096"),
    "*.grow_at": _Rule(
        lambda shares: _shares(shares) and shares == sorted(shares),
        "rising shares of the epochs, from 0 to 1",
    ),
    "*": _Rule(
        lambda value: not isinstance(value, int | float) or value >= 0, "a number that is 0 or more"
    ),
}
_KINDS = {
    bool: _Rule(lambda value: value in (False, True), "true or false"),
    int: _Rule(lambda value: isinstance(value, int), "a whole number"),
    float: _Rule(lambda value: isinstance(value, int | float), "a number"),
    str: _Rule(lambda value: isinstance(value, str) and "\0" not in value, "text"),
    list: _Rule(
        lambda value: isinstance(value, list) and all(isinstance(x, int | float) for x in value),
        "numbers between commas",
    ),
}


def _items(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _check_kind(key: str, value: object, default: object) -> None:
    """A config file or a stored run can hold anything."""
    if key != "protocol.order" and (kind := _KINDS.get(type(default))):  # It may hold names.
        require(key, value, kind.accepts(value), kind.wanted)
    finite = all(abs(x) <= _LARGEST_FLOAT for x in _items(value) if isinstance(x, int | float))
    require(key, value, finite, f"a finite number, at most {_LARGEST_FLOAT}")


def _check_counts(flat: Flat) -> None:
    for key in flat.keys() - bounds_of(flat).keys():
        if not key.endswith("seed") and not key.startswith("options."):
            counts = [abs(x) for x in _items(flat[key]) if isinstance(x, int)]
            small = max(counts, default=0) <= _LARGEST_COUNT
            require(key, flat[key], small, f"at most {_LARGEST_COUNT}")


def check_each_key(flat: Flat) -> None:
    defaults = with_defaults({})
    for key, value in flat.items():
        _check_kind(key, value, defaults.get(key))
        rule = next(rule for pattern, rule in _RULES.items() if fnmatch(key, pattern))
        require(key, value, rule.accepts(value), rule.wanted)


def _check_sizes(settings: Settings) -> None:
    transform = settings.transform
    sizes = [transform.image_size, transform.view_size]
    for name, recipe in {"base": settings.base, "incremental": settings.incremental}.items():
        paired = len(recipe.grow_at) == len(recipe.sizes)
        require(f"{name}.grow_at", recipe.grow_at, paired, f"one share for each of {name}.sizes")
        small = all(size <= transform.image_size for size in recipe.sizes)
        wanted = f"sizes up to data.image_size, {transform.image_size}, or {name}.sizes= for none"
        require(f"{name}.sizes", recipe.sizes, small, wanted)
        sizes += recipe.sizes
    settings.architecture.check(min(sizes))


def validate(flat: Flat) -> None:
    check_each_key(flat)
    _check_counts(flat)
    method = find_method(flat["method"])
    settings = settings_of(flat)
    _check_sizes(settings)
    method.check(options_of(method, flat), settings.architecture)
    if method.needs_exemplars and not settings.memory.quota(1):
        raise InputError(
            f"memory.per_class can't be 0: {settings.method} needs exemplars. Give 1 or more, or "
            "set memory.total."
        )


def validate_protocol(flat: Flat, given: Set[str]) -> None:
    """In PyCIL and in papers, a base of 0 ("B0") means tasks that all have the increment's size."""
    if not flat["protocol.base_classes"] and "protocol.increment" in given:
        increment = flat["protocol.increment"]
        raise InputError(
            "protocol.base_classes is 0, which puts every class in one task, so the "
            f"protocol.increment of {increment} would do nothing. For tasks of {increment} classes "
            f"each, give protocol.base_classes={increment}. For one task, leave protocol.increment "
            "out."
        )


def validate_batches(flat: Flat, given: Set[str], devices: int) -> None:
    """Any batch runs on any devices, but one that they don't divide wastes some of them. That is
    refused only in the keys `given`, which the user is choosing now."""
    for key in ("base.batch_size", "incremental.batch_size"):
        if key in given and (size := flat[key]) % devices:
            raise InputError(
                f"{key} is {size}, which {devices} devices don't divide. Give a multiple of "
                f"{devices}, such as {-(-size // devices) * devices}."
            )
