"""A config as dotted keys and as records, and who chose each key's value."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from ml_collections import ConfigDict

Flat = dict[str, Any]  # JSON values under dotted keys.
Dataclass = TypeVar("Dataclass")
USER = "user"
PRESET = "preset"  # A config file that says `PRESET = True`, as the shipped ones do.
Origins = Mapping[str, str]  # USER or PRESET, for each key that is not left at its default.


class Section(ConfigDict):
    """A ConfigDict that notes assignments, since a key may be given its default on purpose."""

    def __setitem__(self, key: str, value: object) -> None:
        super().__setitem__(key, value)
        self.note(key, USER)

    def note(self, key: str, origin: str) -> None:
        # Replaced and not updated, since a shallow copy shares it.
        self.__dict__["_origins"] = self.__dict__.get("_origins", {}) | {key: origin}


def flatten(config: Mapping[str, Any] | ConfigDict, prefix: str = "") -> Flat:
    """Returns the values of nested sections under dotted keys, with tuples as lists."""
    flat: Flat = {}
    for key, value in config.items():
        if isinstance(value, Mapping | ConfigDict):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = list(value) if isinstance(value, tuple) else value
    return flat


def as_config(flat: Flat, origins: Origins | None = None) -> ConfigDict:
    """Returns a config of exactly these keys, which is locked except for `options`."""
    config = Section()
    ConfigDict.__setitem__(config, "options", Section())
    for key, value in flat.items():
        *names, leaf = key.split(".")
        section = config
        for name in names:
            if name not in section:
                ConfigDict.__setitem__(section, name, Section())
            section = section[name]
        ConfigDict.__setitem__(section, leaf, tuple(value) if isinstance(value, list) else value)
        if origins and key in origins:
            section.note(leaf, origins[key])
    config.lock()
    config.options.unlock()
    return config


def origins_of(config: ConfigDict, defaults: Flat, prefix: str = "") -> dict[str, str]:
    """A plain ConfigDict notes nothing, so its keys are the user's if they differ from defaults."""
    origins: dict[str, str] = {}
    noted = config.__dict__.get("_origins", {})
    for name, value in config.items():
        key = prefix + name
        if isinstance(value, ConfigDict):
            origins |= origins_of(value, defaults, f"{key}.")
        elif name in noted:
            origins[key] = noted[name]
        elif not isinstance(config, Section) and flatten({key: value})[key] != defaults.get(key):
            origins[key] = USER
    return origins


def keys_of(record: Any, section: str, without: Iterable[str] = ()) -> Flat:
    """A dataclass's values as the keys of a section."""
    values = {k: v for k, v in dataclasses.asdict(record).items() if k not in without}
    return flatten(values, f"{section}.")


def record_of(default: Dataclass, flat: Flat, section: str) -> Dataclass:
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
