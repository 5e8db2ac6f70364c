"""Refuses a config whose values can't work, before any data is read."""

import math
from collections.abc import Callable
from fnmatch import fnmatch
from typing import Any

from ml_collections import ConfigDict

from cil_jax._config.loading import flatten
from cil_jax._errors import InputError

METHODS = ("fusion", "podnet", "bic", "icarl", "finetune", "joint")
Rule = tuple[Callable[[Any], bool], str]


def _one_of(*choices: Any) -> Rule:
    return choices.__contains__, "one of " + ", ".join(map(str, choices))


def _shares(values: list[float]) -> bool:
    return all(0 <= value <= 1 for value in values)


_POSITIVE: Rule = (lambda value: 0 < value < math.inf, "a number above 0")
_SHARE: Rule = (lambda value: 0 < value <= 1, "a number above 0 and at most 1")
_PART: Rule = (lambda value: 0 < value < 1, "a number between 0 and 1")
_GRID: Rule = (lambda values: bool(values) and _shares(values), "some numbers from 0 to 1")
_RULES: dict[str, Rule] = {
    "options.*": (lambda _: True, ""),
    "method": (
        lambda name: name in METHODS or name.endswith(".py"),
        f"one of {', '.join(METHODS)}, or a .py file",
    ),
    "seed": (lambda seed: 0 <= seed < 2**32, "a seed from 0 to 4294967295"),
    "data.image_size": (lambda size: 8 <= size <= 4096, "a size from 8 to 4096"),
    "data.crop_fraction": _SHARE,
    "data.augment": _one_of("resized_crop", "pad_crop", "none"),
    "data.min_area": _SHARE,
    "data.jitter": (
        lambda amounts: len(amounts) == 4 and _shares(amounts) and amounts[3] <= 0.5,
        "brightness, contrast and saturation from 0 to 1, then hue from 0 to 0.5",
    ),
    "data.mean": (lambda mean: len(mean) == 3 and _shares(mean), "three numbers from 0 to 1"),
    "data.std": (lambda std: len(std) == 3 and min(std) > 0, "three numbers above 0"),
    "data.max_broken": (lambda share: 0 <= share <= 1, "a share from 0 to 1"),
    "*.held_out_share": _PART,
    "protocol.increment": _POSITIVE,
    "protocol.order_seed": (lambda seed: -1 <= seed < 2**32, "a seed, or -1 for sorted names"),
    "model.depth": _one_of(10, 18, 32, 34),
    "model.width": _POSITIVE,
    "model.stem": _one_of("7x7_pool", "3x3_pool", "3x3"),
    "model.style": _one_of("standard", "podnet"),
    "model.split": _one_of("layer4", "layer3", "fc"),
    "model.precision": _one_of("auto", "float32", "bfloat16"),
    "*epochs": _POSITIVE,
    "*.batch_size": _POSITIVE,
    "*_rate": _POSITIVE,
    "*.schedule": _one_of("step", "cosine", "smooth_cosine", "constant"),
    "*.drops": (_shares, "shares of the epochs, from 0 to 1"),
    "fusion.combiner": _one_of("transfer", "logits", "replay"),
    "fusion.alphas": _GRID,
    "fusion.betas": _GRID,
    "fusion.seeds": _POSITIVE,
    "fusion.pooling": _one_of("max", "mean"),
    "fusion.replay.rank": _POSITIVE,
    "podnet.proxies": _POSITIVE,
    "*": (
        lambda value: not isinstance(value, int | float) or 0 <= value < math.inf,
        "a number that is 0 or more",
    ),
}


def validate(config: ConfigDict) -> None:
    for key, value in flatten(config).items():
        accepts, wanted = next(rule for pattern, rule in _RULES.items() if fnmatch(key, pattern))
        if not accepts(value):
            raise InputError(f"{key} can't be {value!r}. Give {wanted}.")
    needs_exemplars = config.method in ("fusion", "podnet", "bic", "icarl")
    if needs_exemplars and not (config.memory.per_class or config.memory.total):
        raise InputError(
            f"memory.per_class can't be 0: {config.method} needs exemplars. Give 1 or more, or "
            "set memory.total."
        )
    if config.model.depth == 32 and config.model.style != "podnet":
        raise InputError("model.depth 32 is PODNet's CIFAR network. Set model.style=podnet too.")


def validate_batches(config: ConfigDict, devices: int) -> None:
    for stage in ("base", "incremental"):
        size = config[stage].batch_size
        if size % devices:
            raise InputError(
                f"{stage}.batch_size is {size}, which {devices} devices don't divide. Give a "
                f"multiple of {devices}, such as {-(-size // devices) * devices}."
            )
