import json
import os
import signal

import pytest
import support
from support import assert_close

from cil_jax import load_config, sweep
from cil_jax._errors import InputError, Preempted
from cil_jax._methods import BUILT_IN
from cil_jax._run import base_reuse, dry_run
from cil_jax._run.operations import training
from cil_jax._run.task_sequence import TaskSequence
from cil_jax._storage import checkpoint
from cil_jax._sweep.sweep_file import read_sweep

pytestmark = pytest.mark.xdist_group("fusion")
QUICKSTART = 'configs = ["quickstart"]\n'


@pytest.fixture
def write(data, tmp_path):
    """Writes a sweep of the tiny recipe's base task, with this grid."""

    def written(**grid):
        grid = {key.replace("__", "."): values for key, values in grid.items()}
        fixed = support.settings(data, "finetune", protocol__max_tasks=1)
        fixed = {key: value for key, value in fixed.items() if key not in grid}
        lines = [QUICKSTART]
        for title, table in {"fixed": fixed, "grid": grid}.items():
            lines += [f"[{title}]", *(f"{key} = {json.dumps(v)}" for key, v in table.items())]
        (tmp_path / "sweep.toml").write_text("\n".join(lines))
        return tmp_path / "sweep.toml"

    return written


def borrowed(run):
    return run["results"]["timings"]["task 0 train"].get("borrowed", False)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("configs = [", "not TOML"),
        ("", "needs a list of configs"),
        ('configs = "quickstart"', "needs a list of configs"),
        ("configs = [3]", "can't hold 3"),
        ('configs = ["quickstart", "quikstart"]', "Did you mean 'quickstart'"),
        ('configs = ["quickstart", "quickstart"]', "Two of its runs are named"),
        ('[fixed]\nconfigs = ["quickstart"]', "Move it to the top"),
        (QUICKSTART + "[grids]", "Did you mean 'grid'"),
        (QUICKSTART + "grid = [1]", "must be a table"),
        (QUICKSTART + "[grid]\nseed = 1", "Give a list"),
        (QUICKSTART + "[grid]\nseed = []", "Give a list"),
        (QUICKSTART + "[grid]\nseed = [1, 1.0]", "Two of its runs are named"),
        (QUICKSTART + "[grid]\nseed = [1, 2026-01-01]", "seed can't be"),
        (QUICKSTART + "[grid]\nbase.epoch = [1]", "Did you mean 'base.epochs'"),
        (QUICKSTART + "[grid]\nbase.epochs = [1, -1]", "base.epochs can't be -1"),
        (QUICKSTART + "[fixed]\nseed = 1\n[grid]\nseed = [2]", "'seed' is set twice"),
        (QUICKSTART + '[fixed]\nbase.epochs = 1\n"base.epochs" = 2', "is set twice"),
    ],
)
def test_a_wrong_file_is_refused_before_anything_is_written(text, message, cli, tmp_path):
    (tmp_path / "sweep.toml").write_text(text)
    error = cli("sweep", tmp_path / "sweep.toml", f"--workdir={tmp_path}/out", status=2).err
    assert message in error and error.count("\n") == 1 and not (tmp_path / "out").exists()


@pytest.mark.parametrize("job", [-1, 2])
def test_a_job_outside_the_sweep_is_refused(job, write, cli, tmp_path):
    flags = [f"--workdir={tmp_path}/out", f"--job={job}"]
    assert "from 0 to 1" in cli("sweep", write(seed=[0, 1]), *flags, status=2).err


def test_names_are_distinct_safe_and_stay_when_the_sweep_grows(write):
    paths = ["a/b", "a_b", "../b", "x" * 300, "x" * 301]
    names = [member.name for member in read_sweep(write(data__path=paths, seed=[0, 1]))]
    assert len(set(names)) == 10 and all(len(name) < 200 and "/" not in name for name in names)
    assert names[3] == "quickstart,data.path=a_b,seed=1"
    assert [m.name for m in read_sweep(write(seed=[1], data__path=paths))] == names[1::2]


def test_the_committed_sweep_has_every_method_of_the_comparison():
    file = support.ROOT / "sweeps/cifar100_cpu.toml"
    others = {"probe", *support.FOR_TRANSFORMERS}
    assert {member.config.method for member in read_sweep(file)} == set(BUILT_IN) - others


def test_the_fair_sweep_gives_every_row_one_recipe_and_no_more_bytes():
    members = [one.config for one in read_sweep(support.ROOT / "sweeps/cifar100_fair.toml")]
    best = load_config("cifar100_cpu:best")
    assert {c.method for c in members} == {
        one.config.method for one in read_sweep(support.ROOT / "sweeps/cifar100_cpu.toml")
    }
    for config in members:
        assert (config.base, config.incremental) == (best.base, best.incremental)
        assert {**config.data, "path": ""} == {**best.data}
        assert {**config.model, "last_relu": True} == {**best.model}
        assert not config.fusion.mirror and config.memory.per_class <= 20
        if size := {"ranpac": 4, "acil": 8}.get(config.method):
            width = config[config.method].width
            assert size * width * (width + 100) <= 100 * 20 * 32 * 32 * 3


def test_the_frozen_methods_sweep_has_one_view_of_the_images():
    members = [one.config for one in read_sweep(support.ROOT / "sweeps/cifar100_vit.toml")]
    assert all(
        (c.data, c.model.pretrained) == (members[0].data, members[0].model.pretrained)
        for c in members
    )


def test_a_dry_run_names_repeats_shared_bases_and_failures(write, cli, tmp_path):
    file = write(
        protocol__base_classes=[4, 99], method=["joint", "finetune"], podnet__proxies=[1, 2]
    )
    runs = sweep(file, tmp_path / "out", dry_run=True)["runs"]
    assert [run["status"] for run in runs[::2]] == ["new", "new", "failed", "failed"]
    assert [run["same_as"] for run in runs[1::2]] == [0, 2, 4, 6]
    assert (runs[0]["base_from"], runs[2]["base_from"]) == (None, 0)
    printed = cli("sweep", file, f"--workdir={tmp_path}/out", "--dry_run", "--job=4", status=2)
    assert "has 8 classes" in printed.err and not (tmp_path / "out").exists()


@pytest.mark.slow
def test_it_goes_on_past_failures_shares_only_equal_bases_and_trains_nothing_twice(
    write, data, cli, tmp_path
):
    file = write(base__learning_rate=[1e30, 0.01, 0.02], method=["finetune", "joint"])
    printed = cli("sweep", file, f"--workdir={tmp_path}/out", status=1)
    failure = "quickstart,base.learning_rate=1e+30,method=joint"
    assert f"job 1, {failure}: The " in printed.err and "Acc_all" in printed.out
    assert failure in (tmp_path / "out/report/report.html").read_text()

    before = {p: x for p, x in support.snapshot(tmp_path).items() if "checkpoints" in p.parts}
    runs = sweep(file, tmp_path / "out")["runs"]
    assert before.items() <= support.snapshot(tmp_path).items()
    assert [borrowed(run) for run in runs[2:]] == [False, True, False, True]
    alone = {"protocol__max_tasks": 1, "base__learning_rate": 0.02}
    support.train(data, tmp_path / "alone", "joint", **alone)
    assert_close(support.state(runs[5]["workdir"]), support.state(tmp_path / "alone"))


@pytest.mark.slow
def test_jobs_run_in_any_order_pass_over_a_damaged_base_and_the_last_reports(write, tmp_path):
    file = write(incremental__epochs=[1, 2, 3])
    first = sweep(file, tmp_path / "out", job=2)
    (folder,) = (tmp_path / "out/runs").iterdir()
    for path in folder.glob("checkpoints/*cil_jax_base*/**/*"):
        if path.is_file():
            path.write_bytes(b"")
    second = sweep(file, tmp_path / "out", job=0)
    assert not (tmp_path / "out/report").exists()
    third = sweep(file, tmp_path / "out", job=1)
    assert [borrowed(one["runs"][0]) for one in (first, second, third)] == [False, False, True]
    assert all(f"incremental.epochs={count}" in third["report"] for count in (1, 2, 3))


@pytest.mark.slow
def test_preemption_stops_the_whole_sweep_and_the_same_command_resumes(
    write, cli, tmp_path, monkeypatch
):
    file = write(seed=[0, 1], run__checkpoint_steps=[5])
    save = checkpoint.Checkpoints.save

    def save_and_signal(*arguments):
        save(*arguments)
        os.kill(os.getpid(), signal.SIGTERM)

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint.Checkpoints, "save", save_and_signal)
        cli("sweep", file, f"--workdir={tmp_path}/out", status=Preempted.exit_status)
    assert len(list((tmp_path / "out/runs").iterdir())) == 1
    assert "Resuming task 0" in cli("sweep", file, f"--workdir={tmp_path}/out").err
    assert " ± " in (tmp_path / "out/report/table.md").read_text()


CROPS = {"data__augment": "resized_crop"}


@pytest.mark.parametrize(
    ("both", "one", "shared"),
    [
        ({}, {"data__test_size": 12, "data__min_area": 0.5, "data__name": "other"}, True),
        ({}, {"data__resident_bytes": 0, "data__held_out_share": 0.3}, True),
        ({"base__schedule": "cosine"}, {"base__drop_factor": 0.5, "base__max_steps": 999}, True),
        ({"base__schedule": "step"}, {"base__drop_factor": 0.5}, False),
        ({}, {"base__min_steps": 999}, False),
        ({}, {"data__padding": 2}, False),
        (CROPS, {"data__padding": 2}, True),
        (CROPS, {"data__min_area": 0.5}, False),
        (CROPS, {"data__test_size": 12}, False),  # It enlarges the canvases.
        (CROPS, {"data__resident_bytes": 0}, False),  # Crops then come from the files.
    ],
)
def test_bases_are_compared_by_the_keys_that_they_use(both, one, shared, data):
    def signature(**changes):
        config = training.resolve_config(support.keys_of(data, "joint", **changes))
        return dry_run.base_signature(TaskSequence(*training.plan(config)))

    first = signature(**both)
    second = signature(**both, **one)
    assert bool(base_reuse.mismatch(first, second)) != shared
    assert bool(base_reuse.mismatch(second, first)) != shared


def test_a_sweep_file_past_the_limit_is_refused(tmp_path):
    with open(tmp_path / "huge.toml", "wb") as file:
        file.truncate(1 << 30)
    with pytest.raises(InputError, match="larger than 10 MB"):
        sweep(tmp_path / "huge.toml", tmp_path / "sweep")
    assert not (tmp_path / "sweep").exists()
