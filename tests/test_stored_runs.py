"""Runs that format 1's own code stored, in the middle of their working lives.

Never make the archive again: it stands for what users have on their disks.
"""

import shutil

import pytest
import support
from support import assert_close

import cil_jax
from cil_jax import InputError

pytestmark = [
    pytest.mark.xdist_group("stored"),
    pytest.mark.skipif("model.precision" in support.TINY, reason="They were trained on a CPU"),
]
TWO_TASKS = {"protocol__max_tasks": 2}


@pytest.fixture
def stored(tmp_path):
    shutil.unpack_archive(
        support.ROOT / "tests/stored/format1_in_use.tar.xz", tmp_path, filter="data"
    )
    return tmp_path


def networks(run, names=("trunk", "branch/1", "head/1", "rules")):
    state = support.state(run)
    return {name: state[name] for name in names}


def test_a_repeated_add_finds_its_finished_run(stored, caplog):
    before = support.results(stored / "added")
    with caplog.at_level("INFO", "cil_jax"):
        again = cil_jax.add(stored / "fusion", stored / "more", stored / "added")
    assert again["variants"] == before["variants"] and "images/s" not in caplog.text


def test_a_stored_base_is_shared_unless_a_key_added_since_differs(stored):
    lent = {"run__base_from": stored / "fusion", "protocol__max_tasks": 1}
    results = support.train(stored / "data", stored / "new", "finetune", **lent)
    assert results["timings"]["task 0 train"]["borrowed"]
    with pytest.raises(InputError, match="base.warmup: was 0.0, now 0.5"):
        support.train(stored / "data", stored / "other", "finetune", base__warmup=0.5, **lent)


@pytest.mark.parametrize(
    ("run", "where"), [("cut_in_train", "train, step 5"), ("cut_in_grid", "grid, step 4")]
)
def test_a_run_cut_off_inside_a_stage_ends_as_the_whole_one_did(run, where, stored, caplog):
    with caplog.at_level("INFO", "cil_jax"):
        results = support.train(stored / "data", stored / run, **TWO_TASKS)
    assert f"Resuming task 1 at {where}" in caplog.text
    assert_close(networks(stored / run), networks(stored / "fusion"), 1e-3)
    assert results["variants"] == support.results(stored / "fusion")["variants"]


def test_an_existing_config_trains_what_it_trained(stored):
    results = support.train(stored / "data", stored / "new", **TWO_TASKS)
    # The grid's maxima turn another processor's rounding into other gradients, so it is judged by
    # its accuracies.
    trained = "trunk", "branch/1", "head/1"
    assert_close(networks(stored / "new", trained), networks(stored / "fusion", trained), 5e-3)
    assert results["variants"] == support.results(stored / "fusion")["variants"]
    assert results["parameters"] == support.results(stored / "fusion")["parameters"]
