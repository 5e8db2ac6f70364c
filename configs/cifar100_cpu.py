"""CIFAR-100, 50 + 5x10, with a narrow ResNet-10: the comparison that two cores can run.

Name the method after a colon, as in cifar100_cpu.py:podnet.
"""

from typing import Any

from cil_jax import default_config

# Only for the method that is run, since every key tells the runs of a researcher's own file apart.
OPTIONS: dict[str, dict[str, Any]] = {
    "lucir": {"lucir": {"feature_weight": 5.0, "cosine_base": True}},
    "der": {"der": {"temperature": 5.0, "balance_views": 5}},
    "foster": {"foster": {"boosting_beta": 0.94}},
    "ranpac": {"ranpac": {"width": 2000}},
    "acil": {"acil": {"width": 2000}},
}


def get_config(method: str = "fusion") -> Any:
    config = default_config()
    config.method = method
    config.data.update(name="cifar100", image_size=32, crop_fraction=1.0, augment="pad_crop")
    config.data.update(
        jitter=(0.0,) * 4, mean=(0.5071, 0.4867, 0.4408), std=(0.2675, 0.2565, 0.2761)
    )
    config.protocol.update(base_classes=50, increment=10, order_seed=1993)
    config.model.update(depth=10, width=16, stem="3x3")
    config.podnet.update(spatial_weight=3.0, flat_weight=1.0, finetune_rate=0.05)
    config.update(OPTIONS.get(method, {}))
    for recipe, epochs in ((config.base, 20), (config.incremental, 10)):
        recipe.update(epochs=epochs, batch_size=128, schedule="cosine", weight_decay=5e-4)
        if method == "icarl":  # Its loss is a mean over the classes, so its gradients are small.
            recipe.update(learning_rate=2.0, weight_decay=5e-5)
    return config
