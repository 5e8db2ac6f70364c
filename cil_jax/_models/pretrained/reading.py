"""A model that somebody else trained: its architecture, preprocessing, variables and head.

Every tensor is used, known to be harmless, or named in a refusal, so nothing changes in silence.
"""

import contextlib
import functools
import logging
import os
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from flax import traverse_util

from cil_jax._errors import InputError, some_of
from cil_jax._models import ARCHITECTURES
from cil_jax._models.interface import Architecture, Variables
from cil_jax._models.pretrained import (
    timm_config,
    timm_vit,
    torchvision_resnet,
    torchvision_vit,
    transformers_config,
    transformers_resnet,
    transformers_vit,
)
from cil_jax._models.pretrained.files import MERGE_ADAPTER, TRAINING, Json, ModelFiles
from cil_jax._models.pretrained.layout import HEAD, TIMM, Keys, Layout, Reader
from cil_jax._models.pretrained.tensors import Tensors

LAYOUTS = (
    torchvision_resnet.LAYOUT,
    transformers_resnet.LAYOUT,
    torchvision_vit.LAYOUT,
    timm_vit.LAYOUT,
    transformers_vit.VIT,
    transformers_vit.DINOV2,
)
# A layer after the backbone that scores nothing.
_NECK = re.compile(r"(^|\.)(pooler|pre_logits)\.")
_ADAPTER = re.compile(r"\.(lora_[AB]|base_layer)\.")
_log = logging.getLogger(__name__)


class _Copy(NamedTuple):
    prefix: str
    layout: Layout


def _copies(tensors: Tensors) -> list[_Copy]:
    return [
        _Copy(key.removesuffix(layout.marker), layout)
        for key in sorted(tensors)
        for layout in LAYOUTS
        if key.endswith(layout.marker)
    ]


def _root(prefix: str, other: str) -> str:
    """The shortest start of `prefix` that `other` lacks: its head lies under that too."""
    parts = prefix.split(".")
    shared = len(os.path.commonprefix([parts, other.split(".")]))
    return ".".join(parts[: shared + 1]) + "."


class Pretrained:
    """`name` is a hub name, a folder or a safetensors file. `prefix` chooses among its copies."""

    def __init__(self, name: str, prefix: str = "") -> None:
        self.name = name
        self._files = ModelFiles(name)
        tensors = self._files.tensors()
        if any(map(_ADAPTER.search, tensors)):
            raise InputError(f"{name!r} {MERGE_ADAPTER}")
        copies = _copies(tensors)
        self._prefix, self._layout = chosen = self._choose(copies, prefix, tensors)
        others = tuple(_root(copy.prefix, chosen.prefix) for copy in copies if copy != chosen)
        self._tensors = {k: v for k, v in tensors.items() if not k.startswith(others)}
        if chosen.prefix and any(not copy.prefix for copy in copies):
            self._tensors = {k: v for k, v in tensors.items() if k.startswith(_root(prefix, ""))}
        self._reader = Reader(name, self._tensors, chosen.prefix, shapes_only=True)

    def _choose(self, copies: list[_Copy], prefix: str, tensors: Tensors) -> _Copy:
        if not copies:
            names = some_of(sorted(tensors), 4)
            raise InputError(
                f"{self.name!r} is in no known layout: its tensors are {names}. Give a ResNet, a "
                "ViT or a DINOv2 as torchvision, timm or transformers save it."
            )
        if len(copies) == 1 and not prefix:
            return copies[0]
        for copy in copies:
            if prefix and copy.prefix.rstrip(".") == prefix.rstrip("."):
                return copy
        choices = some_of(copy.prefix or "." for copy in copies)
        raise InputError(
            f"{self.name!r} holds {len(copies)} network(s), under the prefixes {choices}. Choose "
            "one with --config.model.prefix=PREFIX."
        )

    @functools.cached_property
    def _config(self) -> Json:
        """Empty unless the layout's own library wrote it. A folder may hold several models."""
        config = timm_config.as_nested(self._files.json("config.json"))
        return config if self._layout.config_marker in config else {}

    @contextlib.contextmanager
    def _reading_json(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (KeyError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
            raise InputError(
                f"The JSON files of {self.name!r} are not as timm or transformers write them "
                f"({type(error).__name__}: {error}). Restore them."
            ) from error

    def architecture(self) -> Keys:
        """The keys of its network. A value is None if the files leave it open."""
        with self._reading_json():
            keys = self._layout.keys(self._reader, self._config)
        return keys | {"model.architecture": self._layout.architecture}

    def preprocessing(self) -> Keys:
        """The `data.*` keys of its test transform; empty if its files don't give it."""
        with self._reading_json():
            if TIMM in self._config:
                return timm_config.preprocessing(self._reader, self._config)
            stated = self._files.json("preprocessor_config.json") if self._config else {}
            if not stated:
                return {}
            return transformers_config.preprocessing(self._reader, self._config, stated)

    def class_names(self) -> list[str]:
        """In label order; empty if its files don't give them."""
        library = timm_config if TIMM in self._config else transformers_config
        with self._reading_json():
            names = library.class_names(self._config)
            "".join(names).encode()  # JSON can hold half of a character, which no file can store.
        return names

    def _left_over(self) -> list[str]:
        idle = {self._prefix + key for key in self._layout.idle}
        left = self._tensors.keys() - self._reader.taken - idle
        return sorted(key for key in left if not TRAINING.search(key))

    def _require_shapes_of(self, network: Architecture) -> None:
        if not isinstance(network, ARCHITECTURES[self._layout.architecture]):
            self._reader.refuse(
                f"is {self._layout.title}. Leave model.architecture out, or give other weights."
            )
        self._reader.taken.clear()
        for path, wanted in traverse_util.flatten_dict(network.shapes()).items():
            array = self._layout.array(self._reader, path)
            if array.shape != wanted.shape:
                self._reader.refuse(
                    f"has {list(array.shape)} for {'/'.join(path[1:])}, where {self._layout.title} "
                    f"has {list(wanted.shape)}. It is a variant that is not supported."
                )
        inside = [key for key in self._left_over() if key.startswith(self._prefix)]
        if unknown := [key for key in inside if not HEAD.match(key.removeprefix(self._prefix))]:
            self._reader.refuse(
                f"has tensors that {self._layout.title} lacks: {some_of(unknown, 4)}. Its "
                "predictions can't be reproduced. If the model doesn't use them, save it without."
            )

    def variables(self, network: Architecture) -> Variables:
        """Values are read only once every name and shape has been found to fit."""
        self._require_shapes_of(network)
        reader = Reader(self.name, self._tensors, self._prefix)
        paths = traverse_util.flatten_dict(network.shapes())
        arrays = {path: np.ascontiguousarray(self._layout.array(reader, path)) for path in paths}
        nested = traverse_util.unflatten_dict(arrays)
        return Variables(params=nested["params"], batch_stats=nested.get("batch_stats", {}))

    def linear_head(self, feature_size: int) -> Mapping[str, np.ndarray]:
        """The `weight` and `bias` of all that `variables` left over."""
        left = self._left_over()
        hint = "To use only its backbone, train --config=folder with model.pretrained set to it."
        if all(map(_NECK.search, left)):
            self._reader.refuse(f"has no classifier, so it has no classes to import. {hint}")
        layer = left[-1].removesuffix("weight")
        plain = HEAD.search(layer) and left in ([f"{layer}weight"], [f"{layer}bias", left[-1]])
        if not plain or self._tensors[left[-1]].shape[1:] != (feature_size,):
            self._reader.refuse(
                f"has more or other than one linear layer on its {feature_size} features: "
                f"{some_of(left)}. If the model doesn't use some of these, save it without. {hint}"
            )
        problem = self._config.get("problem_type")
        if problem in ("multi_label_classification", "regression"):
            self._reader.refuse(f"was trained for {problem}, and not to choose one class. {hint}")
        whole = Reader(self.name, self._tensors, layer)
        weight = whole.take("weight")
        if "bias" not in whole:
            _log.warning("The classifier has no bias. It is taken as linear, and not as cosine")
        bias = whole.take("bias", axes=1) if "bias" in whole else np.zeros(len(weight), np.float32)
        if len(bias) != len(weight):
            self._reader.refuse(f"has {len(weight)} rows and {len(bias)} biases in {layer!r}.")
        return {"weight": weight, "bias": bias}
