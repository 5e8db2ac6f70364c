"""Refuses a run's JSON file that no command could have written."""

from typing import Annotated, NotRequired, TypedDict

from etils import epath
from msgspec import Meta

from cil_jax._config import validation
from cil_jax._config.defaults import with_defaults
from cil_jax._config.keys import Flat
from cil_jax._errors import InputError
from cil_jax._run.store.record import Json
from cil_jax._storage import fileio

_Points = Annotated[float, Meta(ge=-100.001, le=100.001)] | None  # A mean may be rounded past 100.
_Count = Annotated[int, Meta(ge=0, le=2**62)]
_Filled = Meta(min_length=1)


class _Step(TypedDict):
    acc_all: _Points
    acc_avg: _Points
    task_acc: list[_Points]
    base_acc: NotRequired[_Points]
    novel_acc: NotRequired[_Points]
    acc_all_with_dev: NotRequired[_Points]
    trade_off: NotRequired[Annotated[list[tuple[_Points, _Points, _Points]], _Filled]]


class _Variant(TypedDict):
    acc_all: _Points
    acc_avg: _Points
    forgetting: _Points
    top5: NotRequired[_Points]
    acc_all_with_dev: NotRequired[_Points]
    parameters: NotRequired[_Count]
    steps: Annotated[list[_Step], _Filled]


class _Data(TypedDict):
    training_images: _Count


class _TestSplit(TypedDict):
    images: _Count


class _Release(TypedDict, total=False):
    old_before: _Points
    old_after: _Points
    new_after: _Points


class _Results(TypedDict):
    """What `report` reads."""

    method: str
    classes: list[str]
    tasks: list[_Count]
    finished: bool
    variants: Annotated[dict[str, _Variant], _Filled]
    test_split: _TestSplit
    data: _Data
    parameters: _Count
    exemplar_bytes: _Count
    statistics_bytes: _Count
    seconds: Annotated[float, Meta(ge=0, le=1e15)]
    config: Flat
    versions: NotRequired[dict[str, str]]
    parent: NotRequired[str | None]
    release: NotRequired[_Release]


def _require(path: epath.Path, sound: bool, fault: str) -> None:
    if not sound:
        raise fileio.DamagedFile(f"'{path}' is damaged ({fault}). Restore it from a copy.")


def _require_config(path: epath.Path, config: Flat) -> None:
    config = with_defaults(config)
    try:
        validation.check_each_key(config)
    except InputError as error:
        _require(path, False, str(error).partition(". Give ")[0])
    sections = {key[:end] for key in config for end, letter in enumerate(key) if letter == "."}
    _require(path, not (sections | {"options"}) & config.keys(), "a section has a value")


def require_manifest(path: epath.Path, content: Json, shape: type) -> None:
    fileio.require_shape(path, content, shape)
    _require_config(path, content["config"])
    tasks = content["tasks"]
    labels = {label for task in tasks for label in task}
    whole = bool(tasks) and all(tasks) and labels == set(range(len(content["classes"])))
    _require(path, whole, "its tasks don't fit its classes")
    first = content.get("first_readable", 0)
    _require(path, 0 <= first <= len(tasks), "its first_readable is no task")


def require_results(path: epath.Path, content: Json) -> None:
    fileio.require_shape(path, content, _Results)
    _require_config(path, content["config"])
    variants = [variant["steps"] for variant in content["variants"].values()]
    count = len(variants[0])
    tasks = content["tasks"]
    in_step = count <= len(tasks) and all(len(steps) == count for steps in variants)
    in_step &= all(len(step["task_acc"]) <= count for steps in variants for step in steps)
    _require(path, in_step and sum(tasks[:count]) > 0, "its steps don't fit its tasks")
    if any("trade_off" in steps[-1] for steps in variants):
        marked = all({"base_acc", "novel_acc"} <= steps[-1].keys() for steps in variants)
        _require(path, marked, "a trade-off lacks its points")
