"""Reads a sweep's TOML file into the list of its runs, and refuses a wrong one."""

import dataclasses
import hashlib
import itertools
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from cil_jax._config import loading, validation
from cil_jax._config.keys import Flat, flatten
from cil_jax._errors import InputError, did_you_mean
from cil_jax._methods import find_method
from cil_jax._run.operations import training
from cil_jax._storage import bounded_reading, fileio

_PARTS = ("configs", "fixed", "grid")
_LONGEST_NAME = 150
_MOST_RUNS = 10_000
_MOST_BYTES = 10 * bounded_reading.MEGABYTE


@dataclasses.dataclass(frozen=True)
class Member:
    """One run of a sweep."""

    name: str  # Of its folder. It depends on no other run, so a sweep can grow.
    config: ConfigDict


def _parsed(path: epath.Path) -> dict[str, Any]:
    try:
        stored = bounded_reading.read_bytes(path, _MOST_BYTES)
    except OSError as error:
        raise InputError(f"It can't be read ({error.strerror}). Give a TOML file.") from error
    try:
        content = tomllib.loads(stored.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"It is not TOML ({error}).") from error
    for part in content:
        if part not in _PARTS:
            raise InputError(f"A sweep has no part {part!r}. {did_you_mean(part, _PARTS)}")
    return content


def _keys(table: object, title: str) -> Flat:
    """TOML nests a dotted key that has no quotes, so one key has two spellings."""
    if not isinstance(table, Mapping):
        raise InputError(f"{title} must be a table of config keys, under the line [{title}].")
    if "configs" in table:
        raise InputError(f"The line 'configs = [...]' is inside [{title}]. Move it to the top.")
    keys: Flat = {}
    for name, value in table.items():
        keys = _joined(keys, flatten({name: value}))
    return keys


def _joined(first: Flat, second: Flat) -> Flat:
    if twice := first.keys() & second.keys():
        raise InputError(f"{min(twice)!r} is set twice. Keep one.")
    return first | second


def _entries(configs: object) -> Iterator[tuple[str, Flat]]:
    """Each config's name, and the keys that are set for it alone."""
    if not isinstance(configs, list) or not configs:
        raise InputError('It needs a list of configs, such as configs = ["cifar100_cpu:fusion"].')
    for entry in configs:
        keys = _keys(entry, "configs") if isinstance(entry, Mapping) else {"config": entry}
        name = keys.pop("config", None)
        if not isinstance(name, str):
            raise InputError(
                f"configs can't hold {entry!r}. Give a config's name, or "
                '{config = "NAME", "KEY" = VALUE}.'
            )
        yield name, keys


def _points(grid: Flat, configs: int) -> list[Flat]:
    count = configs
    for key, values in grid.items():
        if not isinstance(values, list) or not values:
            raise InputError(f"In [grid], {key} can't be {values!r}. Give a list of values.")
        count *= len(values)
    if count > _MOST_RUNS:
        raise InputError(f"It has {count:,} runs. Give {_MOST_RUNS:,} at most.")
    return [dict(zip(grid, values)) for values in itertools.product(*grid.values())]


def _name(config: str, varied: Flat) -> str:
    words = [os.path.basename(loading.default_workdir(config))]
    words += [f"{key}={value}" for key, value in sorted(varied.items())]
    whole = ",".join(words)
    safe = re.sub(r"[^\w.,=+-]+", "_", whole, flags=re.ASCII)[:_LONGEST_NAME]
    return whole if safe == whole else f"{safe}-{hashlib.sha256(whole.encode()).hexdigest()[:6]}"


def _check(keys: Flat) -> None:
    if keys["model.pretrained"]:  # Whether the keys fit together depends on that model's files.
        find_method(keys["method"])
        validation.check_each_key(keys)
    else:
        training.resolve_config(keys)


def _members(content: Mapping[str, Any]) -> list[Member]:
    fixed = _keys(content.get("fixed", {}), "fixed")
    grid = _keys(content.get("grid", {}), "grid")
    entries = list(_entries(content.get("configs")))
    points = _points(grid, len(entries))
    members: dict[str, Member] = {}
    for config, own in entries:
        loaded = loading.load_config(config)
        for point in points:
            changed = loading.override(loaded, _joined(fixed | own, point))
            keys = flatten(changed)
            _check(keys)
            validation.validate_protocol(keys, loading.given_by_user(changed))
            name = _name(config, {key: keys[key] for key in own | point})
            if name in members:
                raise InputError(
                    f"Two of its runs are named {name!r}. List each config and value once, and "
                    "give config files different names."
                )
            members[name] = Member(name, changed)
    return list(members.values())


def read_sweep(file: fileio.PathLike) -> list[Member]:
    """The runs by config, and within one by the grid's keys, of which the last changes fastest."""
    try:
        return _members(_parsed(fileio.resolve(file)))
    except InputError as error:
        raise InputError(f"The sweep '{file}' can't run. {error}") from error
