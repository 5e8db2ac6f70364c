"""Runs that the code of formats 2 (commit 07d59b7) and 3 (commit 499cd33) stored.

Never make the archives again: they stand for what users have on their disks. Each holds its
`data`, finished runs of two tasks, and in `NAME.npy` the probabilities that the release gave for
`pixels.npy`. `NAME@STAGE` is a copy of the run `NAME` from inside that stage of its second task.
"""

import functools
import json
import shutil

import numpy as np
import pytest
import support
from etils import epath

import cil_jax
from cil_jax._config.keys import as_config
from cil_jax._run import base_reuse
from cil_jax._run.store import migrations, run_folder
from cil_jax._run.store.record import BASE_ENTRY, PROGRESS
from cil_jax._storage import fileio

pytestmark = [
    pytest.mark.xdist_group("stored"),
    pytest.mark.skipif("model.precision" in support.TINY, reason="They were trained on a CPU"),
]
FINISHED = (
    *("fusion", "replay", "added", "edited", "compacted", "probe", "probe_edited", "vit"),
    *("ncm", "ranpac", "acil", "fecam", "lwf", "wa", "slca", "lucir", "der", "foster"),
)
CUT_OFF = (
    *("fusion@train", "fusion@score_new_exemplars", "fusion@grid", "vit@train", "lwf@train"),
    *("wa@train", "slca@align", "lucir@class_means", "der@balance", "foster@compress"),
    *("replay@statistics", "replay@replay"),
)


def cases(runs, quick):
    return [pytest.param(run, marks=() if run in quick else pytest.mark.slow) for run in runs]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """Gives the path of `ARCHIVE/NAME`. Tests must not change what is there."""

    @functools.cache
    def unpacked(archive):
        folder = tmp_path_factory.mktemp(archive)
        shutil.unpack_archive(
            support.ROOT / f"tests/stored/{archive}.tar.xz", folder, filter="data"
        )
        return folder

    return lambda path: unpacked(path.split("/")[0]) / path.split("/")[1]


def resume(run, data):
    config = as_config(run_folder.read_manifest(epath.Path(run)).config)
    return cil_jax.train(config, run, {"data.path": data, "run.checkpoint_steps": 0})


def assert_predicts_as(run, recorded, **tolerance):
    found = cil_jax.load(run).probabilities(np.load(recorded.with_name("pixels.npy")))
    np.testing.assert_allclose(found, np.load(recorded.with_suffix(".npy")), **tolerance)


@pytest.mark.parametrize(
    "run",
    cases(["format2/fusion", *(f"format3/{run}" for run in FINISHED)], quick=["format3/edited"]),
)
def test_a_finished_run_predicts_what_its_release_did(run, stored):
    # The tolerance is relative, since some methods are all but certain of every answer.
    assert_predicts_as(stored(run), stored(run), rtol=2e-3, atol=1e-20)


@pytest.mark.parametrize(
    "run",
    cases(
        ["format2/fusion@train", *(f"format3/{run}" for run in CUT_OFF)], ["format3/fusion@grid"]
    ),
)
def test_a_run_that_was_cut_off_ends_as_the_whole_one_did(run, stored, tmp_path, caplog):
    cut = shutil.copytree(stored(run), tmp_path / "run")
    whole, stage = run.split("@")
    with caplog.at_level("INFO", "cil_jax"):
        results = resume(cut, stored(run).with_name("data"))
    assert f"Resuming task 1 at {stage}, step 2" in caplog.text
    # A stage's name is stored, and seeds its batches.
    assert list(results["timings"]) == list(support.results(stored(whole))["timings"])
    assert_predicts_as(cut, stored(whole), atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["probe", "ncm", "ranpac", "acil", "fecam"])
def test_the_stored_sums_of_a_base_take_in_the_next_task(name, stored, tmp_path, caplog):
    whole = stored(f"format3/{name}")
    cut = shutil.copytree(whole, tmp_path / "run")
    max(cut.glob("checkpoints/*.json")).unlink()
    with caplog.at_level("INFO", "cil_jax"):
        resume(cut, whole.with_name("data"))
    assert "Resuming task 1 at its start" in caplog.text
    assert_predicts_as(cut, whole, atol=2e-3)


@pytest.mark.parametrize(
    ("parent", "child"),
    [
        ("format1_in_use/fusion", "format1_in_use/added"),
        ("format3/fusion", "format3/compacted"),
        ("format3/added", "format3/edited"),
    ],
)
def test_a_runs_id_is_the_one_that_its_children_stored(parent, child, stored):
    expected = json.loads((stored(child) / "run.json").read_text())["parent"]
    assert run_folder.open_finished(stored(parent)).identity() == expected


@pytest.mark.parametrize("archive", ["format1_in_use", "format2", "format3"])
def test_a_base_is_found_under_todays_names_and_no_file_changes(archive, stored):
    run = stored(f"{archive}/fusion")
    before = support.snapshot(run)
    state, base = base_reuse.stored_base(epath.Path(run))
    assert set(state[BASE_ENTRY]) == {"params", "stats"} and "base" not in state
    assert base.signature["loss"] == "common/cosine_loss"
    assert support.snapshot(run) == before


def test_a_stored_base_is_lent_unless_a_key_added_since_differs(stored, tmp_path):
    run = stored("format3/fusion")
    data, lent = run.with_name("data"), {"run__base_from": run, "protocol__max_tasks": 1}
    results = support.train(data, tmp_path / "new", "finetune", **lent)
    assert results["timings"]["task 0 train"]["borrowed"]
    with pytest.raises(cil_jax.InputError, match="data.max_aspect: was 0.0, now 2.0"):
        support.train(data, tmp_path / "other", "finetune", data__max_aspect=2.0, **lent)


def test_format_1s_progress_is_found_under_todays_names(stored):
    run = epath.Path(stored("format1_in_use/cut_in_train"))
    state = run_folder.checkpoints_of(run, run_folder.read_manifest(run)).restore().state
    assert "progress" not in state
    assert set(state[PROGRESS]["snapshot"]) == {"params", "stats", "optimiser"}


def test_a_researchers_own_entry_named_base_is_not_taken_for_the_base():
    network = {"params": {}, "stats": {}}
    assert migrations._holds_the_base({"base": network}, "base", "mine.py")
    assert not migrations._holds_the_base({"base": {"rows": np.zeros(2)}}, "base", "mine.py")
    assert not migrations._holds_the_base({"base": np.zeros(2)}, "base", "mine.py")


def test_a_commit_cant_name_an_entry_outside_its_folder(stored, tmp_path):
    run = shutil.copytree(stored("format3/fusion"), tmp_path / "run")
    path = max(run.glob("checkpoints/*.json"))
    commit = json.loads(path.read_text())
    del commit["crc32"]
    commit["entries"]["trunk"]["folder"] = "000001-trunk/../../elsewhere"
    fileio.write_checksummed(path, commit)
    with pytest.raises(cil_jax.InputError, match=f"{path.name}' is damaged .*folder"):
        cil_jax.load(run)
