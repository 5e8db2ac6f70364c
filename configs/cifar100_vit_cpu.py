"""CIFAR-100 in ten tasks of ten classes, on a pretrained ViT-Tiny: the version for two cores.

Name the method after a colon, as in cifar100_vit_cpu.py:l2p. Every method has the same views,
epochs, batch and schedule, and a rate of its own. `docs/results.md` says how they were chosen.
"""

from typing import Any

from cil_jax import default_config

PRESET = True  # Its keys yield to those of a model that you give as model.pretrained.

# AdamW's rates. Methods that train the transformer's own weights need the lower ones.
RATES = {"finetune": 3e-4, "joint": 3e-4, "fusion": 3e-4, "inflora": 6e-3, "slca": 5e-3}
RATES |= dict.fromkeys(("l2p", "dualprompt", "coda_prompt", "aper", "ease", "ranpac"), 1e-2)
OPTIONS: dict[str, dict[str, Any]] = {
    "ranpac": {"ranpac": {"width": 4096, "bottleneck": 64}},
    "acil": {"acil": {"width": 4096}},
    "fecam": {"fecam": {"roots": False, "shrinkages": 1, "off_diagonal": 0.0}},
    "probe": {"memory": {"per_class": 0, "held_out": 0}},
    "best": {"method": "adapter_chain"},
}


def get_config(method: str = "fusion") -> Any:
    config = default_config()
    config.method = method
    config.data.update(name="cifar100", image_size=48, crop_fraction=1.0, dev_from="train")
    config.data.update(augment="none", jitter=(0.0,) * 4)
    config.protocol.update(base_classes=10, increment=10, order_seed=1993)
    config.model.architecture = "vit"
    config.model.pretrained = "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"
    for recipe in (config.base, config.incremental):
        recipe.update(epochs=1, batch_size=32, schedule="linear", warmup=0.1, weight_decay=0.0)
        recipe.update(optimiser="adamw", learning_rate=RATES.get(method, 3e-3))
    config.run.static_shapes = True  # Compiling for each task would cost more than the padding.
    config.update(OPTIONS.get(method, {}))
    return config
