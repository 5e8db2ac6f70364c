"""Converts a decision rule to ONNX, and checks the result before anything is written."""

import json
import logging
from typing import Any

import cv2
import jax
import numpy as np
from jax import Array

from cil_jax._errors import InputError, Stop
from cil_jax._inference.decision import Decision, softmax
from cil_jax._storage import fileio

_TOLERANCE = 1e-4
_ROUNDING = {
    "transformers": "the long side and the crop's corner are rounded down",
    "squash": "both sides are resized to short_side",
}


def _metadata(decision: Decision) -> dict[str, str]:
    transform = decision.transform
    resize = {
        "short_side": transform.short_side,
        "keeps_shape": transform.resize != "squash",
        "centre_crop": transform.view_size,
        "filter": f"{transform.interpolation}, antialiased",
        "rounding": _ROUNDING.get(transform.resize, "as torchvision's Resize and CenterCrop"),
        "colours": "RGB",
    }
    return {
        "classes": json.dumps(decision.classes),
        "resize": json.dumps(resize),
        "variant": decision.variant,
        "balance": str(decision.balance),
    }


def _probes(size: int) -> np.ndarray:
    """Noise from coarse to fine. Finest noise alone looks the same to most classifiers."""
    rng = np.random.default_rng(0)
    coarse = (rng.integers(0, 256, (side, side, 3), np.uint8) for side in (2, 3, 4, 8, 16, size))
    return np.stack([cv2.resize(pixels, (size, size)) for pixels in coarse])


def _convert(decision: Decision, to_onnx: Any) -> Any:
    def probabilities(images: Array) -> Array:
        # Without jit the loop over branches unrolls, which every ONNX runtime can run.
        with jax.disable_jit():
            return jax.nn.softmax(decision.apply(decision.weights, images, exportable=True))

    size = decision.transform.view_size
    images = jax.ShapeDtypeStruct(("batch", size, size, 3), np.uint8)
    names = {"input_names": ["images"], "output_names": ["probabilities"]}
    try:
        return to_onnx(probabilities, [images], **names)
    except Exception as error:  # The converter raises many kinds.
        raise Stop(
            f"jax2onnx can't convert this model with jax {jax.__version__} "
            f"({type(error).__name__}: {error}). Nothing was written. Install the versions that "
            'cil-jax names: in a clone, pip install ".[export]".'
        ) from error


def export(decision: Decision, path: fileio.PathLike) -> float:
    target = fileio.resolve(path)
    if target.suffix.lower() != ".onnx" or target.is_dir():
        raise InputError(f"Can't export to '{path}'. Give a file name that ends in .onnx.")
    for library in ("jax2onnx", "onnx_ir"):
        logging.getLogger(library).setLevel(logging.ERROR)
    try:
        import onnx
        import onnxruntime
        from jax2onnx import to_onnx
    except ImportError as error:
        raise InputError(
            f"Exporting needs {error.name!r}. Install the `export` extra: in a clone, "
            'pip install ".[export]".'
        ) from error
    size = sum(np.asarray(array).nbytes for array in jax.tree.leaves(decision.weights))
    if size >= onnx.checker.MAXIMUM_PROTOBUF:
        raise InputError(
            f"The model has {size / 1e9:.1f} GB of weights, and one ONNX file holds 2. Serve it "
            "with cil_jax.load instead."
        )
    fileio.make_folder(target.parent)
    probes = _probes(decision.transform.view_size)
    expected = softmax(decision.logits(probes))
    model = _convert(decision, to_onnx)
    onnx.helper.set_model_props(model, _metadata(decision))
    content = model.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    found = [session.run(None, {"images": part})[0] for part in (probes[:1], probes[1:])]
    difference = float(np.abs(np.concatenate(found) - expected).max())
    if not difference <= _TOLERANCE:
        raise Stop(
            f"The ONNX model's probabilities are off by {difference:.2g}, past {_TOLERANCE}. "
            "Nothing was written."
        )
    fileio.write_whole(target, content)
    return difference
