"""`train --dry_run`: sizes every stage, and says whether the run fits."""

import os
import re
from typing import NamedTuple

import jax
from ml_collections import ConfigDict

from cil_jax._config.keys import Flat
from cil_jax._data.loader.image_feed import CANVASES, FILES
from cil_jax._engine import jobs
from cil_jax._methods import section_of
from cil_jax._run import dry_run
from cil_jax._run.operations import training
from cil_jax._run.store.record import Json
from cil_jax._run.task_sequence import TaskSequence
from cil_jax._storage import fileio


class _Row(NamedTuple):
    task: int
    stage: str
    steps: int
    batch: int
    device_bytes: int | None
    hint: str


def _hint(stage: dry_run.PlannedStage, needed: int, config: Flat) -> str:
    """The keys that bound the larger part of a stage's memory."""
    job = stage.job
    own = section_of(config["method"])
    fit = job.fit if isinstance(job, jobs.FitJob) else None
    reads_images = job.feed.source is not None or bool({CANVASES, FILES} & {*job.feed.resident})
    batch = f"{'incremental' if stage.task else 'base'}.batch_size"
    # Rows that don't fit their share of run.device_bytes are streamed from the host.
    if 2 * stage.resident_bytes > needed and reads_images:
        keys = ["run.device_bytes", "data.canvas_size", "memory.per_class"]
    elif 2 * stage.resident_bytes > needed:
        cached = stage.name == "train"
        keys = ["run.trunk_cache_bytes"] if cached else ["memory.per_class", f"{own}.views"]
        keys = ["run.device_bytes", *keys]
    elif fit is None:
        keys = ["run.forward_batch"]
    elif fit.grid:
        keys = [f"{own}.grid_bytes"]
    else:
        keys = [batch] if reads_images or stage.name == "train" else []
    return " or ".join(filter(config.__contains__, keys)) or "protocol.max_tasks"


def _bytes_needed(stage: dry_run.PlannedStage) -> int:
    try:
        return stage.cost().device_bytes
    except jax.errors.JaxRuntimeError as error:
        # An accelerator's compiler refuses a program that can't fit, and says by how much.
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        used = re.search(r"Used ([\d.]+)G", str(error))
        return int(float(used[1]) * 2**30) if used else 2**50


def _limit(sequence: TaskSequence) -> int:
    """On the CPU, the devices share the machine's memory."""
    limit = sequence.settings.execution.device_limit(sequence.mesh)
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return limit or machine // len(sequence.mesh.local_devices)


def _failure(rows: list[_Row], limit: int) -> str | None:
    hints = {r.hint: f"task {r.task} {r.stage}" for r in rows if (r.device_bytes or 0) > limit}
    if not hints:
        return None
    advice = "; ".join(f"{hint} for {stage}" for hint, stage in hints.items())
    more = "Use larger devices"
    if jax.default_backend() == "gpu":  # JAX takes three quarters of a GPU unless told.
        more += ", raise XLA_PYTHON_CLIENT_MEM_FRACTION from 0.75"
    return f"The run does not fit. {more}, or lower {advice}."


def size_run(config: ConfigDict, workdir: fileio.PathLike) -> Json:
    sequence = training.planned_sequence(config, fileio.resolve(workdir))
    manifest = sequence.manifest
    # The base trains the most weights, and the last task has the most classes and branches.
    sized = {0, len(manifest.tasks) - 1}
    rows = []
    for stage in dry_run.plan_stages(sequence):
        needed = _bytes_needed(stage) if stage.task in sized else None
        hint = _hint(stage, needed or 0, manifest.config)
        sampler = stage.job.sampler
        rows.append(_Row(stage.task, stage.name, len(sampler), sampler.batch_size, needed, hint))
    limit = _limit(sequence)
    return {
        "stages": [row._asdict() for row in rows],
        "classes": manifest.classes,
        "devices": sequence.mesh.size,
        "platform": jax.default_backend(),
        "needed_bytes": max(row.device_bytes or 0 for row in rows),
        "available_bytes": limit,
        "failure": _failure(rows, limit),
    }
