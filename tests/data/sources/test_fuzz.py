"""Seeded damage to the files that the project parses itself ends in a result or an InputError."""

import collections
import copy
import json
import os
import random
import re

import numpy as np
import pytest
import safetensors.numpy
import support
import weights
from etils import epath
from pictures import write

from cil_jax import InputError
from cil_jax._config import from_pretrained
from cil_jax._config.defaults import with_defaults
from cil_jax._config.schema import settings_of
from cil_jax._data.sources.labels.class_names import read_class_names
from cil_jax._data.sources.opening import open_data
from cil_jax._data.sources.packed import packing
from cil_jax._models.pretrained.reading import Pretrained
from cil_jax._run.operations.training import resolve_config

ROUNDS = int(os.environ.get("CIL_JAX_FUZZ_ROUNDS", 1))  # More is the same fuzz, for longer.
PIECES = [
    *(piece.encode() for piece in ',;\t|"\n\r /\\.0-{[\0é²\ufeff\u2028'),
    *(b"\xff", b"\xff\xfe", b"..", b"9" * 5000, b"[" * 2000, b"\\ud800", b"label", b"1.png"),
]
VALUES = [None, True, -1, 0, 3, 0.5, 2**70, 1e308, float("nan"), "", "x", "../x", "\ud800"]
VALUES += [[], [0], [[1, 2], [3]], ["x"], {}, {"x": 1}]
# A quoted path or value, or a config key. An apostrophe, as in "can't", is neither.
NAMES_SOMETHING = re.compile(r"""(?s)(?<!\w)(['"]).+\1(?!\w)|^\w+(\.\w+)+ (can't be|is) """)
MAKERS = support.ROOT / "tests/stored/makers"


def damaged_bytes(content, rng):
    for _ in range(rng.randint(1, 3)):
        start = rng.randint(0, len(content))
        end = start + rng.choice([0, 0, 1, 4, len(content)])
        content = content[:start] + rng.choice([b"", content[start:], *PIECES]) + content[end:]
    return content


def damaged_json(content, rng):
    """A copy with one value, at any depth, removed or replaced."""
    content = parent = copy.deepcopy(content)
    while True:
        key = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
        if not (isinstance(parent[key], dict | list) and parent[key] and rng.random() < 0.7):
            break
        parent = parent[key]
    if rng.random() < 0.2:
        del parent[key]
    else:
        parent[key] = rng.choice(VALUES)
    return content


def fuzz(trials, attempt):
    """Both ends must occur, or the damage would be testing nothing."""
    ends = collections.Counter()
    for seed in range(trials * ROUNDS):
        try:
            attempt(random.Random(seed))
            ends["read"] += 1
        except InputError as error:
            assert NAMES_SOMETHING.search(str(error)), f"It names nothing: {error}"
            ends["refused"] += 1
    assert ends["read"] and ends["refused"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", 'cat, tabby\n"dog"\nemu\n'),
        ("a.csv", 'id;name\n1;dog\n0;"cat"\n2;emu\n'),
        ("a.json", '{"0": "cat", "1": "dog", "2": "emu"}'),
    ],
    ids=["txt", "csv", "json"],
)
def test_class_names(name, text, tmp_path):
    path = epath.Path(tmp_path / name)

    def attempt(rng):
        path.write_bytes(damaged_bytes(text.encode(), rng))
        for found in read_class_names(path, 3):
            assert found.encode().strip() and "\n" not in found

    fuzz(200, attempt)


@pytest.mark.parametrize(
    ("pictures", "name", "text"),
    [
        ("images/1.png images/2.png", "a.csv", 'file,label,split\n1.png,a,train\n2,"b, c",test\n'),
        ("a/1.png b/2.png", "a.csv", "a/1.png;x\nb/2.png;x\n"),
        ("train/a/1.png train/b/1.png val/1.png val/2.png", "val.txt", "1.png a\n2.png b\n"),
    ],
    ids=["table", "beside_classes", "validation"],
)
def test_tables_of_pictures(pictures, name, text, tmp_path):
    path = write(tmp_path, *pictures.split()) / name

    def attempt(rng):
        path.write_bytes(damaged_bytes(text.encode(), rng))
        found = open_data(rng.choice([tmp_path, path]))
        assert all(found.classes) and len(set(found.names)) == len(found.names) > 0
        assert all(found.read(row).startswith(b"\x89PNG") for row in range(len(found.names)))

    fuzz(150, attempt)


@pytest.mark.parametrize("checksums", [True, False])
def test_a_packed_sets_index(checksums, tmp_path):
    source = open_data(write(tmp_path / "data", "a/1.png", "a/2.png", "b/1.png"))
    index = packing.pack(source, epath.Path(tmp_path / "out"), 0)
    path = tmp_path / "out/packed.json"
    index = json.loads(path.read_text()) if checksums else index
    index = {key: value for key, value in index.items() if checksums or key != "checksums"}

    def attempt(rng):
        as_json = json.dumps(damaged_json(index, rng)).encode()
        as_bytes = damaged_bytes(json.dumps(index).encode(), rng)
        path.write_bytes(rng.choice([as_json, as_bytes]))
        found = open_data(path.parent)
        assert [found.read(row) for row in range(len(found.names))] == [source.read(0)] * 3
        assert found.fingerprint() == source.fingerprint() or not checksums

    fuzz(150, attempt)


def damaged_tensors(tensors, rng):
    tensors = dict(tensors)
    key = rng.choice(sorted(tensors))
    tensor = np.atleast_1d(tensors.pop(key))
    shape = list(tensor.shape)
    shape[rng.randrange(len(shape))] = rng.choice([0, 1, 2, 5])
    others = [tensor[None], tensor[0], tensor.T, np.resize(tensor, shape), np.nan * tensor]
    others += [tensor.astype(np.int8), tensors[rng.choice(sorted(tensors))]]
    name = rng.choice([key] * 6 + [key[1:], f"{key}.x", f"model.{key}", key.replace("0", "7")])
    return tensors | {name: rng.choice([tensor, *others])}


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.name for path in MAKERS.glob("*/")))
def test_weight_layouts(name, tmp_path):
    tensors = safetensors.numpy.load_file(MAKERS / name / "model.safetensors")
    files = {path.stem: json.loads(path.read_text()) for path in (MAKERS / name).glob("*.json")}
    given = files.pop("recorded")["keys"]
    config = with_defaults(given)

    def attempt(rng):
        stem = rng.choice([*files, ""])
        changed = {stem: damaged_json(files[stem], rng)} if stem else {}
        weights.save(
            tmp_path, tensors if stem else damaged_tensors(tensors, rng), **files | changed
        )
        model = Pretrained(str(tmp_path))
        settings = settings_of(
            resolve_config(config | from_pretrained.implied_keys(model, config, given))
        )
        model.variables(settings.architecture)
        head = model.linear_head(settings.architecture.feature_size)
        assert np.isfinite([*head["bias"], *settings.transform.mean, *settings.transform.std]).all()
        assert all(name.encode() is not None for name in model.class_names())

    fuzz(30, attempt)
