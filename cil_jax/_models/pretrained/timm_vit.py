"""ViT, DeiT and DINOv2 as timm names them. DINOv2's own repository has the same names."""

from cil_jax._models.pretrained import timm_config
from cil_jax._models.pretrained.files import Json
from cil_jax._models.pretrained.layout import TIMM, Keys, Layout, Reader
from cil_jax._models.pretrained.vits import Names

NAMES = Names(
    patches="patch_embed.proj.",
    token="cls_token",
    positions="pos_embed",
    norm="norm.",
    block="blocks.{}.",
    layers={
        "norm1": ("norm1.",),
        "qkv": ("attn.qkv.",),
        "mix": ("attn.proj.",),
        "norm2": ("norm2.",),
        "up": ("mlp.fc1.",),
        "down": ("mlp.fc2.",),
    },
    gains={"gain1": "ls1.gamma", "gain2": "ls2.gamma"},
)
_PLAIN = r"(vit|deit)_(tiny|small|base|large|huge)_patch\d+_(\d+|dinov2)(_miil)?"


def _keys(reader: Reader, config: Json) -> Keys:
    sizes = (
        "embed_dim",
        "depth",
        "num_heads",
        "mlp_ratio",
        "patch_size",
        "qkv_bias",
        "init_values",
    )
    timm_config.require_plain(reader, config, _PLAIN, pooling="token", harmless=sizes)
    if "fc_norm.weight" in reader:
        reader.refuse("pools its patches before the last norm ('fc_norm'), which is not supported.")
    return NAMES.keys(reader, heads=config.get("model_args", {}).get("num_heads"), antialias=True)


LAYOUT = Layout(
    title="a ViT of timm",
    architecture="vit",
    config_marker=TIMM,
    marker="blocks.0.attn.qkv.weight",
    keys=_keys,
    array=NAMES.array,
    idle=("mask_token",),
)
