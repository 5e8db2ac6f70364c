"""Kills runs with SIGKILL at seeded random moments, and compares them with uninterrupted ones.

Each moment is a random delay after the restarted run's first new commit. Runs save every other
step, so most of their time, and most kills, fall inside a save. Exits 1 if any run differs.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
from workloads import CORES

from cil_jax._methods import BUILT_IN
from cil_jax._run.folder import open_finished

SMALL = {
    "protocol.max_tasks": 2,
    "model.width": 4,
    "run.cpu_kernels": False,
    "run.forward_batch": 256,
    "data.augment": "pad_crop",
    "data.padding": 1,
    "base.epochs": 1,
    "incremental.epochs": 1,
    "fusion.epochs": 2,
    "fusion.replay.epochs": 4,
    "podnet.finetune_epochs": 1,
    "bic.correction_epochs": 4,
    **{f"{stage}.min_steps": 6 for stage in ("base", "incremental", "fusion")},
}


def command(name: str, workdir: Path) -> list[str]:
    keys = SMALL | ({"fusion.combiner": name} if name == "replay" else {"method": name})
    flags = [f"--config.{key}={value}" for key, value in keys.items()]
    return [
        sys.executable,
        "-m",
        "cil_jax.main",
        "--config=quickstart",
        f"--workdir={workdir}",
        *flags,
    ]


def newest_commit(workdir: Path) -> str:
    return max((path.name for path in workdir.glob("checkpoints/*.json")), default="")


def finish(arguments: list[str]) -> None:
    done = subprocess.run(arguments, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)


def drill(name: str, kills: int, rng: random.Random, scratch: Path) -> dict[str, int | bool]:
    whole, broken = scratch / f"{name}_whole", scratch / f"{name}_killed"
    finish(command(name, whole))
    commits = int(newest_commit(whole).removesuffix(".json"))
    stages = len(open_finished(whole).record.timings)
    often = [*command(name, broken), "--config.run.checkpoint_steps=2"]
    often.append("--config.run.checkpoint_seconds=0")
    landed = 0
    # Spread over the run: every stage commits at least once.
    for target in sorted(rng.randrange(1, max(stages, commits) + 4) for _ in range(kills)):
        wanted = max(f"{target:06d}", newest_commit(broken))
        process = subprocess.Popen(often, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        while newest_commit(broken) <= wanted and process.poll() is None:
            time.sleep(0.005)
        time.sleep(rng.uniform(0, 0.15))
        process.kill()
        if process.wait() > 0:
            raise SystemExit(f"{name} could not resume after {landed} kills")
        landed += process.returncode < 0
    finish(command(name, broken))
    one, other = open_finished(whole), open_finished(broken)
    leaves, expected = (jax.tree.flatten(dict(run.state)) for run in (other, one))
    same_state = leaves[1] == expected[1] and all(map(np.array_equal, leaves[0], expected[0]))
    return {
        "kills": landed,
        "identical": same_state and one.record.steps == other.record.steps,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", default=",".join([*BUILT_IN, "replay"]))
    parser.add_argument("--kills", type=int, default=8, help="for each method")
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()

    def drill_one(name: str) -> dict[str, int | bool]:
        with tempfile.TemporaryDirectory() as scratch:
            outcome = drill(name, flags.kills, random.Random(f"{flags.seed}{name}"), Path(scratch))
        print(name, outcome, file=sys.stderr)
        return outcome

    names = flags.methods.split(",")
    with ThreadPoolExecutor(CORES) as pool:  # Starting and compiling use about one core.
        outcomes = dict(zip(names, pool.map(drill_one, names)))
    print(json.dumps(outcomes))
    return int(not all(outcome["identical"] for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
