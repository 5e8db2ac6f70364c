"""ViT and DINOv2 as Hugging Face's `transformers` names them."""

import dataclasses
import functools

from cil_jax._models.pretrained.files import Json
from cil_jax._models.pretrained.layout import TRANSFORMERS, Keys, Layout, Reader
from cil_jax._models.pretrained.vits import Names

_ATTENTION = {
    "qkv": tuple(f"attention.attention.{name}." for name in ("query", "key", "value")),
    "mix": ("attention.output.dense.",),
}
VIT_NAMES = Names(
    patches="embeddings.patch_embeddings.projection.",
    token="embeddings.cls_token",
    positions="embeddings.position_embeddings",
    norm="layernorm.",
    block="encoder.layer.{}.",
    layers=_ATTENTION
    | {
        "norm1": ("layernorm_before.",),
        "norm2": ("layernorm_after.",),
        "up": ("intermediate.dense.",),
        "down": ("output.dense.",),
    },
)
DINOV2_NAMES = dataclasses.replace(
    VIT_NAMES,
    layers=_ATTENTION
    | {"norm1": ("norm1.",), "norm2": ("norm2.",), "up": ("mlp.fc1.",), "down": ("mlp.fc2.",)},
    gains={"gain1": "layer_scale1.lambda1", "gain2": "layer_scale2.lambda1"},
)
_ACTIVATIONS = {"gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}


def _keys(names: Names, kind: str, epsilon: float, reader: Reader, config: Json) -> Keys:
    plain = {"model_type": (kind,), "hidden_act": tuple(_ACTIVATIONS), "use_swiglu_ffn": (False,)}
    reader.require_plain(config, plain)
    return names.keys(
        reader,
        heads=config.get("num_attention_heads"),
        epsilon=config.get("layer_norm_eps", epsilon),
        activation=_ACTIVATIONS[config.get("hidden_act", "gelu")],
    )


VIT = Layout(
    title="a ViT of transformers",
    architecture="vit",
    config_marker=TRANSFORMERS,
    marker="encoder.layer.0.layernorm_before.weight",
    keys=functools.partial(_keys, VIT_NAMES, "vit", 1e-12),
    array=VIT_NAMES.array,
    idle=("embeddings.mask_token",),
)
DINOV2 = Layout(
    title="a DINOv2 of transformers",
    architecture="vit",
    config_marker=TRANSFORMERS,
    marker="encoder.layer.0.layer_scale1.lambda1",
    keys=functools.partial(_keys, DINOV2_NAMES, "dinov2", 1e-6),
    array=DINOV2_NAMES.array,
    idle=("embeddings.mask_token",),
)
