import argparse
import os
import socket
import subprocess
import time
from unittest import mock

import compile_stages
import numpy as np
import pytest
import support
from etils import epath
from support import assert_close

import cil_jax
from cil_jax import InputError
from cil_jax._cli import cluster, program_cache
from cil_jax._devices import heartbeat, pools, sharding
from cil_jax._engine import jobs
from cil_jax._errors import Stop
from cil_jax._run import dry_run, resuming
from cil_jax._run.operations import training
from cil_jax._storage.checkpoint import Checkpoints

# Short, because training amplifies rounding from step to step. Files are streamed.
SHORT = {
    "base__epochs": 1,
    "incremental__epochs": 1,
    "protocol__max_tasks": 2,
    "data__resident_bytes": 0,
    "podnet__finetune_epochs": 1,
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
@pytest.mark.parametrize("name", ["fusion", "podnet"])
def test_two_processes_agree_with_one(name, data, start_pair, tmp_path):
    pair = start_pair([*support.flags(data, name, **SHORT), f"--workdir={tmp_path}/two"])
    support.train(data, tmp_path / "one", name, **SHORT)
    assert [one.wait(300) for one in pair] == [0, 0], [
        (tmp_path / f"{index}.log").read_text() for index in (0, 1)
    ]
    assert support.results(tmp_path / "two")["devices"] == {"kind": "cpu", "count": 4, "hosts": 2}
    assert_close(support.state(tmp_path / "two"), support.state(tmp_path / "one"), 5e-3)
    assert ["Acc_all" in (tmp_path / f"{i}.log").read_text() for i in (0, 1)] == [True, False]


@pytest.mark.slow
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


class Store(dict):
    def key_value_set(self, key, value, allow_overwrite):
        self[key] = value

    def key_value_dir_get(self, folder):
        return [(key, value) for key, value in self.items() if key.startswith(folder)]


def test_a_silent_process_is_named_but_not_a_slow_one_or_one_that_has_left():
    store = Store()
    watcher, slow, done, dead = (heartbeat.Heartbeat(store, process) for process in range(4))
    done.leave()
    done.beat()
    dead.beat()
    verdicts = []
    for beat in range(60):
        if beat % 20 == 0:
            slow.beat()
        verdicts.append(watcher.beat())
    assert verdicts == [[]] * 25 + [["3"]] * 35


def test_only_a_cluster_starts_the_distributed_runtime(monkeypatch):
    plain = {"coordinator": None, "num_processes": None, "process_id": None, "distributed": False}
    monkeypatch.setenv("SLURM_NTASKS", "8")  # A shell inside an allocation is still one process.
    assert cluster.arguments(argparse.Namespace(**plain)) is None
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "8")
    assert cluster.arguments(argparse.Namespace(**plain)) == {}
    with pytest.raises(InputError, match="all three"):
        cluster.arguments(argparse.Namespace(**plain | {"num_processes": 2}))


@pytest.mark.parametrize(
    ("tasks", "visible", "on_node", "per_task", "taken"),
    [
        ("2,1", "0,1,2,3", 4, "", []),
        ("1(x2)", "", 0, "", []),
        ("4(x2)", "0,1,2,3", 4, "", [1]),
        ("2(x2)", "4,5,6,7", 4, "", [2, 3]),
        ("2(x2)", "2,3", 4, "", []),
        ("2(x2)", "2,3", 2, "a100:2", []),
        ("2(x2)", "", 4, "2", [2, 3]),
        ("4(x2)", "1", 0, "", []),
        ("8(x2)", "0,1,2,3", 4, "", None),
        ("3(x2)", "0,1,2,3", 4, "", None),
        ("4(x2)", "0,1", 4, "", None),
        ("2(x2)", "0", 1, "", None),
    ],
)
def test_a_slurm_task_takes_its_whole_share_of_the_gpus(tasks, visible, on_node, per_task, taken):
    step = {"SLURM_STEP_TASKS_PER_NODE": tasks, "SLURM_NODEID": "1", "SLURM_LOCALID": "1"}
    gpus = {"CUDA_VISIBLE_DEVICES": visible, "SLURM_GPUS_PER_TASK": per_task}
    gpus["SLURM_GPUS_ON_NODE"] = str(on_node)
    if taken is None:
        with pytest.raises(InputError, match=f"{tasks[0]} tasks can't each have an equal share"):
            cluster._slurm_devices(step | gpus)
    else:
        assert cluster._slurm_devices(step | gpus) == {"local_device_ids": taken}


@pytest.mark.slow
def test_processes_with_unequal_devices_are_refused(start_pair, tmp_path):
    pair = start_pair(["--config=quickstart", f"--workdir={tmp_path}/run"], devices=(1, 2))
    assert [one.wait(120) for one in pair] == [2, 2]
    assert "Process 1 has 2 devices, and process 0 has 1" in (tmp_path / "0.log").read_text()


def test_a_command_for_one_machine_doesnt_wait_for_a_pod(monkeypatch):
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", "a,b")
    monkeypatch.setattr("jax.config", mock.Mock(jax_platforms="tpu,cpu"))
    with pytest.raises(InputError, match="`predict` runs on one machine, so set JAX_PLATFORMS=cpu"):
        cluster.require_one_machine(argparse.Namespace(command="predict"))
    monkeypatch.setattr("jax.config", mock.Mock(jax_platforms="cpu"))
    cluster.require_one_machine(argparse.Namespace(command="predict"))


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


@pytest.mark.parametrize(("named", "used"), [(None, False), ("/shared/cache", True)])
def test_gpus_on_many_hosts_use_only_a_cache_that_the_user_names(named, used, monkeypatch):
    config = mock.Mock(jax_compilation_cache_dir=named)
    monkeypatch.setattr("jax.config", config)
    monkeypatch.setattr("jax.default_backend", lambda: "gpu")
    program_cache.set_up(in_cluster=True)
    config.update.assert_called_once_with("jax_enable_compilation_cache", used)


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


@pytest.mark.slow
@pytest.mark.parametrize("name", support.METHODS)
def test_full_size_imagenet_steps_lower_for_tpu_and_cuda(name):
    config = f"{name}_r18" if name in ("podnet", "bic", "icarl") else "fusion_r18"
    changes = {"fusion.combiner": name} if name == "replay" else {"method": name}
    changes |= {"memory.per_class": 2, "data.resident_bytes": 0, "incremental.min_steps": 0}
    # A base of 950 is quicker to walk. Only fusion's last steps depend on the tasks before.
    changes |= {} if name == "fusion" else {"protocol.base_classes": 950}
    sequence = compile_stages.made_up_walk(
        config, changes, "tpu", support.mesh_of(4), train=4, val=2
    )
    lowered = {}
    for stage in dry_run.plan_stages(sequence):
        if stage.task == len(sequence.manifest.tasks) - 1 or (stage.task, stage.name) == (
            0,
            "train",
        ):
            traces = filter(None, (stage.gathering(), stage.trace()))
            texts = [
                t.lower(lowering_platforms=(p,)).as_text() for t in traces for p in ("tpu", "cuda")
            ]
            lowered[stage.name] = "".join(texts)
            assert "cil_conv" not in lowered[stage.name]
    batch = sequence.settings.incremental.batch_size // 4
    assert f"tensor<{batch}x224x224x3xbf16>" in lowered["train"]
    assert "all_reduce" in lowered["train"]
    assert "x1000xf32>" in lowered["evaluate"]


def test_the_dry_run_names_the_key_that_would_make_a_run_fit(data, cli, tmp_path):
    flags = support.flags(data, "finetune", protocol__max_tasks=1, run__device_bytes=1000)
    printed = cli("train", *flags, f"--workdir={tmp_path}/run", "--dry_run", status=1)
    assert "does not fit" in printed.out
    assert "base.batch_size for task 0 train" in printed.err
    assert "run.forward_batch for task 0 evaluate" in printed.err


def test_the_dry_run_counts_the_real_steps_and_writes_nothing(data, cli, tmp_path, monkeypatch):
    flags = support.flags(data, incremental__views=2, protocol__max_tasks=2)
    printed = cli("train", *flags, f"--workdir={tmp_path}/run", "--dry_run").out
    assert not (tmp_path / "run").exists() and "so the run fits" in printed
    rows = [line.split() for line in printed.splitlines()[2:] if line.startswith(" ")]
    job_for, real = jobs.job_for, {}

    def recording(work, label, *rest):
        job = job_for(work, label, *rest)
        real[label] = len(job.plan)
        return job

    monkeypatch.setattr(jobs, "job_for", recording)
    support.train(data, tmp_path / "run", incremental__views=2, protocol__max_tasks=2)
    assert {f"task {row[0]} {row[1]}": int(row[2]) for row in rows} == real
    assert all(float(row[4]) > 0 for row in rows)
