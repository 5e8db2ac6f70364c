"""Tiny ImageNet, 100 + 10x10, with ResNet-18 at full width and the field's long recipe. Not run.

Name the method after a colon, as in tiny_imagenet.py:podnet. The stem is the 3x3 one that papers
use on small images, and every method trains by SGD for 160 epochs of the base and 90 of a task.
"""

from typing import Any

from cil_jax import load_config

PRESET = True  # Its keys yield to those of a model that you give as model.pretrained.


def get_config(method: str = "fusion") -> Any:
    config = load_config(f"tiny_imagenet_cpu:{method}")
    config.data.update(augment="pad_crop", padding=8, jitter=(0.25, 0.0, 0.0, 0.0))
    config.model.update(width=64, stem="3x3")
    for recipe, epochs in ((config.base, 160), (config.incremental, 90)):
        recipe.update(epochs=epochs, batch_size=128, schedule="cosine", warmup=0.0)
        recipe.update(optimiser="sgd", learning_rate=0.1)
        recipe.update(weight_decay=5e-4, decay_norms_and_biases=True)
        if method == "icarl":  # Its loss is a mean over the classes, so its gradients are small.
            recipe.update(learning_rate=2.0, weight_decay=5e-5)
    if method == "podnet":
        config.podnet.update(finetune_epochs=20, finetune_rate=0.05)
    return config
