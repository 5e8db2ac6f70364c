"""Opens a safetensors file without reading its values, or says what the file is instead."""

import dataclasses
import functools
import re
import tempfile
from collections.abc import Callable, Mapping

import ml_dtypes  # noqa: F401  It teaches numpy the name "bfloat16", which safetensors asks for.
import numpy as np
import safetensors
from etils import epath

from cil_jax._errors import InputError
from cil_jax._storage import bounded_reading, fileio

CONVERT = (
    "cil-jax reads only safetensors, and never unpickles a file. Load the model in PyTorch, if you "
    "trust it, and call safetensors.torch.save_model(model, 'model.safetensors')."
)
_LENGTH_BYTES = 8  # A file starts with its JSON header's length.


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    """Its values are read on first use, so a model can be refused for its shapes alone."""

    shape: tuple[int, ...]
    dtype: str  # As safetensors names it.
    read: Callable[[], np.ndarray]

    @functools.cached_property
    def values(self) -> np.ndarray:
        with np.errstate(over="ignore"):  # An infinity is refused later, by name.
            return self.read().astype(np.float32, copy=False)


Tensors = Mapping[str, StoredTensor]


def open_tensors(path: epath.Path, fetch_again: str) -> Tensors:
    """Returns the tensors of a local or remote file.

    Args:
        path: The file.
        fetch_again: A sentence that says how to get a whole copy of it.

    Raises:
        InputError: It is no whole safetensors file.
    """
    with path.open("rb") as file:
        start = file.read(256)
    if fault := _fault_of(start, fetch_again):
        raise InputError(f"'{path}' {fault}")
    with tempfile.TemporaryDirectory() as scratch:  # A mapped file outlives its name.
        local = path.copy(f"{scratch}/copy") if fileio.is_remote(path) else path
        try:
            opened = safetensors.safe_open(local, "numpy")
        except safetensors.SafetensorError as error:
            raise InputError(
                f"'{path}' is cut short or damaged, at {path.stat().length:,} bytes ({error}). "
                f"{fetch_again}"
            ) from error

    def stored(key: str) -> StoredTensor:
        view = opened.get_slice(key)
        read = functools.partial(opened.get_tensor, key)
        return StoredTensor(tuple(view.get_shape()), view.get_dtype(), read)

    return {key: stored(key) for key in opened.keys()}  # noqa: SIM118  It is no dict.


def _fault_of(start: bytes, fetch_again: str) -> str | None:
    """What a file that starts so is, and the cure; None if it starts as safetensors do."""
    length = int.from_bytes(start[:_LENGTH_BYTES], "little")
    if start[_LENGTH_BYTES:].startswith(b"{") and length < 2**32:  # Text would spell more.
        limit = bounded_reading.MAX_JSON_BYTES
        if length <= limit:
            return None
        return (
            f"has a header of over {limit // bounded_reading.MEGABYTE} MB, the limit. Save the "
            "model alone, without other data."
        )
    if len(start) <= _LENGTH_BYTES or not any(start):
        return f"is empty or cut short. {fetch_again}"
    if start.startswith(b"version https://git-lfs"):
        return (
            "is a Git LFS pointer, and not the weights. Run `git lfs install && git lfs pull` in "
            "its repository, or give the model's hub name."
        )
    if re.match(rb"\s*<(!doctype|html|\?xml)", start, re.IGNORECASE):
        return (
            "is a web page, and not the weights. Give the model's hub name, or download the file "
            "from its own link, which on the hub has /resolve/ in place of /blob/."
        )
    if re.match(rb"\s*\{", start):
        return "is JSON, and not the weights. Give the model's folder, or its hub name."
    if start.startswith((b"PK", b"\x1f\x8b")):
        return f"is a PyTorch checkpoint or an archive. Unpack an archive. {CONVERT}"
    return f"is not a safetensors file. {CONVERT}"
