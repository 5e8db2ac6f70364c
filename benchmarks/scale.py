"""Wall time and peak memory as the job grows, and at ImageNet's number of classes.

images    the same run on 1 and 10 times the images
tasks     the same run with 5 and 50 tasks after the base
classes   each ImageNet config through all 11 steps of a tiny 1,000-class set
replay    replay's last stage II at ImageNet's size, on made-up scores
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import stand_ins

Case = tuple[str, list[str]]
STAGES = ("base", "incremental", "fusion")
ONE_EPOCH = {f"{s}.epochs": 1 for s in STAGES} | {f"{s}.min_steps": 0 for s in STAGES}
NARROW = ONE_EPOCH | {"model.depth": 10, "model.width": 16, "data.image_size": 32}
NARROW |= {"data.resident_bytes": 0, "protocol.base_classes": 10, "protocol.increment": 3}


def train(config: str, data: Path, keys: dict[str, Any]) -> list[str]:
    flags = (f"--config.{key}={value}" for key, value in (keys | {"data.path": data}).items())
    workdir = tempfile.mkdtemp(dir=data.parent)
    return [
        sys.executable,
        "-m",
        "cil_jax.main",
        f"--config={config}",
        f"--workdir={workdir}",
        *flags,
    ]


def images(jpegs: list[Path], scratch: Path) -> Iterator[Case]:
    for each in (100, 1000):
        data = stand_ins.as_folders(jpegs, scratch / str(each), 16, each, each // 10)
        yield f"{16 * each} images", train("fusion_r18", data, NARROW)


def tasks(jpegs: list[Path], scratch: Path) -> Iterator[Case]:
    for count in (5, 50):
        data = stand_ins.as_folders(jpegs, scratch / str(count), 10 + 3 * count, 20, 2)
        yield f"{count} tasks", train("fusion_r18", data, NARROW | {"memory.per_class": 5})


def classes(jpegs: list[Path], scratch: Path) -> Iterator[Case]:
    data = stand_ins.as_folders(jpegs, scratch / "folders", 1000, 2, 2)
    keys = ONE_EPOCH | {"data.image_size": 32, "podnet.finetune_epochs": 1, "memory.per_class": 2}
    for name in ("fusion_r18", "podnet_r18", "bic_r18", "icarl_r18"):
        yield f"{name}, folders", train(name, data, keys | {"bic.correction_epochs": 1})
    tfds = stand_ins.as_tfds(data, scratch / "tfds", "imagenet2012")
    yield "fusion_r18, TFDS", train("fusion_r18", tfds, keys)
    # Activations at the recipe's batch of 256 are an accelerator's load.
    keys |= {"data.image_size": 224, "protocol.max_tasks": 2, "memory.per_class": 1}
    keys |= {"base.batch_size": 64, "incremental.batch_size": 64}
    yield "fusion_r18, the base and one step at 224 px", train("fusion_r18", data, keys)


def replay(jpegs: list[Path], scratch: Path) -> Iterator[Case]:
    yield "replay", [sys.executable, str(Path(__file__).with_name("replay_at_scale.py"))]


def main() -> None:
    known = {kind.__name__: kind for kind in (images, tasks, classes, replay)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("kinds", nargs="+", choices=known)
    parser.add_argument("--images", metavar="FOLDER", help="real JPEGs, such as ImageNet's")
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="the cases with this in the name"
    )
    flags = parser.parse_args()
    for kind in flags.kinds:
        with tempfile.TemporaryDirectory() as scratch:
            for name, command in known[kind](stand_ins.jpegs_in(flags.images), Path(scratch)):
                if flags.only not in name:
                    continue
                began, process = time.monotonic(), subprocess.Popen(command, stdout=sys.stderr)
                _, status, usage = os.wait4(process.pid, 0)
                if status:
                    raise SystemExit(f"{name} failed")
                measured = {
                    "seconds": round(time.monotonic() - began),
                    "cpu_seconds": round(usage.ru_utime + usage.ru_stime),
                    "peak_gb": round(
                        usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9, 2
                    ),
                }
                print(json.dumps({name: measured}), flush=True)


if __name__ == "__main__":
    main()
