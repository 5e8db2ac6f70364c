"""Interrupts commands at seeded random moments, and compares their results with whole ones'.

The cases are `train` with every method, `add`, `edit`, `pack`, and a run with decoding processes.
A moment is a short random delay after the start, or after a chosen commit or packed file. Runs
save as often as they can, so many moments fall inside a save. Exits 1 if any result differs, or
if a command ends with the wrong status or a traceback.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import drills

import cil_jax.main
from cil_jax._methods import BUILT_IN

# Commands are forked from a process that has imported these, which saves seconds each time.
_IMPORTED = [
    *("cil_jax._cli.learning", "cil_jax._cli.inspecting", "cil_jax._report.plots"),
    *(f"cil_jax._methods.{name}" for name in BUILT_IN),
    *("drills", "tensorboardX", "matplotlib.backends.backend_agg"),
]
_OFTEN = "--config.run.checkpoint_seconds=0"
_COMMITS_IN_A_STAGE = 1.7  # About. It only spreads the moments.
# Each one's interruptions. After a colon stands the parent's method.
_OTHER_CASES = {"add:replay": 16, "add:probe": 16, "edit:replay": 16, "edit:probe": 16}
_OTHER_CASES |= {"pack": 24, "workers": 6}


class Fault(NamedTuple):
    name: str
    send: Callable[[int, int], None]
    number: signal.Signals
    status: int


FAULTS = [
    Fault("SIGKILL", os.kill, signal.SIGKILL, -signal.SIGKILL),
    Fault("SIGTERM to the group", os.killpg, signal.SIGTERM, 75),
    Fault("SIGKILL to the group", os.killpg, signal.SIGKILL, -signal.SIGKILL),
    Fault("SIGINT to the group", os.killpg, signal.SIGINT, 130),
    Fault("SIGTERM", os.kill, signal.SIGTERM, 75),
]


class Case(NamedTuple):
    words: list[str]  # Without the folder to write.
    when_interrupted: tuple[str, ...] = (_OFTEN,)

    @property
    def packs(self) -> bool:
        return self.words[0] == "pack"

    def command(self, out: Path) -> list[str]:
        return [*self.words, str(out) if self.packs else f"--workdir={out}"]

    def progress(self, out: Path) -> int:
        if self.packs:
            return len(list(out.glob("images-*.json")))
        return max((int(path.stem) for path in out.glob("checkpoints/[0-9]*.json")), default=0)

    def length(self, whole: Path) -> float:
        """The progress at which an interrupted command ends."""
        if self.packs or not self.when_interrupted:
            return self.progress(whole)
        stages = json.loads((whole / "results.json").read_text())["timings"]
        last = max(label.split()[1] for label in stages)
        own = [label for label in stages if self.words[0] == "train" or label.split()[1] == last]
        return _COMMITS_IN_A_STAGE * len(own)

    def outcome(self, out: Path) -> object:
        if self.packs:
            return {path.name: path.read_bytes() for path in out.glob("[!.]*")}
        results = json.loads((out / "results.json").read_text())
        files = sorted(path.name for path in out.glob("[!.]*.*"))
        release = results.get("release", {})
        untimed = {key: value for key, value in release.items() if not key.startswith("cost_")}
        return drills.outcome(out), results["variants"], untimed, files


def _be_the_command(words: list[str], log: Path, ready: Callable[[bool], None]) -> None:
    os.setsid()
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # As on a terminal.
    cil_jax.main.process.leave_on_signals()
    ready(True)
    sys.argv[1:] = words
    cil_jax.main._run()


class Drill:
    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._log = scratch / "log"
        self._data = drills.write_photos(scratch / "data", range(6), 15)
        self._forks = multiprocessing.get_context("forkserver")
        self._forks.set_forkserver_preload(_IMPORTED)

    def _start(self, words: list[str]) -> multiprocessing.process.BaseProcess:
        hear, say = self._forks.Pipe(duplex=False)
        process = self._forks.Process(target=_be_the_command, args=(words, self._log, say.send))
        process.start()
        hear.recv()
        return process

    def _status(self, process: multiprocessing.process.BaseProcess, *allowed: int) -> int | None:
        process.join(600)
        printed = self._log.read_text()
        if process.exitcode not in allowed or "Traceback" in printed:
            process.kill()
            raise SystemExit(f"Status {process.exitcode}, not one of {allowed}, after:\n{printed}")
        return process.exitcode

    def _whole(self, name: str, case: Case) -> Path:
        out = self._scratch / name
        if not out.exists():
            self._status(self._start(case.command(out)), 0)
        return out

    def case(self, name: str) -> Case:
        command, _, method = name.partition(":")
        if method:
            parent = str(self._whole(method, self.case(method)))
            if command == "edit":
                forgotten = f"--forget={self._data / 'c2'}"
                return Case(["edit", parent, "--remove=c1", "--rename=c4=c0", forgotten], ())
            more = drills.write_photos(self._scratch / f"more_{method}", range(5, 8), 15)
            return Case(["add", parent, str(more)])
        if name == "pack":
            many = drills.write_photos(self._scratch / "many", range(10), 200)
            return Case(["pack", str(many), "--short_side=8"], ())
        if name == "workers":
            streamed = {"data.resident_bytes": 0, "protocol.max_tasks": 1, "base.epochs": 8}
            words = drills.training(self._data, "finetune") + drills.flags_of(streamed)
            return Case(words, (_OFTEN, "--config.run.workers=1"))
        if name == "replay":
            return Case([*drills.training(self._data, "fusion"), "--config.fusion.combiner=replay"])
        return Case(drills.training(self._data, name))

    def _interrupt(
        self, case: Case, out: Path, target: float, fault: Fault, rng: random.Random
    ) -> bool:
        """False if the command finished first."""
        process = self._start([*case.command(out), *case.when_interrupted])
        while case.progress(out) < int(target) and process.is_alive():
            time.sleep(0.01)
        time.sleep(rng.uniform(0, 0.01 if case.packs else 0.3))
        if process.is_alive() and process.pid:
            fault.send(process.pid, fault.number)
        return self._status(process, 0, fault.status) != 0

    def run(self, name: str, count: int, rng: random.Random) -> tuple[Counter[str], bool]:
        case = self.case(name)
        whole = self._whole(name, case)
        faults = itertools.cycle(rng.sample(FAULTS, len(FAULTS)))
        landed: Counter[str] = Counter()
        identical = True
        for attempt in range(5 * count):
            out = self._scratch / f"{name}_{attempt}"
            targets = [rng.uniform(0, case.length(whole)) for _ in range(count - landed.total())]
            for target, fault in zip(sorted(targets), faults):
                if not self._interrupt(case, out, target, fault, rng):
                    break
                landed[fault.name] += 1
            self._status(self._start(case.command(out)), 0)
            identical &= case.outcome(out) == case.outcome(whole)
            if landed.total() == count:
                break
        return landed, identical


def main() -> int:
    counts = dict.fromkeys([*BUILT_IN, "replay"], 6) | _OTHER_CASES
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", default=",".join(counts), help="default: %(default)s")
    parser.add_argument("--interruptions", type=int, help="for each case; by default 6 to 24")
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = (
        "1"  # The models are tiny: compiling is the cost.
    )
    total = 0
    all_identical = True
    with tempfile.TemporaryDirectory() as scratch:
        drill = Drill(Path(scratch))
        for name in flags.cases.split(","):
            rng = random.Random(f"{flags.seed}{name}")
            landed, identical = drill.run(name, flags.interruptions or counts.get(name, 6), rng)
            print(json.dumps({"case": name, **landed, "identical": identical}), flush=True)
            total += landed.total()
            all_identical &= identical
    print(json.dumps({"interruptions": total, "identical": all_identical}))
    return int(not all_identical)


if __name__ == "__main__":
    sys.exit(main())
