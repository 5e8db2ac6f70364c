"""Runs that stop early, or go on under other bounds on memory."""

import os
import shutil
import signal
from unittest import mock

import pytest
import support
from etils import epath

from cil_jax._data import examples
from cil_jax._data.loader import resident_images
from cil_jax._errors import Preempted
from cil_jax._run.store.record import PROGRESS
from cil_jax._storage.checkpoint import Checkpoints

pytestmark = pytest.mark.xdist_group("fusion")


def test_sigterm_cuts_the_decoding_of_a_held_set_short(data, tmp_path, monkeypatch):
    read, canvas_of = [], examples.canvas_of

    def signalling(*given):
        read.append(os.kill(os.getpid(), signal.SIGTERM))
        return canvas_of(*given)

    monkeypatch.setattr(examples, "canvas_of", signalling)
    monkeypatch.setattr(resident_images, "_DECODED_AT_ONCE", 2)
    held = {"data__augment": "resized_crop", "data__canvas_size": 8, "run__device_bytes": 10**9}
    with pytest.raises(Preempted):
        support.train(data, tmp_path, "finetune", data__resident_bytes=0, **held)
    commit = Checkpoints(epath.Path(tmp_path)).restore()
    assert 0 < len(read) <= 2 and not commit.record["broken_files"] and not commit.state


def cut_in(stage, data, workdir, name, **keys):
    """Saves part-way through a stage, and dies."""
    save = Checkpoints.save

    def save_and_crash(self, record, state):
        if record["stage"] == stage and PROGRESS in state:
            save(self, record, state)
            raise support.Crash

    with mock.patch.object(Checkpoints, "save", save_and_crash), pytest.raises(support.Crash):
        support.train(data, workdir, name, run__checkpoint_steps=1, **keys)


@pytest.mark.slow
def test_the_grids_bound_may_change_part_way(data, finished, tmp_path):
    lent = {"run__base_from": finished("fusion"), "protocol__max_tasks": 2}
    cut_in("grid", data, tmp_path, "fusion", **lent)
    cut_in("grid#1", data, tmp_path, "fusion", fusion__grid_bytes=20_000, **lent)
    found = support.train(data, tmp_path, **lent)["variants"]
    for variant, whole in support.results(finished("fusion"))["variants"].items():
        for key in ("alpha", "beta", "acc_all"):
            assert found[variant]["steps"][1][key] == whole["steps"][1][key]


@pytest.mark.slow
def test_a_set_with_a_broken_file_may_stop_being_resident_part_way(data, tmp_path):
    copy = shutil.copytree(data, tmp_path / "data")
    for path in copy.glob("test/c*/[01].png"):
        path.write_bytes(path.read_bytes()[:60])
    keys = {"protocol__max_tasks": 1, "run__forward_batch": 2, "data__max_broken": 0.5}
    whole = support.train(copy, tmp_path / "whole", "finetune", **keys)
    cut_in("evaluate", copy, tmp_path / "cut", "finetune", **keys)
    found = support.train(copy, tmp_path / "cut", "finetune", data__resident_bytes=0, **keys)
    assert (found["variants"], found["test_split"]) == (whole["variants"], whole["test_split"])
