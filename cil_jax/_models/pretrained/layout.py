"""What a weight layout is, and the reader that it takes its tensors from."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import NoReturn

import numpy as np

from cil_jax._errors import InputError
from cil_jax._models.pretrained.files import Json
from cil_jax._models.pretrained.tensors import Tensors

Keys = dict[str, object]  # Config keys, dotted.
Path = tuple[str, ...]  # Of an array in a network's variables.
HEAD = re.compile(r"(^|\.)(fc|heads?|classifier|linear|linear_head|pooler|pre_logits)\.")
TIMM = "pretrained_cfg"  # Keys that tell which library wrote a config.json.
TRANSFORMERS = "model_type"
_MOST_AXES = 4


class Reader:
    """One network's tensors, under their layout's own names. It notes which were taken.

    With `shapes_only` it reads no value, and gives blank arrays that take no memory.
    """

    def __init__(self, name: str, tensors: Tensors, prefix: str, shapes_only: bool = False) -> None:
        self.name = name
        self.taken: set[str] = set()
        self._tensors = tensors
        self._prefix = prefix
        self._shapes_only = shapes_only

    def __contains__(self, key: str) -> bool:
        return self._prefix + key in self._tensors

    def refuse(self, reason: str) -> NoReturn:
        raise InputError(f"{self.name!r} {reason}")

    def take(self, key: str, axes: int | None = None) -> np.ndarray:
        whole = self._prefix + key
        if key not in self:
            self.refuse(f"lacks the tensor {whole!r}. It is incomplete, or not a plain model.")
        shape = self._tensors[whole].shape
        if 0 in shape or len(shape) > _MOST_AXES or axes not in (None, len(shape)):
            self.refuse(f"has {whole!r} in the shape {list(shape)}, which no such model has.")
        self.taken.add(whole)
        if self._shapes_only:
            return np.broadcast_to(False, shape)
        tensor = self._tensors[whole].values
        if not np.isfinite(tensor).all():
            self.refuse(f"has non-finite values in {whole!r}. Export it again.")
        if key.endswith("running_var") and tensor.min() < 0:
            self.refuse(f"has a variance below zero in {whole!r}. Export it again.")
        return tensor

    def first_layer(self, key: str) -> np.ndarray:
        """The convolution [outputs, colours, side, side] that reads the picture."""
        weight = self.take(key, axes=4)
        if weight.shape[1] != 3:
            self.refuse(
                f"reads {weight.shape[1]} channel(s), and only models of three (RGB) are supported."
            )
        return weight

    def has_head_on(self, features: int) -> bool:
        heads = (tensor for key, tensor in self._tensors.items() if HEAD.search(key))
        return any(tensor.shape[1:] == (features,) for tensor in heads)

    def count(self, pattern: str) -> int:
        """How many of 0, 1, 2... make `pattern` a tensor's name."""
        return next(n for n in range(len(self._tensors) + 1) if pattern.format(n) not in self)

    def require_plain(self, config: Json, plain: Mapping[str, tuple[object, ...]]) -> None:
        """Refuses the settings that change a model's output but none of its tensors."""
        for key, allowed in plain.items():
            if config.get(key, allowed[0]) not in allowed:
                self.refuse(
                    f"has {key}={config[key]!r} in its config.json, and only {allowed[0]!r} is "
                    "supported."
                )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layout:
    """How one library names one architecture's tensors."""

    title: str
    architecture: str
    config_marker: str = ""  # TIMM or TRANSFORMERS, if its library writes a config.json.
    marker: str  # A tensor that this layout alone has. What precedes it is a wrapper's prefix.
    keys: Callable[[Reader, Json], Keys]  # The `model.*` keys, from the tensors and config.json.
    array: Callable[[Reader, Path], np.ndarray]  # One of the variables, in our axis order.
    idle: tuple[str, ...] = ()  # Tensors that no prediction reads.
