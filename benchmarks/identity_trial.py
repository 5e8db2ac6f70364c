"""How often the test of identity misses a copy, or takes another shot for one. Prints JSON."""

import argparse
import io
import json
import time

import numpy as np
from PIL import Image

from cil_jax._data.identity import matching
from cil_jax._data.images.decoding import Encoded, decode
from cil_jax._data.sources.catalog import TRAIN
from cil_jax._data.sources.opening import open_data

# Each copy's scale, filter and JPEG quality.
COPIES = {
    "quality 90": (1, Image.Resampling.BICUBIC, 90),
    "quality 40": (1, Image.Resampling.BICUBIC, 40),
    "half the size, quality 70": (0.5, Image.Resampling.BICUBIC, 70),
    "a quarter, quality 60": (0.25, Image.Resampling.BILINEAR, 60),
    "0.6, nearest pixel, quality 75": (0.6, Image.Resampling.NEAREST, 75),
    "1.5 times, quality 75": (1.5, Image.Resampling.LANCZOS, 75),
}


def copy_of(content: bytes, scale: float, resampling: Image.Resampling, quality: int) -> bytes:
    image = Image.fromarray(decode(content))
    resized = image.resize((round(image.width * scale), round(image.height * scale)), resampling)
    resized.save(saved := io.BytesIO(), "JPEG", quality=quality)
    return saved.getvalue()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder with train/ and test/")
    parser.add_argument("--copied", type=int, default=300, help="training images to make copies of")
    flags = parser.parse_args()
    catalog = open_data(flags.data)
    train = np.flatnonzero(catalog.splits == TRAIN).tolist()
    test = np.flatnonzero(catalog.splits != TRAIN).tolist()
    began = time.process_time()
    held, others = (matching.of_files(catalog.read, rows) for rows in (train, test))
    seconds = time.process_time() - began
    matched = [
        [catalog.names[row], catalog.names[train[found[0]]]]
        for row, found in zip(test, matching.matches(others, held))
        if found
    ]
    chosen = np.linspace(0, len(train) - 1, flags.copied).astype(int).tolist()
    missed = {}
    for name, how in COPIES.items():
        files = (copy_of(catalog.read(train[row]), *how) for row in chosen)
        sought = matching.stacked([matching.of_image(Encoded(file)) for file in files])
        found = matching.matches(sought, held)
        missed[name] = sum(row not in rows for row, rows in zip(chosen, found))
    figures = {
        "training_images": len(train),
        "test_images": len(test),
        "cpu_milliseconds_an_image": 1e3 * seconds / len(catalog.names),
        "test_images_matched": matched,
        f"missed_of_{len(chosen)}": missed,
    }
    print(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
