"""A tiny data set and recipe that go through the real loop in seconds."""

import contextlib
import json
import logging
import os
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from jax.sharding import Mesh
from PIL import Image

from cil_jax._config import keys, loading
from cil_jax._config.schema import settings_of
from cil_jax._devices import sharding
from cil_jax._run.operations import training
from cil_jax._run.store import run_folder
from cil_jax._run.store.record import PROGRESS
from cil_jax._storage import checkpoint

ROOT = Path(__file__).parents[1]
COMMAND = [sys.executable, "-m", "cil_jax.main"]
METHODS = ["fusion", "replay", "podnet", "bic", "icarl", "finetune", "joint"]
# The corners of the colour cube, and two more for tests that add classes.
COLOURS = {f"c{i}": [40 + 170 * (i >> bit & 1) for bit in range(3)] for i in range(8)}
MORE_COLOURS = {"orange": [240, 130, 0], "sky": [0, 130, 240]}
# Tasks of 4, 3 and 1 classes. The class c5 has 3 training images, under its quota of 4.
TINY = {
    "data.augment": "pad_crop",
    "data.padding": 1,
    "data.flip": True,
    "protocol.base_classes": 4,
    "protocol.increment": 3,
    "model.width": 4,
    "model.split": "layer4",
    "memory.per_class": 4,
    "run.cpu_kernels": False,
    "run.forward_batch": 16,
    **{f"{stage}.batch_size": 16 for stage in ("base", "incremental", "fusion")},
    **{f"{stage}.min_steps": 0 for stage in ("base", "incremental", "fusion")},
    **{f"{stage}.learning_rate": 0.01 for stage in ("base", "incremental")},
    "base.epochs": 12,
    "incremental.epochs": 8,
    "fusion.epochs": 6,
    "fusion.views": 2,
    "fusion.alphas": (0.0, 0.6),
    "fusion.betas": (0.4, 1.0),
    "fusion.replay.rank": 2,
    "fusion.replay.epochs": 30,
    "podnet.proxies": 2,
    "podnet.finetune_epochs": 12,
    "podnet.spatial_weight": 1.0,
    "podnet.flat_weight": 1.0,
    "bic.correction_epochs": 10,
}
# For the methods that `METHODS` leaves out.
SMALL_OPTIONS = {
    "incremental__epochs": 16,
    "ranpac__width": 64,
    "acil__width": 64,
    "der__balance_views": 2,
    "lucir__cosine_base": True,
    "lucir__feature_weight": 1.0,
}
FOR_TRANSFORMERS = ["l2p", "dualprompt", "coda_prompt", "aper", "ease", "inflora", "adapter_chain"]
TRANSFORMER_OPTIONS = {
    "model__pretrained": ROOT / "tests/stored/makers/timm_vit",
    **{f"{stage}__optimiser": "adamw" for stage in ("base", "incremental")},
    **{f"{stage}__learning_rate": 0.05 for stage in ("base", "incremental")},
    "dualprompt__shared_blocks": 1,
    "dualprompt__task_blocks": 1,
    "coda_prompt__blocks": 2,
    "coda_prompt__components": 2,
    "aper__bottleneck": 4,
    "ease__bottleneck": 4,
    "adapter_chain__bottleneck": 4,
    "inflora__rank": 2,
}
if "CIL_JAX_TEST_PLATFORM" in os.environ:
    TINY["model.precision"] = "float32"


def each(names, quick=()):
    """A method's tests share a process, and so its run. All but the `quick` ones are slow."""
    cases = []
    for name in names:
        marks = [pytest.mark.xdist_group(Path(name).stem)]
        marks += [] if name in quick else [pytest.mark.slow]
        cases.append(pytest.param(name, id=Path(name).stem, marks=marks))
    return pytest.mark.parametrize("name", cases)


def write_class(folder, colour, count, seed=0, suffix="png"):
    rng = np.random.default_rng([seed, *colour])
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(count):
        pixels = rng.normal(colour, 20, (*rng.integers(10, 16, 2), 3)).clip(0, 255)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{index}.{suffix}")


def write_data(root):
    for name, colour in COLOURS.items():
        write_class(root / "train" / name, colour, 3 if name == "c5" else 11)
        write_class(root / "test" / name, colour, 6, seed=1)
    return root


def write_more(root, count=14, seed=0):
    for name, colour in MORE_COLOURS.items():
        write_class(root / name, colour, count, seed)
    return root


def settings(data, name="fusion", **changes):
    """TINY for a method or the combiner `replay`. In `changes`, "__" stands for a dot."""
    chosen = {"fusion.combiner": name} if name in ("replay", "logits") else {"method": name}
    if name in ("icarl", "podnet"):  # Their losses have smaller gradients.
        chosen |= {f"{stage}.learning_rate": 0.1 for stage in ("base", "incremental")}
    changes = {key.replace("__", "."): value for key, value in changes.items()}
    tiny = dict(TINY)
    if changes.get("protocol.base_classes") == 0:
        del tiny["protocol.increment"]
    return tiny | {"data.path": str(data)} | chosen | changes


def config_of(data, name="fusion", **changes):
    return loading.override(loading.load_config("quickstart"), settings(data, name, **changes))


def keys_of(data, name="fusion", **changes):
    return keys.flatten(config_of(data, name, **changes))


def network_of(data):
    return settings_of(keys_of(data)).network("cpu")


def flags(data, name="fusion", **changes):
    keys = settings(data, name, **changes)
    return ["--config=quickstart", *(f"--config.{key}={value}" for key, value in keys.items())]


def train(data, workdir, name="fusion", **changes):
    return training.train(config_of(data, name, **changes), workdir)


def results(workdir):
    return json.loads((workdir / "results.json").read_text())


def state(workdir):
    return dict(run_folder.open_finished(workdir).state)


def mesh_of(count):
    platform = None if count <= jax.device_count() else "cpu"
    return Mesh(np.array(jax.devices(platform)[:count]), (sharding.AXIS,))


def devices(count):
    return mock.patch.object(sharding, "all_devices", lambda: mesh_of(count))


def assert_close(found, expected, tolerance=0.0):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for (path, one), other in zip(jax.tree.leaves_with_path(found), jax.tree.leaves(expected)):
        where = jax.tree_util.keystr(path)
        if tolerance and np.asarray(other).dtype.kind == "f":
            np.testing.assert_allclose(one, other, rtol=tolerance, atol=tolerance, err_msg=where)
        else:
            np.testing.assert_array_equal(one, other, err_msg=where)


def snapshot(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def forget_log_handlers():
    logger = logging.getLogger("cil_jax")
    logger.handlers, logger.propagate = [], True


class Crash(BaseException):
    pass


@contextlib.contextmanager
def crashing_inside_each_stage(crashed):
    """Saves part-way through a stage that `crashed` doesn't list yet, then dies. Skips the rest."""
    save = checkpoint.Checkpoints.save

    def save_and_crash(self, record, state):
        if PROGRESS not in state:
            save(self, record, state)
        elif (record["task"], record["stage"]) not in crashed:
            save(self, record, state)
            crashed.append((record["task"], record["stage"]))
            raise Crash

    with (
        mock.patch.object(checkpoint.Checkpoints, "save", save_and_crash),
        contextlib.suppress(Crash),
    ):
        yield
