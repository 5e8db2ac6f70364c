"""How a command finds out that it is one process of a cluster."""

import argparse
from unittest import mock

import pytest

from cil_jax import InputError
from cil_jax._cli import cluster, program_cache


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


def test_a_command_for_one_machine_doesnt_wait_for_a_pod(monkeypatch):
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", "a,b")
    monkeypatch.setattr("jax.config", mock.Mock(jax_platforms="tpu,cpu"))
    with pytest.raises(InputError, match="`predict` runs on one machine, so set JAX_PLATFORMS=cpu"):
        cluster.require_one_machine(argparse.Namespace(command="predict"))
    monkeypatch.setattr("jax.config", mock.Mock(jax_platforms="cpu"))
    cluster.require_one_machine(argparse.Namespace(command="predict"))


@pytest.mark.parametrize(("named", "used"), [(None, False), ("/shared/cache", True)])
def test_gpus_on_many_hosts_use_only_a_cache_that_the_user_names(named, used, monkeypatch):
    config = mock.Mock(jax_compilation_cache_dir=named)
    monkeypatch.setattr("jax.config", config)
    monkeypatch.setattr("jax.default_backend", lambda: "gpu")
    program_cache.set_up(in_cluster=True)
    config.update.assert_called_once_with("jax_enable_compilation_cache", used)
