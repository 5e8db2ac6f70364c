"""Reads config files, and applies `--config.KEY=VALUE` flags to them."""

import ast
import inspect
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from cil_jax._config.defaults import OPTIONAL_BOOLEANS, default_config, option_keys, with_defaults
from cil_jax._config.keys import PRESET, USER, Flat, as_config, flatten, origins_of
from cil_jax._errors import InputError, did_you_mean
from cil_jax._methods import is_file
from cil_jax._storage.python_files import run_python_file

_PACKAGE = Path(__file__).parents[1]
_BOOLEANS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


def shipped_configs() -> dict[str, Path]:
    installed = _PACKAGE / "_shipped_configs"
    clone = _PACKAGE.parent / "configs"
    folder = clone if (_PACKAGE.parent / "pyproject.toml").exists() else installed
    return {path.stem: path for path in sorted(folder.glob("*.py"))}


def _split_method(name: str) -> tuple[str, str]:
    file, colon, method = name.rpartition(":")
    return (file, method) if colon and "/" not in method else (name, "")


def default_workdir(name: str) -> str:
    file, method = _split_method(name)
    return os.path.join("runs", Path(file).stem + (f"_{method}" if method else ""))


def load_config(name: str) -> ConfigDict:
    """Loads a config file.

    Args:
        name: `FILE[:METHOD]`, where FILE is a path or the name of a shipped config.

    Returns:
        The config, locked against keys that don't exist.
    """
    file, method = _split_method(name)
    path = Path(file).expanduser()
    shipped = shipped_configs()
    if not path.is_file():
        if path.stem not in shipped or str(path.parent) not in (".", "configs"):
            raise InputError(f"There is no config {file!r}. {did_you_mean(path.stem, shipped)}")
        path = shipped[path.stem]
    module = run_python_file(path)
    build = getattr(module, "get_config", None)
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
    if is_file(config.method) and beside.is_file():
        config.method = str(beside)
    origins = _origins(config)
    if getattr(module, "PRESET", False) is True:
        origins = dict.fromkeys(origins, PRESET)
    return as_config(flatten(config), origins)


def _origins(config: ConfigDict) -> dict[str, str]:
    return origins_of(config, with_defaults({}))


def given_by_user(config: ConfigDict) -> set[str]:
    """Returns the keys that a flag, an assignment or a file that is no preset has set."""
    return {key for key, origin in _origins(config).items() if origin == USER}


def kept_over_pretrained(config: ConfigDict) -> set[str]:
    """Returns the keys that don't yield to the pretrained model's own.

    A preset chose its keys for the model that it names, so they hold until the user gives another.
    """
    given = given_by_user(config)
    return given if "model.pretrained" in given else set(_origins(config))


def _items(value: Any) -> list[Any]:
    if isinstance(value, str):
        with suppress(ValueError, SyntaxError):
            value = ast.literal_eval(value.strip())
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return list(value) if isinstance(value, list | tuple) else [value]


def _convert(value: Any, like: Any) -> Any:
    if isinstance(like, str):
        return os.fspath(value)
    if isinstance(like, bool):
        return _BOOLEANS[str(value).lower()]
    if isinstance(like, list):
        # An empty default doesn't tell its items' type, and whole ones may be so by chance.
        typed = like and not isinstance(like[0], int)
        return [_convert(item, like[0]) if typed else _plain(item) for item in _items(value)]
    if isinstance(value, str):
        value = ast.literal_eval(value.strip())
    if isinstance(like, int) and value != int(value):
        raise ValueError(value)
    return _plain(value) if like is None else type(like)(value)


def _plain(value: Any) -> Any:
    value = value.item() if hasattr(value, "item") else value
    if not isinstance(value, int | float | str | None):
        raise TypeError(value)
    return value


def apply_overrides(flat: Flat, changes: Mapping[str, Any]) -> Flat:
    """Returns a copy of `flat` with `changes`, in which a value may be the text of a flag."""
    flat = with_defaults(flat)
    method = str(changes.get("method", flat["method"]))
    if is_file(method) and any(key.startswith("options.") for key in changes):
        flat = option_keys(method) | flat
    for key, value in changes.items():
        if key not in flat:
            raise InputError(f"There is no config key {key!r}. {did_you_mean(key, flat)}")
        like = False if key in OPTIONAL_BOOLEANS and value is not None else flat[key]
        like = [] if key == "protocol.order" else like  # Numbers may take the place of names.
        try:
            flat[key] = _convert(value, like)
        except (ValueError, TypeError, SyntaxError, KeyError, OverflowError) as error:
            kind = _KINDS.get(type(like), "numbers between commas")
            raise InputError(f"{key} can't be {value!r}. Give {kind}.") from error
    return flat


def override(config: ConfigDict, changes: Mapping[str, Any]) -> ConfigDict:
    """A copy of the config, with `changes` given by the user."""
    origins = _origins(config) | dict.fromkeys(changes, USER)
    return as_config(apply_overrides(flatten(config), changes), origins)
