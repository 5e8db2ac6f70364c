"""Tiny ImageNet, 100 + 10x10, with ResNet-18 at half width: the ImageNet protocol at a fifth.

Name the method after a colon, as in tiny_imagenet_cpu.py:podnet. Every method gets the same
recipe, which `docs/results.md` describes. `best` is score fusion with the replay combiner.
"""

from typing import Any

from cil_jax import default_config

PRESET = True  # Its keys yield to those of a model that you give as model.pretrained.

OPTIONS: dict[str, dict[str, Any]] = {
    # The published weights suit 90 epochs, and the published rate suits SGD.
    "podnet": {
        "podnet": {
            "spatial_weight": 3.0,
            "flat_weight": 1.0,
            "finetune_epochs": 2,
            "finetune_rate": 0.003,
        }
    },
    "acil": {"acil": {"width": 4096}},
    "best": {
        "method": "fusion",
        "fusion": {"combiner": "replay"},
        "memory": {"per_class": 18},  # With replay's statistics, no more bytes than 20 alone.
    },
}


def get_config(method: str = "fusion") -> Any:
    config = default_config()
    config.method = method
    config.data.update(name="tiny_imagenet", image_size=64, canvas_size=64, crop_fraction=1.0)
    config.data.update(min_area=0.5, jitter=(0.0,) * 4, resident_bytes=3 << 29)
    config.protocol.update(base_classes=100, increment=10, order_seed=1993)
    config.model.width = 32
    for recipe, epochs in ((config.base, 12), (config.incremental, 4)):
        recipe.update(epochs=epochs, batch_size=256, schedule="linear", warmup=0.05)
        recipe.update(optimiser="muon", learning_rate=0.01)
        recipe.update(weight_decay=0.1, decay_norms_and_biases=False)
    if method in ("podnet", "bic", "icarl", "finetune"):
        # Only their heads grow, so padding costs them less than compiling for each task does.
        config.run.static_shapes = True
    config.update(OPTIONS.get(method, {}))
    return config
