"""ViT as torchvision names it."""

from cil_jax._models.pretrained.layout import Layout
from cil_jax._models.pretrained.vits import Names

NAMES = Names(
    patches="conv_proj.",
    token="class_token",
    positions="encoder.pos_embedding",
    norm="encoder.ln.",
    block="encoder.layers.encoder_layer_{}.",
    layers={
        "norm1": ("ln_1.",),
        "qkv": ("self_attention.in_proj_",),
        "mix": ("self_attention.out_proj.",),
        "norm2": ("ln_2.",),
        "up": ("mlp.0.",),
        "down": ("mlp.3.",),
    },
)

LAYOUT = Layout(
    title="a ViT of torchvision",
    architecture="vit",
    marker="encoder.pos_embedding",
    keys=lambda reader, config: NAMES.keys(reader),
    array=NAMES.array,
)
