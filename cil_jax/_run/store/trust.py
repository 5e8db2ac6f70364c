"""Decides whether to run the method file that a stored run names.

A run is data, and anybody can write its `run.json`. So a file runs without the user's word only
if the user has trained with these very bytes on this machine. The path counts as well, because a
file may load others that lie beside it.
"""

import hashlib
import logging
import os
from contextlib import suppress
from pathlib import Path

from cil_jax._engine.method import Method
from cil_jax._errors import InputError
from cil_jax._methods import find_method, is_file
from cil_jax._run.store.run_folder import FinishedRun

_approved: set[Path] = set()  # The marks of the files that `method_of` has run in this process.
_log = logging.getLogger(__name__)


def _mark(name: str) -> Path | None:
    """Where trust in the file as it is now is noted; None if `name` is no file that exists."""
    file = os.path.realpath(os.path.expanduser(name))
    if not is_file(name) or not os.path.isfile(file):
        return None
    with open(file, "rb") as content:
        digest = hashlib.file_digest(content, lambda: hashlib.sha256(os.fsencode(file) + b"\0"))
    # Not in the cache, which is safe to delete.
    home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    return home / "cil_jax/methods" / digest.hexdigest()


def note_as_own(method: str) -> None:
    with suppress(OSError):  # Then the run opens with --trust_method.
        if mark := _mark(method):
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.write_bytes(os.fsencode(method))


def _refusal(run: FinishedRun) -> InputError:
    return InputError(
        f"'{run.path}' would run the code in {run.manifest.settings.method!r}, which you haven't "
        "trained with on this machine, or which has changed since. Read it, and if you trust it "
        "give --trust_method (in Python, trust_method=True)."
    )


def method_of(run: FinishedRun, trusted: bool = False) -> Method:
    """The run's method. `trusted` is the user's word that its file may run."""
    name = run.manifest.settings.method
    if mark := _mark(name):
        if not (trusted or mark.exists()):
            raise _refusal(run)
        _approved.add(mark)
        _log.warning("Running the method file %r", name)
    return find_method(name)


def require_unreplaced(run: FinishedRun) -> None:
    """A loaded model may outlive its method file, which is run again to derive a run from it."""
    mark = _mark(run.manifest.settings.method)
    if mark and mark not in _approved and not mark.exists():
        raise _refusal(run)
