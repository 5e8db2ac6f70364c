"""Reads config files, and applies `--config.KEY=VALUE` flags and stored settings to them."""

import ast
import inspect
import os
import sys
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from cil_jax._config.defaults import default_config
from cil_jax._errors import InputError, did_you_mean

_PACKAGE = Path(__file__).parents[1]
_BOOLEANS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


def _shipped() -> dict[str, Path]:
    installed = _PACKAGE / "_shipped_configs"
    clone = _PACKAGE.parent / "configs"
    folder = clone if (_PACKAGE.parent / "pyproject.toml").exists() else installed
    return {path.stem: path for path in sorted(folder.glob("*.py"))}


def run_python_file(path: Path) -> types.ModuleType:
    """Executes a config or method file that the user named."""
    module = types.ModuleType(f"cil_jax_file_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # Dataclasses look their module up.
    try:
        exec(compile(path.read_bytes(), path, "exec"), module.__dict__)
    except Exception as error:
        raise InputError(f"Fix '{path}', which raises {type(error).__name__}: {error}") from error
    return module


def _split_method(name: str) -> tuple[str, str]:
    file, colon, method = name.rpartition(":")
    return (file, method) if colon and "/" not in method else (name, "")


def default_workdir(name: str) -> str:
    file, method = _split_method(name)
    return os.path.join("runs", Path(file).stem + (f"_{method}" if method else ""))


def load_config(name: str) -> ConfigDict:
    """Loads `FILE[:METHOD]`, where FILE is a path or the name of a shipped config."""
    file, method = _split_method(name)
    path = Path(file).expanduser()
    if not path.is_file():
        shipped = _shipped()
        if path.stem not in shipped or str(path.parent) not in (".", "configs"):
            raise InputError(f"There is no config {file!r}. {did_you_mean(path.stem, shipped)}")
        path = shipped[path.stem]
    build = getattr(run_python_file(path), "get_config", None)
    if build is None:
        raise InputError(f"'{path}' has no get_config(). Define one that returns the config.")
    if method and not inspect.signature(build).parameters:
        raise InputError(f"The config {file!r} takes no method. Remove ':{method}'.")
    try:
        config = build(method) if method else build()
    except (AttributeError, KeyError, TypeError) as error:
        raise InputError(f"Fix get_config() in '{path}': {error}") from error
    if not isinstance(config, ConfigDict) or set(config) != set(default_config()):
        raise InputError(f"get_config() in '{path}' must return cil_jax.default_config(), edited.")
    beside = path.parent / config.method
    if config.method.endswith(".py") and beside.is_file():
        config.method = str(beside)
    return config.lock()


def flatten(config: Mapping[str, Any] | ConfigDict, prefix: str = "") -> dict[str, Any]:
    """The config as JSON values under dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, Mapping | ConfigDict):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = list(value) if isinstance(value, tuple) else value
    return flat


def unflatten(flat: Mapping[str, Any]) -> ConfigDict:
    """The config that `flatten` described, with defaults for the keys added since."""
    config = default_config().unlock()
    for key, value in flat.items():
        *sections, leaf = key.split(".")
        section = config
        for name in sections:
            if name not in section:
                section[name] = ConfigDict()
            section = section[name]
        section[leaf] = tuple(value) if isinstance(value, list) else value
    return config.lock()


def _convert(value: Any, like: Any) -> Any:
    if isinstance(like, str):
        return os.fspath(value)
    if isinstance(like, bool):
        return _BOOLEANS[str(value).lower()]
    if isinstance(value, str):
        value = ast.literal_eval(value.strip())
    if isinstance(like, list):
        values = value if isinstance(value, list | tuple) else [value]
        return tuple(_convert(item, like[0] if like else 0) for item in values)
    if isinstance(like, int) and value != int(value):
        raise ValueError(value)
    return type(like)(value)


def override(config: ConfigDict, changes: Mapping[str, Any]) -> ConfigDict:
    """A copy of the config with dotted keys changed. A value may be the text of a flag."""
    flat = flatten(config)
    for key, value in changes.items():
        if key not in flat:
            raise InputError(f"There is no config key {key!r}. {did_you_mean(key, flat)}")
        try:
            converted = _convert(value, flat[key])
        except (ValueError, TypeError, SyntaxError, KeyError, OverflowError) as error:
            kinds = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
            kind = kinds.get(type(flat[key]), "numbers between commas")
            raise InputError(f"{key} can't be {value!r}. Give {kind}.") from error
        flat[key] = converted
    return unflatten(flat)


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    """A line for each key whose value differs; empty if none does."""
    keys = sorted(key for key in old.keys() | new.keys() if old.get(key) != new.get(key))
    lines = [f"\n  {key}: was {old.get(key)!r}, now {new.get(key)!r}" for key in keys]
    return "".join(lines[:12]) + (f"\n  and {len(lines) - 12} more" if lines[12:] else "")


def affecting_results(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out the keys that say only where and how a run executes, or that it never reads."""
    idle, method = ["run.", "data.path", "data.max_broken"], flat.get("method", "")
    if not method.endswith(".py"):
        idle += [f"{name}." for name in ("fusion", "podnet", "bic") if name != method]
        idle += ["fusion.replay."] if flat.get("fusion.combiner") != "replay" else []
    return {key: value for key, value in flat.items() if not key.startswith(tuple(idle))}
