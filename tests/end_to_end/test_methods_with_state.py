"""Ten more methods through the real loop. Compiling is the cost, so a run shows several things."""

import dataclasses

import jax
import numpy as np
import pytest
import support
from support import assert_close

import cil_jax
from cil_jax import InputError
from cil_jax._config import validation
from cil_jax._config.keys import flatten
from cil_jax._methods import BUILT_IN, common
from cil_jax._storage import fileio
from cil_jax._storage.checkpoint import Checkpoints

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("more_methods")]
NAMES = ["lwf", "wa", "lucir", "der", "foster", "ncm", "ranpac", "acil", "fecam", "slca"]
SMALL = support.SMALL_OPTIONS | {"protocol__max_tasks": 1}
VIT = support.ROOT / "tests/stored/makers/timm_vit"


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
def test_it_is_added_to_through_crashes_on_two_devices_and_exports(name, lenders, data, tmp_path):
    """The addition has new classes and a known one, and no photo is left of another."""
    run, added, more = (tmp_path / folder for folder in ("run", "added", "more"))
    support.train(data, run, name, run__base_from=lenders[name], **SMALL)
    drop_exemplars(run, label=0)
    for label in ("c1", "c4", "c7"):
        support.write_class(more / label, support.COLOURS[label], 14, seed=7)
    keys = {"run.cpu_kernels": False, "run.forward_batch": 16, "run.checkpoint_steps": 1}
    if name in ("wa", "lucir", "der", "foster"):  # They rely on exemplars, so they need the photos.
        with pytest.raises(InputError, match="would be forgotten: 'c0'"):
            cil_jax.add(run, more, added, keys)
        support.write_class(more / "c0", support.COLOURS["c0"], 14, seed=7)
    crashed, results = [(1, "evaluate")], None
    while results is None:
        with support.devices(2), support.crashing_inside_each_stage(crashed):
            results = cil_jax.add(run, more, added, keys)
    assert len(crashed) > 1
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(support.state(added)))
    model = cil_jax.load(added)
    colours = np.uint8([support.COLOURS[label] for label in model.classes])
    found = model.probabilities(np.tile(colours[:, None, None], (1, 8, 8, 1)))
    if name == "lwf":  # No term of its loss sets a new class against an old one.
        found[4:, :4] = 0
    predicted = found.argmax(1)
    right = predicted == np.arange(6)
    assert right[1:4].sum() >= 2 and right[4:].all(), predicted
    assert model.export(tmp_path / "model.onnx") <= 1e-4


def test_fosters_boosted_variant_counts_its_second_network(lenders, data, tmp_path):
    keys = {"run__base_from": lenders["foster"], "incremental__epochs": 1}
    support.train(data, tmp_path / "run", "foster", protocol__max_tasks=2, **keys)
    results = support.results(tmp_path / "run")
    student, boosted = (results["variants"][name]["parameters"] for name in ("cnn", "boosted"))
    assert student == results["parameters"]
    assert boosted > 1.9 * student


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
    keys = SMALL | {"run__base_from": lenders["acil"]}
    support.train(data, tmp_path / "run", "acil", **keys)
    with pytest.raises(InputError, match="can't change 'acil.width'"):
        cil_jax.add(tmp_path / "run", data, tmp_path / "added", {"acil.width": 8})


def test_every_method_but_podnet_has_a_valid_config_for_the_transformer():
    for name in set(BUILT_IN) - {"podnet"}:
        validation.validate(flatten(cil_jax.load_config(f"cifar100_vit:{name}")))
    with pytest.raises(InputError, match="Use a ResNet"):
        validation.validate(flatten(cil_jax.load_config("cifar100_vit:podnet")))
