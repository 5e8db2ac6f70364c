"""Decides whether to run the method file that a stored run names.

A run is data, and anybody can write its `run.json`. So a file runs without the user's word only
if the user has trained with it on this machine.
"""

import hashlib
import json
import logging
import os
from contextlib import suppress
from pathlib import Path

from cil_jax._engine.method import Method
from cil_jax._errors import InputError
from cil_jax._methods import find_method, is_file
from cil_jax._run.folder import MANIFEST, FinishedRun
from cil_jax._storage import fileio
from cil_jax._storage.python_files import file_digest

_CLOCK_SLACK = 1.0  # Seconds. Files' times come from a coarser clock than a program's.
_log = logging.getLogger(__name__)


def _mark(file: str) -> Path:
    """Not in the cache, which is safe to delete."""
    home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    name = hashlib.sha256(os.fsencode(os.path.realpath(os.path.expanduser(file)))).hexdigest()
    return home / "cil_jax/methods" / name


def note_as_own(method: str) -> None:
    if is_file(method):
        with suppress(OSError):  # Then the run opens with --trust_method.
            _mark(method).parent.mkdir(parents=True, exist_ok=True)
            _mark(method).write_bytes(os.fsencode(method))


def _made_in_place(folder: Path) -> bool:
    """Whether a checkpoint's own record of its time fits the times that this system gave.

    An archive can set neither of the latter, and its maker can't know them.
    """
    started = (folder / MANIFEST).stat().st_ctime
    notes = max(folder.glob("checkpoints/*/_CHECKPOINT_METADATA"))
    recorded = json.loads(notes.read_bytes())["init_timestamp_nsecs"] / 1e9
    return started <= recorded <= notes.stat().st_ctime + _CLOCK_SLACK


def _is_own_of_format_1(run: FinishedRun, file: Path) -> bool:
    """Format 1 left no marks. Its run was made here, or restored beside a file that was here."""
    folder = Path(run.path)
    with suppress(OSError, ValueError, KeyError, TypeError):
        if not fileio.is_remote(run.path) and _made_in_place(folder):
            return True
    with suppress(OSError, KeyError):
        unchanged = run.record.environment["versions"]["method"] == file_digest(file)
        if fileio.is_remote(run.path):  # Nothing from a bucket lands on this disk unasked.
            return unchanged
        came_first = file.stat().st_ctime + _CLOCK_SLACK < (folder / MANIFEST).stat().st_ctime
        return unchanged and came_first and not fileio.is_within(fileio.resolve(file), run.path)
    return False


def method_of(run: FinishedRun, trusted: bool = False) -> Method:
    """The run's method. `trusted` is the user's word that its file may run."""
    name = run.manifest.settings.method
    file = Path(name).expanduser()
    if is_file(name) and file.exists():
        from_format_1 = run.manifest.format == 1 and Path(name).is_absolute()
        own = _mark(name).exists() or (from_format_1 and _is_own_of_format_1(run, file))
        if not (own or trusted):
            raise InputError(
                f"'{run.path}' would run the code in {name!r}, which you haven't trained with on "
                "this machine. Read it, and if you trust it give --trust_method (in Python, "
                "trust_method=True)."
            )
        _log.warning("Running the method file %r", name)
    return find_method(name)
