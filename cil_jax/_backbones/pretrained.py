"""Reads ResNet weights in torchvision's and timm's layout, from safetensors alone."""

import re
from typing import Any

import numpy as np
import safetensors
from flax import traverse_util
from ml_dtypes import bfloat16

from cil_jax._backbones.resnet import BLOCKS, Network, variable_shapes
from cil_jax._errors import InputError, some_of
from cil_jax._storage.fileio import resolve

Tensors = dict[str, np.ndarray]
_DTYPES = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": bfloat16}
_NORM_NAMES = {
    "norm_scale": "weight",
    "norm_bias": "bias",
    "mean": "running_mean",
    "var": "running_var",
}
_CONVERT = (
    "cil-jax never unpickles a file; convert a PyTorch checkpoint that you trust with "
    "safetensors.torch.save_file(model.state_dict(), 'model.safetensors')."
)


def is_hub_name(name: str) -> bool:
    looks_like_file = name.endswith((".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".onnx"))
    shaped = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) is not None
    return shaped and not looks_like_file and not resolve(name).exists()


def _download(name: str) -> str:
    import huggingface_hub

    try:
        return huggingface_hub.hf_hub_download(name, "model.safetensors")
    except Exception as error:  # The hub's client raises a wide range of network errors.
        raise InputError(
            f"{name!r} is not a local file, and the Hugging Face hub gave no model.safetensors "
            f"for it ({type(error).__name__}). Check the name, or give a .safetensors file."
        ) from error


def read_tensors(name: str) -> Tensors:
    """Float32 tensors from a hub name or a file, less any wrapper's prefix such as `module.`."""
    path = resolve(_download(name) if is_hub_name(name) else name)
    path = path / "model.safetensors" if path.is_dir() else path
    if not path.exists():
        raise InputError(f"There are no weights at '{path}'. Give a .safetensors file or hub name.")
    try:
        stored = safetensors.deserialize(path.read_bytes())
    except safetensors.SafetensorError as error:
        raise InputError(f"'{path}' is not a safetensors file ({error}). {_CONVERT}") from error
    tensors = {
        key: np.frombuffer(t["data"], _DTYPES[t["dtype"]]).reshape(t["shape"]).astype(np.float32)
        for key, t in stored
        if t["dtype"] in _DTYPES and not key.endswith("num_batches_tracked")
    }
    damaged = [key for key, tensor in tensors.items() if not np.isfinite(tensor).all()]
    if damaged:
        raise InputError(f"{name!r} has non-finite values in {some_of(damaged)}. Export it again.")
    marker = "layer1.0.conv1.weight"
    prefix = next((key.removesuffix(marker) for key in tensors if key.endswith(marker)), "")
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items()}


def architecture_of(tensors: Tensors, name: str) -> dict[str, Any]:
    """The `model.*` config keys of the network that the tensors fit."""
    blocks = tuple(
        sum(bool(re.fullmatch(rf"layer{layer}\.\d+\.conv1\.weight", key)) for key in tensors)
        for layer in range(1, 5)
    )
    depth = next((depth for depth in (10, 18, 34) if BLOCKS[depth] == blocks), None)
    if depth is None or "conv1.weight" not in tensors or "layer1.0.conv3.weight" in tensors:
        raise InputError(
            f"{name!r} is not a ResNet-18 or -34 in torchvision's or timm's layout: its tensors "
            f"are {some_of(sorted(tensors), 4)}. Give a ResNet with basic blocks."
        )
    return {"model.depth": depth, "model.width": len(tensors["conv1.weight"])}


def _torch_name(path: tuple[str, ...]) -> str:
    _, *place, leaf = path
    if place == ["stem"]:
        conv, norm = "conv1", "bn1"
    else:
        block = f"{place[0]}.{place[1].removeprefix('block')}"
        inner = (place[2], place[2].replace("conv", "bn"))
        inner = ("downsample.0", "downsample.1") if place[2] == "shortcut" else inner
        conv, norm = (f"{block}.{name}" for name in inner)
    return f"{conv}.weight" if leaf == "kernel" else f"{norm}.{_NORM_NAMES[leaf]}"


def backbone_from(tensors: Tensors, network: Network, name: str) -> dict[str, Any]:
    """The tensors as the network's variables. Each must be used, or predictions would change."""
    shapes = traverse_util.flatten_dict(variable_shapes(network))
    variables, unused = {}, {key for key in tensors if not key.startswith("fc.")}
    for path, wanted in shapes.items():
        key = _torch_name(path)
        tensor = tensors.get(key, np.zeros(0))
        tensor = tensor.transpose(2, 3, 1, 0) if tensor.ndim == 4 else tensor
        if tensor.shape != wanted.shape:
            raise InputError(
                f"{name!r} doesn't fit a ResNet-{network.depth} of width {network.width} with the "
                f"{network.stem} stem: {key!r} is missing or has another shape. Change the "
                "model.* keys, or the weights."
            )
        variables[path] = np.ascontiguousarray(tensor)
        unused.discard(key)
    if unused:
        raise InputError(
            f"{name!r} has tensors that a plain ResNet-{network.depth} lacks: "
            f"{some_of(sorted(unused), 4)}. Change model.depth, or the weights."
        )
    return traverse_util.unflatten_dict(variables)


def linear_head_from(tensors: Tensors, network: Network, name: str) -> Tensors:
    """The one linear layer of `fc`, which may follow a dropout in a Sequential."""
    keys = [key for key in tensors if re.fullmatch(r"fc\.(\d+\.)?weight", key)]
    if len(keys) != 1 or tensors[keys[0]].shape[1:] != (network.feature_size,):
        raise InputError(
            f"{name!r} has no single linear classifier 'fc.weight'. To use only its backbone, "
            "train configs/folder.py with model.pretrained set to it."
        )
    weight = tensors[keys[0]]
    bias = tensors.get(keys[0].replace("weight", "bias"), np.zeros(len(weight), np.float32))
    return {"weight": weight, "bias": bias}
