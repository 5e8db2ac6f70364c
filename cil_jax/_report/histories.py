"""Finds the runs that were made from each other, month after month."""

import dataclasses
from collections.abc import Sequence

from cil_jax._report.grouping import Protocol, Results

_GOING_ON = ("add", "edit", "compact")  # A refit is its parent's rival, and no later month.


@dataclasses.dataclass(frozen=True)
class History:
    runs: list[Results]  # Oldest first.

    @property
    def title(self) -> str:
        return f"History of {self.runs[-1]['path'].name}"


def _was_added_to(earlier: Results, later: Results) -> bool:
    """`add` copies its parent's timings, which no other run has. So this needs no ids."""
    inherited = earlier.get("timings")
    learned_before = later["data"].get("first_task", 0)
    if not inherited or not len(earlier["tasks"]) <= learned_before < len(later["tasks"]):
        return False
    return all(later.get("timings", {}).get(stage) == spent for stage, spent in inherited.items())


def _predecessor(run: Results, runs: Sequence[Results]) -> Results | None:
    """Its parent, or failing that the nearest run that it was added to."""
    if run["command"] in _GOING_ON and (parent := run.get("parent")):
        for other in runs:
            if other.get("id") == parent:
                return other
    earlier = (other for other in runs if _was_added_to(other, run))
    return max(earlier, key=lambda other: len(other["tasks"]), default=None)


def histories_of(runs: Sequence[Results]) -> list[History]:
    """One for each run that has a predecessor among these, and no successor."""
    runs = [run for run in runs if run["variants"]]
    before = {run["path"]: _predecessor(run, runs) for run in runs}
    continued = {run["path"] for run in before.values() if run}
    found = []
    for latest in runs:
        chain = {latest["path"]: latest}
        run = before[latest["path"]]
        while run and run["path"] not in chain:
            chain[run["path"]] = run
            run = before[run["path"]]
        if len(chain) > 1 and latest["path"] not in continued:
            found.append(History(list(chain.values())[::-1]))
    return found


def adds_nothing(protocol: Protocol, histories: Sequence[History]) -> bool:
    """Whether its table would only be a month of those histories again."""
    paths = {run["path"] for group in protocol.groups for run in group.runs}
    past = {run["path"] for history in histories for run in history.runs[:-1]}
    latest = {history.runs[-1]["path"] for history in histories}
    return paths <= past | latest and len(paths & latest) < 2
