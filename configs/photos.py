"""Your own class folders, on a frozen DINOv2-small. Go on with `cil-jax add` and `cil-jax edit`.

Nothing is trained: the head is solved from the photos' features, and has nothing to tune.
"""

from typing import Any

from cil_jax import default_config

PRESET = True  # Its keys yield to those of a model that you give as model.pretrained.


def get_config() -> Any:
    config = default_config()
    config.method = "probe"
    config.data.update(name="", augment="none", jitter=(0.0,) * 4)
    config.data.max_aspect = 1.4  # Photos of 4:3 keep the model's own crop.
    config.protocol.update(base_classes=0, order_seed=-1)
    config.model.update(pretrained="facebook/dinov2-small", precision="float32")
    config.memory.update(per_class=0, held_out=0)
    return config
