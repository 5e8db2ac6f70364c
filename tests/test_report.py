import copy
import csv
import json

import numpy as np
import pytest
import support

from cil_jax._report import release

pytestmark = pytest.mark.xdist_group("fusion")


@pytest.fixture
def report(finished, cli, tmp_path):
    """Reports on edited copies of a real run's results, and returns the CSV's best_all rows."""

    def run(*edits):
        for index, edit in enumerate(edits):
            results = copy.deepcopy(support.results(finished("fusion")))
            results["variants"]["best_all"]["acc_all"] = edit.pop("acc_all", 50.0)
            results["config"] |= edit.pop("config", {})
            (tmp_path / f"run{index}").mkdir()
            (tmp_path / f"run{index}/results.json").write_text(json.dumps(results | edit))
        cli("report", *sorted(tmp_path.glob("run*")), tmp_path / "run0", f"--out={tmp_path}/out")
        with open(tmp_path / "out/table.csv", newline="", encoding="utf-8") as file:
            return [row for row in csv.DictReader(file) if row["variant"] in ("best_all", "")]

    return run


def test_seeds_are_averaged(report, tmp_path):
    (row,) = report({"acc_all": 60.0}, {"acc_all": 64.0, "config": {"seed": 1}})
    assert (row["runs"], row["acc_all"], row["acc_all_deviation"]) == ("2", "62.0", "2.8284")
    assert "62.00 ± 2.83" in (tmp_path / "out/table.md").read_text()
    assert r"62.00 $\pm$ 2.83" in (tmp_path / "out/table.tex").read_text()
    plots = {path.stem for path in tmp_path.glob("out/*.pdf")}
    assert plots == {"accuracy", "trade_off", "tasks_run0", "tasks_run1"}


def test_other_protocols_settings_and_unfinished_runs_are_never_averaged(report, tmp_path):
    reordered = {"classes": list(support.COLOURS)[::-1], "config": {"protocol.order_seed": 7}}
    rows = report({}, {"config": {"memory.per_class": 9}}, {"finished": False}, reordered)
    assert [row["runs"] for row in rows] == ["1"] * 4
    assert "memory.per_class=9" in rows[1]["method"] and "UNFINISHED" in rows[2]["method"]
    assert len({row["protocol"] for row in rows}) == 2


def test_other_test_images_and_an_edited_method_are_never_averaged(report):
    fewer = {"test_split": {"images": 5, "digest": "other"}, "config": {"seed": 1}}
    own = [{"method": "mine.py", "versions": {"method": digest}} for digest in "ab"]
    names = [row["method"] for row in report({}, fewer, *own)]
    assert names[1] == "fusion (5 test images)" and len(names) == 4 and "file=b" in names[3]


def test_a_set_with_other_bytes_gets_its_own_table_and_title(report):
    resized = {"data": {"training_images": 80, "digest": "resized"}}
    assert len({row["protocol"] for row in report({}, resized)}) == 2


def test_a_repeated_seed_counts_once_and_a_log_is_passed_over(report, tmp_path):
    (tmp_path / "run.log").touch()
    (row,) = report({"acc_all": 60.0}, {"acc_all": 60.0}, {"acc_all": 66.0, "config": {"seed": 1}})
    assert (row["runs"], row["acc_all"]) == ("2", "63.0")


def test_joint_has_no_memory_to_show(report):
    rows = report({}, {"method": "joint", "config": {"method": "joint"}})
    assert [bool(row["bytes_per_class"]) for row in rows] == [True, False]


@pytest.mark.parametrize(("images", "kept"), [(1_281_167, 20), (3000, 20), (1_281_167, 5)])
def test_published_figures_stand_in_their_column_and_only_for_their_protocol(report, images, kept):
    config = {"data.name": "imagenet2012", "data.image_size": 224, "memory.per_class": kept}
    rows = report(
        {"tasks": [500] + [50] * 10, "config": config, "data": {"training_images": images}}
    )
    quoted = {
        row["method"].split(",")[0]: row for row in rows[:0:-1] if row["status"] == "published"
    }
    assert bool(quoted) == (images > 3000 and kept == 20)
    if quoted:
        assert (quoted["podnet cnn"]["acc_all"], quoted["podnet cnn"]["acc_avg"]) == ("64.13", "")
        assert [quoted["fusion best_avg"][k] for k in ("acc_all", "acc_avg")] == ["61.06", "70.67"]


def test_names_stay_text(report, tmp_path):
    (row,) = report({"method": "=a_b&$x$|<i>.py"})
    assert row["method"] == "'=a_b&$x$|<i>"
    assert r"=a\_b\&\$x\$\textbar{}" in (tmp_path / "out/table.tex").read_text()
    assert r"\|\<i\>" in (tmp_path / "out/table.md").read_text()


def test_the_release_figures_match_a_count():
    labels, before = np.array([0, 0, 1, 1, 2]), np.array([[1, 0], [1, 0], [0, 1], [1, 0]])
    after = np.array([[1, 0, 0], [1, 0, 1.7], [0, 1, 0], [1, 0, 0], [1, 0, 1.2]])
    found = release.compare(before, after, labels)
    assert [found[k] for k in ("old_before", "old_after", "drop", "new_after")] == [75, 50, 25, 100]
    assert [-1, 75, 0] in found["trade_off"]
