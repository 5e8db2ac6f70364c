"""Every config key and its default: score fusion with ResNet-18 on ImageNet 500 + 10x50.

`docs/configuration.md` explains each key. A key added later must default to the earlier
behaviour, because a stored run is read by laying its keys over these.
"""

from typing import Any

from ml_collections import ConfigDict


def _recipe(epochs: int, **changes: Any) -> dict[str, Any]:
    return {
        "epochs": epochs,
        "batch_size": 256,
        "learning_rate": 0.1,
        "schedule": "step",
        "drops": (1 / 3, 2 / 3),
        "drop_factor": 0.1,
        "weight_decay": 1e-4,
        "min_steps": 25,
        "max_steps": 0,
    } | changes


def default_config() -> ConfigDict:
    """A locked config with every key at its default, for a config file to overlay."""
    grid = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
    keys = {
        "method": "fusion",
        "seed": 0,
        "data": {
            "path": "",
            "name": "imagenet2012",
            "image_size": 224,
            "crop_fraction": 0.875,
            "augment": "resized_crop",
            "min_area": 0.08,
            "padding": 4,
            "flip": True,
            "jitter": (0.4, 0.4, 0.4, 0.2),
            "mean": (0.485, 0.456, 0.406),
            "std": (0.229, 0.224, 0.225),
            "held_out_share": 0.2,
            "resident_bytes": 1 << 30,
            "max_broken": 0.05,
        },
        "protocol": {
            "base_classes": 500,
            "increment": 50,
            "max_tasks": 0,
            "order_seed": 1357,
            "order": (),
        },
        "model": {
            "depth": 18,
            "width": 64,
            "stem": "7x7_pool",
            "style": "standard",
            "split": "layer4",
            "precision": "auto",
            "pretrained": "",
        },
        "memory": {"per_class": 20, "total": 0, "held_out": 20},
        "base": _recipe(90, freeze_trunk=False),
        "incremental": _recipe(30, views=0),
        "fusion": _recipe(5, schedule="constant")
        | {
            "combiner": "transfer",
            "alphas": grid,
            "betas": grid,
            "views": 0,
            "seeds": 1,
            "pooling": "max",
            "negatives_below": 3,
            "grid_bytes": 4 << 30,
            "replay": {"views": 0, "rank": 8, "epochs": 500, "penalty": 3.0},
        },
        "podnet": {
            "proxies": 10,
            "spatial_weight": 8.0,
            "flat_weight": 10.0,
            "finetune_epochs": 20,
            "finetune_rate": 0.01,
        },
        "bic": {"held_out_share": 0.1, "correction_epochs": 200},
        "options": {},
        "run": {
            "base_from": "",
            "checkpoint_seconds": 300.0,
            "checkpoint_steps": 0,
            "threads": 0,
            "workers": 0,
            "forward_batch": 0,
            "trunk_cache_bytes": 2 << 30,
            "cpu_kernels": True,
            "profile": "",
        },
    }
    config = ConfigDict(keys).lock()
    config.options.unlock()  # A researcher's config file declares its method's own keys here.
    return config
