"""Converts a decision rule to ONNX, and checks the result before anything is written."""

import contextlib
import importlib.util
import json
import logging
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import cv2
import jax
import numpy as np
from jax import Array

from cil_jax._data.sources.catalog import DEV, TEST
from cil_jax._errors import InputError, Stop, require_one_of
from cil_jax._inference.evaluating import TestSet
from cil_jax._inference.familiarity import Scale
from cil_jax._inference.predictor import BATCH, Predictor, softmax
from cil_jax._storage import fileio

# The newest that onnxruntime 1.20 loads.
_OPSET = 21
_IR_VERSION = 10
_MOST_PHOTOS = 256  # Of those that a run keeps, for the check.
_CALIBRATION_PHOTOS = 64
_MOST_LOST_POINTS = 1
_MOST_LOST_PHOTOS = 2  # Among few photos, one that changes sides is already several points.
Labelled = Iterable[tuple[np.ndarray, np.ndarray]]  # Batches of test views, and their classes.


class _Tolerance(NamedTuple):
    largest: float  # Difference in any probability.
    mean: float  # Over the pictures, of each one's largest.
    familiarity: float  # The mean difference.


_TOLERANCES = {
    "float32": _Tolerance(1e-4, 1e-4, 1e-2),
    "float16": _Tolerance(0.02, 0.01, 0.05),
    "int8": _Tolerance(1, 0.1, 0.5),
}


class Exported(NamedTuple):
    difference: float  # The largest in a probability.
    photos: int  # Labelled ones, that the file was tested on.
    loss: float  # Points of accuracy on those.
    megabytes: float


_ROUNDING = {
    "transformers": "the long side and the crop's corner are rounded down",
    "squash": "both sides are resized to short_side",
}


def _metadata(predictor: Predictor, precision: str) -> dict[str, str]:
    transform = predictor.transform
    resize = {
        "short_side": transform.short_side,
        "keeps_shape": transform.resize != "squash",
        "centre_crop": transform.view_size,
        "filter": f"{transform.interpolation}, antialiased",
        "rounding": _ROUNDING.get(transform.resize, "as torchvision's Resize and CenterCrop"),
        "colours": "RGB",
    }
    if transform.max_aspect:  # A longer picture is squeezed in whole, and not cropped.
        resize["max_aspect"] = transform.max_aspect
    return {
        "id": predictor.run.identity(),
        "classes": json.dumps(predictor.classes),
        "resize": json.dumps(resize),
        "variant": predictor.variant,
        "balance": str(predictor.balance),
        "threshold": str(predictor.threshold),
        "precision": precision,
    }


def _probes(size: int) -> np.ndarray:
    """Noise from coarse to fine. Finest noise alone looks the same to most classifiers."""
    rng = np.random.default_rng(0)
    coarse = (rng.integers(0, 256, (side, side, 3), np.uint8) for side in (2, 3, 4, 8, 16, size))
    return np.stack([cv2.resize(pixels, (size, size)) for pixels in coarse])


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The converter and the quantiser warn of their own workings, one through the root logger."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)


def _convert(predictor: Predictor, scale: Scale) -> Any:
    from jax2onnx import to_onnx

    def serve(images: Array) -> tuple[Array, Array]:
        # Without jit the loop over branches unrolls, which every ONNX runtime can run.
        with jax.disable_jit():
            logits, rating, lead = predictor.apply(predictor.weights, images, exportable=True)
            return jax.nn.softmax(logits), scale.familiarity(rating, images, lead)

    size = predictor.transform.view_size
    images = jax.ShapeDtypeStruct(("batch", size, size, 3), np.uint8)
    outputs = ["probabilities", "familiarity"]
    try:
        return to_onnx(serve, [images], opset=_OPSET, input_names=["images"], output_names=outputs)
    except Exception as error:  # The converter raises many kinds.
        raise Stop(
            f"jax2onnx can't convert this model with jax {jax.__version__} "
            f"({type(error).__name__}: {error}). Nothing was written. Install the versions that "
            'cil-jax names: in a clone, pip install ".[export]".'
        ) from error


def _shrunk(model: Any, precision: str, predictor: Predictor, test: TestSet | None) -> Any:
    from cil_jax._inference.onnx import rewriting

    def photos() -> np.ndarray:
        views, _ = predictor.kept(DEV)
        if not len(views) and test:
            spread = test.rows[:: -(-len(test.rows) // _CALIBRATION_PHOTOS)]
            views = np.concatenate([part for part, _ in test.batches(predictor.transform, spread)])
        if not len(views):
            raise InputError(
                "A convolutional network in int8 takes its ranges from photos, and the run keeps "
                "none. Give some with --test, or use --precision=float16."
            )
        return views[:_CALIBRATION_PHOTOS]

    model = rewriting.with_flat_biases(rewriting.with_plain_products(model))
    if precision == "int8":
        return rewriting.as_int8(model, photos)
    return rewriting.as_float16(model) if precision == "float16" else model


def _labelled(predictor: Predictor, precision: str, test: TestSet | None) -> Labelled:
    if test:
        return ((views, test.labels[rows]) for views, rows in test.batches(predictor.transform))
    if precision == "float32":  # Agreement to 1e-4 leaves no accuracy to lose.
        return []
    views, labels = predictor.kept(TEST)
    return [(views[:_MOST_PHOTOS], labels[:_MOST_PHOTOS])] if len(views) else []


class _Compared(NamedTuple):
    """Each array has a row for each picture."""

    differences: np.ndarray
    familiarity_differences: np.ndarray
    losses: np.ndarray  # 1 where only the run is right, and -1 where only the file is.


def _compared(
    predictor: Predictor, scale: Scale, content: bytes, batches: Labelled
) -> Iterator[_Compared]:
    import onnxruntime

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    for views, labels in batches:
        logits, rating, lead = predictor.scored(views)
        expected = scale.familiarity(rating, views, lead)
        parts = np.split(views, range(1, len(views), BATCH))  # Of one picture, and of many.
        answers = [session.run(None, {"images": part}) for part in parts]
        probabilities, familiarity = map(np.concatenate, zip(*answers))
        yield _Compared(
            np.abs(probabilities - softmax(logits)).max(1),
            np.abs(familiarity - expected) / (1 + np.abs(familiarity)),
            (logits.argmax(1) == labels).astype(int) - (probabilities.argmax(1) == labels),
        )


def _checked(
    predictor: Predictor, scale: Scale, content: bytes, precision: str, test: TestSet | None
) -> Exported:
    parts = list(_compared(predictor, scale, content, _labelled(predictor, precision, test)))
    photos = sum(len(part.losses) for part in parts)
    if not photos:
        probes = _probes(predictor.transform.view_size)
        parts = list(_compared(predictor, scale, content, [(probes, np.full(len(probes), -1))]))
    found = _Compared(*map(np.concatenate, zip(*parts)))
    measured = _Tolerance(
        float(found.differences.max()),
        float(found.differences.mean()),
        float(found.familiarity_differences.mean()),
    )
    subjects = "probabilities are", "probabilities are on average", "familiarity is on average"
    for subject, difference, limit in zip(subjects, measured, _TOLERANCES[precision]):
        if not difference <= limit:
            raise Stop(
                f"The ONNX model's {subject} off by {difference:.2g}, past the {limit} of "
                f"{precision}. Nothing was written."
            )
    lost = int(found.losses.sum())
    loss = 100 * lost / max(photos, 1)
    if loss >= _MOST_LOST_POINTS and lost > _MOST_LOST_PHOTOS:
        raise Stop(
            f"In {precision} the model loses {loss:.2f} points on {photos:,} photos. Nothing was "
            "written. Use a higher --precision."
        )
    return Exported(measured.largest, photos, loss, len(content) / 1e6)


def export(
    predictor: Predictor,
    scale: Scale,
    path: fileio.PathLike,
    precision: str,
    test_data: fileio.PathLike | None,
) -> Exported:
    require_one_of("precision", precision, tuple(_TOLERANCES))
    target = fileio.resolve(path)
    if target.suffix.lower() != ".onnx" or target.is_dir():
        raise InputError(f"Can't export to '{path}'. Give a file name that ends in .onnx.")
    for library in ("jax2onnx", "onnx", "onnxruntime"):
        if not importlib.util.find_spec(library):
            raise InputError(
                f"Exporting needs {library!r}. Install the `export` extra: in a clone, "
                'pip install ".[export]".'
            )
    import onnx

    size = sum(np.asarray(array).nbytes for array in jax.tree.leaves(predictor.weights))
    if size >= onnx.checker.MAXIMUM_PROTOBUF:
        raise InputError(
            f"The model has {size / 1e9:.1f} GB of weights, and one ONNX file holds 2. Serve it "
            "with cil_jax.load instead."
        )
    test = None if test_data is None else TestSet.unseen_by(predictor, test_data)
    fileio.make_folder(target.parent)
    with _quietly():
        model = _shrunk(_convert(predictor, scale), precision, predictor, test)
    model.ir_version = _IR_VERSION
    onnx.helper.set_model_props(model, _metadata(predictor, precision))
    content = model.SerializeToString()
    exported = _checked(predictor, scale, content, precision, test)
    fileio.write_whole(target, content)
    return exported
