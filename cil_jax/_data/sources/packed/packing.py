"""`pack`: writes a data set as ArrayRecord files beside a JSON index (see `docs/formats.md`)."""

import dataclasses
import hashlib
import io
import json
import logging
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np
import simplejpeg
from array_record.python.array_record_module import ArrayRecordWriter
from etils import epath
from PIL import Image

from cil_jax._data.identity import file_checksums
from cil_jax._data.images.decoding import BrokenImage, as_raw, decode
from cil_jax._data.sources import listing
from cil_jax._data.sources.catalog import Catalog
from cil_jax._data.sources.packed.packed_index import (
    FORMAT,
    INDEX,
    PLAN,
    Json,
    read_checked,
)
from cil_jax._data.sources.packed.records import RecordFiles, is_whole
from cil_jax._data.sources.retrying import RetryingReader
from cil_jax._devices.threads import CORES, thread_map
from cil_jax._errors import InputError, Stop
from cil_jax._storage import fileio

_QUALITY = 90
_LONGEST_JPEG = 65_500  # Pixels on a side.
_MOST_SHARDS = 256
_SMALLEST_SHARD = 64
_log = logging.getLogger(__name__)


class _Receipt(NamedTuple):
    """What went into one file."""

    rows: list[int]
    sizes: list[int]
    checksums: list[int]
    broken: list[list[str]]  # Names and reasons.
    originals: list[int]  # The checksums of the files that it was made from, broken ones too.
    plan: Json
    format: int = FORMAT


def _stored_form(content: bytes, short_side: int, raw: bool) -> bytes:
    pixels = decode(content, (2 * short_side,) * 2 if short_side or not raw else None)
    scale = short_side / min(pixels.shape[:2]) if short_side else 1
    if scale >= 1:
        return as_raw(pixels) if raw else content
    size = round(pixels.shape[1] * scale), round(pixels.shape[0] * scale)
    shrunk = Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR)
    if raw:
        return as_raw(np.asarray(shrunk))
    if max(size) > _LONGEST_JPEG:
        shrunk.save(encoded := io.BytesIO(), "PNG", compress_level=1)
        return encoded.getvalue()
    return simplejpeg.encode_jpeg(np.asarray(shrunk), _QUALITY, colorsubsampling="420")


@contextmanager
def _writing(path: epath.Path) -> Iterator[ArrayRecordWriter]:
    """What was at `path` stays until the new file is whole."""
    with fileio.replacing(path, sole_writer=True) as partial:
        try:
            writer = ArrayRecordWriter(str(partial), "group_size:1,uncompressed")
            yield writer
            writer.close()
        except RuntimeError as error:  # How ArrayRecord reports a full disk.
            raise Stop(
                f"Can't write in '{partial.parent}' ({error}). Free some space, and run the same "
                "command again to resume."
            ) from error


@dataclasses.dataclass(frozen=True)
class _Packer:
    catalog: Catalog
    plan: Json
    short_side: int
    raw: bool

    def _finished(self, rows: list[int], path: epath.Path) -> _Receipt | None:
        """The file's receipt, unless it, the file or the pictures have changed since."""
        with suppress(InputError, OSError, TypeError):
            receipt = _Receipt(**read_checked(path.with_suffix(".json")))
            count = len(receipt.rows)
            if receipt.plan == self.plan and path.exists() and is_whole(str(path), count):
                stored = RecordFiles([str(path)], [count], fetches=True)
                checksums = [zlib.crc32(stored(row)) for row in range(count)]
                originals = [file_checksums.checksum(self.catalog, row) for row in rows]
                if (checksums, originals) == (receipt.checksums, receipt.originals):
                    return receipt
        return None

    def pack_shard(self, rows: list[int], path: epath.Path) -> _Receipt:
        """Writes one file and then its receipt, which is what marks it as finished."""
        if finished := self._finished(rows, path):
            return finished
        done = _Receipt([], [], [], [], [], self.plan)
        with _writing(path) as writer:
            for row in rows:
                original = b""
                try:
                    original = RetryingReader(self.catalog.read)(row)
                    content = _stored_form(original, self.short_side, self.raw)
                except BrokenImage as error:
                    done.broken.append([self.catalog.names[row], str(error)])
                else:
                    writer.write(content)
                    done.rows.append(row)
                    done.sizes.append(len(content))
                    done.checksums.append(zlib.crc32(content))
                done.originals.append(zlib.crc32(original))
        fileio.write_checksummed(path.with_suffix(".json"), done._asdict())
        _log.info("Packed %s", path.name)
        return done


def _require_own(out: epath.Path, plan: Json) -> None:
    """Refuses a folder with anything else in it. A damaged plan or index is written again."""
    names = {entry.name for entry in listing.entries(str(out))} if out.exists() else set()
    if names and not names & {PLAN, INDEX}:
        raise InputError(f"'{out}' already holds other files. Give a new or empty folder.")
    is_other = False
    for name in filter(names.__contains__, (PLAN, INDEX)):
        with suppress(fileio.DamagedFile):
            stored = read_checked(out / name)
            if all(stored.get(key) == plan.get(key) for key in (*plan, "raw")):
                return
            is_other = True
    if is_other:
        raise InputError(f"'{out}' was packed from other data or options. Give a new folder.")


def pack(catalog: Catalog, out: epath.Path, short_side: int, raw: bool = False) -> Json:
    """Packs a data set, or finishes or repairs that. A `short_side` of 0 keeps the size."""
    source = hashlib.sha256(json.dumps(catalog.fingerprint()).encode()).hexdigest()
    plan = {"format": FORMAT, "short_side": short_side, "source": source}
    plan |= {"raw": True} if raw else {}
    fileio.make_folder(out)
    _require_own(out, plan)
    fileio.write_checksummed(out / PLAN, plan)
    # In class order, so that a task opens only the files of its own classes.
    order = np.lexsort((catalog.labels, catalog.splits))
    count = min(_MOST_SHARDS, -(-len(order) // _SMALLEST_SHARD))
    shards = [shard.tolist() for shard in np.array_split(order, count)]
    files = [f"images-{shard:05d}.array_record" for shard in range(count)]
    packer = _Packer(catalog, plan, short_side, raw)
    receipts = thread_map(
        lambda i: packer.pack_shard(shards[i], out / files[i]), range(count), CORES
    )
    rows = [row for receipt in receipts for row in receipt.rows]
    if not rows:
        raise InputError(f"No image in '{catalog.path}' can be read. `cil-jax check` says why.")
    index = plan | {
        "files": {file: len(receipt.rows) for file, receipt in zip(files, receipts)},
        "classes": list(catalog.classes),
        "names": [catalog.names[row] for row in rows],
        "labels": catalog.labels[rows].tolist(),
        "splits": catalog.splits[rows].tolist(),
        "sizes": [size for receipt in receipts for size in receipt.sizes],
        "checksums": [checksum for receipt in receipts for checksum in receipt.checksums],
        "broken": {name: reason for receipt in receipts for name, reason in receipt.broken},
    }
    fileio.write_checksummed(out / INDEX, index)
    return index
