"""CIFAR-100, 50 + 5x10, with a narrow ResNet-10: the comparison that two cores can run.

Name the method after a colon, as in cifar100_cpu.py:podnet. `best` is score fusion with the
recipe that `docs/results.md` describes.
"""

from typing import Any

from cil_jax import default_config

PRESET = True  # Its keys yield to those of a model that you give as model.pretrained.

# Only for the method that is run, since every key tells the runs of a researcher's own file apart.
OPTIONS: dict[str, dict[str, Any]] = {
    "lucir": {"lucir": {"feature_weight": 5.0}, "model": {"last_relu": False}},
    "foster": {"foster": {"boosting_beta": 0.94}},
    "ranpac": {"ranpac": {"width": 2000}},
    "acil": {"acil": {"width": 2000}},
}


def _best() -> Any:
    config = get_config("fusion")
    config.data.padding = 2
    config.fusion.update(combiner="replay", mirror=True)
    config.memory.per_class = 18  # With replay's statistics, no more bytes than 20 alone.
    for recipe in (config.base, config.incremental):
        recipe.update(optimiser="muon", learning_rate=0.01, schedule="linear", warmup=0.05)
        recipe.update(weight_decay=0.1, decay_norms_and_biases=False)
    config.base.update(sizes=(24,), grow_at=(0.5,))
    return config


def get_config(method: str = "fusion") -> Any:
    if method == "best":
        return _best()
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
