"""The protocol and network of fusion_r10 on the short recipe of fusion_r18_fast."""

from typing import Any

from cil_jax import load_config

PRESET = True  # Its keys yield to those of a model that you give as model.pretrained.


def get_config(method: str = "fusion") -> Any:
    config = load_config(f"fusion_r18_fast:{method}")
    slow = load_config("fusion_r10")
    config.update(model=slow.model, memory=slow.memory, fusion=slow.fusion)
    if method == "best":
        config.fusion.combiner = "replay"
        config.memory.per_class -= 1  # This pays for replay's statistics.
    return config
