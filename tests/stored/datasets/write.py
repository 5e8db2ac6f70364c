"""Writes `sets.tar.xz` with the `datasets` library, which the tests don't need otherwise.

    pip install datasets pillow && python write.py

`loaded.json` in it has what the library itself loads from each set: the split, class and grey
level of every image.
"""

import contextlib
import io
import json
import os
import tarfile
import tempfile
from pathlib import Path

import datasets
from PIL import Image

NAMES = ["pear", "apple", "crème brûlée"]  # Not in sorted order.
LEVELS = {"train": range(10, 70, 10), "validation": range(70, 100, 10), "test": range(100, 130, 10)}


def png(level):
    Image.new("RGB", (4, 4), (level,) * 3).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def split_of(levels, image="image", label="label", **others):
    features = {image: datasets.Image(), label: datasets.ClassLabel(names=NAMES)}
    features |= {name: datasets.ClassLabel(names=[value]) for name, value in others.items()}
    columns = {
        image: [{"bytes": png(level), "path": None} for level in levels],
        label: [n % 3 for n in range(len(levels))],
        **{name: [0] * len(levels) for name in others},
    }
    return datasets.Dataset.from_dict(columns, datasets.Features(features))


def write_sets():
    datasets.DatasetDict({s: split_of(v) for s, v in LEVELS.items()}).save_to_disk("saved")
    for split, levels in LEVELS.items():
        for shard in range(2):
            part = split_of(levels).shard(2, shard)
            part.to_parquet(f"hub/data/{split}-0000{shard}-of-00002.parquet", batch_size=2)
        fine = split_of(levels, "img", "fine_label", coarse_label="food")
        fine.to_parquet(f"cifar/cifar100/{split}-00000-of-00001.parquet")
        rows = [{"file_name": f"{v}.png", "label": NAMES[n % 3]} for n, v in enumerate(levels)]
        for row, level in zip(rows, levels):
            folders = [f"{kind}/{split}" for kind in ("csv", "jsonl", "parquet", "nested/data")]
            for folder in (*folders, f"folders/data/{split}/{row['label']}"):
                os.makedirs(folder, exist_ok=True)
                Path(folder, row["file_name"]).write_bytes(png(level))
        table = datasets.Dataset.from_list(rows)
        table.to_csv(f"csv/{split}/metadata.csv")
        table.to_json(f"jsonl/{split}/metadata.jsonl")
        table.to_json(f"nested/data/{split}/metadata.jsonl")
        table.to_parquet(f"parquet/{split}/metadata.parquet")
    unlabelled = split_of(LEVELS["test"]).map(lambda row: {"label": -1})
    unlabelled.to_parquet("secret/test.parquet")
    split_of(LEVELS["train"]).to_parquet("secret/train.parquet")
    paths = {"image": [f"../csv/train/{v}.png" for v in LEVELS["train"]], "label": NAMES * 2}
    by_path = datasets.Dataset.from_dict(paths).cast_column("image", datasets.Image())
    os.mkdir("paths")
    with contextlib.chdir("paths"):
        by_path.to_parquet("train.parquet")


def loaded(name):
    os.chdir(name)
    sets = datasets.load_from_disk(".") if name == "saved" else datasets.load_dataset(os.getcwd())
    image, label = ("img", "fine_label") if name == "cifar" else ("image", "label")
    rows = [
        [
            split,
            getattr(one.features[label], "int2str", str)(row[label]),
            row[image].getpixel((0, 0))[0],
        ]
        for split, one in sets.items()
        for row in one
        if row[label] != -1
    ]
    os.chdir("..")
    return sorted(rows)


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    archive = Path(__file__).resolve().with_name("sets.tar.xz")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        write_sets()
        found = {name: loaded(name) for name in sorted(os.listdir())}
        Path("loaded.json").write_text(json.dumps({"version": datasets.__version__, "sets": found}))
        with tarfile.open(archive, "w:xz") as packed:
            packed.add(".", filter=anonymous)
