"""Whose keys hold: the user's, a preset's or a pretrained model's."""

import pytest
import support
from etils import epath

import cil_jax
from cil_jax._config import from_pretrained, loading
from cil_jax._models.pretrained.files import ModelFiles
from cil_jax._run.operations import training

VIT = str(support.ROOT / "tests/stored/makers/timm_vit")  # Its files say bicubic, and 28 pixels.
FILE = """
from cil_jax import default_config
PRESET = {preset}
def get_config():
    config = default_config()
    config.model.pretrained = {model!r}
    config.data.interpolation = "bilinear"
    return config
"""
DERIVED = """
from cil_jax import load_config
def get_config():
    config = load_config({base!r})
    config.data.crop_fraction = 0.5
    return config
"""


@pytest.fixture
def resolved(tmp_path):
    def resolve(name, **overrides):
        config = loading.override(cil_jax.load_config(str(name)), overrides)
        return training.complete_config(config, epath.Path(tmp_path / "run"))[0]

    return resolve


@pytest.mark.parametrize(
    ("preset", "overrides", "expected"),
    [
        (True, {}, "bilinear"),
        (True, {"model.pretrained": VIT}, "bicubic"),
        (True, {"model.pretrained": VIT, "data.interpolation": "bilinear"}, "bilinear"),
        (False, {}, "bilinear"),
        (False, {"model.pretrained": VIT}, "bilinear"),
    ],
)
@pytest.mark.parametrize("derived", [False, True])
def test_a_presets_keys_yield_only_to_a_model_that_the_user_gives(
    preset, overrides, expected, derived, resolved, tmp_path
):
    (file := tmp_path / "base.py").write_text(FILE.format(preset=preset, model=VIT))
    if derived:
        (tmp_path / "derived.py").write_text(DERIVED.format(base=str(file)))
    found = resolved(tmp_path / "derived.py" if derived else file, **overrides)
    assert (found["data.interpolation"], found["data.image_size"]) == (expected, 28)
    assert (found["data.crop_fraction"] == 0.5) == derived


def test_folder_keeps_its_crop_for_its_own_model(resolved, monkeypatch):
    pretrained = from_pretrained.Pretrained
    monkeypatch.setattr(from_pretrained, "Pretrained", lambda *_: pretrained(VIT))
    keys = "data.crop_fraction", "data.interpolation", "data.resize"
    own, other = resolved("folder"), resolved("folder", **{"model.pretrained": VIT})
    assert [own[key] for key in keys] == [0.875, "bilinear", "region"]
    assert [other[key] for key in keys] == [28 / 31, "bicubic", "torchvision"]


def test_train_reads_the_weights_once(data, tmp_path, monkeypatch):
    tensors, reads = ModelFiles.tensors, []
    monkeypatch.setattr(ModelFiles, "tensors", lambda files: reads.append(files) or tensors(files))
    support.train(data, tmp_path, "ncm", model__pretrained=VIT, protocol__max_tasks=1)
    assert len(reads) == 1
