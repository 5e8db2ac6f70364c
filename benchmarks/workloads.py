"""The sizes of the benchmarks, which both sides read."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import cil_jax

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
CELLS = 36
INPUT_BATCH = 64
INPUT_IMAGES = 512 * CORES
PACKED_SIDE = 256
CIFAR_BATCH = 128
TINY_CONFIG = "tiny_imagenet_cpu"
# Stage II keeps the paper's 1,000 head rows, and has images of every 50th class: for each, 4
# exemplars and 5 development images, where the paper has 20 and 25.
STAGE2_CLASSES, STAGE2_EXEMPLARS, STAGE2_DEV, STAGE2_EPOCHS = 20, 4, 5, 5
STAGE2_TASKS = [500] + [50] * 10
RUN_TASKS, RUN_TRAIN, RUN_VAL, RUN_SIZE, RUN_BATCH = [20] + [4] * 5, 40, 10, 112, 32
RUN_BASE_EPOCHS, RUN_BRANCH_EPOCHS, RUN_EXEMPLARS = 3, 2, 10

# `accelerator.py --rehearse` sets this variable, which reaches each side's own process.
REHEARSAL = 2 if os.environ.get("CIL_JAX_REHEARSAL") else 0  # Images in a batch, and steps.
REHEARSAL_KEYS: dict[str, object] = {}
if REHEARSAL:
    INPUT_BATCH = INPUT_IMAGES = CIFAR_BATCH = RUN_BATCH = REHEARSAL
    STAGE2_EXEMPLARS = STAGE2_DEV = STAGE2_EPOCHS = RUN_BASE_EPOCHS = RUN_BRANCH_EPOCHS = 1
    RUN_TASKS, RUN_TRAIN, RUN_VAL, RUN_SIZE, RUN_EXEMPLARS = [2, 2], 4, 2, 32, 2
    REHEARSAL_KEYS = {"data.image_size": 32, "model.depth": 10, "fusion.alphas": 0.4}
    # These take a CPU down an accelerator's paths.
    REHEARSAL_KEYS |= {"model.precision": "bfloat16", "run.dispatch_steps": 2}
    REHEARSAL_KEYS |= {"run.device_bytes": 1 << 30}


def tiny_config() -> Any:
    """Both sides of `tiny_step` take their network, batch and optimiser from it."""
    config = cil_jax.load_config(TINY_CONFIG)
    config.base.batch_size = REHEARSAL or config.base.batch_size
    return config


@dataclasses.dataclass(frozen=True)
class Setting:
    data: Path  # train/<class>/ and val/<class>/
    scratch: Path
    accelerated: bool

    @property
    def step_batch(self) -> int:
        return REHEARSAL or (256 if self.accelerated else 32)

    @property
    def steps(self) -> int:
        return REHEARSAL or (50 if self.accelerated else 2)

    @property
    def cifar_steps(self) -> int:
        return REHEARSAL or (640 if self.accelerated else 8)

    @property
    def tiny_steps(self) -> int:
        return REHEARSAL or (320 if self.accelerated else 4)

    @property
    def prompt_steps(self) -> int:
        return REHEARSAL or (50 if self.accelerated else 1)

    @property
    def embedded(self) -> int:
        return REHEARSAL or (4096 if self.accelerated else 32)
