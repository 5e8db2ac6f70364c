"""Damaged files, full disks, signals, locks and changed inputs."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import filelock
import fsspec
import numpy as np
import psutil
import pytest
import support
from etils import epath
from support import assert_close

import cil_jax
from cil_jax import InputError
from cil_jax._engine import jobs
from cil_jax._engine.tensorboard import TensorBoard
from cil_jax._errors import Stop
from cil_jax._run.store.record import PROGRESS
from cil_jax._storage import checkpoint, fileio
from cil_jax._storage.checkpoint import Checkpoints

pytestmark = pytest.mark.xdist_group("finetune")
STORED = support.ROOT / "tests/stored"


def saved_twice(folder):
    checkpoints = Checkpoints(epath.Path(folder))
    for step in range(1, 4):
        checkpoints.save({"step": step}, {"weights": {"w": np.full(3000, step)}})
    return checkpoints


def restored_step(folder):
    _, record, state, *_ = Checkpoints(epath.Path(folder)).restore()
    assert set(state["weights"]["w"]) == {record["step"]}
    return record["step"]


def test_old_checkpoints_are_pruned(tmp_path):
    saved_twice(tmp_path)
    assert (
        sorted(p.name[:6] for p in (tmp_path / "checkpoints").iterdir())
        == ["000002"] * 2 + ["000003"] * 2
    )


@pytest.mark.parametrize("damage", ["commit", "truncated", "missing"])
def test_a_damaged_checkpoint_falls_back_with_a_warning(damage, tmp_path, caplog):
    saved_twice(tmp_path)
    (entry,) = (tmp_path / "checkpoints").glob("000003-*")
    if damage == "commit":
        commit = tmp_path / "checkpoints/000003.json"
        commit.write_text(commit.read_text().replace('"step": 3', '"step": 7'))
    elif damage == "missing":
        shutil.rmtree(entry)
    else:
        for path in filter(lambda p: p.is_file() and p.parent.name == "d", entry.rglob("*")):
            path.write_bytes(path.read_bytes()[:20])
    assert restored_step(tmp_path) == 2
    assert "000003.json is damaged" in caplog.text


def full(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_a_full_disk_leaves_the_last_good_checkpoint(tmp_path, monkeypatch):
    checkpoints = saved_twice(tmp_path)
    monkeypatch.setattr(fileio.os, "fsync", full)
    with pytest.raises(Stop, match="No space left.*last good checkpoint"):
        checkpoints.save({"step": 4}, {"weights": {"w": np.full(3000, 4)}})
    assert restored_step(tmp_path) == 3
    assert not list((tmp_path / "checkpoints").glob("*000004*"))


def test_training_goes_on_during_a_save_whose_commit_comes_last(data, tmp_path, monkeypatch):
    write, advance = Checkpoints._write, jobs.FitJob.advance
    went_on, seen = threading.Event(), []

    def held_up(*arguments):
        assert went_on.wait(600)
        return write(*arguments)

    def advancing(job, span, loaded):
        if span.start == 20:  # The save began after step 19.
            seen.extend(path.name for path in tmp_path.rglob("*.json"))
            went_on.set()
        return advance(job, span, loaded)

    monkeypatch.setattr(Checkpoints, "_write", held_up)
    monkeypatch.setattr(jobs.FitJob, "advance", advancing)
    found = support.train(
        data, tmp_path, "finetune", protocol__max_tasks=1, run__checkpoint_steps=19
    )
    assert seen == ["run.json"] and found["timings"] == support.results(tmp_path)["timings"]
    assert Checkpoints(epath.Path(tmp_path)).restore().record["task"] == 1


@pytest.mark.parametrize("failing", ["", "keep_held_out"], ids=["last", "earlier"])
def test_a_save_that_fails_in_the_background_stops_the_run(failing, data, tmp_path, monkeypatch):
    save, stages = Checkpoints.save, []

    def failing_once(checkpoints, record, state):
        stages.append(record["stage"])
        return full() if record["stage"] == failing else save(checkpoints, record, state)

    monkeypatch.setattr(Checkpoints, "save", failing_once)
    with pytest.raises(OSError, match="No space left"):
        support.train(data, tmp_path, "finetune", protocol__max_tasks=1)
    assert stages[-1] == failing and not (tmp_path / "results.json").exists()


def test_empty_and_bfloat16_arrays_survive_a_save(tmp_path):
    state = {
        "a": {"none": np.zeros((0, 3), np.int32), "no_layers": {}, "half": np.ones(2, "bfloat16")}
    }
    Checkpoints(epath.Path(tmp_path)).save({}, state)
    found = Checkpoints(epath.Path(tmp_path)).restore().state
    found = dict(found)
    assert_close(found, state)
    assert found["a"]["half"].dtype == "bfloat16"


def test_a_loss_that_is_not_finite_stops_the_run_and_is_never_saved(data, cli, tmp_path):
    flags = support.flags(data, "finetune", base__learning_rate=1e30, run__checkpoint_steps=1)
    printed = cli("train", *flags, f"--workdir={tmp_path}", status=1)
    assert "not finite in task 0 train" in printed.err and "step" in printed.err
    assert "lower learning rate" in printed.err
    commit = Checkpoints(epath.Path(tmp_path)).restore()
    state = commit.state if commit else {}
    assert all(np.isfinite(leaf).all() for leaf in checkpoint.jax.tree.leaves(dict(state)))


def test_sigterm_saves_and_exits_75_and_a_live_run_is_locked(data, cli, tmp_path):
    flags = [*support.flags(data, "finetune", base__epochs=10**6), f"--workdir={tmp_path}"]
    process = subprocess.Popen([*support.COMMAND, *flags], stderr=subprocess.PIPE, text=True)
    try:
        while not (tmp_path / "tensorboard").exists():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.1)
        assert "Another process is running" in cli("train", *flags, status=2).err
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 75
    finally:
        process.kill()
    _, record, state, *_ = Checkpoints(epath.Path(tmp_path)).restore()
    assert record["stage"] == "train" and state[PROGRESS]["step"] > 0
    with filelock.FileLock(tmp_path / ".lock", timeout=0):
        pass


@pytest.mark.slow
def test_a_finished_run_prints_its_results_and_refuses_changes(data, cli, drawing, tmp_path):
    copy, run = shutil.copytree(data, tmp_path / "data"), f"--workdir={tmp_path / 'run'}"
    flags = support.flags(copy, "finetune", protocol__max_tasks=1)
    first = cli("train", *flags, run, "--config.run.profile=task 0 train", "--verbose")
    assert (tmp_path / "run/accuracy.png").read_bytes().startswith(b"\x89PNG")
    assert list(tmp_path.glob("run/tensorboard/events*")) and list(tmp_path.rglob("*.xplane.pb"))
    assert "images/s, input wait" in first.err
    again = cli("train", *flags, run, "--verbose")
    assert again.out == first.out and "images/s" not in again.err
    assert "seed: was 0, now 5" in cli("train", *flags, run, "--config.seed=5", status=2).err
    (copy / "train/c2/0.png").unlink()
    assert "c2: was '17 images" in cli("train", *flags, run, status=2).err
    shutil.rmtree(copy)
    assert cli("train", *flags, run).out == first.out


@pytest.mark.parametrize("file", ["run.json", "checkpoints/*.json"])
def test_a_newer_format_is_refused_by_name(file, tmp_path):
    shutil.unpack_archive(STORED / "format1.tar.xz", tmp_path, filter="data")
    for path in (tmp_path / "fusion").glob(file):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    with pytest.raises(InputError, match="is in format 99.*Upgrade"):
        cil_jax.load(tmp_path / "fusion")


@pytest.mark.slow
def test_what_was_stored_in_format_1_opens_whole(cli, tmp_path):
    """Never make this archive again: it stands for what users have on their disks."""
    shutil.unpack_archive(STORED / "format1.tar.xz", tmp_path, filter="data")
    expected = np.load(tmp_path / "expected.npz")
    runs = [name for name in expected if name != "pixels"]
    for name in runs:
        found = cil_jax.load(tmp_path / name).probabilities(expected["pixels"])
        np.testing.assert_allclose(found, expected[name], atol=1e-4, err_msg=name)
    stored = support.results(tmp_path / "fusion")["variants"]["best_all"]["steps"][-1]["acc_all"]
    assert cil_jax.load(tmp_path / "fusion").evaluate(tmp_path / "packed")["accuracy"] == stored
    added = cil_jax.add(
        tmp_path / "replay", support.write_more(tmp_path / "more"), tmp_path / "new"
    )
    assert len(added["classes"]) == 9
    resumed = support.train(
        tmp_path / "packed", tmp_path / "unfinished", "finetune", protocol__max_tasks=1
    )
    assert resumed["variants"]["cnn"]["acc_all"] >= 90
    assert (
        "podnet" in cli("report", *(tmp_path / name for name in runs), f"--out={tmp_path}/out").out
    )


def test_data_and_files_in_an_object_store_need_no_rename(data, monkeypatch):
    from fsspec.implementations.memory import MemoryFileSystem

    from cil_jax._data.sources.opening import open_data

    class Bucket(MemoryFileSystem):
        protocol, store, pseudo_dirs = ("gs", "gcs"), {}, [""]

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(str(path).removeprefix("gs://"))

        def mv(self, *_, **__):
            raise AssertionError("An object store can't rename")

    monkeypatch.setattr(fsspec, "filesystem", lambda *_, **__: Bucket())
    for path in data.rglob("*.png"):
        fileio.write_whole(f"gs://bucket/data/{path.relative_to(data)}", path.read_bytes())
    remote, local = open_data("gs://bucket/data"), open_data(data)
    assert remote.fingerprint() == local.fingerprint() and remote.read(7) == local.read(7)


@pytest.mark.slow
def test_the_short_fault_drill(monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")  # So that a whole run meets XLA's usual code generator.
    drill = [sys.executable, support.ROOT / "benchmarks/fault_drill.py"]
    done = subprocess.run(
        [*drill, "--cases=finetune", "--interruptions=2"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == {"interruptions": 2, "identical": True}


def test_a_run_that_never_saved_takes_the_corrected_command(data, cli, tmp_path):
    flags = [*support.flags(data, "finetune", protocol__max_tasks=1), f"--workdir={tmp_path}"]
    cli(*flags, "--config.base.learning_rate=1e30", status=1)
    cli(*flags)
    assert support.results(tmp_path)["config"]["base.learning_rate"] == 0.01


SWALLOWING = """
import contextlib, signal, sys
from cil_jax import main

def swallow(_):
    with contextlib.suppress(BaseException):  # As some libraries' imports do.
        signal.raise_signal(int(sys.argv[1]))
    return 0

signal.signal(signal.SIGINT, signal.default_int_handler)
main._main = swallow
main._run()
"""


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 75), (signal.SIGINT, 130)])
def test_a_signal_before_the_loop_cant_be_swallowed(number, status):
    done = subprocess.run([sys.executable, "-c", SWALLOWING, str(number)], capture_output=True)
    assert done.returncode == status and done.stderr.count(b"\n") == 1


def test_sigterm_during_shutdown_leaves_the_status():
    late = "import os; from cil_jax import main\n"
    late += "class Last:\n def __del__(self, kill=os.kill, me=os.getpid()): kill(me, 15)\n"
    late += "last = Last(); main._main = lambda _: 75; main._run()"
    assert subprocess.run([sys.executable, "-c", late]).returncode == 75


@pytest.mark.slow
def test_sigterm_to_the_whole_group_spares_the_workers_until_the_run_has_saved(data, tmp_path):
    streamed = {"run__workers": 1, "data__resident_bytes": 0, "base__epochs": 1000}
    flags = [*support.flags(data, "finetune", **streamed), f"--workdir={tmp_path}"]
    with subprocess.Popen(
        [*support.COMMAND, *flags], stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        try:
            # While the worker still imports, and can have set no handler.
            while not any("spawn_main" in str(c.cmdline()) for c in children_of(process)):
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.05)
            os.killpg(process.pid, signal.SIGTERM)
            printed = process.communicate(timeout=120)[1]  # It ends once no worker holds the pipe.
        finally:
            process.kill()
    assert process.returncode == 75 and "Traceback" not in printed, printed
    assert Checkpoints(epath.Path(tmp_path)).restore().state[PROGRESS]["step"] > 0


def children_of(process):
    return psutil.Process(process.pid).children()


@pytest.mark.slow
def test_running_out_of_memory_is_one_sentence(data, tmp_path):
    limited = ["sh", "-c", 'ulimit -d 3000000 && exec "$@"', "sh", *support.COMMAND]
    # One batch is past the limit. Smaller ones could leave no room for a thread, and libc aborts.
    huge = {"data__image_size": 4096, "base__batch_size": 64, "data__resident_bytes": 0}
    flags = support.flags(data, "finetune", **huge)
    done = subprocess.run([*limited, *flags, f"--workdir={tmp_path}"], capture_output=True)
    assert done.returncode == 1 and b"Traceback" not in done.stderr, done.stderr
    assert done.stderr.splitlines()[-1].startswith(b"cil-jax: Out of memory in task 0 train")


def test_running_out_of_memory_is_no_damage_to_a_checkpoint(tmp_path, monkeypatch):
    saved_twice(tmp_path)
    monkeypatch.setattr(checkpoint, "_decode", lambda _: np.empty(1 << 60, np.uint8))
    with pytest.raises(MemoryError):
        restored_step(tmp_path)


def test_a_full_disk_under_tensorboard_is_the_callers_error(tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space left"):
        board = TensorBoard(epath.Path(tmp_path))
        board.scalar("loss", 1.0, 1)
        board.flush()
