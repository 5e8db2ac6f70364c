"""Class-incremental image classification in JAX. Only the names in `__all__` are public."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cil_jax._api import add, load, train
    from cil_jax._config.defaults import default_config
    from cil_jax._config.loading import load_config
    from cil_jax._engine.stages import Extract, Fit, Method, Task
    from cil_jax._errors import InputError
    from cil_jax._inference.model import Model

# Imported on first use, so that `cil-jax --help` doesn't wait for JAX.
_HOMES = {
    "_api": ("add", "load", "train"),
    "_config.defaults": ("default_config",),
    "_config.loading": ("load_config",),
    "_engine.stages": ("Extract", "Fit", "Method", "Task"),
    "_errors": ("InputError",),
    "_inference.model": ("Model",),
}
__all__ = [
    "Extract",
    "Fit",
    "InputError",
    "Method",
    "Model",
    "Task",
    "add",
    "default_config",
    "load",
    "load_config",
    "train",
]


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
