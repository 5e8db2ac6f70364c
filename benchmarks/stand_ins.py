"""Builds data sets of a chosen shape from a few real JPEGs, for timings and trial runs."""

import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def jpegs_in(folder: str | None) -> list[Path]:
    """The JPEGs under `folder`, or under the sample in CIL_JAX_SHARED."""
    root = Path(folder or f"{os.environ.get('CIL_JAX_SHARED', '')}/data/imagenet-sample")
    found = sorted(path for path in root.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    if not found:
        raise SystemExit(f"'{root}' holds no JPEG. Give a folder of real photos with --images.")
    return [path.resolve() for path in found]


def as_folders(jpegs: list[Path], root: Path, classes: int, train: int, val: int) -> Path:
    """Links the JPEGs, in turn, into train/<class>/ and val/<class>/. Labels mean nothing."""
    for label in range(classes):
        for index in range(train + val):
            folder = root / ("train" if index < train else "val") / f"n{label:08d}"
            folder.mkdir(parents=True, exist_ok=True)
            source = jpegs[(label * (train + val) + index) % len(jpegs)]
            (folder / f"{index}.JPEG").symlink_to(source)
    return root


def as_tfds(folders: Path, data_dir: Path, name: str) -> Path:
    """Prepares split folders with TFDS itself, offline, as ArrayRecord under a given name."""
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core import visibility

    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    visibility.set_availables([visibility.DatasetType.TFDS_PUBLIC])
    classes = sorted(path.name for path in (folders / "train").iterdir())

    def examples(_: Any, split: Path) -> Iterator[tuple[str, dict[str, Any]]]:
        for path in sorted(split.glob("*/*")):
            example = {"image": io.BytesIO(path.read_bytes()), "label": path.parent.name}
            yield str(path.relative_to(split)), example

    def info(builder: Any) -> Any:
        features = {
            "image": tfds.features.Image(),
            "label": tfds.features.ClassLabel(names=classes),
        }
        return tfds.core.DatasetInfo(builder=builder, features=tfds.features.FeaturesDict(features))

    class StandIn(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")
        _info, _generate_examples = info, examples

        def _split_generators(self, _: Any) -> dict[str, Any]:
            renamed = {"val": "validation"}
            return {renamed.get(p.name, p.name): examples(self, p) for p in folders.iterdir()}

    StandIn.name = name
    StandIn(data_dir=data_dir, file_format="array_record").download_and_prepare()
    return data_dir
