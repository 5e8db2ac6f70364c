"""Builds a file of kernels for this processor on first use, and registers it with XLA."""

import ctypes
import functools
import hashlib
import logging
import os
import platform
import shutil
import signal
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from cil_jax._devices import stopping
from cil_jax._storage.fileio import cache_folder, replacing

PANEL = 16  # The kernels work on this many channels at a time.
_FOLDER = Path(__file__).parent
_TARGETS = {
    "convolution": (
        *("conv", "conv_input_gradient", "conv_weight_gradient"),
        *("sums", "pool", "pool_gradient"),
    ),
    "crop": ("crop",),
    "transformer": (
        *("attention", "dense", "layer_norm"),
        *("attention_gradient", "dense_with_slopes", "dense_gradient", "layer_norm_gradient"),
    ),
}
_FLAGS = ("-O3", "-std=c++17", "-shared", "-fPIC", "-ffp-contract=fast", "-w")
_log = logging.getLogger(__name__)


def _build(source: Path) -> Path:
    # A home folder may be shared by different machines, so the processor is part of the name.
    features = getattr(np._core._multiarray_umath, "__cpu_features__", {})  # type: ignore[attr-defined]
    identity = repr((_FLAGS, jax.__version__, platform.machine(), features)).encode()
    text = b"".join(path.read_bytes() for path in (source, *sorted(_FOLDER.glob("*.h"))))
    digest = hashlib.sha256(text + identity).hexdigest()[:16]
    library = cache_folder("kernels") / f"{digest}.so"
    if library.exists():
        return library
    compiler = shutil.which(os.environ.get("CXX", "c++"))
    if compiler is None:
        raise OSError("no C++ compiler was found")
    _log.info("Building the CPU's %s kernels, once for this machine", source.stem)
    native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    command = [compiler, *_FLAGS, native, "-I", jax.ffi.include_dir(), str(source)]
    # Without the shield, the run would save steps of other kernels.
    with replacing(library) as partial, stopping.shielded_from(signal.SIGTERM):
        built = subprocess.run([*command, "-o", str(partial)], capture_output=True, text=True)
        if built.returncode:
            raise OSError(f"{compiler} failed: {built.stderr.strip()[-300:]}")
    return library


@functools.cache
def available(kind: str = "convolution") -> bool:
    """Whether the kernels are ready to call. The first call builds them if it must."""
    try:
        library = ctypes.CDLL(str(_build(_FOLDER / f"{kind}.cc")))
    except OSError as error:
        _log.warning("Using XLA's slower CPU %s kernels, because %s", kind, error)
        return False
    for name in (f"cil_{target}" for target in _TARGETS[kind]):
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(library, name)), platform="cpu")
    return True


def kernel(name: str, *shapes: tuple[int, ...]) -> Callable[..., Any]:
    """The kernel as a function of arrays and attributes, with a float32 result of each shape."""
    results = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    returned: Any = results if len(results) > 1 else results[0]
    return jax.ffi.ffi_call(f"cil_{name}", returned, vmap_method="sequential")
