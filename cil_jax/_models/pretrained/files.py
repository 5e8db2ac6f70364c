"""Finds a model's files, on a disk or on the Hugging Face hub, and reads them."""

import dataclasses
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NoReturn

import msgspec
from etils import epath

from cil_jax._errors import InputError, some_of
from cil_jax._models.pretrained.tensors import CONVERT, Tensors, open_tensors
from cil_jax._storage import bounded_reading
from cil_jax._storage.fileio import resolve

Json = Mapping[str, Any]
_WEIGHTS = "model.safetensors"
_SHARDS = "model.safetensors.index.json"
_SHARD_NAME = re.compile(r"-\d+-of-(?!0*1\.)\d+\.safetensors$")
_FLOATS = ("F64", "F32", "F16", "BF16")
# What a training script saves beside its model.
TRAINING = re.compile(r"(^|\.)(\w*criterion\w*|(\w+_)?loss(_\w+)?|optimi[sz]er|\w*metrics?)\.")
MERGE_ADAPTER = (
    "holds a PEFT adapter, such as LoRA, which is a change to another model. Load it with peft, "
    "call model.merge_and_unload().save_pretrained(FOLDER), save the image processor there too, "
    "and give that folder."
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
        content = bounded_reading.read_json(path) if path else {}
        if not isinstance(content, dict):
            raise InputError(f"'{path}' is not a JSON object. {self._fetch_again}")
        return content

    @property
    def _fetch_again(self) -> str:
        if not is_hub_name(self.name):
            return "Download or copy it again."
        return f"Run `hf download {self.name.replace('@', ' --revision ')} --force-download`."

    def _shards(self) -> list[epath.Path]:
        try:
            places = msgspec.convert(self.json(_SHARDS).get("weight_map", {}), dict[str, str])
        except msgspec.ValidationError as error:
            raise InputError(
                f"The {_SHARDS} of {self.name!r} is damaged ({error}). {self._fetch_again}"
            ) from error
        shards = {name: self._find(epath.Path(name).name) for name in sorted({*places.values()})}
        if missing := [name for name, path in shards.items() if not path]:
            raise InputError(
                f"{self.name!r} lacks {len(missing)} of its {len(shards)} shards: "
                f"{some_of(missing, 3)}. Download or copy those too."
            )
        return [path for path in shards.values() if path]

    def _refuse_for_lack_of_weights(self) -> NoReturn:
        given = resolve(self.name)
        if (is_hub_name(self.name) or given.is_dir()) and self._find("adapter_config.json"):
            raise InputError(f"{self.name!r} {MERGE_ADAPTER}")
        # The last pattern is that of a model's folder in the hub's cache.
        patterns = [f"{folder}*.safetensors" for folder in ("", "*/", "snapshots/*/")]
        inside = (path for pattern in patterns if given.is_dir() for path in given.glob(pattern))
        others = sorted(path for path in inside if path.is_file())
        if any(path.parent == given and _SHARD_NAME.search(path.name) for path in others):
            raise InputError(f"{self.name!r} has shards, but no {_SHARDS}. Put that beside them.")
        if others:
            models = {path.parent if _SHARD_NAME.search(path.name) else path for path in others}
            raise InputError(
                f"{self.name!r} has no {_WEIGHTS} of its own. Give the model that you mean: "
                f"{some_of(sorted(models), 3)}."
            )
        raise InputError(
            f"There are no weights at {self.name!r}. Give a .safetensors file, a hub name, or a "
            f"folder that holds {_WEIGHTS}. {CONVERT}"
        )

    def _weight_files(self) -> list[epath.Path]:
        given = resolve(self.name)
        if given.is_file() and _SHARD_NAME.search(given.name):
            raise InputError(
                f"{self.name!r} is one shard of a model. Give the folder that holds them all, with "
                f"their {_SHARDS}."
            )
        if given.is_file():
            return [given]
        if is_hub_name(self.name) or given.is_dir():
            whole = self._find(_WEIGHTS)
            if files := [whole] if whole else self._shards():
                return files
        self._refuse_for_lack_of_weights()

    def tensors(self) -> Tensors:
        """Every tensor, less the counters and indices that no prediction reads."""
        files = (open_tensors(path, self._fetch_again) for path in self._weight_files())
        stored = {key: tensor for tensors in files for key, tensor in tensors.items()}
        others = {key: tensor for key, tensor in stored.items() if tensor.dtype not in _FLOATS}
        if packed := [key for key, tensor in others.items() if _is_quantised(key, tensor.dtype)]:
            raise InputError(
                f"{self.name!r} is quantised: {some_of(sorted(packed), 3)} are not floating-point "
                "tensors of 16 bits or more. Give the model as it was before that."
            )
        return {key: tensor for key, tensor in stored.items() if key not in others}


def _is_quantised(key: str, dtype: str) -> bool:
    narrow = dtype in ("I8", "U8") or dtype.startswith("F")
    return (narrow or key.endswith("weight")) and not TRAINING.search(key)
