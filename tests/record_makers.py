"""Records what other libraries' own code computes, so that the tests need none of them.

    pip install torch torchvision timm transformers
    python tests/record_makers.py [FOLDER_OF_JPEGS]

It writes a tiny random model of each weight layout. Given photos, it compares the hub's
models with ours on all of them, prints the largest differences, and records the first three.
"""

import json
import sys
from pathlib import Path

import numpy as np
import timm
import torch
import torchvision
import transformers
import weights
from PIL import Image
from safetensors.torch import save_file
from timm.models._hub import save_for_hf
from torchvision import transforms

OUT = Path(__file__).parent / "stored/makers"
CLASSES = ["ant", "bee", "cat"]
NUMBERS = ["0", "1", "2"]
torch.set_grad_enabled(False)


def shaken(model):
    """With no tensor left at a constant, which could hide a swap."""
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            spread = 0.2 if tensor.ndim == 1 else tensor[0].numel() ** -0.5
            spread = 0.5 if "pos" in name or "token" in name else spread
            centre = tensor.ndim == 1 and name.endswith(("weight", "var", "gamma", "lambda1"))
            tensor.copy_(centre + spread * torch.randn_like(tensor))
    return model.eval()


def record(name, logits, classes, **keys):
    keys = {key.replace("__", "."): value for key, value in keys.items()}
    content = {"keys": keys, "classes": classes, "logits": logits.tolist()}
    (OUT / name / "recorded.json").write_text(json.dumps(content))


def of_torchvision(name, model, **keys):
    (OUT / name).mkdir(parents=True, exist_ok=True)
    save_file(shaken(model).state_dict(), OUT / name / "model.safetensors")
    normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    steps = [transforms.Resize(32), transforms.CenterCrop(28), transforms.ToTensor(), normalise]
    logits = model(torch.stack(list(map(transforms.Compose(steps), weights.pictures()))))
    record(name, logits, NUMBERS, data__image_size=28, data__resize="torchvision", **keys)


def timm_inputs(model, pictures, **changes):
    described = timm.data.resolve_data_config(changes, model=model)
    return torch.stack(list(map(timm.data.create_transform(**described), pictures)))


def of_timm(name, architecture, size, **arguments):
    model = shaken(timm.create_model(architecture, num_classes=3, **arguments))
    model.pretrained_cfg |= {"input_size": (3, 28, 28), "crop_pct": 0.9}
    described = {"label_names": CLASSES}
    save_for_hf(model, OUT / name, described, arguments, safe_serialization=True)
    logits = model(timm_inputs(model, weights.pictures(), input_size=(3, size, size)))
    side = int(size / 0.9)
    keys = {} if size == 28 else {"data__image_size": size, "data__crop_fraction": size / side}
    record(name, logits, CLASSES, **keys)


def of_transformers(name, kind, processor, **settings):
    config = getattr(transformers, f"{kind}Config")(id2label=dict(enumerate(CLASSES)), **settings)
    model = shaken(getattr(transformers, f"{kind}ForImageClassification")(config))
    model.save_pretrained(OUT / name)
    processor.save_pretrained(OUT / name)
    record(name, model(**processor(weights.pictures(), return_tensors="pt")).logits, CLASSES)


def pillow_processor(kind, **settings):
    name = f"{kind}ImageProcessor"
    return (getattr(transformers, f"{name}Pil", None) or getattr(transformers, name))(**settings)


def tiny_models():
    vit = torchvision.models.VisionTransformer(28, 7, 2, 2, 8, 16, num_classes=3)
    of_torchvision("torchvision_vit", vit, model__vit__heads=2)
    sizes = {"embed_dim": 8, "depth": 2, "num_heads": 2, "patch_size": 7, "img_size": 28}
    of_timm("timm_vit", "vit_tiny_patch16_224", 28, qkv_bias=False, **sizes)
    of_timm("timm_dinov2_smaller", "vit_small_patch14_dinov2", 21, dynamic_img_size=True, **sizes)
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 7}
    processor = pillow_processor("ViT", size=28)
    of_transformers(
        "transformers_vit", "ViT", processor, image_size=28, intermediate_size=16, **sizes
    )
    processor = pillow_processor("Bit", size={"shortest_edge": 32}, crop_size=28)
    of_transformers("transformers_dinov2", "Dinov2", processor, image_size=49, **sizes)
    processor = pillow_processor("ConvNext", size={"shortest_edge": 28})
    sizes = {"embedding_size": 4, "hidden_sizes": [8, 8, 16, 24], "depths": [1, 2, 1, 1]}
    of_transformers("transformers_resnet", "ResNet", processor, **sizes)
    of_transformers(
        "transformers_early_stride", "ResNet", processor, downsample_in_bottleneck=True, **sizes
    )


def makers_outputs(name, files):
    pictures = [Image.open(file).convert("RGB") for file in files]
    if name.startswith("timm/"):
        model = timm.create_model(f"hf_hub:{name}", pretrained=True).eval()
        return torch.cat([model(x) for x in timm_inputs(model, pictures).split(8)]).numpy()
    kind = {"vit": "ViT", "resnet": "ConvNext", "dinov2": "Bit"}[
        transformers.AutoConfig.from_pretrained(name).model_type
    ]
    inputs = pillow_processor(kind).from_pretrained(name)(pictures, return_tensors="pt")
    loader = (
        transformers.AutoModel if kind == "Bit" else transformers.AutoModelForImageClassification
    )
    model = loader.from_pretrained(name, use_kernels=False).eval()
    outputs = [model(x) for x in inputs["pixel_values"].split(8)]
    return torch.cat([o.pooler_output if kind == "Bit" else o.logits for o in outputs]).numpy()


def hub_models(folder):
    files = sorted(path for path in folder.iterdir() if path.suffix.lower() in (".jpg", ".jpeg"))
    recorded = {}
    for name in weights.HUB_MODELS:
        theirs = makers_outputs(name, files)
        difference = np.abs(weights.our_outputs(name, files) - theirs).max()
        print(f"{name}: within {difference:.1e} on {len(files)} photos", flush=True)
        kept = theirs[:3, :24].astype(float).round(5).tolist()
        recorded[name] = {file.name: row for file, row in zip(files, kept)}
    (OUT / "hub.json").write_text(json.dumps(recorded))


if __name__ == "__main__":
    hub_models(Path(sys.argv[1])) if sys.argv[1:] else tiny_models()
