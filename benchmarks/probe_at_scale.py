"""Times `add` to a `photos` run of many classes, whose 100 photos each are stand-in features.

The addition is one class of eight real photos, so nearly all of its time is what every addition
pays beside embedding. Prints a line of JSON for each number of classes.
"""

import argparse
import dataclasses
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import stand_ins

import cil_jax
from cil_jax._run import runner
from cil_jax._run.store import run_folder
from cil_jax._run.store.record import Record
from cil_jax._run.task_data import TaskData
from cil_jax._storage import fileio

PHOTOS = 100
ADDED = 8
# The kernel's own count, since `ru_maxrss` would start from this process's.
WITH_PEAK = """
import pathlib, re, sys
from cil_jax.main import _main
assert _main(sys.argv[1:]) == 0
print(re.search("VmHWM.*", pathlib.Path("/proc/self/status").read_text())[0])
"""


def grown(seed: run_folder.FinishedRun, classes: int, workdir: Path) -> None:
    """A run like `seed`, but with made-up photos."""
    rng = np.random.default_rng(0)
    dim = seed.state["photos"]["features"].shape[1]
    labels = np.repeat(np.arange(classes, dtype=np.int32), PHOTOS)
    features = rng.standard_normal((len(labels), dim), np.float32)
    features += rng.standard_normal((classes, dim), np.float32)[labels] / 8
    digests = rng.integers(0, 256, (len(labels), 16), np.uint8)
    photos = {"features": features / dim**0.5, "labels": labels, "digests": digests}
    state = {"backbone": seed.state["backbone"], "photos": photos}
    manifest = dataclasses.replace(
        seed.manifest,
        classes=[f"made up {label}" for label in range(classes)],
        tasks=[list(range(classes))],
        first_readable=1,
    )
    task_data = TaskData(manifest, None)
    runner.execute(fileio.resolve(workdir), manifest, task_data, lambda: (Record(), state))


def timed_addition(parent: Path, photos: Path, workdir: Path) -> dict[str, float]:
    command = [sys.executable, "-c", WITH_PEAK, "add", parent, photos, f"--workdir={workdir}"]
    began = time.monotonic()
    printed = subprocess.check_output(command, text=True)
    seconds = time.monotonic() - began
    timings = json.loads((workdir / "results.json").read_text())["timings"]
    return {
        "seconds": seconds,
        "embedding_seconds": timings["task 1 embed"]["seconds"],
        "solving_seconds": timings["task 1 solve"]["seconds"],
        "peak_megabytes": int(printed.split()[-2]) / 1e3,
        "run_megabytes": cil_jax.info(workdir)["bytes"] / 1e6,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--classes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--images", help="a folder of real JPEGs")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        (scratch / "photos/new").mkdir(parents=True)
        for path in stand_ins.jpegs_in(flags.images)[:ADDED]:
            shutil.copy(path, scratch / "photos/new")
        cil_jax.train("photos", scratch / "seed", {"data.path": scratch / "photos"})
        for classes in flags.classes:
            parent = scratch / str(classes)
            grown(run_folder.open_finished(scratch / "seed"), classes, parent)
            for attempt in ("compiling", "warm"):
                found = timed_addition(parent, scratch / "photos", scratch / f"{classes}{attempt}")
                print(json.dumps({"classes": classes, "cache": attempt, **found}), flush=True)


if __name__ == "__main__":
    main()
