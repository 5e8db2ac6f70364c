"""What the loop asks of a job: to start, advance, snapshot and finish."""

import abc
from collections.abc import Sequence
from typing import NamedTuple

from jax.stages import Wrapped

from cil_jax._data.loader.feeds import Feed, HostBatch
from cil_jax._data.loader.samplers import Sampler
from cil_jax._engine.gathering import Gathered, Gathering
from cil_jax._engine.jobs.context import JobContext
from cil_jax._engine.task import Updates
from cil_jax._math.trees import Tree


class Progress(NamedTuple):
    """Where an interrupted job stood."""

    step: int
    snapshot: Tree


class Job(abc.ABC):
    label: str
    sampler: Sampler
    feed: Feed
    depth = 1  # The most steps in one dispatch.
    program_changes: Sequence[int] = ()  # The steps at which its program changes.

    def _place(self, context: JobContext) -> None:
        self._gathering = Gathering(self.feed.resident, context.pools, context.mesh)
        self.feed.placed()

    def _gathered(self, loaded: HostBatch) -> Gathered:
        return self._gathering(loaded.rows) if self.feed.resident else {}

    @abc.abstractmethod
    def start(self, progress: Progress | None) -> int:
        """Places its arrays on the devices, and returns the first step to run."""

    @abc.abstractmethod
    def program_at(self, step: int) -> Wrapped: ...

    @abc.abstractmethod
    def advance(self, span: range, loaded: HostBatch) -> Tree:
        """Dispatches some steps, and returns what `collect` will wait for."""

    @abc.abstractmethod
    def collect(self, spans: Sequence[range], pending: Sequence[Tree]) -> dict[str, float]:
        """Waits for dispatches, and returns the scalars to report."""

    @abc.abstractmethod
    def snapshot(self) -> Tree:
        """What `start` needs to go on from here, as an entry of the state that nothing changes."""

    @abc.abstractmethod
    def result(self) -> Tree: ...

    @abc.abstractmethod
    def finish(self, result: Tree) -> Updates: ...
