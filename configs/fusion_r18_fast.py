"""The protocol and network of fusion_r18 on a short recipe, after FFCV's for ImageNet.

Name a baseline after a colon, as in fusion_r18_fast.py:podnet. `best` is score fusion with the
replay combiner.
"""

from typing import Any

from cil_jax import load_config

PRESET = True  # Its keys yield to those of a model that you give as model.pretrained.


def get_config(method: str = "fusion") -> Any:
    config = load_config("fusion_r18")
    config.method = method
    config.data.update(image_size=192, canvas_size=192, test_size=224, jitter=(0.0,) * 4)
    for recipe in (config.base, config.incremental):
        recipe.update(schedule="linear", warmup=1 / 16, sizes=(160,), grow_at=(25 / 32,))
        recipe.update(weight_decay=5e-5, decay_norms_and_biases=False)
    config.base.update(epochs=32, batch_size=1024, learning_rate=0.5)
    config.incremental.update(epochs=12, batch_size=512, learning_rate=0.2)
    if method == "icarl":  # Its loss is a mean over the classes, so its gradients are small.
        config.base.update(learning_rate=8.0, weight_decay=5e-6)
        config.incremental.update(learning_rate=4.0, weight_decay=5e-6)
    if method == "best":
        config.method = "fusion"
        config.fusion.combiner = "replay"
        config.memory.per_class = 19  # With replay's statistics, no more bytes than 20 alone.
    return config
