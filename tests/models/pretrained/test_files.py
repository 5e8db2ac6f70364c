"""What isn't a whole model is refused with its cure, and what is too large is never read."""

import json
import pickle
import tracemalloc
import zipfile

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import weights

from cil_jax import InputError
from cil_jax._models.pretrained.files import ModelFiles
from cil_jax._models.pretrained.reading import Pretrained
from cil_jax._models.resnet import ResNet
from cil_jax._storage import fileio

NETWORK = ResNet(depth=10, width=4)
WHOLE = safetensors.numpy.save({"x": np.arange(64, dtype=np.float32)})
INDEX = "model.safetensors.index.json"
FIRST, SECOND = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
PLACES = json.dumps({"weight_map": {"x": FIRST, "y": SECOND}}).encode()
LORA = safetensors.numpy.save({"base_model.model.qkv.lora_A.weight": np.ones((1, 2))})
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + 64 * b"0" + b"\nsize 9\n"


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def backbone():
    return weights.as_torchvision(NETWORK.init(np.random.default_rng(0)))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (POINTER, "Git LFS pointer.*git lfs pull"),
        (b"\n<!DOCTYPE html><html>", "web page.*/resolve/"),
        (b"", "empty or cut short. Download"),
        (bytes(4096), "empty or cut short. Download"),
        (WHOLE[:20], "cut short or damaged, at 20 bytes.*Download or copy it again"),
        (WHOLE[:-1], "cut short or damaged.*Download or copy it again"),
        (b'{"aaaa":{"b": 1}}', "is JSON.*model's folder"),
        (pickle.dumps({"state_dict": {}}), "never unpickles.*save_model"),
        (zipfile.stringFileHeader + bytes(30), "checkpoint or an archive.*save_model"),
        (LORA, "PEFT adapter.*merge_and_unload"),
        ((40 * 10**6).to_bytes(8, "little") + b"{", "header of over 32 MB"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_a_file_that_is_no_whole_model_gets_its_own_cure(content, message, tmp_path):
    write(tmp_path, {"model.safetensors": content})
    with pytest.raises(InputError, match=message) as refusal:
        Pretrained(str(tmp_path))
    assert ("PyTorch" in str(refusal.value)) == ("save_model" in message)


@pytest.mark.parametrize(
    ("files", "given", "message"),
    [
        ({INDEX: PLACES, FIRST: WHOLE, SECOND: WHOLE}, FIRST, "one shard.*Give the folder"),
        ({INDEX: PLACES, FIRST: WHOLE}, "", f"lacks 1 of its 2 shards: '{SECOND}'"),
        ({FIRST: WHOLE, SECOND: WHOLE}, "", f"has shards, but no {INDEX}"),
        ({INDEX: b'{"weight_map": [1]}'}, "", "index.json of .* is damaged"),
        ({"adapter_config.json": b"{}", "adapter_model.safetensors": LORA}, "", "merge_and_unload"),
        ({"best.safetensors": WHOLE}, "", "that you mean: '.*/best.safetensors'"),
        ({"snapshots/abc/model.safetensors": WHOLE}, "", "mean: '.*/abc/model.safetensors'"),
        ({f"last/{FIRST}": WHOLE, f"last/{SECOND}": WHOLE}, "", r"mean: '[^']*/last'\."),
        ({"pytorch_model.bin": b"PK"}, "", "no weights at.*save_model"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_a_folder_that_is_no_whole_model_gets_its_own_cure(files, given, message, tmp_path):
    write(tmp_path, files)
    with pytest.raises(InputError, match=message):
        Pretrained(str(tmp_path / given))


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float64])
def test_every_wide_float_is_read_as_float32(dtype, remote, tmp_path, monkeypatch):
    name = str(weights.save(tmp_path, {"x": np.array([[1.5, -3]], dtype)}))
    files = ModelFiles(name)
    monkeypatch.setattr(fileio, "is_remote", lambda path: remote)
    values = files.tensors()["x"].values
    assert values.dtype == np.float32 and values.tolist() == [[1.5, -3]]


def with_gigabytes(folder, tensors, key):
    """Saves the tensors and one more of 8 GB, which is a hole in the file."""
    content = (weights.save(folder, tensors) / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    offsets = [len(content) - end, len(content) - end + 8 * 10**9]
    huge = {"dtype": "F32", "shape": [40_000, 50_000], "data_offsets": offsets}
    header = json.dumps(json.loads(content[8:end]) | {key: huge}).encode()
    with open(folder / "model.safetensors", "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header + content[end:])
        file.truncate(file.tell() + 8 * 10**9)
    return str(folder)


@pytest.fixture
def in_little_memory():
    NETWORK.shapes()
    tracemalloc.start()
    yield
    _, most = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert most < 10**8


@pytest.mark.parametrize(
    ("kept", "key", "message"),
    [
        ("bn1", "model.embed_tokens.weight", "no known layout"),
        ("", "decoder.weight", "lacks: 'decoder.weight'"),
        ("", "layer4.0.bn2.weight", r"has \[40000, 50000\] for layer4"),
    ],
)
def test_gigabytes_of_an_unsupported_model_are_not_read(
    kept, key, message, in_little_memory, tmp_path
):
    tensors = {k: v for k, v in backbone().items() if k.startswith(kept) and k != key}
    with pytest.raises(InputError, match=message):
        Pretrained(with_gigabytes(tmp_path, tensors, key)).variables(NETWORK)


def test_an_optimisers_gigabytes_beside_a_model_are_not_read(in_little_memory, tmp_path):
    found = Pretrained(with_gigabytes(tmp_path, backbone(), "optimizer.state")).variables(NETWORK)
    np.testing.assert_equal(weights.as_torchvision(found), backbone())


@pytest.mark.parametrize(
    ("start", "size", "message"),
    [
        (b"{}", 3 * 10**9, "larger than 32 MB"),
        (b"[" * 10**5, 10**5, "deeper"),
        (b"[]", 2, "object"),
    ],
    ids=["large", "deep", "list"],
)
def test_a_config_past_the_limits_is_refused(start, size, message, in_little_memory, tmp_path):
    with open(weights.save(tmp_path, backbone()) / "config.json", "wb") as file:
        file.write(start)
        file.truncate(size)
    with pytest.raises(InputError, match=f"config.json.*{message}"):
        Pretrained(str(tmp_path)).architecture()


def test_timms_earlier_flat_config_says_as_much_as_the_nested_one(tmp_path):
    stated = {"input_size": [3, 64, 64], "crop_pct": 0.8, "mean": [0.5] * 3, "std": [0.25] * 3}
    flat = {"architecture": "resnet18", "labels": ["ant", "bee"], **stated}
    model = Pretrained(str(weights.save(tmp_path, backbone(), config=flat)))
    assert model.class_names() == ["ant", "bee"]
    keys = model.preprocessing()
    assert (keys["data.crop_fraction"], keys["data.std"]) == (0.8, (0.25,) * 3)
    weights.save(tmp_path, backbone(), config=flat | {"architecture": "resnetblur18"})
    with pytest.raises(InputError, match="'resnetblur18', a variant"):
        Pretrained(str(tmp_path)).architecture()
