"""Keeps the user's folders out of a run, which may be shared.

A run stores `<digest>/name` in place of an absolute path. The machine that made it notes the path
in the user's own state folder, and so can find the data again.
"""

import hashlib
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

_KEYS = ("data.path", "model.pretrained", "run.base_from", "run.feature_cache")
_HIDDEN = re.compile(r"<([0-9a-f]{12})>/.*", re.S)


def _digest(path: str) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:12]


def _note(digest: str) -> Path:
    home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    return home / "cil_jax/paths" / digest


def _absolute(config: Mapping[str, Any]) -> dict[str, str]:
    values = {key: config.get(key) for key in _KEYS}
    return {key: x for key, x in values.items() if isinstance(x, str) and os.path.isabs(x)}


def is_hidden(path: str) -> bool:
    return _HIDDEN.fullmatch(path) is not None


def hidden(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config as it is stored, and as it is compared with a stored one."""
    paths = _absolute(config)
    return {**config, **{key: f"<{_digest(x)}>/{Path(x).name}" for key, x in paths.items()}}


def remember(config: Mapping[str, Any]) -> None:
    for path in _absolute(config).values():
        with suppress(OSError):  # Then `refit` asks for the data.
            _note(_digest(path)).parent.mkdir(parents=True, exist_ok=True)
            _note(_digest(path)).write_bytes(os.fsencode(path))


def revealed(config: Mapping[str, Any]) -> dict[str, Any]:
    """A stored config with the paths that this machine knows. The others stay hidden."""
    found = dict(config)
    for key in _KEYS:
        if match := _HIDDEN.fullmatch(config.get(key, "")):
            with suppress(OSError):
                path = os.fsdecode(_note(match[1]).read_bytes())
                found[key] = path if _digest(path) == match[1] else config[key]
    return found
