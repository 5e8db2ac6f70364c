"""The architectures, one to a file."""

from cil_jax._models.interface import Architecture
from cil_jax._models.resnet import ResNet
from cil_jax._models.vit import VisionTransformer

ARCHITECTURES: dict[str, type[Architecture]] = {
    "resnet": ResNet,
    "vit": VisionTransformer,
}
COMPUTE_FIELDS = ("dtype", "cpu_kernels", "exportable")  # The fields that are no config keys.
