"""Score fusion on scikit-learn's handwritten digits, 6 + 2x2. It needs no download."""

from typing import Any

from cil_jax import default_config

PRESET = True  # Its keys yield to those of a model that you give as model.pretrained.


def get_config() -> Any:
    config = default_config()
    config.data.update(name="digits", image_size=8, crop_fraction=1.0, augment="none", flip=False)
    config.data.update(jitter=(0.0,) * 4, mean=(0.3,) * 3, std=(0.4,) * 3)
    config.protocol.update(base_classes=6, increment=2, order_seed=-1)
    config.model.update(depth=10, width=16, stem="3x3", split="layer3")
    config.base.update(epochs=8, batch_size=64, learning_rate=0.05, schedule="cosine")
    config.incremental.update(epochs=8, batch_size=64, learning_rate=0.05, schedule="cosine")
    config.fusion.update(epochs=20, views=1, batch_size=64)
    return config
