"""Small models under other libraries' names, written without the product's tables."""

import json

import numpy as np
from safetensors.numpy import save_file


def as_torchvision(variables):
    tensors = {}

    def layer(conv, norm, params, stats):
        tensors[f"{conv}.weight"] = params["kernel"].transpose(3, 2, 0, 1)
        tensors[f"{norm}.weight"] = params["norm_scale"]
        tensors[f"{norm}.bias"] = params["norm_bias"]
        tensors[f"{norm}.running_mean"] = stats["mean"]
        tensors[f"{norm}.running_var"] = stats["var"]

    params, stats = variables["params"], variables["batch_stats"]
    layer("conv1", "bn1", params["stem"], stats["stem"])
    for part in params.keys() - {"stem"}:
        for block, inside in params[part].items():
            place = f"{part}.{block[5:]}"
            for name in inside:
                pair = (name, "bn" + name[4:])
                pair = ("downsample.0", "downsample.1") if name == "shortcut" else pair
                layer(*(f"{place}.{n}" for n in pair), inside[name], stats[part][block][name])
    return tensors


def under(prefix, tensors):
    return {prefix + key: value for key, value in tensors.items()}


def save(folder, tensors, **files):
    """Each keyword is a JSON file's stem."""
    folder.mkdir(parents=True, exist_ok=True)
    arrays = {key: np.ascontiguousarray(value) for key, value in tensors.items()}
    save_file(arrays, folder / "model.safetensors")
    for stem, content in files.items():
        (folder / f"{stem}.json").write_text(json.dumps(content))
    return folder
