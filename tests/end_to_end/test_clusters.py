import os
import socket
import subprocess
import time

import numpy as np
import pytest
import support
from etils import epath
from support import assert_close

import cil_jax
from cil_jax import InputError
from cil_jax._devices import pools, sharding
from cil_jax._errors import Stop
from cil_jax._run import resuming
from cil_jax._run.operations import training
from cil_jax._storage.checkpoint import Checkpoints

# Short, because training amplifies rounding from step to step. Files are streamed.
SHORT = {
    "base__epochs": 1,
    "incremental__epochs": 1,
    "protocol__max_tasks": 2,
    "data__resident_bytes": 0,
}


@pytest.fixture
def start_pair(tmp_path):
    started = []

    def start(flags, devices=(2, 2)):
        with socket.create_server(("127.0.0.1", 0)) as free:
            joining = [f"--coordinator=127.0.0.1:{free.getsockname()[1]}", "--num_processes=2"]
        for index, count in enumerate(devices):
            env = os.environ | {"JAX_NUM_CPU_DEVICES": str(count), "JAX_PLATFORMS": "cpu"}
            with open(tmp_path / f"{index}.log", "w") as log:
                command = [*support.COMMAND, *flags, *joining, f"--process_id={index}"]
                started.append(subprocess.Popen(command, env=env, stdout=log, stderr=log))
        return started[-2:]

    yield start
    for one in started:
        one.kill()


def wait_for(pattern, tmp_path, pair):
    while not list(tmp_path.glob(pattern)):
        assert all(one.poll() is None for one in pair), (tmp_path / "0.log").read_text()
        time.sleep(0.02)


@pytest.mark.slow
@pytest.mark.xdist_group("clusters")
def test_two_processes_agree_with_one(data, start_pair, tmp_path):
    pair = start_pair([*support.flags(data, **SHORT), f"--workdir={tmp_path}/two"])
    support.train(data, tmp_path / "one", **SHORT)
    assert [one.wait(300) for one in pair] == [0, 0], [
        (tmp_path / f"{index}.log").read_text() for index in (0, 1)
    ]
    assert support.results(tmp_path / "two")["devices"] == {"kind": "cpu", "count": 4, "hosts": 2}
    assert_close(support.state(tmp_path / "two"), support.state(tmp_path / "one"), 5e-3)
    assert ["Acc_all" in (tmp_path / f"{i}.log").read_text() for i in (0, 1)] == [True, False]


@pytest.mark.slow
@pytest.mark.xdist_group("clusters")
def test_a_killed_process_resumes_as_one(data, start_pair, tmp_path, caplog):
    flags = support.flags(data, run__checkpoint_steps=1, **SHORT)
    pair = start_pair([*flags, f"--workdir={tmp_path}/two"])
    wait_for("two/checkpoints/*.json", tmp_path, pair)
    pair[1].kill()
    assert pair[0].wait(90) == 1  # JAX itself would wait 100 s for a heartbeat, and abort.
    log = (tmp_path / "0.log").read_text()
    assert "cil-jax: Another process of this run died" in log and "Traceback" not in log
    with caplog.at_level("INFO", "cil_jax"):
        support.train(data, tmp_path / "two", **SHORT)
    assert "Resuming task 0" in caplog.text
    support.train(data, tmp_path / "one", **SHORT)
    assert_close(support.state(tmp_path / "two"), support.state(tmp_path / "one"), 5e-3)


@pytest.mark.slow
def test_sigterm_to_one_process_stops_both_with_75(data, start_pair, tmp_path):
    flags = support.flags(data, **SHORT | {"base__epochs": 10**6})
    pair = start_pair([*flags, f"--workdir={tmp_path}/two"])
    wait_for("two/tensorboard", tmp_path, pair)
    pair[1].terminate()
    assert [one.wait(120) for one in pair] == [75, 75]
    assert len(list(tmp_path.glob("two/checkpoints/*.json"))) == 1


@pytest.mark.slow
def test_processes_with_unequal_devices_are_refused(start_pair, tmp_path):
    pair = start_pair(["--config=quickstart", f"--workdir={tmp_path}/run"], devices=(1, 2))
    assert [one.wait(120) for one in pair] == [2, 2]
    assert "Process 1 has 2 devices, and process 0 has 1" in (tmp_path / "0.log").read_text()


@pytest.fixture
def three_devices(monkeypatch):
    monkeypatch.setattr("jax.device_count", lambda: 3)
    with support.devices(3):
        yield


def test_only_a_batch_that_the_user_gives_a_new_run_must_suit_the_devices(
    data, three_devices, tmp_path
):
    given, new = support.config_of(data), epath.Path(tmp_path)
    assert (
        training.complete_config(cil_jax.load_config("quickstart"), new)[0]["base.batch_size"] == 64
    )
    with pytest.raises(InputError, match="16, which 3 devices don't divide.*such as 18"):
        training.complete_config(given, new)


@pytest.mark.slow
@pytest.mark.xdist_group("fusion")
def test_add_and_edit_give_the_same_on_three_devices(finished, data, request, tmp_path, caplog):
    parent, more = finished("fusion"), support.write_more(tmp_path / "more")

    def derive(name):
        cil_jax.edit(parent, tmp_path / f"{name}_edited", remove=["c1"])
        config = {"incremental.epochs": 1}
        cil_jax.add(tmp_path / f"{name}_edited", more, tmp_path / name, config)
        return support.state(tmp_path / name)

    expected = derive("one")
    request.getfixturevalue("three_devices")
    assert_close(derive("three"), expected, 5e-3)
    assert "3 devices don't divide a batch of 16" in caplog.text
    assert support.train(data, parent)["classes"] == list(support.COLOURS)  # As a resumed run is.


@pytest.mark.parametrize(("peer", "agreed"), [([3], 3), ([2, 2], 2), ([0], None), ([-1], None)])
def test_hosts_resume_from_one_commit(peer, agreed, tmp_path, monkeypatch):
    """`peer` is what another host says that it could read, each time that it is asked."""
    checkpoints = Checkpoints(epath.Path(tmp_path))
    for step in range(1, 4):
        checkpoints.save({"step": step}, {})
    answers = iter(peer)
    monkeypatch.setattr(sharding, "all_gather_hosts", lambda own: np.array([own, next(answers)]))
    if agreed:
        assert resuming.agreed_commit(checkpoints, tmp_path).record == {"step": agreed}
    else:
        with pytest.raises(Stop, match="Process 1 can't read"):
            resuming.agreed_commit(checkpoints, tmp_path)


@pytest.mark.slow
def test_no_device_holds_the_whole_exemplar_buffer(data, tmp_path, monkeypatch):
    hold, held = pools.Pool.hold, []

    def recording(pool, resident):
        rows = hold(pool, resident)
        (each,) = {len(shard.data) for shard in pool.array.addressable_shards}
        held.append(np.bincount(rows[:, 0] // each).tolist())
        return rows

    monkeypatch.setattr(pools.Pool, "hold", recording)
    with support.devices(4):
        support.train(data, tmp_path, "icarl", **SHORT | {"protocol__max_tasks": 1})
    assert held == [[4, 4, 4, 4]]  # Files are streamed, so this is the exemplars alone.
