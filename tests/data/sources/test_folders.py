import itertools
import json
import shutil
import unicodedata

import numpy as np
import pytest
import support
from etils import epath
from pictures import listed, training_view, write
from PIL import Image

from cil_jax import InputError
from cil_jax._data.identity import file_checksums
from cil_jax._data.images import cropping
from cil_jax._data.images.decoding import BrokenImage, decode
from cil_jax._data.images.transform import DRAWS, Transform
from cil_jax._data.sources import folders, retrying, tfds
from cil_jax._data.sources.labels.class_names import read_class_names
from cil_jax._data.sources.opening import open_data


def test_awkward_images_read_correctly_for_training_and_prediction(shared):
    folder, plain = shared / "data/awkward-images", Transform(image_size=32, min_area=0.5)
    readers = (
        decode,
        lambda content: cropping.centre_view(plain, content),
        lambda content: cropping.canvas_of(plain, content)[0],
        lambda content: training_view(plain, content, [0.4] * DRAWS),
    )
    for path, read in itertools.product(sorted(folder.iterdir()), readers):
        kind = path.stem.split("-")[0]
        if kind == "broken":
            with pytest.raises(BrokenImage):
                read(path.read_bytes())
        elif kind != "expected":
            expected = read((folder / f"expected-{kind}.png").read_bytes())
            assert np.abs(read(path.read_bytes()) - expected.astype(int)).mean() <= 3, path.name


def test_folders_as_people_have_them(tmp_path):
    composed, apart = (unicodedata.normalize(form, "café 猫") for form in ("NFC", "NFD"))
    wanted = {
        f"Train/{apart}/a.JPG": (composed, "train"),
        "Train/b c/day 1/no extension": ("b c", "train"),
        f"VAL/{composed}/x.Png": (composed, "val"),
    }
    write(tmp_path, *wanted, "Train/b c/._a.jpg", "__MACOSX/Train/z/a.jpg", "Train/.cache/a.png")
    for note in ("Train/b c/Thumbs.db", "Train/notes.txt", "README"):
        (tmp_path / note).write_text("not a picture")
    assert listed(open_data(tmp_path)) == wanted


def test_a_class_may_be_called_train(tmp_path):
    assert open_data(write(tmp_path, "train/a.png", "bus/a.png")).classes == ["bus", "train"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "LOC_val_solution.csv",
            "ImageId,PredictionString\nv2,n01 1 2 3 4\nv1,n02 1 2 3 4 n02 5 6 7 8\n",
        ),
        ("val.txt", "\ufeffv1.JPEG 1\r\n\r\nv2.JPEG 0\r\n"),
        ("imagenet_2012_validation_synset_labels.txt", "n02\nn01\n"),
    ],
)
def test_imagenets_flat_validation_folder(name, text, tmp_path):
    write(tmp_path, "train/n01/a.JPEG", "train/n02/a.JPEG", "val/v1.JPEG", "val/v2.JPEG")
    with pytest.raises(InputError, match="needs a label file"):
        open_data(tmp_path)
    (tmp_path / name).write_bytes(text.encode())
    found = listed(open_data(tmp_path))
    assert (found["val/v1.JPEG"], found["val/v2.JPEG"]) == (("n02", "val"), ("n01", "val"))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeffcat, tabby\r\n\r\n cafe\u0301 \r\n\r\n".encode()),
        ("a.txt", "cat, tabby\ncafé".encode("utf-16")),
        ("a.csv", '"cat, tabby"\r\n"café"\r\n'.encode()),
        ("a.csv", 'Class\n"cat, tabby",,\n,,\ncafé,,\n'.encode()),
        ("a.CSV", "My classes\nid;name\n1;café\n0;cat, tabby\n;\n".encode()),
        ("a.txt", '0,"cat, tabby"\n1,café\n'.encode()),
        ("a.csv", 'My classes\nClass\n"cat, tabby"\ncafé'.encode()),
        ("a.tsv", "cat, tabby\t1\ncafé\t2\n".encode()),
        ("a.json", json.dumps({"1": " café ", "0": "cat, tabby"}).encode()),
    ],
)
def test_label_files_as_editors_save_them(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert read_class_names(epath.Path(tmp_path / name), 2) == ["cat, tabby", "café"]


@pytest.mark.parametrize(
    "text", ["0,cat\n5,dog", "cat,pet\ndog,pet", "0,cat,x\n1,dog,y", "cat;pet\ndog;pet"]
)
def test_a_table_of_labels_that_could_be_misread_is_refused(text, tmp_path):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(InputError, match="several columns"):
        read_class_names(epath.Path(tmp_path / "a.csv"), 2)


def test_a_table_of_numbered_names_is_read_by_the_column_that_counts_from_0(tmp_path):
    path = epath.Path(tmp_path / "a.csv")
    path.write_text("2,0\n3,1\n1,2")
    assert read_class_names(path, 3) == ["2", "3", "1"]
    path.write_text("1,0\n2,1\n0,2")
    with pytest.raises(InputError, match="several columns"):
        read_class_names(path, 3)


@pytest.mark.parametrize("resident_bytes", [0, 1 << 30], ids=["streamed", "resident"])
def test_training_names_broken_files_and_stops_past_their_share(
    resident_bytes, data, cli, tmp_path
):
    copy = shutil.copytree(data, tmp_path / "data")
    broken = {"train/c0/0.png", *(f"test/c1/{i}.png" for i in range(4))}
    for name in broken:
        (copy / name).write_text("<html>")
    flags = support.flags(
        copy, "finetune", protocol__max_tasks=1, data__resident_bytes=resident_bytes
    )
    printed = cli("train", *flags, f"--workdir={tmp_path}/run")
    assert "5 broken image(s)" in printed.out and "train/c0/0.png" in printed.err
    assert all(name in printed.err for name in broken)
    recorded = support.results(tmp_path / "run")["broken_files"]
    assert len(recorded) == 5 and recorded.keys() & broken == {"train/c0/0.png"}
    strict = cli(
        "train", *flags, f"--workdir={tmp_path}/strict", "--config.data.max_broken=0", status=2
    )
    assert "data.max_broken" in strict.err
    cli("train", *flags, f"--workdir={tmp_path}/run", "--config.data.max_broken=0.5")
    judged = support.results(tmp_path / "run")
    assert judged["test_split"]["images"] == judged["variants"]["cnn"]["steps"][0]["images"] < 12


def test_check_lists_every_kind_of_fault(data, cli, tmp_path):
    assert "Broken files: 0" in cli("check", data).out
    copy = shutil.copytree(data, tmp_path / "data")
    (copy / "train/c0/cut.png").write_bytes((copy / "train/c0/0.png").read_bytes()[:60])
    (copy / "train/nothing").mkdir()
    shutil.rmtree(copy / "test/c2")
    Image.open(copy / "train/c1/0.png").save(copy / "test/c1/leak.bmp")
    lines = [line.strip() for line in cli("check", copy, status=2).out.splitlines()]
    assert {"nothing", "c5: 3", "c2: none in test", "test/c1/leak.bmp = train/c1/0.png"} <= set(
        lines
    )
    assert lines[2].startswith("train/c0/cut.png: ")


def test_a_tfds_set_opens_by_name_and_is_scanned_once(data, tmp_path, monkeypatch):
    import stand_ins

    stand_ins.as_tfds(data, tmp_path, "cifar100")
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))

    def labelled(found):
        return {found.read(row): entry for row, entry in enumerate(listed(found).values())}

    assert labelled(open_data("", "cifar100")) == labelled(open_data(data))
    monkeypatch.setattr(tfds.RecordFiles, "__iter__", None)
    assert len(open_data(tmp_path / "cifar100").names) == len(open_data(data).names)


def test_images_beside_the_splits_are_never_left_out_silently(tmp_path, caplog):
    with pytest.raises(InputError, match="'rose', beside the split 'train/'"):
        open_data(write(tmp_path, "train/bed/a.png", "rose/a.png"))
    assert open_data(write(tmp_path, "val/bed/a.png")).classes == ["bed"]
    assert "Leaving out" in caplog.text and "'rose'" in caplog.text


@pytest.mark.parametrize("resident_bytes", [0, 1 << 30], ids=["streamed", "resident"])
def test_failing_storage_is_tried_again_and_then_stops_the_run(
    resident_bytes, data, cli, tmp_path, monkeypatch
):
    read, failures = folders.FileReader.__call__, [OSError("the disk is away")] * 3

    def flaky(reader, row):
        if reader.names[row] == "test/c1/0.png" and failures:
            raise failures.pop()
        return read(reader, row)

    monkeypatch.setattr(folders.FileReader, "__call__", flaky)
    monkeypatch.setattr(retrying, "_PAUSES", (0,))
    # No file is read for its checksum, so that the run itself meets the failure.
    monkeypatch.setattr(file_checksums, "checksum", lambda *_: 0)
    flags = support.flags(
        data, "finetune", protocol__max_tasks=1, data__resident_bytes=resident_bytes
    )
    assert "the disk is away" in cli(*flags, f"--workdir={tmp_path}", status=1).err
    cli(*flags, f"--workdir={tmp_path}")
    results = support.results(tmp_path)
    assert (failures, results["broken_files"], results["test_split"]["images"]) == ([], {}, 12)


def test_a_dangling_link_is_a_broken_image_and_a_vanished_file_is_not(tmp_path):
    write(tmp_path, "a/gone.png")
    (tmp_path / "a/link.png").symlink_to(tmp_path / "nowhere")
    found = open_data(tmp_path)
    (tmp_path / "a/gone.png").unlink()
    for row, kind in enumerate((FileNotFoundError, BrokenImage)):
        with pytest.raises(kind):
            found.read(row)
