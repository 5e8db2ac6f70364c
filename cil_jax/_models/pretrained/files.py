"""Finds a model's files, on a disk or on the Hugging Face hub, and reads them."""

import dataclasses
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import safetensors
from etils import epath
from ml_dtypes import bfloat16

from cil_jax._errors import InputError, some_of
from cil_jax._storage.fileio import resolve

Tensors = Mapping[str, np.ndarray]
Json = Mapping[str, Any]
_WEIGHTS = "model.safetensors"
_SHARDS = "model.safetensors.index.json"
_DTYPES = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": bfloat16}
# What a training script saves beside its model.
TRAINING = re.compile(r"(^|\.)(\w*criterion\w*|(\w+_)?loss(_\w+)?|optimi[sz]er|\w*metrics?)\.")
_CONVERT = (
    "cil-jax never unpickles a file; convert a PyTorch checkpoint that you trust with "
    "safetensors.torch.save_file(model.state_dict(), 'model.safetensors')."
)
_UNREACHED = (
    "Check the name and the connection, and for a private model set HF_TOKEN; or give a "
    "downloaded model's folder or a .safetensors file."
)
_HUB_HINTS: Mapping[str | None, str] = {
    "GatedRepo": "It is gated: accept its terms on its page, and set HF_TOKEN to your token.",
    "RevisionNotFound": "After the @, give one of its branches, tags or commits.",
}


def is_hub_name(name: str) -> bool:
    looks_like_file = name.endswith((".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".onnx"))
    shaped = re.fullmatch(r"\w[\w.-]*/[\w.-]+(@\w[\w./-]*)?", name) is not None
    return shaped and not looks_like_file and not resolve(name).exists()


@dataclasses.dataclass(frozen=True)
class ModelFiles:
    name: str  # A hub name with an optional @revision, a folder or a safetensors file.

    def _download(self, file: str) -> epath.Path | None:
        import huggingface_hub

        repository, _, revision = self.name.partition("@")
        wanted: Json = {"repo_id": repository, "filename": file, "revision": revision or None}
        try:
            return resolve(huggingface_hub.hf_hub_download(**wanted))
        except Exception as error:  # The hub's client raises a wide range of network errors.
            # Only the hub's own word shows that a file is absent, and not merely out of reach.
            # The client's cache remembers that word, and answers with a marker that is no path.
            answer = getattr(error, "response", None)
            code = answer.headers.get("X-Error-Code") if answer is not None else None
            with suppress(ValueError):  # The hub allows no such name.
                cached = huggingface_hub.try_to_load_from_cache(**wanted)
                if code == "EntryNotFound" or not isinstance(cached, str | None):
                    return None
            raise InputError(
                f"{self.name!r} is not a local file, and the Hugging Face hub gave no {file} for "
                f"it ({type(error).__name__}). {_HUB_HINTS.get(code, _UNREACHED)}"
            ) from error

    def _find(self, file: str) -> epath.Path | None:
        if is_hub_name(self.name):
            return self._download(file)
        given = resolve(self.name)
        path = (given if given.is_dir() else given.parent) / file
        return path if path.is_file() else None

    def json(self, file: str) -> Json:
        """One of the files beside the weights; empty if there is none."""
        path = self._find(file)
        try:
            return dict(json.loads(path.read_bytes())) if path else {}
        except (ValueError, TypeError) as error:
            raise InputError(f"'{path}' is not a JSON object ({error}). Restore it.") from error

    def _weight_files(self) -> list[epath.Path]:
        given = resolve(self.name)
        if given.is_file():
            return [given]
        if is_hub_name(self.name) or given.is_dir():
            if whole := self._find(_WEIGHTS):
                return [whole]
            shards = sorted(set(self.json(_SHARDS).get("weight_map", {}).values()))
            found = [path for shard in shards if (path := self._find(epath.Path(shard).name))]
            if found and len(found) == len(shards):
                return found
        raise InputError(
            f"There are no weights at {self.name!r}. Give a .safetensors file, a hub name, or a "
            f"folder that holds {_WEIGHTS}. {_CONVERT}"
        )

    def tensors(self) -> Tensors:
        """Every tensor as float32, less the counters and indices that no prediction reads."""
        stored = []
        for path in self._weight_files():
            try:
                stored += safetensors.deserialize(path.read_bytes())
            except safetensors.SafetensorError as error:
                raise InputError(
                    f"'{path}' is not a whole safetensors file ({error}). {_CONVERT}"
                ) from error
        others = {key: tensor for key, tensor in stored if tensor["dtype"] not in _DTYPES}
        if packed := [key for key, tensor in others.items() if _is_quantised(key, tensor["dtype"])]:
            raise InputError(
                f"{self.name!r} is quantised: {some_of(sorted(packed), 3)} are not floating-point "
                "tensors of 16 bits or more. Give the model as it was before that."
            )
        with np.errstate(over="ignore"):  # An infinity is refused later, by name.
            return {key: _as_float32(tensor) for key, tensor in stored if key not in others}


def _is_quantised(key: str, dtype: str) -> bool:
    narrow = dtype in ("I8", "U8") or dtype.startswith("F")
    return (narrow or key.endswith("weight")) and not TRAINING.search(key)


def _as_float32(tensor: Json) -> np.ndarray:
    values = np.frombuffer(tensor["data"], _DTYPES[tensor["dtype"]])
    return values.reshape(tensor["shape"]).astype(np.float32, copy=False)
