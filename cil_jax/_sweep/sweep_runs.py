"""Where a sweep's runs stand: which repeat another, which are done, and whose base each can take.

No job waits for another or writes in its folder, so any of them may run at the same time.
"""

import json
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from etils import epath

from cil_jax._config.defaults import affecting_results
from cil_jax._config.keys import flatten
from cil_jax._devices import sharding
from cil_jax._errors import InputError
from cil_jax._run import base_reuse, dry_run
from cil_jax._run.operations import training
from cil_jax._run.store import results
from cil_jax._run.store.ownership import MAX_TASKS
from cil_jax._run.store.record import Json
from cil_jax._run.task_sequence import TaskSequence
from cil_jax._storage import fileio
from cil_jax._sweep.sweep_file import Member


def _everything_read(member: Member) -> str:
    keys = flatten(member.config)
    # Where and how a run executes may be the very thing that a sweep compares.
    how = {key: value for key, value in keys.items() if key.startswith(("run.", "data."))}
    return json.dumps(affecting_results(keys) | how, sort_keys=True)


class Runs:
    """The folders of a sweep's runs, by job number."""

    def __init__(self, members: Sequence[Member], workdir: epath.Path) -> None:
        self.members = members
        self.paths = [workdir / "runs" / member.name for member in members]
        self.features = workdir / "features"
        firsts: dict[str, int] = {}
        # A grid over a key that a method never reads gives it the same run several times.
        self.originals = [
            firsts.setdefault(_everything_read(member), job) for job, member in enumerate(members)
        ]
        self.distinct = list(firsts.values())

    def is_finished(self, job: int) -> bool:
        """Whether it has all its results, and for the config that the sweep has now."""
        path = self.paths[job]
        with suppress(InputError):
            found = fileio.read_versioned(path / "results.json", results.FORMAT)
            if found["finished"]:
                config, _ = training.complete_config(self.members[job].config, path)
                return found["config"][MAX_TASKS] == config[MAX_TASKS]
        return False

    def sequence(self, job: int) -> TaskSequence:
        """Raises InputError if its data or its folder won't do."""
        return training.planned_sequence(self.members[job].config, self.paths[job])

    def _data(self, job: int) -> tuple[str, str]:
        data = self.members[job].config.data
        return data.path and str(fileio.resolve(data.path)), data.name

    def base_candidates(self, job: int) -> list[int]:
        """The other runs on the same data."""
        if self.members[job].config.run.base_from:
            return []
        return [i for i in self.distinct if i != job and self._data(i) == self._data(job)]

    def stored_base(self, job: int) -> Json:
        """The signature of the base that it has saved; empty if there is none."""
        with suppress(InputError):
            return base_reuse.stored_base(self.paths[job])[1].signature
        return {}

    def _has_base(self, job: int, wanted: Json) -> bool:
        with suppress(InputError):  # It was trained another way, or is damaged.
            base_reuse.reuse_base(str(self.paths[job]), wanted)
            return True
        return False

    def _first_base_source(self, job: int) -> int:
        others = [] if self.stored_base(job) else self.base_candidates(job)
        offers = list(filter(self.stored_base, others))
        if not sharding.all_gather_hosts(np.array(bool(offers))).all():
            return -1
        wanted = dry_run.base_signature(self.sequence(job))
        return next((other for other in offers if wanted and self._has_base(other, wanted)), -1)

    def base_source(self, job: int) -> epath.Path | None:
        """A run that has saved the very base that this one would train."""
        # Another job may save its base between two hosts' looks, and they must all act alike.
        first, *others = sharding.all_gather_hosts(np.array(self._first_base_source(job))).tolist()
        return self.paths[first] if first >= 0 and set(others) <= {first} else None
