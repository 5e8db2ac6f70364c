"""Rewrites an ONNX model to be quicker or smaller. It needs the `export` extra."""

import copy
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx.helper import make_node
from onnxruntime import quantization

_SMALLEST = 1024  # Numbers in an array that is worth shrinking.
_CALIBRATION_BATCH = 8
# A transformer's products. A head's are of two axes, and stay as exact as they are.
_DENSE = b"abc,cd->abd"
_SCORES = b"bhqd,bhkd->bhqk"
_MIXING = b"bhqk,bhkd->bhqd"
_DENSE_LAYER = "dense_"


def with_plain_products(model: onnx.ModelProto) -> onnx.ModelProto:
    """Runtimes have quick and integer kernels for MatMul, and not for the converter's Einsum."""
    nodes = []
    for index, node in enumerate(model.graph.node):
        equation = node.attribute[0].s if node.op_type == "Einsum" else b""
        if equation == _SCORES:
            turned = f"turned_keys_{index}"
            nodes.append(make_node("Transpose", node.input[1:], [turned], perm=[0, 1, 3, 2]))
            node = make_node("MatMul", [node.input[0], turned], node.output)
        elif equation in (_DENSE, _MIXING):
            name = f"{_DENSE_LAYER}{index}" if equation == _DENSE else f"mixing_{index}"
            node = make_node("MatMul", node.input, node.output, name)
        nodes.append(copy.copy(node))
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return model


def _folded(model: onnx.ModelProto, scratch: str) -> onnx.ModelProto:
    """With all that depends on weights alone computed, so that each layer reads a plain array."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(Path(scratch, "folded.onnx"))
    onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    folded = onnx.load(options.optimized_model_filepath)
    del folded.opset_import[:]  # onnxruntime lists its own domains, at its own versions.
    folded.opset_import.extend(model.opset_import)
    return folded


def _halved(model: onnx.ModelProto) -> onnx.ModelProto:
    """Large float32 arrays become float16 ones, which a runtime widens again as it loads them."""
    graph = model.graph
    for tensor in graph.initializer:
        array = onnx.numpy_helper.to_array(tensor)
        if array.dtype != np.float32 or array.size < _SMALLEST:
            continue
        if np.abs(array).max() < np.finfo(np.float16).max:
            name = tensor.name
            tensor.CopyFrom(onnx.numpy_helper.from_array(array.astype(np.float16), f"{name}_half"))
            widen = make_node("Cast", [tensor.name], [name], to=onnx.TensorProto.FLOAT)
            graph.node.insert(0, widen)
    return model


def as_float16(model: onnx.ModelProto) -> onnx.ModelProto:
    with tempfile.TemporaryDirectory() as scratch:
        return _halved(_folded(model, scratch))


class _Photos(quantization.CalibrationDataReader):
    def __init__(self, views: np.ndarray) -> None:
        starts = range(0, len(views), _CALIBRATION_BATCH)
        self._batches = ({"images": views[i : i + _CALIBRATION_BATCH]} for i in starts)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._batches, None)


def as_int8(model: onnx.ModelProto, photos: Callable[[], np.ndarray]) -> onnx.ModelProto:
    """The backbone computes in integers. Convolutions take their ranges from some `photos`."""
    with tempfile.TemporaryDirectory() as scratch:
        model = _folded(model, scratch)
        target = Path(scratch, "int8.onnx")
        # With weights of 7 bits, no sum of two products overflows on a CPU that lacks VNNI.
        shared = {"per_channel": True, "reduce_range": True}
        if any(node.op_type == "Conv" for node in model.graph.node):
            quantization.quantize_static(
                model,
                target,
                _Photos(photos()),
                op_types_to_quantize=["Conv", "Relu", "Add", "MaxPool"],
                activation_type=quantization.QuantType.QUInt8,
                **shared,
            )
        else:
            layers = [node.name for node in model.graph.node if node.name.startswith(_DENSE_LAYER)]
            # The first reads the pixels: it is small, and its rounding would reach every other.
            quantization.quantize_dynamic(model, target, nodes_to_quantize=layers[1:], **shared)
        return _halved(onnx.load(target))
