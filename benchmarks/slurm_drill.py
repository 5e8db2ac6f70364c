"""Runs the Slurm script of docs/clusters.md under a real Slurm, as one node on loopback.

The job meets its time limit's warning, and then a job of higher priority. It must be requeued
both times, and end bit for bit as an undisturbed one. Two CPU processes stand in for the eight
GPU ones. The node's four GPUs are empty device files, which show what each task would be given.

It needs root, and Debian's slurm-wlm and iproute2. It changes nothing outside a temporary folder.
"""

import argparse
import json
import os
import re
import shlex
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import drills
from drills import require, wait_until

_CONFIG = """
ClusterName=drill
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=10
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=sched_interval=2,bf_interval=2
SlurmdParameters=config_overrides
KillOnBadExit=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=localhost NodeAddr=127.0.0.1 CPUs=24 Gres=gpu:4
PartitionName=usual Nodes=localhost Default=YES PriorityTier=1
PartitionName=urgent Nodes=localhost PriorityTier=2 PreemptMode=OFF
"""
_PAGE = Path(__file__).parents[1] / "docs/clusters.md"
_ONE_NODE = ["--nodes=1", "--ntasks-per-node=2"]
# Slurm kills a job that starts in the second in which its last credential was revoked.
_RESTART = "StartTime=now+5"
_SHOW_DEVICES = """
import json, os
from cil_jax._cli import cluster
seen = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
ids = cluster._slurm_devices(os.environ)["local_device_ids"] or range(len(seen))
print(json.dumps([int(seen[i]) for i in ids]))
"""


def slurm(*words: object) -> str:
    done = subprocess.run([str(word) for word in words], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"FAILED: {words}\n{done.stderr}")
    return done.stdout.strip()


def field(job: str, name: str) -> str:
    return re.findall(rf"\b{name}=(\S+)", slurm("scontrol", "show", "job", job))[0]


def start_slurm(home: Path) -> None:
    for folder in ("state", "spool"):
        (home / folder).mkdir()
    for index in range(4):
        os.mknod(home / f"gpu{index}", stat.S_IFCHR | 0o600, os.stat(os.devnull).st_rdev)
    (home / "slurm.conf").write_text(_CONFIG.format(home=home))
    (home / "gres.conf").write_text(f"Name=gpu File={home}/gpu[0-3]\n")
    os.environ["SLURM_CONF"] = str(home / "slurm.conf")
    for daemon in ("slurmctld", "slurmd"):
        slurm(daemon, "-L", home / f"{daemon}.log")
    wait_until(lambda: "idle" in slurm("sinfo", "--noheader"), "the node", 60)


def check_devices() -> None:
    for flags, expected in [
        (["--ntasks=1", "--gpus-per-node=4"], [[0, 1, 2, 3]]),
        (["--ntasks=2", "--gpus-per-node=4"], [[0, 1], [2, 3]]),
        (["--ntasks=4", "--gpus-per-node=4"], [[0], [1], [2], [3]]),
        (["--ntasks=2", "--gpus-per-task=2"], [[0, 1], [2, 3]]),
        (["--ntasks=4", "--gpus-per-task=1"], [[0], [1], [2], [3]]),
    ]:
        printed = slurm("srun", "--nodes=1", *flags, sys.executable, "-c", _SHOW_DEVICES)
        taken = sorted(map(json.loads, printed.splitlines()))
        require(taken == expected, f"{' '.join(flags)} gives the tasks GPUs {expected}", taken)


def submit(home: Path, script: Path) -> str:
    home.mkdir()
    output = [f"--output={home}/log", "--open-mode=append"]
    return slurm("sbatch", "--parsable", *_ONE_NODE, *output, f"--export=ALL,HOME={home}", script)


def finish(job: str, home: Path) -> object:
    going = ("PENDING", "RUNNING", "COMPLETING")
    wait_until(lambda: field(job, "JobState") not in going, "the job's end")
    state = field(job, "JobState")
    require(state == "COMPLETED", f"the {home.name} job completes", (home / "log").read_text())
    return drills.outcome(home / "runs/fusion")


def disturb(job: str, home: Path) -> None:
    def count(text: str) -> int:
        return (home / "log").read_text().count(text)

    def requeued(times: int, why: str) -> None:
        wait_until(lambda: field(job, "JobState") not in ("RUNNING", "COMPLETING"), why)
        saved = count("Stopped by SIGTERM, and saved") == 2 * times
        again = field(job, "Restarts") == str(times)
        require(
            saved and again, f"{why}: both save, and it is requeued", (home / "log").read_text()
        )

    def hold_once_training(launches: int) -> None:
        """So that the short run outlasts the wait. Slurm sends SIGCONT before its SIGTERM."""
        wait_until(lambda: len(list(home.glob("runs/fusion/tensorboard/*"))) == launches, "steps")
        slurm("scancel", "--signal=STOP", f"{job}.0")

    hold_once_training(1)
    _, minutes, seconds = map(int, field(job, "RunTime").split(":"))
    minutes += 2 + (seconds > 15)  # The warning is then due within 45 s.
    slurm("scontrol", "update", f"JobId={job}", f"TimeLimit={minutes}")
    requeued(1, "the time limit's warning")
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=240", _RESTART)
    hold_once_training(2)
    urgent = ["--partition=urgent", "--exclusive", f"--output={os.devnull}"]
    slurm("sbatch", *urgent, "--wrap=sleep 2")
    requeued(2, "a pre-emption")
    slurm("scontrol", "update", f"JobId={job}", _RESTART)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=30, help="for a few seconds of steps")
    flags = parser.parse_args()
    drills.isolate()
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch)
        script = home / "job.sh"
        script.write_text(re.findall(r"```sh\n(#!/bin/bash\n.*?)```", _PAGE.read_text(), re.S)[0])
        # The later flag wins, so the script's command trains a tiny run.
        _, *tiny = drills.training(drills.write_photos(home / "data", range(6), 15), "finetune")
        tiny += drills.flags_of({"base.epochs": flags.epochs, "protocol.max_tasks": 1})
        shim = home / "cil-jax"
        shim.write_text(f'#!/bin/sh\nexec {shlex.join(drills.COMMAND)} "$@" {shlex.join(tiny)}\n')
        shim.chmod(0o755)
        os.environ["PATH"] = f"{home}:{os.environ['PATH']}"
        start_slurm(home)
        print(slurm("sinfo", "--version"))
        check_devices()
        job = submit(home / "disturbed", script)
        disturb(job, home / "disturbed")
        found = finish(job, home / "disturbed")
        expected = finish(submit(home / "undisturbed", script), home / "undisturbed")
        require(found == expected, "the two runs are identical")
        slurm("scontrol", "shutdown")


if __name__ == "__main__":
    main()
