"""Times cil_jax beside PyTorch, in alternating rounds on the same cores. See docs/performance.md.

A ratio above 1 means that cil_jax is faster. It needs the `bench` extra and some real JPEGs.
"""

import argparse
import contextlib
import importlib
import importlib.util
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import stand_ins
import workloads as w

from cil_jax._devices import allocator

NAMES = (
    *("input_jpeg", "input_packed", "input_same_size", "input_raw"),
    *("train_step", "cifar_step", "tiny_step", "prompt_step"),
    *("embed", "stage2", "end_to_end"),
)


def _serve(
    module: str, function: str, options: dict[str, bool], setting: w.Setting, pipe: Any
) -> None:
    allocator.keep_freed_memory()  # Both sides get it.
    rounds = getattr(importlib.import_module(module), function)(setting, **options)
    pipe.send(None)
    while pipe.recv():
        pipe.send(next(rounds))


@contextlib.contextmanager
def _side(
    module: str, function: str, options: dict[str, bool], setting: w.Setting
) -> Iterator[Callable[[], float]]:
    """Each side has a process of its own, so that neither's threads or memory meet the other's."""
    context = multiprocessing.get_context("spawn")
    here, there = context.Pipe()
    process = context.Process(target=_serve, args=(module, function, options, setting, there))
    process.start()
    there.close()
    here.recv()
    try:
        yield lambda: (here.send(True), here.recv())[1]
    finally:
        here.send(False) if process.is_alive() else None
        process.join()


def measure(name: str, setting: w.Setting, rounds: int) -> dict[str, Any]:
    sides = {"ours": ("ours", name, {}), "peer": ("peer", name, {})}
    if name.startswith("input"):
        sides["peer_without_jitter"] = ("peer", name, {"jitter": False})
    images = {
        "train_step": setting.steps * setting.step_batch,
        "cifar_step": setting.cifar_steps * w.CIFAR_BATCH,
        "tiny_step": setting.tiny_steps * w.tiny_config().base.batch_size,
        "prompt_step": setting.prompt_steps * setting.step_batch,
        "embed": setting.embedded,
    }.get(name, w.INPUT_IMAGES)
    is_rate = name not in ("stage2", "end_to_end")
    with contextlib.ExitStack() as stack:
        timers = {side: stack.enter_context(_side(*how, setting)) for side, how in sides.items()}
        first = {side: timer() for side, timer in timers.items() if name != "end_to_end"}
        timed = [{side: timer() for side, timer in timers.items()} for _ in range(rounds)]
    result: dict[str, Any] = {"unit": "images/s" if is_rate else "s", "rounds": rounds}
    medians = {side: statistics.median(one[side] for one in timed) for side in sides}
    for side, median in medians.items():
        values = [images / one[side] if is_rate else one[side] for one in timed]
        result[side] = round(images / median if is_rate else median, 1)
        result[f"{side}_range"] = [round(min(values), 1), round(max(values), 1)]
        if side != "ours":
            result[side.replace("peer", "ratio")] = round(median / medians["ours"], 2)
        if side in first and (side, name) != ("peer", "stage2"):
            result[f"{side}_compile_seconds"] = round(max(0, first[side] - median), 1)
    if not is_rate:
        result["note"] = f"The peer's stage II is one timed cell, multiplied by {w.CELLS}."
    return result


def device_kind() -> str:
    ask = [sys.executable, "-c", "import jax; print(jax.devices()[0].device_kind)"]
    return subprocess.run(ask, capture_output=True, text=True, check=True).stdout.strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(NAMES)}")
    parser.add_argument("--images", metavar="FOLDER", help="real JPEGs, such as ImageNet's")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", action="store_true", help="print one JSON object, last")
    flags = parser.parse_args()
    if unknown := set(flags.names) - set(NAMES):
        parser.error(f"There is no benchmark {min(unknown)!r}. Choose from {', '.join(NAMES)}.")
    if not importlib.util.find_spec("torchvision"):
        parser.error('The peer needs PyTorch. Run: pip install ".[bench]"')
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The sides share a GPU.
    jpegs, device, results = stand_ins.jpegs_in(flags.images), device_kind(), {}
    for name in flags.names or NAMES:
        shape = sum(w.RUN_TASKS), w.RUN_TRAIN, w.RUN_VAL
        if name == "stage2":
            shape = w.STAGE2_CLASSES, w.STAGE2_EXEMPLARS, 2 * w.STAGE2_DEV
        with tempfile.TemporaryDirectory() as scratch:
            data = stand_ins.as_folders(jpegs, Path(scratch, "data"), *shape)
            found = measure(name, w.Setting(data, Path(scratch), device != "cpu"), flags.rounds)
        results[name] = found | {"device": device, "cores": w.CORES}
        print(
            name,
            *(f"{k}={v}" for k, v in found.items()),
            file=sys.stderr if flags.json else sys.stdout,
        )
    if flags.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
