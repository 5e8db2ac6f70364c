"""Packed sets: ArrayRecord files of images beside a JSON index (see `docs/formats.md`)."""

import functools
import hashlib
import json
import logging
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import simplejpeg
from array_record.python.array_record_module import ArrayRecordWriter
from etils import epath
from PIL import Image

from cil_jax._data.catalog import Catalog
from cil_jax._data.decoding import BrokenImage, as_raw, decode
from cil_jax._data.reading import PatientReader
from cil_jax._data.records import RecordFiles, is_whole
from cil_jax._errors import InputError
from cil_jax._storage import fileio

FORMAT = 1
INDEX = "packed.json"
PLAN = "packing.json"
_QUALITY = 90
_MOST_SHARDS = 256
_SMALLEST_SHARD = 64
_log = logging.getLogger(__name__)


class _Receipt(NamedTuple):
    """What went into one file."""

    rows: list[int]
    sizes: list[int]
    broken: list[list[str]]  # Names and reasons.


def _stored_form(content: bytes, short_side: int, raw: bool) -> bytes:
    pixels = decode(content, (2 * short_side,) * 2 if short_side or not raw else None)
    scale = short_side / min(pixels.shape[:2]) if short_side else 1
    if scale >= 1:
        return as_raw(pixels) if raw else content
    size = round(pixels.shape[1] * scale), round(pixels.shape[0] * scale)
    pixels = np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR))
    if raw:
        return as_raw(pixels)
    return simplejpeg.encode_jpeg(pixels, _QUALITY, colorsubsampling="420")


def _pack_shard(
    catalog: Catalog, stored_form: Callable[[bytes], bytes], rows: np.ndarray, path: epath.Path
) -> _Receipt:
    """Writes one file and then its receipt, which is what marks it as finished."""
    receipt = path.with_suffix(".json")
    if receipt.exists() and path.exists():
        with suppress(ValueError, TypeError):  # Without a whole receipt, the file is made again.
            written = _Receipt(**json.loads(receipt.read_bytes()))
            if is_whole(str(path), len(written.rows)):
                return written
        receipt.unlink()
    done = _Receipt([], [], [])
    with tempfile.TemporaryDirectory() as scratch:
        local = os.path.join(scratch, path.name) if fileio.is_remote(path) else str(path)
        writer = ArrayRecordWriter(local, "group_size:1,uncompressed")
        for row in rows.tolist():
            try:
                content = stored_form(PatientReader(catalog.read)(row))
            except BrokenImage as error:
                done.broken.append([catalog.names[row], str(error)])
                continue
            writer.write(content)
            done.rows.append(row)
            done.sizes.append(len(content))
        writer.close()
        if fileio.is_remote(path):
            epath.Path(local).copy(path, overwrite=True)
    fileio.write_whole(receipt, json.dumps(done._asdict()))
    _log.info("Packed %s", path.name)
    return done


def pack(catalog: Catalog, out: epath.Path, short_side: int, raw: bool = False) -> dict[str, Any]:
    """Packs a data set, or finishes packing it. A `short_side` of 0 keeps the original size."""
    source = hashlib.sha256(json.dumps(catalog.fingerprint()).encode()).hexdigest()
    plan = {"format": FORMAT, "short_side": short_side, "source": source}
    plan |= {"raw": True} if raw else {}
    fileio.make_folder(out)
    if (out / PLAN).exists():
        if fileio.read_versioned(out / PLAN, FORMAT) != plan:
            raise InputError(f"'{out}' was packed from other data or options. Give a new folder.")
    elif any(not path.name.startswith(".") for path in out.iterdir()):
        raise InputError(f"'{out}' already holds other files. Give a new or empty folder.")
    fileio.write_json(out / PLAN, plan)
    # In class order, so that a task opens only the files of its own classes.
    order = np.lexsort((catalog.labels, catalog.splits))
    shards = np.array_split(order, min(_MOST_SHARDS, -(-len(order) // _SMALLEST_SHARD)))
    files = [f"images-{shard:05d}.array_record" for shard in range(len(shards))]
    stored_form = functools.partial(_stored_form, short_side=short_side, raw=raw)
    pack_shard = functools.partial(_pack_shard, catalog, stored_form)
    pool = ThreadPoolExecutor(os.cpu_count())
    try:
        receipts = list(pool.map(pack_shard, shards, [out / file for file in files]))
    finally:
        pool.shutdown(cancel_futures=True)
    rows = [row for receipt in receipts for row in receipt.rows]
    index = plan | {
        "files": {file: len(receipt.rows) for file, receipt in zip(files, receipts)},
        "classes": list(catalog.classes),
        "names": [catalog.names[row] for row in rows],
        "labels": catalog.labels[rows].tolist(),
        "splits": catalog.splits[rows].tolist(),
        "sizes": [size for receipt in receipts for size in receipt.sizes],
        "broken": {name: reason for receipt in receipts for name, reason in receipt.broken},
    }
    fileio.write_whole(out / INDEX, json.dumps(index))
    return index


def open_packed(root: epath.Path) -> Catalog:
    if not (root / INDEX).exists():
        raise InputError(f"'{root}' is only partly packed. Run the same `cil-jax pack` again.")
    index = fileio.read_versioned(root / INDEX, FORMAT)
    paths = [str(root / file) for file in index["files"]]
    counts = list(index["files"].values())
    with ThreadPoolExecutor(32) as pool:  # In a bucket, each check is a round trip.
        whole = list(pool.map(is_whole, paths, counts))
    if not all(whole):
        raise InputError(
            f"'{paths[whole.index(False)]}' is missing or damaged. Run the same `cil-jax pack` "
            "again."
        )
    return Catalog(
        str(root),
        index["classes"],
        index["names"],
        np.array(index["labels"], np.int32),
        np.array(index["splits"], np.int8),
        np.array(index["sizes"], np.int64),
        RecordFiles(paths, counts, fetches=True),
        known_whole=True,
    )
