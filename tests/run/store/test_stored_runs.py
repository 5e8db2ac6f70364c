"""Runs that format 1's own code stored, in the middle of their working lives.

Never make the archive again: it stands for what users have on their disks.
"""

import shutil

import pytest
import support
from etils import epath
from support import assert_close

import cil_jax
from cil_jax import InputError
from cil_jax._config.keys import USER, as_config
from cil_jax._run.operations import training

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


def entries(run, *prefixes):
    return {name: entry for name, entry in support.state(run).items() if name.startswith(prefixes)}


@pytest.mark.slow
def test_a_repeated_add_finds_its_finished_run(stored, caplog):
    before = support.results(stored / "added")
    with caplog.at_level("DEBUG", "cil_jax"):
        again = cil_jax.add(stored / "fusion", stored / "more", stored / "added")
    assert "images/s" not in caplog.text
    for name, variant in before["variants"].items():  # Later releases report more figures.
        assert variant.items() <= again["variants"][name].items()


def test_a_run_keeps_the_settings_that_a_shipped_config_has_since_changed(stored):
    def resumed(*given):
        flat = support.keys_of(stored / "data", data__flip=False, data__max_aspect=1.4, **TWO_TASKS)
        return training.complete_config(
            as_config(flat, dict.fromkeys(given, USER)), epath.Path(stored / "cut_in_train")
        )[0]

    assert (resumed()["data.flip"], resumed()["data.max_aspect"]) == (True, 0)
    with pytest.raises(InputError, match="data.flip: was True, now False"):
        resumed("data.flip")


def test_a_base_without_checksums_is_not_lent(stored):
    lent = {"run__base_from": stored / "fusion", "protocol__max_tasks": 1}
    with pytest.raises(InputError, match="keeps no checksums"):
        support.train(stored / "data", stored / "new", "finetune", **lent)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("run", "where", "made"),
    [("cut_in_train", "train, step 5", "branch/1"), ("cut_in_grid", "grid, step 4", "rules")],
)
def test_a_stage_that_was_cut_off_ends_as_the_whole_one_did(run, where, made, stored, caplog):
    with caplog.at_level("INFO", "cil_jax"):
        assert support.train(stored / "data", stored / run, **TWO_TASKS)["finished"]
    assert f"Resuming task 1 at {where}" in caplog.text
    assert_close(entries(stored / run, made), entries(stored / "fusion", made), 1e-3)


@pytest.mark.slow
def test_an_existing_config_trains_what_it_trained(stored):
    """The networks and the memory. Stage II amplifies the rounding of another compiler."""
    results = support.train(stored / "data", stored / "new", **TWO_TASKS)
    made = "trunk", "branch/", "head/", "exemplars/", "kept/"
    assert_close(entries(stored / "new", *made), entries(stored / "fusion", *made), 5e-3)
    assert results["parameters"] == support.results(stored / "fusion")["parameters"]
