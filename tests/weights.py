"""Models under other libraries' names, written without the product's tables."""

import json

import jax
import numpy as np
from PIL import Image
from safetensors.numpy import save_file

import cil_jax
from cil_jax._config.schema import settings_of
from cil_jax._data.images.augment import normalise
from cil_jax._data.images.cropping import centre_view
from cil_jax._models.pretrained.reading import Pretrained
from cil_jax._run.operations import training
from cil_jax._storage import fileio

HUB_MODELS = (
    "timm/resnet50.a1_in1k",
    "microsoft/resnet-50",
    "google/vit-base-patch16-224",
    "facebook/dinov2-small",
)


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


def pictures():
    """Smooth pictures whose sizes make the libraries' ways of rounding a crop differ."""
    rng = np.random.default_rng(0)
    coarse = [Image.fromarray(rng.integers(0, 256, (9, 9, 3), np.uint8)) for _ in range(3)]
    sizes = (83, 60), (50, 71), (97, 64)
    return [one.resize(size, Image.Resampling.BICUBIC) for one, size in zip(coarse, sizes)]


def our_outputs(name, files):
    """A model's logits with no other key, or its features if it has no classifier."""
    config = cil_jax.load_config("folder")
    config.model.pretrained = name
    config.data.max_aspect = 0.0  # As `import` has it, since the makers crop long images too.
    settings = settings_of(training.complete_config(config, fileio.resolve("no_such_run"))[0])
    network, model = settings.network(jax.default_backend(), "float32"), Pretrained(name)
    variables = model.variables(network)
    run = jax.jit(lambda v, x: network.features(v, normalise(settings.transform, x))[0])
    views = [centre_view(settings.transform, file.read_bytes()) for file in files]
    features = np.concatenate([run(variables, view[None]) for view in views])
    if "dinov2" in name:
        return features
    head = model.linear_head(network.feature_size)
    return features @ head["weight"].T + head["bias"]
