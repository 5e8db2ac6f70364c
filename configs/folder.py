"""Your own class folders, from pretrained weights. Add classes later with `cil-jax add`.

The trunk stays as pretrained, and steps and batch follow the number of photos.
"""

from typing import Any

from cil_jax import default_config

PRESET = True  # Its keys yield to those of a model that you give as model.pretrained.


def get_config() -> Any:
    config = default_config()
    config.data.update(name="", min_area=0.5, jitter=(0.0,) * 4)
    # In place of its ResNet-18's own bicubic crop of 0.95.
    config.data.update(crop_fraction=0.875, interpolation="bilinear", resize="region")
    config.data.max_aspect = 1.4  # Photos of 4:3 keep the model's own crop.
    config.data.flip = False  # A mirror image may show another class, as with arrows or letters.
    config.protocol.update(base_classes=0, order_seed=-1)
    config.model.pretrained = "timm/resnet18.a1_in1k"
    config.base.freeze_trunk = True
    for recipe in (config.base, config.incremental):
        recipe.update(epochs=6, batch_size=32, learning_rate=0.05, schedule="smooth_cosine")
        recipe.update(min_steps=40, max_steps=3000)
    config.incremental.views = 3
    config.fusion.combiner = "replay"
    config.fusion.update(views=2, batch_size=64, min_steps=100)  # For the other combiners.
    return config
