import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import support

pytestmark = pytest.mark.skipif(not shutil.which("flock"), reason="A TPU worker's tools are needed")
SCRIPTS = support.ROOT / "tpu_scripts"
RUN = ["--config=fusion_r18", "--workdir=gs://bucket/run"]
# Records its arguments, then plays the next line of `fate`.
TRAINER = """#!/bin/sh
printf '%s\\0' "$@" >arguments
fate=$(head -n 1 fate); sed -i 1d fate; echo run >>runs
case $fate in
  preempted) printf SUSPENDED >state; exit 75 ;;
  slow) until grep -q 'echo live' calls; do sleep 0.05; done ;;
  outage) touch outage; sleep 0.5 ;;
  *) exit "${fate:-0}" ;;
esac
"""


class Cloud:
    def __init__(self, home):
        self.home = home
        gcloud = f'#!/bin/sh\nexec "{sys.executable}" -S "{support.ROOT}/tests/fake_gcloud.py" "$@"'
        programs = {
            "bin/gcloud": gcloud,
            "worker_bin/python3": '#!/bin/sh\necho "$@" >>installs',
            "cil_jax_env/bin/cil-jax": TRAINER,
        }
        for name, text in programs.items():
            (home / name).parent.mkdir(parents=True)
            (home / name).write_text(text)
            (home / name).chmod(0o755)
        (home / "calls").touch()

    def run(self, script, *arguments, fate=(), **settings):
        (self.home / "fate").write_text("".join(f"{line}\n" for line in fate))
        env = {"PATH": f"{self.home}/bin:{os.environ['PATH']}", "FAKE_TPU": str(self.home)}
        env |= {"TPU_NAME": "cil", "ZONE": "us-west4-a", "POLL_SECONDS": "0.02"} | settings
        return subprocess.run(
            [SCRIPTS / script, *arguments], env=env, capture_output=True, text=True, timeout=120
        )

    def calls(self, verb=None):
        found = map(json.loads, (self.home / "calls").read_text().splitlines())
        return [words for words in found if verb in (None, words[3])]

    def runs(self):
        return len((self.home / "runs").read_text().split())


@pytest.fixture
def cloud(tmp_path):
    return Cloud(tmp_path)


def test_they_pass_shellcheck():
    shellcheck = Path(sys.executable).with_name("shellcheck")
    files = [*SCRIPTS.glob("*.sh"), support.ROOT / ".ci/run"]
    done = subprocess.run(
        [shellcheck, "-x", *files], cwd=support.ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    ("script", "arguments", "shown"),
    [
        ("create.sh", [], "--runtime-version=v2-alpha-tpuv5-lite --spot"),
        ("setup.sh", [], "--python 3.12"),
        ("launch.sh", RUN, "train --distributed --config=fusion_r18"),
        ("logs.sh", [], "tail -n 50 -F"),
        ("delete.sh", [], "delete cil --force"),
        ("run.sh", RUN, "queued-resources create cil"),
        ("sweep.sh", ["gs://bucket/sweep"], "gs://bucket/sweep/icarl_r18_seed2"),
    ],
)
def test_a_dry_run_shows_the_commands_and_calls_nothing(script, arguments, shown, cloud):
    done = cloud.run(script, "--dry-run", *arguments)
    assert done.returncode == 0 and shown in done.stderr
    assert cloud.run(script, *arguments, "x", "--dry-run").returncode == 2
    assert cloud.run(script, "--help").stdout.startswith(f"Usage: {script}")
    assert not cloud.calls()


def test_arguments_arrive_as_typed(cloud):
    odd = ['--config.data.path=gs://b/it\'s $HOME `x` "y" *; & \\ \n猫', ""]
    assert cloud.run("run.sh", *RUN, *odd).returncode == 0
    assert (cloud.home / "arguments").read_text().split("\0")[:-1] == [
        "train",
        "--distributed",
        *RUN,
        *odd,
    ]
    assert (cloud.home / "cil_jax_source/cil_jax/main.py").exists()


def test_a_preempted_tpu_is_created_again_and_deleted_at_the_end(cloud):
    assert cloud.run("run.sh", *RUN, fate=["preempted", "75", "outage"]).returncode == 0
    assert (cloud.runs(), len(cloud.calls("create")), len(cloud.calls("delete"))) == (3, 2, 2)


@pytest.mark.parametrize(
    ("fate", "status", "runs"), [(["preempted"] * 5, 75, 3), (["2"], 2, 1), (["1"], 1, 1)]
)
def test_retries_are_bounded_and_only_for_preemption(fate, status, runs, cloud):
    assert cloud.run("run.sh", *RUN, fate=fate, RETRIES="2").returncode == status
    assert cloud.runs() == runs and not (cloud.home / "state").exists()


def test_a_sweep_shares_one_tpu_and_goes_on_after_a_failure(cloud):
    done = cloud.run(
        "sweep.sh", "gs://b/s", fate=["0", "1"], CONFIGS="cifar100:bic cifar100:icarl", SEEDS="0 1"
    )
    assert done.returncode == 1 and done.stderr.endswith("finish: gs://b/s/cifar100_icarl_seed0\n")
    assert (cloud.runs(), len(cloud.calls("create")), len(cloud.calls("delete"))) == (4, 1, 1)


def test_a_local_workdir_is_refused_before_anything_is_created(cloud):
    done = cloud.run("run.sh", "--config=fusion_r18", "--workdir=runs/a")
    assert done.returncode == 2 and "gs://" in done.stderr and not cloud.calls()


def test_another_live_runs_success_is_not_taken_for_this_ones(cloud):
    cloud.run("launch.sh", "--config=other", "--workdir=gs://bucket/other", fate=["slow"])
    while not (cloud.home / "runs").exists():
        time.sleep(0.02)
    assert cloud.run("run.sh", *RUN, fate=["2"]).returncode == 2 and cloud.runs() == 2


def test_each_worker_gets_the_code_without_an_ssh_agent(cloud):
    (cloud.home / "peers").write_text(json.dumps({"echo": "worker\nworker"}))
    assert cloud.run("setup.sh").returncode == 0
    assert [words[6] for words in cloud.calls("scp")] == [f"--worker={i}" for i in range(3)]


def test_a_live_tpu_that_cant_be_set_up_is_soon_deleted(cloud):
    (cloud.home / "worker_bin/python3").write_text("#!/bin/sh\nexit 1")
    assert cloud.run("run.sh", *RUN).returncode == 1
    assert len(cloud.calls("scp")) == 3 and not (cloud.home / "state").exists()


def test_a_worker_that_lost_a_killed_peer_is_started_again(cloud):
    (cloud.home / "peers").write_text(json.dumps({"flock": "137"}))
    assert cloud.run("run.sh", *RUN, fate=["1", "1"], RETRIES="1").returncode == 75
    assert cloud.runs() == 2
