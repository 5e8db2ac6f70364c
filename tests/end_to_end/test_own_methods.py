"""A researcher's method in one file: its options, its entries, and when its code may run."""

import json
import os
import shutil

import pytest
import support
from support import assert_close

import cil_jax
from cil_jax._config import loading
from cil_jax._storage.python_files import code_digest

pytestmark = pytest.mark.xdist_group("own")
METHOD = """
import dataclasses, pathlib
import jax.numpy as jnp
import numpy as np
from cil_jax import Extract, Fit, Method, cross_entropy

pathlib.Path(__file__).with_name("ran").touch()


@dataclasses.dataclass(frozen=True)
class Options:
    scale: float = 1.0
    steps: tuple = ()


@dataclasses.dataclass
class Loss:
    scale: float

    def __call__(self, params, stats, frozen, batch):
        logits = batch["images"].mean((1, 2)) @ params["rows"].T
        return self.scale * cross_entropy(logits, batch["labels"]), stats


def sums(frozen, batch):
    colours = batch.images.mean((1, 2))
    return {"outer": (colours * batch.weights[:, None]).T @ colours, "count": batch.weights.sum()}


def summed(task, state):
    then = lambda found, data: {f"statistics/sums{task.index}": found}
    return Extract(data=task.train, forward=sums, frozen={}, then=then, summed=True)


def listed(task, state):
    forward = lambda frozen, batch: batch.images.mean((1, 2))
    steps = np.float32(task.options.steps)
    then = lambda found, data: {f"base{task.index or ''}": found, "progress": steps}
    return Extract(data=task.train, forward=forward, frozen={}, then=then)


def train(task, state):
    return Fit(
        data=task.train,
        params={"rows": np.zeros((task.seen_classes, 3), np.float32)},
        loss=Loss(task.options.scale),
        recipe=task.recipe,
        then=lambda params, stats: {"model": params},
    )


METHOD = Method(
    stages=lambda task: [summed, listed, train],
    scores=lambda network, model, images: {"cnn": images.mean((1, 2)) @ model["rows"].T},
    options=Options,
)
"""
KEYS = {"protocol__max_tasks": 1, "options__steps": "0.5", "run__forward_batch": 8}


@pytest.fixture(scope="module")
def own(data, tmp_path_factory):
    root = tmp_path_factory.mktemp("own")
    (root / "mine.py").write_text(METHOD)
    support.train(data, root / "run", str(root / "mine.py"), **KEYS)
    return root


def test_a_loss_without_a_value_at_the_first_step_is_not_blamed_on_the_rate(data, cli, tmp_path):
    """The labels run past the head, as when it has the rows of one task alone."""
    (tmp_path / "mine.py").write_text(METHOD.replace('batch["labels"])', 'batch["labels"] + 4)'))
    flags = support.flags(data, str(tmp_path / "mine.py"), **KEYS)
    printed = cli("train", *flags, f"--workdir={tmp_path}/run", status=1).err
    assert "index out of range" in printed and "lower learning rate" not in printed


def test_options_need_no_second_file_and_add_keeps_every_entry(own, tmp_path):
    more = support.write_more(tmp_path / "more")
    results = cil_jax.add(own / "run", more, tmp_path / "new", {"options.scale": "2"})
    assert (results["config"]["options.steps"], results["config"]["options.scale"]) == ([0.5], 2)
    before, after = support.state(own / "run"), support.state(tmp_path / "new")
    for name in ("base", "progress", "statistics/sums0"):
        assert_close(after[name], before[name])
    with pytest.raises(cil_jax.InputError, match="Did you mean 'options.scale'"):
        support.config_of(own, str(own / "mine.py"), options__scal=1)


def test_sums_on_the_devices_are_those_of_the_rows_through_a_crash(own, data, tmp_path):
    method = str(own / "mine.py")
    with support.crashing_inside_each_stage(crashed := []):
        support.train(data, tmp_path, method, run__checkpoint_steps=1, **KEYS)
    with support.devices(4):  # With a wider batch, which starts before the rows already summed.
        support.train(data, tmp_path, method, **KEYS | {"run__forward_batch": 12})
    assert crashed == [(0, "summed")]
    for run in (own / "run", tmp_path):
        state = support.state(run)
        rows = state["base"].astype(float)
        assert_close(state["statistics/sums0"], {"count": 44.0, "outer": rows.T @ rows}, 1e-5)


def test_a_comment_splits_no_seeds_but_a_change_of_code_does(own, data, cli, tmp_path):
    method = tmp_path / "mine.py"
    versions = (
        METHOD,
        f'"""Notes."""\n{METHOD}# Tidy this.\n',
        METHOD.replace("self.scale *", "2 *"),
    )
    for seed, text in enumerate(versions):
        method.write_text(text)
        support.train(data, tmp_path / str(seed), str(method), seed=seed, **KEYS)
    assert code_digest(method) != code_digest(own / "mine.py")
    cli("report", *(tmp_path / str(seed) for seed in range(3)), f"--out={tmp_path}/out")
    rows = (tmp_path / "out/table.csv").read_text().splitlines()[1:]
    assert sorted(row.split(",measured,")[1][0] for row in rows) == ["1", "2"]


@pytest.mark.parametrize(
    ("like", "text", "value"),
    [((), "0.5", (0.5,)), ((), "a,b", ("a", "b")), ((1,), "", ()), (None, "3", 3)],
)
def test_a_key_whose_default_tells_no_type_takes_any(like, text, value):
    config = cil_jax.default_config()
    config.options.x = like
    assert loading.override(config, {"options.x": text}).options.x == value


def rewritten(run, **changes):
    manifest = json.loads((run / "run.json").read_text())
    manifest["config"]["method"] = changes.pop("method", manifest["config"]["method"])
    (run / "run.json").write_text(json.dumps(manifest | changes))


@pytest.mark.parametrize("claimed_format", [1, 2])
@pytest.mark.parametrize("place", ["run/theirs.py", "theirs.py", "~/theirs.py"])
def test_code_that_came_with_a_run_waits_for_the_users_word(
    place, claimed_format, own, data, cli, tmp_path, monkeypatch
):
    monkeypatch.setenv("HOME", str(tmp_path))
    method = tmp_path / place.removeprefix("~/")
    name = place if place[0] == "~" else str(method)
    run = shutil.copytree(own / "run", tmp_path / "run")
    method.write_text(METHOD)
    rewritten(run, method=name, format=claimed_format)
    new = f"--workdir={tmp_path}/new"
    for words in (
        ("predict", data / "test/c0"),
        ("evaluate", data),
        ("export", tmp_path / "a.onnx"),
        ("add", data, new),
        ("refit", new),
    ):
        refusal = cli(words[0], run, *words[1:], status=2).err
        assert name in refusal and "--trust_method" in refusal
    cli("report", run, f"--out={tmp_path}/out")
    assert not method.with_name("ran").exists()
    assert f"Running the method file '{name}'" in cli("evaluate", run, data, "--trust_method").err
    assert method.with_name("ran").exists()


def test_a_replaced_file_waits_for_the_users_word(own, data, tmp_path):
    method = tmp_path / "mine.py"
    method.write_text(METHOD)
    support.train(data, tmp_path / "run", str(method), **KEYS)
    model = cil_jax.load(tmp_path / "run")
    times = method.stat()
    method.write_text(METHOD.replace('"ran"', '"new"'))
    os.utime(method, ns=(times.st_atime_ns, times.st_mtime_ns))
    with pytest.raises(cil_jax.InputError, match="has changed since"):
        cil_jax.load(tmp_path / "run")
    with pytest.raises(cil_jax.InputError, match="has changed since"):
        cil_jax.add(model, data, tmp_path / "more")
    assert not (tmp_path / "new").exists()
    support.train(data, tmp_path / "run", str(method), **KEYS)
    assert cil_jax.load(tmp_path / "run").classes == model.classes


def test_no_file_times_vouch_for_a_run_in_format_1(own, tmp_path, monkeypatch):
    run = shutil.copytree(own / "run", tmp_path / "run")
    rewritten(run, format=1)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    os.chmod(run / "run.json", 0o600)  # Now the method file is the older of the two.
    with pytest.raises(cil_jax.InputError, match="haven't trained with"):
        cil_jax.load(run)
    assert len(cil_jax.load(run, trust_method=True).classes) == 4
