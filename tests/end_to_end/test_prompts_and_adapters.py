"""The prompt and adapter methods through the real loop, on a tiny transformer."""

import jax
import numpy as np
import pytest
import support
from support import assert_close

import cil_jax
from cil_jax import InputError
from cil_jax._config import loading, validation
from cil_jax._run.operations import training

CHANGES = {name: {} for name in support.FOR_TRANSFORMERS}
CHANGES["ranpac"] = {"ranpac__width": 64, "ranpac__bottleneck": 4}
KEYS = support.TRANSFORMER_OPTIONS | {"protocol__max_tasks": 2}


@support.each(CHANGES)
def test_it_resumes_exactly_is_added_to_on_two_devices_and_exports(name, data, tmp_path):
    """The addition has a new class and a known one."""
    whole, resumed, added, more = (tmp_path / x for x in ("whole", "resumed", "added", "more"))
    keys = KEYS | CHANGES[name]
    support.train(data, whole, name, **keys)
    crashed, results = [], None
    while results is None:
        with support.crashing_inside_each_stage(crashed):
            results = support.train(data, resumed, name, run__checkpoint_steps=2, **keys)
    assert (0, "train") in crashed
    assert_close(support.state(resumed), support.state(whole))

    for label in ("c1", "c7"):
        support.write_class(more / label, support.COLOURS[label], 14, seed=7)
    with support.devices(2):
        cil_jax.add(whole, more, added, {"run.cpu_kernels": False, "run.forward_batch": 16})
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(support.state(added)))
    model = cil_jax.load(added)
    colours = np.uint8([support.COLOURS[label] for label in model.classes])
    images = np.tile(colours[:, None, None], (1, 8, 8, 1))
    found = model.probabilities(images)
    assert found[7, 7] > found[7, 1] and found[1, 1] > found[1, 7]
    # An image's answer is the same among seven copies of another image.
    assert_close(model.probabilities(images[[0] + [7] * 7])[0], found[0], 1e-6)
    assert model.export(tmp_path / "model.onnx") <= 1e-4


@pytest.mark.slow
@pytest.mark.xdist_group("dualprompt")
def test_stored_queries_and_padding_change_no_result(data, tmp_path):
    keys = KEYS | {"incremental__views": 2}
    plain = support.train(data, tmp_path / "plain", "dualprompt", run__trunk_cache_bytes=0, **keys)
    fast = support.train(data, tmp_path / "fast", "dualprompt", run__static_shapes=True, **keys)
    passes = ["input_wait_seconds" in r["timings"]["task 1 store_queries"] for r in (plain, fast)]
    assert passes == [False, True] and fast["variants"] == plain["variants"]
    assert_close(support.state(tmp_path / "fast"), support.state(tmp_path / "plain"), 1e-4)


def test_a_lone_class_is_refused_by_a_local_head_before_any_training(data, tmp_path):
    with pytest.raises(InputError, match="can't learn a task of one class"):
        support.train(data, tmp_path, "l2p", **support.TRANSFORMER_OPTIONS)
    assert not (tmp_path / "results.json").exists()


@pytest.mark.slow
@pytest.mark.xdist_group("adapter_chain")
def test_a_lone_class_is_learned_without_moving_the_adapters(data, tmp_path):
    support.train(data, tmp_path, "adapter_chain", **KEYS)
    before = support.state(tmp_path)["adapters"]
    results = support.train(data, tmp_path, "adapter_chain", **support.TRANSFORMER_OPTIONS)
    assert_close(support.state(tmp_path)["adapters"], before)
    assert min(results["variants"]["lda"]["steps"][2]["task_acc"]) >= 60


@pytest.mark.slow
@pytest.mark.xdist_group("adapter_chain")
def test_a_finished_run_keeps_no_features_of_its_training_images(data, tmp_path):
    support.train(data, tmp_path, "adapter_chain", **KEYS | {"protocol__max_tasks": 1})
    stored = [path.name for path in (tmp_path / "checkpoints").iterdir()]
    assert any("adapters" in name for name in stored)
    assert not any("features_before" in name for name in stored)


@pytest.mark.slow
@pytest.mark.xdist_group("l2p")
def test_an_edited_copy_of_a_method_takes_no_base_from_the_original(data, tmp_path):
    keys = KEYS | {"protocol__max_tasks": 1}
    support.train(data, tmp_path / "original", "l2p", **keys)
    code = (support.ROOT / "cil_jax/_methods/l2p.py").read_text()
    (tmp_path / "mine.py").write_text(code.replace("outputs.mean(1)", "outputs.max(1)"))
    keys["run__base_from"] = tmp_path / "original"
    with pytest.raises(InputError, match="loss's code"):
        support.train(data, tmp_path / "copy", str(tmp_path / "mine.py"), **keys)


@pytest.mark.parametrize(("name", "rate"), [("ease", 0.025), ("ranpac", 0.01), ("finetune", 2e-4)])
def test_a_model_brings_its_rate_only_where_its_own_weights_train(name, rate, tmp_path):
    given = {"model.pretrained": KEYS["model__pretrained"]}
    config = loading.override(cil_jax.load_config(f"cifar100_vit:{name}"), given)
    assert training.complete_config(config, tmp_path)[0]["base.learning_rate"] == rate


@pytest.mark.parametrize("name", CHANGES)
def test_a_resnet_is_refused(name, data):
    with pytest.raises(InputError, match="backbone is a ResNet"):
        validation.validate(support.keys_of(data, name, **CHANGES[name]))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("l2p.chosen", 11, "1 to l2p.pool, which is 10"),
        ("dualprompt.task_blocks", 11, "at most this transformer's 12 blocks"),
        ("coda_prompt.length", 7, "an even number"),
        ("coda_prompt.blocks", 13, "1 to 12"),
        ("ease.bottleneck", 0, "above 0"),
        ("inflora.rank", 768, "1 to 767"),
        ("inflora.first_share", 1.0, "between 0 and 1"),
    ],
)
def test_options_that_cannot_work_are_refused(key, value, message, data):
    keys = support.keys_of(data, key.partition(".")[0], model__architecture="vit", **{key: value})
    with pytest.raises(InputError, match=message):
        validation.validate(keys | {"data.image_size": 32})
