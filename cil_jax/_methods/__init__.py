"""The methods. Each is written on the public API, and none imports another."""

import functools
import importlib
from pathlib import Path

from cil_jax import InputError, Method
from cil_jax._storage.python_files import run_python_file

BUILT_IN = (
    "fusion",
    "podnet",
    "bic",
    "icarl",
    "finetune",
    "joint",
    "probe",
    "lwf",
    "wa",
    "lucir",
    "der",
    "foster",
    "ncm",
    "ranpac",
    "acil",
    "fecam",
    "slca",
    "l2p",
    "dualprompt",
    "coda_prompt",
    "aper",
    "ease",
    "inflora",
    "adapter_chain",
)


def is_file(name: str) -> bool:
    """Whether a config's `method` names a researcher's own file."""
    return name.endswith(".py")


def section_of(name: str) -> str:
    """Where a config holds the method's options."""
    return "options" if is_file(name) else name


def built_in(name: str) -> Method | None:
    """The method, if it can be had without running anybody's file."""
    return importlib.import_module(f"{__name__}.{name}").METHOD if name in BUILT_IN else None


@functools.lru_cache(maxsize=1)  # So that one command runs the file once.
def _in_file(name: str, content: bytes) -> Method:
    method = getattr(run_python_file(Path(name)), "METHOD", None)
    if not isinstance(method, Method):
        raise InputError(f"{name!r} defines no method. Set METHOD = cil_jax.Method(...) in it.")
    return method


def find_method(name: str) -> Method:
    """A built-in method, or the `METHOD` of a file that the caller trusts."""
    if method := built_in(name):
        return method
    if not is_file(name):
        raise InputError(
            f"method can't be {name!r}. Give one of {', '.join(BUILT_IN)}, or a .py file."
        )
    path = Path(name).expanduser().absolute()
    if not path.is_file():
        raise InputError(f"The method file {name!r} doesn't exist. Put it there, or fix `method`.")
    return _in_file(str(path), path.read_bytes())
