"""Writes a report's files into a folder that may hold the user's own."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress

import msgspec
from etils import epath

from cil_jax._errors import InputError, some_of
from cil_jax._storage import fileio

RECORD = ".cil_jax_report.json"
FORMAT = 1


class _Record(msgspec.Struct):
    digests: dict[str, list[str]]  # Of what a report has written under each name.


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _recorded(out: epath.Path) -> dict[str, list[str]]:
    with suppress(fileio.DamagedFile, msgspec.ValidationError):  # Then no file is a report's.
        return msgspec.convert(fileio.read_versioned(out / RECORD, FORMAT), _Record).digests
    return {}


def write_all(out: epath.Path, files: Mapping[str, bytes]) -> None:
    """Writes nothing if that would replace a file that no report wrote, or one edited since."""
    fileio.make_folder(out)
    present = {
        name: "" if (out / name).is_dir() else _digest((out / name).read_bytes())
        for name in files
        if (out / name).exists()
    }
    # Read after the files, since another job of a sweep may be writing this report just now.
    recorded = _recorded(out)
    new = {name: _digest(content) for name, content in files.items()}
    own = [n for n, digest in present.items() if digest not in (new[n], *recorded.get(n, ()))]
    if own:
        raise InputError(
            f"The report would replace {some_of(own)} in '{out}', which may be your own work. "
            "Move or delete those files, or give another folder."
        )
    # The record comes first and has both versions, so an interrupted report can be repeated.
    recorded |= {name: sorted({new[name], present.get(name, new[name])}) for name in files}
    fileio.write_json(out / RECORD, {"format": FORMAT, "digests": recorded})
    for name, content in files.items():
        fileio.write_whole(out / name, content)
