"""A config, read once into small frozen records. The records' defaults are the config's."""

import dataclasses
from typing import Any

from cil_jax._config.keys import Flat, record_of
from cil_jax._data.images.transform import Transform
from cil_jax._data.memory import Memory
from cil_jax._engine.execution import Execution
from cil_jax._engine.method import Method
from cil_jax._engine.optimisation.recipes import Recipe
from cil_jax._methods import find_method, section_of
from cil_jax._models import ARCHITECTURES
from cil_jax._models.interface import Architecture

PAPER_RECIPE = Recipe(90, 256, 0.1, "step", (1 / 3, 2 / 3), weight_decay=1e-4)


@dataclasses.dataclass(frozen=True)
class DataSet:
    """The `data.*` keys that don't shape an image."""

    path: str = ""
    name: str = "imagenet2012"
    held_out_share: float = 0.2
    dev_from: str = "test"
    resident_bytes: int = 1 << 30
    max_broken: float = 0.05


@dataclasses.dataclass(frozen=True)
class Protocol:
    base_classes: int = 500
    increment: int = 50
    max_tasks: int = 0
    order_seed: int = 1357
    order: tuple[int | str, ...] = ()
    first_classes: int = 0


@dataclasses.dataclass(frozen=True)
class ModelChoice:
    """The `model.*` keys that every architecture has."""

    architecture: str = "resnet"
    precision: str = "auto"
    pretrained: str = ""
    prefix: str = ""


@dataclasses.dataclass(frozen=True)
class Settings:
    method: str
    seed: int
    data: DataSet
    transform: Transform
    protocol: Protocol
    model: ModelChoice
    architecture: Architecture  # In float32, and without the CPU's kernels.
    memory: Memory
    base: Recipe
    incremental: Recipe
    freeze_trunk: bool
    views: int
    execution: Execution

    def network(self, platform: str, precision: str = "") -> Architecture:
        """The backbone as it computes on a platform."""
        dtype = precision or self.model.precision
        if dtype == "auto":
            exact = platform == "cpu" or find_method(self.method).needs_float32
            dtype = "float32" if exact else "bfloat16"
        kernels = platform == "cpu" and dtype == "float32" and self.execution.cpu_kernels
        return computing(self.architecture, dtype=dtype, cpu_kernels=kernels)


def computing(network: Architecture, **how: object) -> Architecture:
    """The same network, with other values of the fields that say how to compute."""
    return dataclasses.replace(network, **how)  # type: ignore[type-var]


def architecture_of(flat: Flat) -> Architecture:
    kind = ARCHITECTURES[flat["model.architecture"]]
    return record_of(kind(), flat, kind.section)


def settings_of(flat: Flat) -> Settings:
    return Settings(
        method=flat["method"],
        seed=flat["seed"],
        data=record_of(DataSet(), flat, "data"),
        transform=record_of(Transform(), flat, "data"),
        protocol=record_of(Protocol(), flat, "protocol"),
        model=record_of(ModelChoice(), flat, "model"),
        architecture=architecture_of(flat),
        memory=record_of(Memory(), flat, "memory"),
        base=record_of(PAPER_RECIPE, flat, "base"),
        incremental=record_of(PAPER_RECIPE, flat, "incremental"),
        freeze_trunk=flat["base.freeze_trunk"],
        views=flat["incremental.views"],
        execution=record_of(Execution(), flat, "run"),
    )


def options_of(method: Method, flat: Flat) -> Any:
    return record_of(method.options(), flat, section_of(flat["method"]))
