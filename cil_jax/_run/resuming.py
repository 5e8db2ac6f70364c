"""Where a run resumes: at one commit on every host, and at a stage that still means the same."""

from collections.abc import Sequence

import numpy as np
from etils import epath

from cil_jax._devices import sharding
from cil_jax._errors import InputError, Stop
from cil_jax._storage.checkpoint import Checkpoints, Commit

_NONE = 0
_REFUSED = -1


def agreed_commit(checkpoints: Checkpoints, workdir: epath.Path) -> Commit | None:
    """The newest commit that every process can read. All must call it.

    It is a barrier too, so that nobody prunes while another still reads.
    """
    newest = None
    while True:
        try:
            commit = checkpoints.restore(newest)
        except InputError:
            sharding.all_gather_hosts(np.array(_REFUSED, np.int32))
            raise
        numbers = sharding.all_gather_hosts(np.array(commit.number if commit else _NONE, np.int32))
        newest = int(numbers.min())
        if newest == numbers.max():
            return commit
        if newest in (_NONE, _REFUSED):
            raise Stop(
                f"Process {numbers.argmin()} can't read the checkpoints in '{workdir}'. Give a "
                "--workdir that every host can read, and run the same command again."
            )


def regrouped_stage(stage: str, before: Sequence[str], now: Sequence[str]) -> str | None:
    """The stage to go back to, if `stage` is part of work that is now cut into other groups.

    A method names such parts `name`, `name#1` and so on, and they can be run again from the first.
    """
    grouped = {name.partition("#")[0] for name in {*before} ^ {*now} if "#" in name}
    if stage.partition("#")[0] not in grouped:
        return None
    return next(name for name in now if name in grouped)
