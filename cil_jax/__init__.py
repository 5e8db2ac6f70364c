"""Class-incremental image classification in JAX. Only the names in `__all__` are public."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cil_jax._api import (
        add,
        audit,
        check,
        compact,
        edit,
        evaluate,
        export,
        import_model,
        info,
        load,
        pack,
        predict,
        refit,
        report,
        sweep,
        train,
    )
    from cil_jax._config.defaults import default_config
    from cil_jax._config.loading import load_config
    from cil_jax._data.batches import Batch, Pieces, Table
    from cil_jax._data.examples import Examples, evened
    from cil_jax._engine.method import Change, Method
    from cil_jax._engine.optimisation.recipes import Recipe
    from cil_jax._engine.stages import Extract, Fit, Stage, named
    from cil_jax._engine.task import State, Task, Updates
    from cil_jax._errors import GateFailed, InputError, require
    from cil_jax._inference.model import Model
    from cil_jax._math import heads
    from cil_jax._math.herding import herd
    from cil_jax._math.losses import cross_entropy, largest
    from cil_jax._math.metrics import accuracies
    from cil_jax._math.padding import NEVER, padded
    from cil_jax._math.trees import Tree
    from cil_jax._methods import common
    from cil_jax._models.adaptation import Adaptation, Adapted
    from cil_jax._models.interface import Backbone, Branching, Transformer, Variables

# Imported on first use, so that `cil-jax --help` doesn't wait for JAX.
_HOMES = {
    "_api": (
        *("train", "refit", "import_model", "add", "edit", "compact", "sweep"),
        *("load", "info", "predict", "evaluate", "audit", "export", "report", "check", "pack"),
    ),
    "_models.adaptation": ("Adaptation", "Adapted"),
    "_models.interface": ("Backbone", "Branching", "Transformer", "Variables"),
    "_config.defaults": ("default_config",),
    "_config.loading": ("load_config",),
    "_data.batches": ("Batch", "Pieces", "Table"),
    "_data.examples": ("Examples", "evened"),
    "_engine.method": ("Change", "Method"),
    "_engine.stages": ("Extract", "Fit", "Stage", "named"),
    "_engine.task": ("State", "Task", "Updates"),
    "_errors": ("GateFailed", "InputError", "require"),
    "_inference.model": ("Model",),
    "_math.herding": ("herd",),
    "_math.losses": ("cross_entropy", "largest"),
    "_math.metrics": ("accuracies",),
    "_math.padding": ("NEVER", "padded"),
    "_engine.optimisation.recipes": ("Recipe",),
    "_math.trees": ("Tree",),
}
_MODULES = {"common": "_methods.common", "heads": "_math.heads"}
__all__ = [
    "NEVER",
    "Adaptation",
    "Adapted",
    "Backbone",
    "Batch",
    "Branching",
    "Change",
    "Examples",
    "Extract",
    "Fit",
    "GateFailed",
    "InputError",
    "Method",
    "Model",
    "Pieces",
    "Recipe",
    "Stage",
    "State",
    "Table",
    "Task",
    "Transformer",
    "Tree",
    "Updates",
    "Variables",
    "accuracies",
    "add",
    "audit",
    "check",
    "common",
    "compact",
    "cross_entropy",
    "default_config",
    "edit",
    "evaluate",
    "evened",
    "export",
    "heads",
    "herd",
    "import_model",
    "info",
    "largest",
    "load",
    "load_config",
    "named",
    "pack",
    "padded",
    "predict",
    "refit",
    "report",
    "require",
    "sweep",
    "train",
]


def __getattr__(name: str) -> object:
    if name in _MODULES:
        return importlib.import_module(f"{__name__}.{_MODULES[name]}")
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
