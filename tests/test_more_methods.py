"""Ten more methods through the real loop. Compiling is the cost, so a run shows several things."""

import dataclasses

import jax
import numpy as np
import pytest
import support
from support import assert_close

import cil_jax
from cil_jax import InputError
from cil_jax._methods import common
from cil_jax._storage import fileio
from cil_jax._storage.checkpoint import Checkpoints

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("more_methods")]
NAMES = ["lwf", "wa", "lucir", "der", "foster", "ncm", "ranpac", "acil", "fecam", "slca"]
SMALL = {
    "protocol__max_tasks": 2,
    "ranpac__width": 64,
    "acil__width": 64,
    "der__balance_views": 2,
    "lucir__cosine_base": True,
    "lucir__feature_weight": 1.0,
}
VIT = support.ROOT / "tests/stored/makers/timm_vit"


def last_step(results):
    return next(iter(results["variants"].values()))["steps"][-1]


def drop_exemplars(run, label):
    checkpoints = Checkpoints(fileio.resolve(run))
    commit = checkpoints.restore()
    if kept := commit.state.get("exemplars/0"):
        rest = jax.tree.map(lambda x: x[kept["labels"] != label], kept)
        checkpoints.save(commit.record, {**commit.state, "exemplars/0": rest})


@pytest.fixture(scope="module")
def lenders(data, tmp_path_factory):
    """For each method, a run whose base it must be able to share."""
    runs = {name: tmp_path_factory.mktemp("base") for name in ("finetune", "lwf")}
    for name, workdir in runs.items():
        support.train(data, workdir, name, protocol__max_tasks=1)
    linear = ("lwf", "wa", "der", "foster", "slca")
    return {name: runs["lwf" if name in linear else "finetune"] for name in NAMES}


@pytest.mark.parametrize("name", NAMES)
def test_it_resumes_on_two_devices_is_added_to_and_exports(name, lenders, data, tmp_path):
    keys = SMALL | {"run__base_from": lenders[name], "run__checkpoint_steps": 1}
    crashed, results = [], None
    while results is None:
        with support.devices(2), support.crashing_inside_each_stage(crashed):
            results = support.train(data, tmp_path / "run", name, **keys)
    assert {task for task, _ in crashed} == {0, 1}
    assert min(last_step(results)["task_acc"]) >= 60

    # One new class, more of a known one, and an old class of which no photo is left.
    more = tmp_path / "more"
    support.write_class(more / "c7", support.COLOURS["c7"], 14)
    support.write_class(more / "c1", support.COLOURS["c1"], 14, seed=7)
    drop_exemplars(tmp_path / "run", label=0)
    cil_jax.add(tmp_path / "run", more, tmp_path / "added", {"run.cpu_kernels": False})
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(support.state(tmp_path / "added")))
    model = cil_jax.load(tmp_path / "added")
    assert model.classes == list(support.COLOURS)
    assert model.evaluate(more)["accuracy"] >= 75
    assert model.export(tmp_path / "model.onnx") <= 1e-4


@pytest.mark.parametrize("name", ["ranpac", "slca"])
def test_it_tunes_pretrained_weights_gently(name, data, tmp_path):
    keys = {"model__pretrained": VIT, "model__vit__branch_blocks": 0, "protocol__max_tasks": 1}
    support.train(data, tmp_path / "frozen", "ncm", **keys)
    support.train(data, tmp_path / name, name, **SMALL | keys)
    before, after = (
        support.state(tmp_path / run)["model"]["backbone"]["params"]["block00"]["up"]["kernel"]
        for run in ("frozen", name)
    )
    assert 0 < np.abs(after - before).max() < 0.1 * np.abs(before).max()


def test_a_rate_factor_scales_the_steps_of_its_arrays_alone(data, tmp_path, monkeypatch):
    fit_network, moved = common.fit_network, []

    def one_step(factor, *arguments, **fit):
        made = fit_network(*arguments, **fit, rate_factors={"backbone": factor})

        def then(params, stats):
            moved.append(jax.tree.map(np.subtract, params, made.params))
            return made.then(params, stats)

        return dataclasses.replace(made, data=made.data[:16], then=then)

    for factor in (1.0, 0.25):
        monkeypatch.setattr(common, "fit_network", lambda *a, f=factor, **k: one_step(f, *a, **k))
        support.train(data, tmp_path / str(factor), "lwf", protocol__max_tasks=1, base__epochs=1)
    whole, slowed = moved
    assert_close(slowed["head"], whole["head"])
    assert_close(jax.tree.map(lambda x: 4 * x, slowed["backbone"]), whole["backbone"], 2e-6)


def test_add_refuses_to_change_what_the_stored_sums_were_taken_with(lenders, data, tmp_path):
    keys = SMALL | {"run__base_from": lenders["acil"], "protocol__max_tasks": 1}
    support.train(data, tmp_path / "run", "acil", **keys)
    with pytest.raises(InputError, match="can't change 'acil.width'"):
        cil_jax.add(tmp_path / "run", data, tmp_path / "added", {"acil.width": 8})
