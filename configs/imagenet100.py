"""ImageNet-100, 50 + 5x10, from scratch, with ResNet-18 and published recipes. Not run.

Name the method after a colon, as in imagenet100.py:podnet. The classes are the data's first 100 by
name, in the order of seed 1993. So ImageNet's own folder gives PODNet's set, and another paper's
folder or lists give that paper's. Score fusion and the bounds have fusion's ImageNet recipe.
"""

from typing import Any

from cil_jax import default_config, load_config

PRESET = True  # Its keys yield to those of a model that you give as model.pretrained.

# These have the schedules of cifar100.py.
AS_ON_CIFAR = ("lwf", "wa", "foster", "fecam", "ncm", "ranpac", "acil", "slca")
SCHEDULES: dict[str, dict[str, Any]] = {
    "podnet": {"batch_size": 64, "learning_rate": 0.05, "schedule": "cosine", "weight_decay": 5e-4},
    "bic": {"epochs": 100, "drops": (0.3, 0.6, 0.8, 0.9)},
    "icarl": {"epochs": 60, "batch_size": 128, "learning_rate": 2.0, "weight_decay": 1e-5}
    | {"drops": (2 / 6, 3 / 6, 4 / 6, 5 / 6), "drop_factor": 0.2},
    "lucir": {"batch_size": 128},
    "der": {"epochs": 220, "warmup": 20 / 220, "weight_decay": 5e-4}
    | {"drops": (80 / 220, 140 / 220, 180 / 220, 200 / 220)},
}


def get_config(method: str = "fusion") -> Any:
    config = default_config()
    config.method = method
    config.data.dev_from = "train"
    config.protocol.update(first_classes=100, base_classes=50, increment=10, order_seed=1993)
    if method in SCHEDULES:
        config.incremental.epochs = config.base.epochs
        config.update(base=SCHEDULES[method], incremental=SCHEDULES[method])
    if method in AS_ON_CIFAR:
        on_cifar = load_config(f"cifar100:{method}")
        config.update(base=on_cifar.base, incremental=on_cifar.incremental)
    if method in (*SCHEDULES, *AS_ON_CIFAR):
        config.data.jitter = (63 / 255 if method in ("podnet", "foster") else 0.0, 0.0, 0.0, 0.0)
    if method in ("podnet", "der", "fecam", "ncm", "ranpac"):
        config.model.stem = "3x3_pool"
    if method == "podnet":
        config.model.style = "podnet"
    if method == "lucir":
        config.model.last_relu = False
    if method == "foster":
        config.data.trivial_augment = True
        config.base.batch_size = config.incremental.batch_size = 256
    if method == "wa":
        config.wa.non_negative = False
    return config
