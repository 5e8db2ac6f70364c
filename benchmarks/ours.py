"""Our side of each benchmark, on the product's own code. Each `next` runs one round, and
yields its seconds."""

import itertools
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
import workloads as w

from cil_jax import load_config
from cil_jax._backbones.resnet import split_variables
from cil_jax._config import loading
from cil_jax._data import examples, feeds, packed
from cil_jax._data.opening import open_data
from cil_jax._devices import sharding
from cil_jax._engine import jobs
from cil_jax._engine.loop import Loop
from cil_jax._engine.monitor import Monitor
from cil_jax._engine.stages import Stage, Task
from cil_jax._math import heads
from cil_jax._methods.fusion import branches, scoring, store
from cil_jax._run import training
from cil_jax._run.curriculum import Curriculum
from cil_jax._run.folder import Manifest
from cil_jax._run.runner import Walk
from cil_jax._storage import fileio


def _base_job(data: object, batch: int) -> Any:
    changes = {"data.path": data, "data.resident_bytes": 0, "protocol.base_classes": 0}
    changes |= {"base.batch_size": batch}
    walk = Walk(*training.plan(loading.override(load_config("fusion_r18"), changes)))
    return walk.prepare(walk.task(0), "train", branches.train)


def _input(data: object) -> Iterator[float]:
    job, steps = _base_job(data, w.INPUT_BATCH), w.INPUT_IMAGES // w.INPUT_BATCH
    for first in itertools.count(0, steps):
        began = time.perf_counter()
        batches = feeds.host_batches(job.feed, range(first, first + steps))
        assert sum(len(batch["pixels"]) for batch in batches) == w.INPUT_IMAGES
        yield time.perf_counter() - began


def input_jpeg(setting: w.Setting) -> Iterator[float]:
    return _input(setting.data)


def input_packed(setting: w.Setting) -> Iterator[float]:
    packed.pack(open_data(setting.data), fileio.resolve(setting.scratch / "packed"), 256)
    return _input(setting.scratch / "packed")


def train_step(setting: w.Setting) -> Iterator[float]:
    job = _base_job(setting.data, setting.step_batch)
    loaded = {name: values for name, values in job.feed.load(0).items() if name != "broken"}
    loaded = sharding.join_local_parts(loaded, sharding.all_devices())
    job.start(None)
    while True:
        began = time.perf_counter()
        jax.block_until_ready(
            [job.advance(i, job.feed.finish({}, loaded)) for i in range(setting.steps)]
        )
        yield time.perf_counter() - began


def run_stages(walk: Walk, task: Task, stages: Mapping[str, Stage]) -> None:
    """As a run does, without its checkpoints."""
    loop = Loop(walk.config, walk.mesh, Monitor(None), lambda _: None)
    for name, stage in stages.items():
        job = walk.prepare(task, name, stage)
        walk.apply(job.finish(loop.run(job)) if isinstance(job, jobs.Job) else job)


def made_up_scores(walk: Walk, shelf: str, ids: np.ndarray, views: int, tasks: int) -> None:
    """Stores random scores under the first branches. Their values don't change any timing."""
    rng, slots = np.random.default_rng(0), sum(w.STAGE2_TASKS[:tasks])
    features = heads.on_sphere(rng.random((len(ids), views, tasks, 512), np.float32))
    logits = rng.random((len(ids), views, slots), np.float32)
    walk.apply(store.add(walk.state, shelf, ids, 0, features, logits))


def imagenet_tasks() -> list[list[int]]:
    return [part.tolist() for part in np.split(np.arange(1000), np.cumsum(w.STAGE2_TASKS)[:-1])]


def stage2(setting: w.Setting) -> Iterator[float]:
    changes = {"data.resident_bytes": 0, "fusion.min_steps": 0, "fusion.epochs": w.STAGE2_EPOCHS}
    config, catalog = loading.override(load_config("fusion_r18"), changes), open_data(setting.data)
    every, tasks = 1000 // len(catalog.classes), imagenet_tasks()
    classes = [str(c) if c % every else catalog.classes[c // every] for c in range(1000)]
    walk = Walk(
        Manifest("train", config, classes, tasks, {}), Curriculum(config, classes, tasks, catalog)
    )
    rng = np.random.default_rng(0)
    trunk, branch = split_variables(walk.network, walk.network.init(rng))
    walk.apply({"trunk": trunk})
    for t, labels in enumerate(tasks):
        head = {"weight": heads.cosine_rows(rng, len(labels), 512)}
        walk.apply({f"branch/{t}": branch, f"head/{t}": head})
        walk.apply(scoring.sample(walk.task(t), walk.state) if t < 10 else {})
    old, task = walk.task(9), walk.task(10)
    made_up_scores(walk, scoring.DEV, examples.ids_of(old.dev), 1, 10)
    exemplars = examples.ids_of(old.exemplars(walk.state))
    made_up_scores(walk, scoring.shelf_of(old), exemplars, w.STAGE2_EPOCHS, 10)
    stored = walk.state
    stages = {name: stage for name, stage in walk.stages(task).items() if name != "evaluate"}
    while True:
        walk.state, began = stored, time.perf_counter()
        run_stages(walk, task, stages)
        yield time.perf_counter() - began


def end_to_end(setting: w.Setting) -> Iterator[float]:
    keys = {
        "data.path": setting.data,
        "data.image_size": w.RUN_SIZE,
        "protocol.base_classes": w.RUN_TASKS[0],
        "protocol.increment": w.RUN_TASKS[1],
        "base.epochs": w.RUN_BASE_EPOCHS,
        "incremental.epochs": w.RUN_BRANCH_EPOCHS,
        "memory.per_class": w.RUN_EXEMPLARS,
    }
    for stage in ("base", "incremental", "fusion"):
        keys |= {f"{stage}.batch_size": w.RUN_BATCH, f"{stage}.min_steps": 0}
    command = [sys.executable, "-m", "cil_jax.main", "--config=fusion_r18"]
    command += [f"--config.{key}={value}" for key, value in keys.items()]
    for run in itertools.count():
        cold = os.environ | {"CIL_JAX_CACHE": f"{setting.scratch}/cache{run}"}
        workdir, began = f"--workdir={setting.scratch}/run{run}", time.perf_counter()
        subprocess.run([*command, workdir], env=cold, check=True, stdout=sys.stderr)
        yield time.perf_counter() - began
