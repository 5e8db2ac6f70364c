"""Import gives the source's predictions, or refuses with the true cause."""

import json
import re

import jax
import numpy as np
import pytest
import support
import weights
from support import assert_close
from weights import save, under

import cil_jax
from cil_jax import InputError
from cil_jax._config.schema import settings_of
from cil_jax._models.resnet import ResNet
from cil_jax._run.operations import training
from cil_jax._storage import fileio

pytestmark = pytest.mark.xdist_group("weights")
NETWORK = ResNet(depth=10, width=4)
VARIABLES = NETWORK.init(np.random.default_rng(0))
BACKBONE = weights.as_torchvision(VARIABLES)
PIXELS = np.random.default_rng(1).integers(0, 256, (2, 32, 32, 3), np.uint8)
SMALL = "--config.data.image_size=32", "--config.data.crop_fraction=1", "--config.run.cpu_kernels=0"
MAKERS = support.ROOT / "tests/stored/makers"
TIMM = {
    "architecture": "resnet18",
    "pretrained_cfg": {
        "input_size": [3, 64, 64],
        "crop_pct": 0.95,
        "interpolation": "bicubic",
        "mean": [0.5] * 3,
        "std": [0.25] * 3,
    },
}


def head(outputs=3, name="fc"):
    rng = np.random.default_rng(outputs)
    weight, bias = rng.normal(0, 0.15, (outputs, 32)), rng.normal(0, 0.1, outputs)
    return {f"{name}.weight": weight, f"{name}.bias": bias}


def logits_of(head):
    data = cil_jax.default_config().data
    features, _ = jax.jit(NETWORK.features)(VARIABLES, (PIXELS / 255 - data.mean) / data.std)
    return features @ head["fc.weight"].T + head["fc.bias"]


PLAIN = BACKBONE | head()
OTHER = weights.as_torchvision(NETWORK.init(np.random.default_rng(2))) | head()
WITH_EMA = under("model.", PLAIN) | under("model_ema.module.", OTHER)


@pytest.fixture
def imports(cli, tmp_path):
    def run(tensors, *flags, status=0, **files):
        folder = save(tmp_path / "model", tensors, **files)
        return cli("import", folder, f"--workdir={tmp_path}/run", *SMALL, *flags, status=status)

    return run


@pytest.mark.parametrize(
    ("tensors", "flags"),
    [
        (
            under("model.", PLAIN)
            | {
                "criterion.weight": np.ones(3),
                "epoch": np.array(7),
                "metrics.counts": np.eye(3, dtype=int),
            },
            [],
        ),
        (under("backbone.", BACKBONE) | head(name="classifier.1"), []),
        (WITH_EMA, ["--config.model.prefix=model"]),
        (PLAIN | under("ema.", OTHER), ["--config.model.prefix=."]),
        (OTHER | under("ema.", PLAIN), ["--config.model.prefix=ema."]),
    ],
    ids=["loss_weights", "outer_head", "ema", "bare_beside_ema", "ema_beside_bare"],
)
def test_what_surrounds_a_model_changes_no_prediction(tensors, flags, imports, tmp_path):
    assert "comes without its preprocessing" in imports(tensors, *flags).err
    found = cil_jax.load(tmp_path / "run").probabilities(PIXELS)
    assert_close(found, jax.nn.softmax(logits_of(head())), 1e-5)


def test_another_librarys_files_in_the_folder_are_not_this_models(imports, tmp_path):
    theirs = {"config": {"model_type": "vit"}, "preprocessor_config": {"size": 32}}
    assert "comes without its preprocessing" in imports(PLAIN, **theirs).err
    assert support.results(tmp_path / "run")["config"]["data.std"] == [0.229, 0.224, 0.225]


def test_one_output_is_a_sigmoid_over_two_classes(imports, tmp_path):
    labels = tmp_path / "labels.txt"
    labels.write_text("faulty")
    assert "one output" in imports(BACKBONE | head(1), f"--labels={labels}", status=2).err
    labels.write_text("good\nfaulty")
    imports(BACKBONE | head(1), f"--labels={labels}")
    faulty = 1 / (1 + np.exp(-logits_of(head(1))))
    found = cil_jax.load(tmp_path / "run").probabilities(PIXELS)
    assert_close(found, np.hstack([1 - faulty, faulty]), 1e-5)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (WITH_EMA, "'model.', 'model_ema.module.'.*model.prefix"),
        (under("convnet.", BACKBONE) | head() | {"fc.sigma": np.ones(1)}, "'fc.sigma'"),
        (under("backbone.", BACKBONE | head(10)) | head(), "'backbone.fc.weight', 'fc.bias'"),
        (under("net.", PLAIN) | {"normalise.mean": np.ones(3)}, "'normalise.mean'"),
        (PLAIN | {"layer1.0.se.fc1.weight": np.ones((2, 2))}, "lacks: 'layer1.0.se.fc1.weight'"),
        (PLAIN | {"bn1.running_var": -np.ones(4)}, "below zero in 'bn1.running_var'"),
        (PLAIN | {"fc.bias": np.float64([0, 1e300, 0])}, "non-finite values in 'fc.bias'"),
        (PLAIN | {"conv1.weight": np.ones((4, 1, 7, 7))}, "1 channel.*only models of three"),
        (PLAIN | {"conv1.weight": np.ones((4, 3, 3, 3))}, "--config.model.stem=VALUE"),
        (PLAIN | {"conv1.weight": np.ones((4, 3, 7, 7), np.int8)}, "quantised: 'conv1.weight'"),
        (PLAIN | {"layer2.0.conv2.weight": np.ones((8, 2, 3, 3))}, "grouped convolutions"),
        ({k: v for k, v in PLAIN.items() if k != "bn1.bias"}, "lacks the tensor 'bn1.bias'"),
        (BACKBONE, "has no classifier.*--config=folder"),
        (BACKBONE | head(32, "pooler.dense"), "has no classifier"),
        (head(), "no known layout"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_reproduced_is_refused_by_name(tensors, message, imports, tmp_path):
    refusal = imports(tensors, status=2).err.splitlines()[-1]
    assert re.search(message, refusal) and "model.depth" not in refusal
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (TIMM | {"architecture": "resnetblur18"}, "'resnetblur18', a variant"),
        (TIMM | {"global_pool": "max"}, "global_pool='max'"),
        (TIMM | {"model_args": {"act_layer": "silu"}}, "act_layer='silu'"),
        (TIMM | {"pretrained_cfg": {}}, "JSON files.*input_size"),
    ],
)
def test_a_variant_with_the_plain_tensors_is_refused(config, message, imports):
    assert re.search(message, imports(PLAIN, status=2, config=config).err)


def test_a_models_own_keys_yield_only_to_the_users(tmp_path):
    model = str(save(tmp_path / "model", PLAIN, config=TIMM))

    def keys(config):
        found, _ = training.complete_config(config, fileio.resolve(tmp_path / "run"))
        return [
            found[k] for k in ("model.depth", "data.image_size", "data.interpolation", "data.std")
        ]

    config = cil_jax.load_config("cifar100")  # It has a network, a size and colours of its own.
    config.model.pretrained = model
    assert keys(config) == [10, 64, "bicubic", [0.25] * 3]
    config.data.interpolation = "bilinear"  # The default, but given.
    assert keys(config)[2] == "bilinear"
    config.model.depth = 18
    with pytest.raises(InputError, match="model.depth is 18, but .* has 10"):
        keys(config)
    config = cil_jax.load_config("fusion_r18_fast")  # Its other sizes go with its own.
    config.model.pretrained = model
    found, _ = training.complete_config(config, fileio.resolve(tmp_path / "run"))
    assert (found["data.test_size"], found["data.canvas_size"], found["base.sizes"]) == (0, 0, [])


@pytest.mark.parametrize(
    ("name", "network"),
    [
        ("quickstart", ResNet(10, 16, "3x3", split="layer3")),
        ("cifar100", ResNet(32, 16, "3x3", "podnet", "layer3")),
    ],
)
def test_weights_that_fit_a_shipped_configs_network_need_no_key(name, network, tmp_path):
    config = cil_jax.load_config(name)
    tensors = weights.as_torchvision(network.init(np.random.default_rng(0)))
    config.model.pretrained = str(save(tmp_path / "model", tensors))
    found, _ = training.complete_config(config, fileio.resolve(tmp_path / "run"))
    assert settings_of(found).architecture == network


@pytest.mark.parametrize("name", sorted(path.name for path in MAKERS.glob("*/")))
def test_a_tiny_model_of_each_layout_gives_its_makers_probabilities(name, cli, tmp_path):
    """`tests/record_makers.py` ran each library's own preprocessing and model."""
    recorded = json.loads((MAKERS / name / "recorded.json").read_text())
    flags = [f"--config.{key}={value}" for key, value in recorded["keys"].items()]
    cli("import", MAKERS / name, f"--workdir={tmp_path}", *flags, "--config.run.cpu_kernels=0")
    model = cil_jax.load(tmp_path)
    assert model.classes == recorded["classes"]
    found = np.log(model.probabilities(weights.pictures()))
    assert_close(found, jax.nn.log_softmax(np.array(recorded["logits"])), 1e-4)


@pytest.mark.slow
def test_an_imported_transformer_adds_classes_and_exports(cli, data, tmp_path):
    model = MAKERS / "transformers_dinov2"
    for name, colour in zip(("ant", "bee", "cat"), support.COLOURS.values()):
        support.write_class(tmp_path / "old" / name, colour, 10)
    cli("import", model, f"--exemplars={tmp_path}/old", f"--workdir={tmp_path}/run")
    added = cil_jax.add(tmp_path / "run", support.write_more(tmp_path / "new"), tmp_path / "added")
    assert added["release"]["new_after"] == 100
    assert cil_jax.load(tmp_path / "added").export(tmp_path / "model.onnx") <= 1e-4
    podnet = "--config=folder", "--config.method=podnet", f"--config.model.pretrained={model}"
    assert "feature maps" in cli(*podnet, f"--config.data.path={data}", status=2).err


@pytest.mark.slow
@pytest.mark.parametrize("method", ["icarl", "bic"])
def test_a_baseline_trains_a_transformer(method, data, tmp_path):
    sizes = {"depth": 1, "width": 8, "heads": 2, "hidden": 16, "patch": 4, "grid": 2}
    keys = {f"model__vit__{key}": value for key, value in sizes.items()}
    keys |= {
        "model__architecture": "vit",
        "model__vit__branch_blocks": 1,
        "protocol__max_tasks": 2,
        "incremental__epochs": 30,
    }
    for stage in ("base", "incremental"):
        keys |= {f"{stage}__optimiser": "adamw", f"{stage}__learning_rate": 0.01}
    results = support.train(data, tmp_path, method, **keys)
    assert next(iter(results["variants"].values()))["steps"][-1]["acc_all"] >= 75


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize("name", weights.HUB_MODELS)
def test_the_hubs_models_give_their_makers_outputs(name, shared):
    recorded = json.loads((MAKERS / "hub.json").read_text())[name]
    files = [shared / "data/imagenet-sample" / file for file in recorded]
    found = weights.our_outputs(name, files)
    expected = np.array(list(recorded.values()))
    np.testing.assert_allclose(found[:, : expected.shape[1]], expected, atol=1e-3)


@pytest.mark.hub
@pytest.mark.slow
def test_fusion_on_dinov2_learns_adds_and_exports(shared, cli, tmp_path):
    import zipfile

    with zipfile.ZipFile(shared / "data/grocery.zip") as archive:
        for folder, names in {
            "old": ("Banana", "Lemon", "Leek"),
            "new": ("Ginger", "Kiwi"),
        }.items():
            for name in names:
                (tmp_path / folder / name).mkdir(parents=True)
                members = [m for m in archive.namelist() if f"train/{name}/" in m and m[-1] != "/"]
                for index, member in enumerate(members[:15]):
                    (tmp_path / folder / name / f"{index}.jpg").write_bytes(archive.read(member))
    keys = {"model.pretrained": "facebook/dinov2-small", "data.path": tmp_path / "old"}
    short = {"base.epochs": 2, "base.min_steps": 6, "incremental.min_steps": 12}
    cil_jax.train("folder", tmp_path / "run", keys | {"data.image_size": 112} | short)
    release = cil_jax.add(tmp_path / "run", tmp_path / "new", tmp_path / "added")["release"]
    assert release["old_after"] >= 80 and release["new_after"] >= 75
    assert cil_jax.load(tmp_path / "added").export(tmp_path / "model.onnx") <= 1e-4
