"""Reads a whole file into memory, unless it is past a stated limit (see `docs/data.md`)."""

import json
import os
from typing import Any

from etils import epath

from cil_jax._errors import InputError

MEGABYTE = 10**6
MAX_JSON_BYTES = 32 * MEGABYTE  # Parsing can take 25 times a file's size.
MAX_JSON_DEPTH = 100  # Far enough below Python's limit for any code to recurse into the result.
_SHELL_PIPES = ("/dev/stdin", "/dev/fd/", "/proc/self/fd/")  # Somebody does write to these.


def read_bytes(path: str | os.PathLike[str], max_bytes: int) -> bytes:
    """Returns the content of a local or remote file.

    Raises:
        InputError: The file is larger than `max_bytes`, or is a pipe that may never end.
        OSError: The file can't be read.
    """
    is_special = os.path.exists(path) and not os.path.isfile(path)
    if is_special and not os.fspath(path).startswith(_SHELL_PIPES):
        raise InputError(f"'{path}' is a pipe, a device or a folder. Give a file.")
    if epath.Path(path).stat().length <= max_bytes:
        with epath.Path(path).open("rb") as file:
            content = file.read(max_bytes + 1)  # A shell's pipe has no size.
        if len(content) <= max_bytes:
            return content
    raise InputError(
        f"'{path}' is larger than {max_bytes / MEGABYTE:,g} MB, the limit for this kind of file. "
        "Check that it is the right file."
    )


def _is_too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, list | dict) else []
    for _ in range(MAX_JSON_DEPTH):
        members = (one.values() if isinstance(one, dict) else one for one in level)
        level = [item for items in members for item in items if isinstance(item, (list, dict))]
        if not level:
            return False
    return True


def parse_json(content: bytes | str) -> Any:
    """Works as `json.loads` does, but deep nesting is a ValueError like any other flaw."""
    too_deep = f"it is nested deeper than the limit of {MAX_JSON_DEPTH} levels"
    try:
        value = json.loads(content)
    except RecursionError:
        raise ValueError(too_deep) from None
    if _is_too_deep(value):
        raise ValueError(too_deep)
    return value


def read_json(path: str | os.PathLike[str], max_bytes: int = MAX_JSON_BYTES) -> Any:
    """Returns a JSON file's value, or raises an InputError that names the file and its flaw."""
    try:
        content = read_bytes(path, max_bytes)
    except OSError as error:
        raise InputError(f"Can't read '{path}' ({error.strerror or error}). Check it.") from error
    try:
        return parse_json(content)
    except ValueError as error:
        raise InputError(f"Can't read '{path}' as JSON ({error}). Restore it.") from error
