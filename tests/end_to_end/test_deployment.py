"""The engineer's job: import, add, predict, evaluate and export."""

import json
import pickle
import re
import shlex
import shutil
import subprocess
import sys
import unicodedata

import deployed_trial
import jax
import numpy as np
import pytest
import support
import weights
from PIL import Image
from safetensors.numpy import save_file

import cil_jax
from cil_jax import InputError
from cil_jax._data.sources.catalog import look_alikes
from cil_jax._models.resnet import ResNet

pytestmark = pytest.mark.xdist_group("shipping")
NETWORK, OLD = ResNet(depth=10, width=8), ["c1", "c2", "c4", "c7"]
QUICK = {"data.image_size": 32, "run.cpu_kernels": False, "incremental.learning_rate": 0.01}
QUICK_FLAGS = [f"--config.{key}={value}" for key, value in QUICK.items()]
ONLY_ONNXRUNTIME = """
import json, sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
found = session.run(None, {session.get_inputs()[0].name: numpy.load(sys.argv[2])})[0]
assert "jax" not in sys.modules
print(json.dumps(session.get_modelmeta().custom_metadata_map | {"found": found.tolist()}))
"""


def flat_pictures(names, size=32):
    colours = np.uint8([(support.COLOURS | support.MORE_COLOURS)[name] for name in names])
    return np.tile(colours[:, None, None], (1, size, size, 1))


@pytest.fixture(scope="module")
def deployed(tmp_path_factory):
    """A folder with a classifier in PyTorch's layout, its labels and photos; and its logits."""
    root, variables = tmp_path_factory.mktemp("deployed"), NETWORK.init(np.random.default_rng(0))
    rng = np.random.default_rng(1)  # So that no two of BatchNorm's arrays could be swapped unseen.
    variables = jax.tree.map(lambda x: x + (x.ndim == 1) * rng.random(x.shape, "f") / 5, variables)
    config = cil_jax.default_config().data
    images = (flat_pictures(OLD) / 255 - config.mean) / config.std
    features = np.asarray(jax.jit(NETWORK.features)(variables, images)[0])
    head = {"fc.weight": 3 * np.linalg.pinv(features).T, "fc.bias": np.float32([0.5, 0, -0.5, 0])}
    tensors = head | weights.as_torchvision(variables)
    save_file(
        {f"module.{k}": np.ascontiguousarray(v) for k, v in tensors.items()},
        root / "model.safetensors",
    )
    (root / "labels.txt").write_text("\n".join(OLD))
    for name in OLD:
        support.write_class(root / "photos" / name, support.COLOURS[name], 12)
    return root, features @ head["fc.weight"].T + head["fc.bias"]


@pytest.fixture
def imported(deployed, cli, tmp_path):
    def run(*flags, status=0):
        root, workdir = deployed[0], f"--workdir={tmp_path}/imported"
        given = root / "model.safetensors", f"--labels={root}/labels.txt", workdir
        return cli("import", *given, *QUICK_FLAGS, *flags, status=status)

    return run


def test_an_imported_head_predicts_as_before_and_add_asks_for_photos(
    deployed, imported, cli, tmp_path
):
    imported()
    found = cil_jax.load(tmp_path / "imported").probabilities(flat_pictures(OLD))
    np.testing.assert_allclose(found, jax.nn.softmax(deployed[1]), atol=1e-4)
    more = support.write_more(tmp_path / "more")
    refused = cli("add", tmp_path / "imported", more, f"--workdir={tmp_path}/new", status=2)
    assert "'c1', 'c2', 'c4', 'c7'" in refused.err and "--exemplars" in refused.err


@pytest.mark.slow
@pytest.mark.parametrize("combiner", ["transfer", "replay"])
def test_add_from_a_moved_run_with_its_data_gone(
    combiner, deployed, imported, cli, drawing, tmp_path
):
    photos = shutil.copytree(deployed[0] / "photos", tmp_path / "photos")
    shutil.rmtree(photos / "c7")
    assert "'c7'" in imported(f"--exemplars={photos}", f"--config.fusion.combiner={combiner}").err
    shutil.rmtree(photos)
    moved = (tmp_path / "imported").rename(tmp_path / "moved")
    before, name = support.snapshot(moved), unicodedata.normalize("NFD", "<b>café & 猫")
    support.write_class(tmp_path / "more" / name, support.MORE_COLOURS["sky"], 20)
    support.write_class(tmp_path / "more/c2", support.COLOURS["c2"], 8, seed=5)
    add = "add", moved, tmp_path / "more", f"--workdir={tmp_path}/new"
    assert "1 of 4 old class(es) were not tested" in cli(*add, "--max_drop=20").out
    assert support.snapshot(moved) == before
    model = cil_jax.load(tmp_path / "new")
    assert model.classes == [*OLD, "<b>café & 猫"]
    found = model.probabilities(flat_pictures([*OLD, "sky"]))
    assert found.argmax(1).tolist() == [0, 1, 2, 3, 4]
    unseen = [0, 2, 3]  # The classes that gained no photo keep their odds.
    kept = found[:4, unseen] / found[:4, unseen].sum(1, keepdims=True)
    np.testing.assert_allclose(kept, jax.nn.softmax(deployed[1][:, unseen]), atol=1e-4)
    assert (
        "would be lost: 'c7'"
        in cli("compact", tmp_path / "new", f"--workdir={tmp_path}/x", status=2).err
    )
    page = (tmp_path / "new/release.html").read_text()
    assert (
        "&lt;b&gt;café &amp; 猫" in page
        and "data:image/png;base64,iVBOR" in page
        and "http" not in re.sub("base64[^>]*", "", page)
    )
    assert "past --max_drop=-50" in cli(*add, "--max_drop=-50", status=3).err
    assert "would change the run" in cli(*add[:3], f"--workdir={moved}/inside", status=2).err
    assert "'data.image_size'" in cli(*add, "--config.data.image_size=64", status=2).err
    assert support.results(tmp_path / "new")["release"]["unmeasured"] == ["c7"]
    assert model.export(tmp_path / "model.onnx") <= 1e-4


def test_import_refuses_wrong_labels_and_never_unpickles(imported, cli, tmp_path):
    for text, message in (("a\nb", "names 2 classes.*has 4"), ("a\nb\na\nc", "'a' more than once")):
        (tmp_path / "labels.txt").write_text(text)
        assert re.search(message, imported(f"--labels={tmp_path}/labels.txt", status=2).err)
    (tmp_path / "model.pth").write_bytes(pickle.dumps({"fc.weight": [1.0]}))
    assert (
        "never unpickles"
        in cli("import", tmp_path / "model.pth", f"--workdir={tmp_path}/x", status=2).err
    )


@pytest.mark.xdist_group("fusion")
def test_predict_takes_files_folders_and_arrays_alike(finished, data, cli, tmp_path):
    run, folder = finished("fusion"), data / "test/c3"
    lines = [
        json.loads(line)
        for line in cli("predict", run, folder, "--json", "--top_k=3").out.splitlines()
    ]
    assert [line["path"] for line in lines] == [str(path) for path in sorted(folder.iterdir())]
    assert lines[0]["classes"][0] == "c3" and len(lines[0]["probabilities"]) == 3
    model, picture = cil_jax.load(run), Image.open(lines[0]["path"])
    for found in model.predict([picture, np.asarray(picture), np.asarray(picture)[None]], 3):
        assert found["probabilities"] == pytest.approx(lines[0]["probabilities"], abs=1e-5)
    with pytest.raises(InputError, match="float64.*Give uint8"):
        model.predict(np.zeros((8, 8, 3)))
    (tmp_path / "empty.jpg").touch()
    printed = cli("predict", run, tmp_path / "empty.jpg", folder, "--json", status=2)
    assert "empty.jpg" in printed.err and len(printed.out.splitlines()) == 6
    assert (
        "Did you mean 'best_avg'" in cli("predict", run, folder, "--variant=bestavg", status=2).err
    )
    evaluated = json.loads(cli("evaluate", run, data, "--json", "--variant=best_avg").out)
    last = support.results(run)["variants"]["best_avg"]["steps"][-1]
    assert (evaluated["accuracy"], evaluated["images"]) == (last["acc_all"], last["images"])


@pytest.mark.slow
@pytest.mark.xdist_group("fusion")
def test_the_export_carries_the_balance_and_runs_with_onnxruntime_alone(finished, cli, tmp_path):
    run, pixels = finished("fusion"), flat_pictures(support.COLOURS, 8)
    cli("export", run, tmp_path / "model.onnx", "--balance=2", "--new_since=-1")
    np.save(tmp_path / "pixels.npy", pixels)
    command = [
        sys.executable,
        "-c",
        ONLY_ONNXRUNTIME,
        tmp_path / "model.onnx",
        tmp_path / "pixels.npy",
    ]
    printed = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    tilted = cil_jax.load(run).probabilities(pixels) * np.exp(2 * (np.arange(8) == 7))
    np.testing.assert_allclose(printed["found"], tilted / tilted.sum(1, keepdims=True), atol=1e-4)
    assert json.loads(printed["classes"]) == list(support.COLOURS)
    assert json.loads(printed["resize"])["short_side"] == 8


@pytest.mark.slow
def test_the_tutorial_goes_from_a_folder_to_a_served_model(
    deployed, cli, tmp_path, monkeypatch, capsys
):
    work = shutil.copytree(deployed[0], tmp_path / "work")
    monkeypatch.chdir(work)
    support.write_more(work / "february")
    for name in (*OLD, *support.MORE_COLOURS):
        colour = (support.COLOURS | support.MORE_COLOURS)[name]
        support.write_class(work / "checked" / name, colour, 3, seed=4)
    support.write_class(work / "inbox", support.MORE_COLOURS["sky"], 2, seed=3, suffix="jpg")
    support.write_class(work / "strangers", [0, 0, 0], 2)
    shutil.copy(work / "photos/c1/0.png", work / "complaint.png")
    page = (support.ROOT / "docs/tutorial.md").read_text()
    commands = [shlex.split(line)[1:] for line in re.findall(r"^cil-jax .*", page, re.M)]
    names = {words[0] for words in commands}
    assert names >= {"check", "train", "import", "add", "edit", "info", "predict", "export"}
    printed = {}
    for words in commands:
        small = QUICK_FLAGS if words[0] in ("train", "import") else []
        if words[0] == "train":
            small = [*small, "--config.model.pretrained=model.safetensors"]
        printed[words[0]] = cli(*words, *small).out
    (serving,) = re.findall(r"^python serve.py (.*)", page, re.M)
    script = support.ROOT / "docs/serve.py"
    assert not re.search("import (jax|cil_jax)|from (jax|cil_jax)", script.read_text())
    served = json.loads(subprocess.check_output([sys.executable, script, *serving.split()]))
    predicted = json.loads(printed["predict"].splitlines()[0])
    assert served["class"] == predicted["classes"][0] == "sky"
    assert served["probability"] == pytest.approx(predicted["probabilities"][0], abs=0.02)
    assert served["known"] == predicted["known"]
    (example,) = re.findall(r"```python\n(.*?)```", page, re.S)
    exec(example, {})
    assert "sky" in capsys.readouterr().out


@pytest.mark.slow
def test_an_import_of_two_photos_a_class_is_not_added_to(deployed, imported, cli, tmp_path):
    for name in OLD:
        support.write_class(tmp_path / "two" / name, support.COLOURS[name], 2)
    assert "needs 5 photos" in imported(f"--exemplars={tmp_path}/two").err
    more = support.write_more(tmp_path / "more")
    refused = cli("add", tmp_path / "imported", more, f"--workdir={tmp_path}/new", status=2)
    assert "5 or more photos a class" in refused.err and not (tmp_path / "new").exists()


@pytest.mark.hub
@pytest.mark.slow
def test_the_hubs_resnet18_gives_torchvisions_logits(shared, cli, tmp_path):
    vectors = np.load(shared / "vectors/resnet18_a1.npz")
    files = [shared / "data/imagenet-sample" / name for name in vectors["files"]]
    as_torchvision_does = (
        "--config.data.crop_fraction=0.875",
        "--config.data.interpolation=bilinear",
    )
    cli("import", "timm/resnet18.a1_in1k", f"--workdir={tmp_path}", *as_torchvision_does)
    model = cil_jax.load(tmp_path)
    expected = jax.nn.log_softmax(vectors["logits"])
    np.testing.assert_allclose(np.log(model.probabilities(files)), expected, atol=1e-3)


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.xdist_group("deployed")
def test_a_deployed_model_survives_an_addition(shared, tmp_path, monkeypatch, capsys):
    shutil.unpack_archive(shared / "data/grocery.zip", tmp_path)
    (train,) = tmp_path.rglob("train")
    new = ",".join(str(train / name) for name in ("Arla-Standard-Milk", "Kiwi", "Leek"))
    arguments = [str(train.parent), str(shared / "data/imagenet-sample"), new]
    monkeypatch.setattr(sys, "argv", ["deployed_trial.py", *arguments])
    monkeypatch.setattr(deployed_trial.allocator, "keep_freed_memory", lambda: None)
    deployed_trial.main()
    first, last = map(json.loads, capsys.readouterr().out.splitlines())
    assert last["after"]["accuracy"] >= first["before"]["accuracy"] - 3 > 70
    assert abs(last["after"]["known"] - first["before"]["known"]) <= 5
    assert np.mean(list(last["new"].values())) >= 85


@pytest.mark.parametrize("name", ["Sea Lion", "sea\xa0lion", "sea_lion", "sea-lion", "ｓea  lion"])
def test_a_new_class_that_looks_like_a_known_one_is_noticed(name):
    assert look_alikes([name, "sea lions"], ["lion", "sea lion"]) == [(name, "sea lion")]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["model.safetensors", "transformers_dinov2"])
def test_smaller_exports_keep_their_answers_and_load_in_an_older_runtime(
    source, deployed, cli, tmp_path, monkeypatch
):
    import cv2
    import onnx
    import onnxruntime

    from cil_jax._inference.onnx import exporting, rewriting

    root = deployed[0]
    model = root / source if "." in source else support.ROOT / "tests/stored/makers" / source
    keys = QUICK | {"data.path": root / "photos", "model.pretrained": model}
    run_id = cil_jax.train("photos", tmp_path / "run", keys)["id"]
    for name in OLD:
        support.write_class(tmp_path / "test" / name, support.COLOURS[name], 12, seed=1)
    export = "export", tmp_path / "run", tmp_path / "model.onnx", f"--test={tmp_path}/test"
    kinds = {}
    for precision in ("float16", "int8"):
        assert "accuracy on 48 photos" in cli(*export, f"--precision={precision}").out
        written = onnx.load(tmp_path / "model.onnx")
        kinds[precision] = {tensor.data_type for tensor in written.graph.initializer}
        assert written.ir_version <= 10 and all(o.version <= 21 for o in written.opset_import)
        assert {note.key: note.value for note in written.metadata_props}["id"] == run_id
        assert [output.name for output in written.graph.output] == ["probabilities", "familiarity"]
    assert onnx.TensorProto.FLOAT16 in kinds["float16"] and onnx.TensorProto.INT8 in kinds["int8"]

    views = np.concatenate([flat_pictures(OLD), exporting._probes(32)])
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    alone = [session.run(None, {"images": view[None]}) for view in views]
    for together, each in zip(session.run(None, {"images": views}), zip(*alone)):
        np.testing.assert_allclose(together, np.concatenate(each), rtol=1e-4, atol=1e-4)

    cli(*export)
    expected = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"images": views})

    def spoiled(model):
        (softmax,) = [node for node in model.graph.node if "probabilities" in node.output]
        model.graph.node.append(onnx.helper.make_node("Neg", ["right"], ["probabilities"]))
        softmax.output[0] = "right"
        return model

    monkeypatch.setattr(rewriting, "as_float16", spoiled)
    before = (tmp_path / "model.onnx").read_bytes()
    assert "probabilities are off by" in cli(*export, "--precision=float16", status=1).err
    assert (tmp_path / "model.onnx").read_bytes() == before

    pytest.importorskip("cv2", "5")
    network = cv2.dnn.readNetFromONNX(str(tmp_path / "model.onnx"))
    network.setInput(views)
    support.assert_close(list(network.forward(["probabilities", "familiarity"])), expected, 1e-3)
