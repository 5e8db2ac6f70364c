"""A year of monthly additions, made with the commands as a user would make them.

`year` is 20 CIFAR-100 classes of 50 photos at about 128 px, and `grocery` is 21 products at
224 px. Five more classes come each month. Each month's folder and the run before it are deleted
once `add` ends. Prints a line of JSON for each config.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

import cil_jax
from cil_jax._data.examples import rank_in_class
from cil_jax._devices import allocator
from cil_jax._inference.evaluating import TestSet
from cil_jax._inference.predictor import Predictor

EACH_MONTH = 5
MONTHS = 12
ORDER_SEED = 1993
TIMED_PREDICTIONS = 21


class Trial(NamedTuple):
    base_classes: int
    photos: int | None  # Of a class; None for all.
    scored: int | None
    sizes: dict[str, int]  # For each config that shouldn't use its own.
    scores_each_month: bool


TRIALS = {
    "year": Trial(20, 50, 20, {"folder": 128, "photos": 126}, scores_each_month=True),
    "grocery": Trial(21, None, None, {}, scores_each_month=False),
}


def seconds_of(*arguments: object) -> float:
    began = time.monotonic()
    command = [sys.executable, "-m", "cil_jax.main", *map(str, arguments)]
    subprocess.run(command, check=True, stdout=sys.stderr)
    return time.monotonic() - began


def accuracies_of(models: list[Predictor], data: Path, scored: int | None) -> list[float]:
    """Each month's, on its own classes. One pass serves all, so a frozen backbone runs once."""
    test = TestSet(data / "test", models[-1].classes)
    if scored:
        from_last = rank_in_class(test.labels[test.rows][::-1])[::-1]
        test.rows = np.array(test.rows)[from_last < scored].tolist()
    return [
        100 * float(tested.correct[tested.labels < len(model.classes)].mean())
        for model, tested in zip(models, test.test(models))
    ]


def latency(run: Path, photo: Path) -> float:
    """Milliseconds for one photo, from its file."""
    model = cil_jax.load(run)
    seconds = []
    for _ in range(TIMED_PREDICTIONS):
        began = time.perf_counter()
        model.probabilities(photo)
        seconds.append(time.perf_counter() - began)
    return 1e3 * statistics.median(seconds)


def months(trial: Trial, data: Path, config: str, scratch: Path) -> Iterator[tuple[Path, float]]:
    """Each month's run, and the seconds that its command took."""
    names = sorted(path.name for path in (data / "train").iterdir())
    names = [names[i] for i in np.random.RandomState(ORDER_SEED).permutation(len(names))]
    folder = scratch / "photos"
    for month in range(MONTHS + 1):
        seen = trial.base_classes + EACH_MONTH * month
        for name in names[seen - EACH_MONTH if month else 0 : seen]:
            (folder / name).mkdir(parents=True)
            for path in sorted((data / "train" / name).iterdir())[: trial.photos]:
                shutil.copy(path, folder / name)
        run = scratch / str(month)
        if month:
            parent = scratch / str(month - 1)
            seconds = seconds_of("add", parent, folder, f"--workdir={run}")
            shutil.rmtree(parent)
        else:
            keys = [f"--config={config}", f"--config.data.path={folder}"]
            if config in trial.sizes:
                keys.append(f"--config.data.image_size={trial.sizes[config]}")
            seconds = seconds_of("train", *keys, f"--workdir={run}")
        shutil.rmtree(folder)
        yield run, seconds


def measure(trial: Trial, data: Path, config: str, scratch: Path) -> tuple[Path, dict[str, object]]:
    """The last run, and the figures."""
    models = []
    times = []
    for month, (run, seconds) in enumerate(months(trial, data, config, scratch)):
        times.append(round(seconds, 1))
        if trial.scores_each_month or month == MONTHS:
            models.append(cil_jax.load(run)._predictor)
    accuracies = accuracies_of(models, data, trial.scored)
    return run, {
        "config": config,
        "accuracies": accuracies,
        "mean_accuracy": statistics.mean(accuracies),
        "seconds": times,
        "seconds_an_addition": statistics.mean(times[1:]),
        "run_megabytes": cil_jax.info(run)["bytes"] / 1e6,
        "milliseconds_a_photo": latency(run, next(data.glob("test/*/*"))),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trial", choices=TRIALS)
    parser.add_argument("data", type=Path, help="a folder with train/<class>/ and test/<class>/")
    parser.add_argument("--configs", nargs="+", default=["photos", "folder"])
    parser.add_argument("--keep", type=Path, help="a folder for each config's last run")
    flags = parser.parse_args()
    allocator.keep_freed_memory()
    for config in flags.configs:
        with tempfile.TemporaryDirectory() as scratch:
            run, figures = measure(TRIALS[flags.trial], flags.data, config, Path(scratch))
            print(json.dumps(figures), flush=True)
            if flags.keep:
                shutil.move(run, flags.keep / f"{flags.trial}_{config}")


if __name__ == "__main__":
    main()
