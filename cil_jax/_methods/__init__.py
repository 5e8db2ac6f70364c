"""The methods. None imports another; what they share is in `common`."""

import importlib
from pathlib import Path

from cil_jax._config.loading import run_python_file
from cil_jax._engine.stages import Method
from cil_jax._errors import InputError


def find_method(name: str) -> Method:
    """A built-in method, or the `METHOD` of a researcher's own file."""
    if not name.endswith(".py"):
        return importlib.import_module(f"{__name__}.{name}").METHOD
    if not Path(name).is_file():
        raise InputError(f"The method file {name!r} doesn't exist. Put it there, or fix `method`.")
    method = getattr(run_python_file(Path(name)), "METHOD", None)
    if not isinstance(method, Method):
        raise InputError(f"{name!r} defines no method. Set METHOD = cil_jax.Method(...) in it.")
    return method
