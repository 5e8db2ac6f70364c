"""The field's benchmarks read as their authors distribute them."""

import pickle
import tarfile

import numpy as np
import pytest
from pictures import listed, write

from cil_jax import InputError
from cil_jax._data.identity import file_checksums
from cil_jax._data.images.decoding import decode
from cil_jax._data.sources.opening import open_data

NAMES = ["bee", "ant", "cat"]
PIXELS = np.random.default_rng(0).integers(0, 256, (12, 32, 32, 3), np.uint8)


def write_cifar(root, classes, pixels=PIXELS):
    """Ten training images and two test ones. A record is its labels, then three colour planes."""
    root.mkdir(exist_ok=True)
    coarse = [7] if classes == 100 else []
    records = [
        bytes([*coarse, n % 3]) + np.moveaxis(x, 2, 0).tobytes() for n, x in enumerate(pixels)
    ]
    if classes == 100:
        files = {"train.bin": records[:10], "test.bin": records[10:]}
    else:
        files = {f"data_batch_{n + 1}.bin": records[2 * n : 2 * n + 2] for n in range(5)}
        files["test_batch.bin"] = records[10:]
    for name, content in files.items():
        (root / name).write_bytes(b"".join(content))
    names = "fine_label_names.txt" if classes == 100 else "batches.meta.txt"
    (root / names).write_text("\n".join(NAMES) + "\n\n")
    return root


def packed(folder):
    with tarfile.open(path := folder.with_suffix(".tar.gz"), "w:gz") as archive:
        archive.add(folder, folder.name)
    return path


@pytest.mark.parametrize("classes", [10, 100])
def test_cifar_is_one_data_set_packed_or_unpacked(classes, tmp_path):
    folder = write_cifar(tmp_path / "cifar", classes)
    unpacked, archive = open_data(folder), open_data(packed(folder))
    expected = [(NAMES[n % 3], "train" if n < 10 else "test") for n in range(12)]
    for found in (unpacked, archive):
        assert list(listed(found).values()) == expected and found.classes == sorted(NAMES)
        for read in (found.read, pickle.loads(pickle.dumps(found.read))):  # As a worker gets it.
            np.testing.assert_array_equal([decode(read(row)) for row in range(12)], PIXELS)
    assert unpacked.fingerprint() == archive.fingerprint()
    other = open_data(write_cifar(tmp_path / "other", classes, 255 - PIXELS))
    digests = [file_checksums.digests(one) for one in (unpacked, archive, other)]
    assert digests[0] == digests[1] != digests[2]


@pytest.mark.parametrize(
    ("names", "download"),
    [("meta train test", "cifar-100-binary"), ("batches.meta test_batch", "cifar-10-binary")],
)
def test_cifars_pickles_are_refused_with_the_download_to_take(names, download, tmp_path):
    (folder := tmp_path / "python").mkdir()
    for name in names.split():
        (folder / name).write_bytes(pickle.dumps({}))
    for path in (folder, packed(folder)):
        with pytest.raises(InputError, match=f"CIFAR's Python archive.* Download {download}.tar"):
            open_data(path)


def test_a_damaged_cifar_download_is_refused_with_its_cause(tmp_path):
    folder = write_cifar(tmp_path / "cifar", 100)
    whole = (archive := packed(folder)).read_bytes()
    flipped = whole[:9000] + bytes([whole[9000] ^ 1]) + whole[9001:]
    for content in (whole[: len(whole) // 2], flipped, b"<html>"):
        archive.write_bytes(content)
        with pytest.raises(InputError, match="not a whole tar archive"):
            open_data(archive)
    (folder / "fine_label_names.txt").write_text("ant\nbee")
    with pytest.raises(InputError, match="labels don't fit"):
        open_data(folder)
    (folder / "test.bin").write_bytes(bytes(3000))
    with pytest.raises(InputError, match="'test.bin' is cut short"):
        open_data(folder)
    (folder / "test.bin").unlink()
    with pytest.raises(InputError, match="lacks 'test.bin'"):
        open_data(folder)
    with pytest.raises(InputError, match="not CIFAR's. Unpack it"):
        open_data(packed(write(tmp_path / "photos", "cat/1.png")))


BIRDS = {
    "images/001.Red_Bird/a.jpg": ("001.Red_Bird", "test"),
    "images/001.Red_Bird/b.jpg": ("001.Red_Bird", "train"),
    "images/002.Blue_Bird/c.jpg": ("002.Blue_Bird", "train"),
}
CUB_LISTS = {
    "images.txt": "1 001.Red_Bird/a.jpg\n2 001.Red_Bird/b.jpg\n3 002.Blue_Bird/c.jpg\n",
    "image_class_labels.txt": "1 1\n2 1\n3 2\n",
    "train_test_split.txt": "3 1\r\n1 0\r\n2 1\r\n\r\n",
    "classes.txt": "1 001.Red_Bird\n2 002.Blue_Bird\n",
}


def write_cub(root, **changes):
    write(root, *BIRDS, "segmentations/001.Red_Bird/a.png")
    for name, text in (CUB_LISTS | {f"{k}.txt": v for k, v in changes.items()}).items():
        (root / name).write_bytes(text.encode())
    return root


def test_cub_has_its_own_split_from_its_top_folder_and_from_its_images(tmp_path):
    for path in (write_cub(tmp_path), tmp_path / "images"):
        found = open_data(path)
        assert listed(found) == BIRDS and decode(found.read(0)).shape == (9, 9, 3)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"train_test_split": "1 0\n2 1"}, "train_test_split.txt' has no line for '3'"),
        ({"train_test_split": "1 0\n2 1\n3 2"}, "1 for training or 0 for testing"),
        ({"classes": "1 a\n1 b"}, "the line '1 b'"),
        ({"images": "1 gone.jpg"}, "don't exist: 'images/gone.jpg'"),
    ],
)
def test_cubs_damaged_lists_are_refused(changes, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        open_data(write_cub(tmp_path, **changes))


def test_lists_choose_classes_of_a_larger_set_and_a_wildcard_joins_their_splits(tmp_path, caplog):
    write(tmp_path, *(f"train/n0{k}/a.JPEG" for k in range(3)), "val/1.JPEG", "val/2.JPEG")
    (tmp_path / "train_100.txt").write_text("train/n00/a.JPEG 2\ntrain/n02/a.JPEG 10\n")
    (tmp_path / "val_100.txt").write_text("val/2.JPEG 10\n")
    training = {"train/n00/a.JPEG": ("n00", "train"), "train/n02/a.JPEG": ("n02", "train")}
    both = open_data(tmp_path / "*_100.txt")
    assert listed(both) == training | {"val/2.JPEG": ("n02", "val")} and not caplog.text
    assert listed(open_data(tmp_path / "train_100.txt")) == training
    assert f"give '{tmp_path}/*_100.txt'" in caplog.text
    with pytest.raises(InputError, match="doesn't exist"):
        open_data(tmp_path / "*_50.txt")


def test_a_folder_without_class_folders_is_labelled_by_its_lists(tmp_path):
    write(tmp_path, "images/a b.png", "images/c.png", "images/d.png")
    (tmp_path / "train.txt").write_bytes(b"\xef\xbb\xbfimages/a b.png  pie, apple\r\nc.png 7\r\n")
    (tmp_path / "test.txt").write_text("d 7")
    (tmp_path / "notes.txt").write_text("c.png is blurred")
    assert listed(open_data(tmp_path)) == {
        "images/a b.png": ("pie, apple", "train"),
        "images/c.png": ("7", "train"),
        "images/d.png": ("7", "test"),
    }
    (tmp_path / "test.txt").write_text("d 7 1 2")
    with pytest.raises(InputError, match="unclear which one holds the labels"):
        open_data(tmp_path)


@pytest.mark.parametrize(
    ("training", "testing"),
    [
        ("training_set", "test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("Train Data", "test2017"),
        ("my_train", "official_test"),
        ("train", "test_set"),
        ("data/train", "data/test"),
    ],
)
def test_splits_under_other_names_are_never_classes(training, testing, tmp_path):
    expected = {
        f"{folder}/{name}/1.png": (name, split)
        for folder, split in ((training, "train"), (testing, "test"))
        for name in ("ant", "bee")
    }
    assert listed(open_data(write(tmp_path, *expected))) == expected


@pytest.mark.parametrize(
    ("pictures", "cause"),
    [
        ("training_set/1.png test_set/1.png", "'test_set', 'training_set' are splits"),
        ("pets/train/cat/1.png pets/val/cat/1.png", "one level down. Give '.*/pets'"),
    ],
)
def test_splits_that_cannot_be_read_are_refused(pictures, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        open_data(write(tmp_path, *pictures.split()))


def test_classes_that_sound_like_splits_stay_classes(tmp_path):
    found = open_data(write(tmp_path, "bullet_train/day1/1.png", "test_tube/day1/1.png"))
    assert found.classes == ["bullet_train", "test_tube"]
