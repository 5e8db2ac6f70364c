"""Rewrites an ONNX model to be quicker or smaller. It needs the `export` extra."""

import copy
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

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
# With weights of 7 bits, no sum of two products overflows on a CPU that lacks VNNI.
_LARGEST_WEIGHT = 64
_TINY = np.float32(1e-12)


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


def _constant(graph: onnx.GraphProto, name: str, array: np.ndarray | np.generic) -> str:
    graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return name


def _without_unused_arrays(model: onnx.ModelProto) -> onnx.ModelProto:
    graph = model.graph
    used = {name for node in graph.node for name in node.input}
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in used:
            del graph.initializer[index]
    return model


def with_flat_biases(model: onnx.ModelProto) -> onnx.ModelProto:
    """Folded, and with a dense layer's bias as a vector, since OpenCV takes none of three axes."""
    with tempfile.TemporaryDirectory() as scratch:
        model = _folded(model, scratch)
    graph = model.graph
    arrays = {tensor.name: tensor for tensor in graph.initializer}
    products = {node.output[0] for node in graph.node if node.name.startswith(_DENSE_LAYER)}
    for node in graph.node:
        if node.op_type == "Add" and node.input[0] in products and node.input[1] in arrays:
            bias = onnx.numpy_helper.to_array(arrays[node.input[1]])
            if bias.size == bias.shape[-1]:
                node.input[1] = _constant(graph, f"{node.output[0]}_bias", bias.ravel())
    return _without_unused_arrays(model)


def as_float16(model: onnx.ModelProto) -> onnx.ModelProto:
    """Large float32 arrays become float16 ones, which a runtime widens again as it loads them."""
    graph = model.graph
    # A runtime fuses integer products only if their scales are plain arrays.
    scales = {node.input[1] for node in graph.node if node.op_type == "DequantizeLinear"}
    for tensor in graph.initializer:
        array = onnx.numpy_helper.to_array(tensor)
        if array.dtype != np.float32 or array.size < _SMALLEST or tensor.name in scales:
            continue
        if np.abs(array).max() < np.finfo(np.float16).max:
            name = tensor.name
            tensor.CopyFrom(onnx.numpy_helper.from_array(array.astype(np.float16), f"{name}_half"))
            widen = make_node("Cast", [tensor.name], [name], to=onnx.TensorProto.FLOAT)
            graph.node.insert(0, widen)
    return model


class _Photos(quantization.CalibrationDataReader):
    def __init__(self, views: np.ndarray) -> None:
        starts = range(0, len(views), _CALIBRATION_BATCH)
        self._batches = ({"images": views[i : i + _CALIBRATION_BATCH]} for i in starts)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._batches, None)


def _in_integers(
    graph: onnx.GraphProto, layer: onnx.NodeProto, weights: np.ndarray
) -> list[onnx.NodeProto]:
    """The nodes that compute a dense layer with a scale for each token and each output.

    onnxruntime's own dynamic quantisation has one scale for the whole batch, so that a picture's
    answer would depend on the others.
    """
    nodes: list[onnx.NodeProto] = []

    def constant(name: str, array: np.ndarray | np.generic) -> str:
        return _constant(graph, f"{layer.name}_{name}", array)

    def apply(operation: str, *inputs: str, **attributes: Any) -> str:
        output = f"{layer.name}_{len(nodes)}"
        nodes.append(make_node(operation, inputs, [output], **attributes))
        return output

    scales = np.maximum(np.abs(weights).max(0), _TINY) / _LARGEST_WEIGHT
    rounded = constant("weights", np.rint(weights / scales).astype(np.int8))
    zeros = constant("zeros", np.zeros(len(scales), np.int8))
    grid = constant("step", np.float32(1 / 127)), constant("middle", np.uint8(128))
    tokens = layer.input[0]
    peaks = apply("ReduceMax", apply("Abs", tokens), constant("axes", np.array([-1], np.int64)))
    peaks = apply("Max", peaks, constant("least", _TINY))
    integers = apply("QuantizeLinear", apply("Div", tokens, peaks), *grid)
    # A runtime fuses these three into one product of integers.
    product = apply(
        "MatMul",
        apply("DequantizeLinear", integers, *grid),
        apply("DequantizeLinear", rounded, constant("scales", scales), zeros, axis=1),
    )
    return [*nodes, make_node("Mul", [product, peaks], layer.output)]


def _with_integer_layers(model: onnx.ModelProto) -> onnx.ModelProto:
    graph = model.graph
    arrays = {tensor.name: tensor for tensor in graph.initializer}
    # The layer that reads the pixels is small, and its rounding would reach every other.
    layers = [node.name for node in graph.node if node.name.startswith(_DENSE_LAYER)][1:]
    nodes = []
    for node in graph.node:
        if node.name in layers and node.op_type == "MatMul" and node.input[1] in arrays:
            nodes += _in_integers(graph, node, onnx.numpy_helper.to_array(arrays[node.input[1]]))
        else:
            nodes.append(copy.copy(node))
    del graph.node[:]
    graph.node.extend(nodes)
    return _without_unused_arrays(model)


def as_int8(model: onnx.ModelProto, photos: Callable[[], np.ndarray]) -> onnx.ModelProto:
    """The backbone computes in integers. Convolutions take their ranges from some `photos`."""
    if not any(node.op_type == "Conv" for node in model.graph.node):
        return as_float16(_with_integer_layers(model))
    with tempfile.TemporaryDirectory() as scratch:
        target = Path(scratch, "int8.onnx")
        quantization.quantize_static(
            model,
            target,
            _Photos(photos()),
            op_types_to_quantize=["Conv", "Relu", "Add", "MaxPool"],
            activation_type=quantization.QuantType.QUInt8,
            per_channel=True,
            reduce_range=True,  # As `_LARGEST_WEIGHT` does.
        )
        return as_float16(onnx.load(target))
