"""Tables, pipes and changed files, through the commands that learn and predict."""

import json
import os

import pytest
import support
from PIL import Image

from cil_jax._cli import learning

pytestmark = pytest.mark.xdist_group("fusion")


@pytest.mark.slow
def test_a_table_is_learned_and_a_swap_of_equal_sizes_is_noticed(cli, tmp_path):
    rows = ["file;label"]
    for name, colour in support.MORE_COLOURS.items():
        support.write_class(tmp_path / name, colour, 14, suffix="bmp")
        for path in (tmp_path / name).iterdir():
            Image.open(path).resize((12, 12)).save(path)
            rows.append(f"{name}/{path.name};new {name}")
    table = tmp_path / "labels.csv"
    table.write_text("\n".join(rows))
    flags = support.flags(table, "finetune", protocol__base_classes=2, base__epochs=1)
    train = "train", *flags, f"--workdir={tmp_path}/run"
    cli(*train)
    scored = json.loads(cli("evaluate", tmp_path / "run", table, "--json").out)
    assert (sorted(scored["per_class"]), scored["images"]) == (["new orange", "new sky"], 6)
    assert len(scored["trained_on"]) == 22
    cli(*train)
    one, other = tmp_path / "orange/0.bmp", tmp_path / "sky/0.bmp"
    content = one.read_bytes()
    one.write_bytes(other.read_bytes())
    other.write_bytes(content)
    refusal = cli(*train, status=2).err
    assert "started on other data" in refusal and "new sky: was 'contents" in refusal


def test_predict_names_a_pipe_and_never_waits_for_it(finished, cli, tmp_path):
    os.mkfifo(tmp_path / "pipe.jpg")
    for given in (tmp_path / "pipe.jpg", tmp_path):
        assert "it is a pipe" in cli("predict", finished("fusion"), given, status=2).err


def test_a_task_that_scores_nothing_is_named(finished, capsys):
    results = support.results(finished("fusion"))
    results["variants"]["best_all"]["steps"][-1]["task_acc"] = [0.0, None, 50.0]
    learning._show(results, "run")
    assert "best_all scores 0% on task 0.\n" in capsys.readouterr().out
