"""Labels that contradict each other, or that are probably no classes, start no run."""

import shutil

import pytest
import support
from pictures import write, write_scenes

from cil_jax import InputError
from cil_jax._data.sources.opening import open_data
from cil_jax._methods import find_method
from cil_jax._run.operations import label_checks


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["sea_lion/0.png", "Sea Lion/0.png"], "'Sea Lion' and 'sea_lion' differ only in case"),
        (
            ["photos/cat/0.png", "photos/dog/0.png"],
            "If 'cat', 'dog' are the classes, give .*photos",
        ),
    ],
)
def test_unclear_classes_are_refused_unless_the_run_has_them(names, message, tmp_path):
    catalog = open_data(write(tmp_path, *names))
    with pytest.raises(InputError, match=message):
        label_checks.require_clear_classes(catalog)
    label_checks.require_clear_classes(catalog, catalog.classes)


@pytest.mark.parametrize(
    "names", [["A/0.png", "a/0.png"], ["1-12/0.png", "11-2/0.png"], ["cat/0.png", "cat/b/0.png"]]
)
def test_clear_classes_pass(names, tmp_path):
    catalog = open_data(write(tmp_path, *names))
    label_checks.require_clear_classes(catalog)
    assert len(catalog.names) == 2


def test_a_photo_in_two_classes_is_refused_except_in_a_set_with_splits(tmp_path, caplog):
    colours = {name: support.COLOURS[name] for name in ("c1", "c2")}
    photos = write_scenes(tmp_path / "data/train", colours, range(3))
    shutil.copy(photos / "c1/scene0.png", photos / "c2/copy.png")
    with pytest.raises(InputError, match="several classes: 'c1/scene0.png = c2/copy.png'"):
        support.train(photos, tmp_path / "run", protocol__base_classes=0)
    assert not (tmp_path / "run").exists()
    write_scenes(tmp_path / "data/test", colours, [9])
    label_checks.require_trainable(open_data(tmp_path / "data"), find_method("fusion"))
    assert "in several classes" in caplog.text


def test_class_folders_are_not_taken_over_a_table_that_cannot_be_read(tmp_path):
    write(tmp_path, "ant/0.png", "bee/1.png")
    (tmp_path / "labels.csv").write_bytes("path,label\nant/0.png,gu\xeape\n".encode("latin-1"))
    with pytest.raises(InputError, match="not UTF-8.*move the table out"):
        open_data(tmp_path)
