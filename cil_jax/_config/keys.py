"""A config as dotted keys and as records, and which of its keys the user gave."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from ml_collections import ConfigDict

Flat = dict[str, Any]  # JSON values under dotted keys.
Record = TypeVar("Record")


class Section(ConfigDict):
    """A ConfigDict that notes assignments, since a key may be given its default on purpose."""

    def __setitem__(self, key: str, value: object) -> None:
        super().__setitem__(key, value)
        self.__dict__["_given"] = self.__dict__.get("_given", frozenset()) | {key}


def flatten(config: Mapping[str, Any] | ConfigDict, prefix: str = "") -> Flat:
    flat: Flat = {}
    for key, value in config.items():
        if isinstance(value, Mapping | ConfigDict):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = list(value) if isinstance(value, tuple) else value
    return flat


def as_config(flat: Flat, given: Iterable[str] = ()) -> ConfigDict:
    """A config of exactly these keys, locked but for `options`."""
    config = Section()
    config["options"] = Section()
    given = set(given)
    for key, value in flat.items():
        *names, leaf = key.split(".")
        section = config
        for name in names:
            if name not in section:
                ConfigDict.__setitem__(section, name, Section())
            section = section[name]
        assign = Section.__setitem__ if key in given else ConfigDict.__setitem__
        assign(section, leaf, tuple(value) if isinstance(value, list) else value)
    config.lock()
    config.options.unlock()
    return config


def given_keys(config: ConfigDict, defaults: Flat, prefix: str = "") -> set[str]:
    """In a plain ConfigDict, which notes nothing, those are the keys that differ from defaults."""
    given = set()
    for name, value in config.items():
        key = prefix + name
        if isinstance(value, ConfigDict):
            given |= given_keys(value, defaults, f"{key}.")
        elif isinstance(config, Section):
            given |= {key} if name in config.__dict__.get("_given", ()) else set()
        elif flatten({key: value})[key] != defaults.get(key):
            given.add(key)
    return given


def keys_of(record: Any, section: str, without: Iterable[str] = ()) -> Flat:
    """A dataclass's values as the keys of a section."""
    values = {k: v for k, v in dataclasses.asdict(record).items() if k not in without}
    return flatten(values, f"{section}.")


def record_of(default: Record, flat: Flat, section: str) -> Record:
    """A dataclass like `default`, with the values that a section has for its fields."""
    changes: Flat = {}
    for field in dataclasses.fields(default):  # type: ignore[arg-type]
        key = f"{section}.{field.name}"
        value = getattr(default, field.name)
        if dataclasses.is_dataclass(value):
            changes[field.name] = record_of(value, flat, key)
        elif key in flat:
            changes[field.name] = tuple(flat[key]) if isinstance(flat[key], list) else flat[key]
    return dataclasses.replace(default, **changes)  # type: ignore[type-var]


def differences(old: Mapping[str, object], new: Mapping[str, object]) -> str:
    """A line for each key whose value differs; empty if none does."""
    keys = sorted(key for key in old.keys() | new.keys() if old.get(key) != new.get(key))
    lines = [f"\n  {key}: was {old.get(key)!r}, now {new.get(key)!r}" for key in keys]
    return "".join(lines[:12]) + (f"\n  and {len(lines) - 12} more" if lines[12:] else "")
