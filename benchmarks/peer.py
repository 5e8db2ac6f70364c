"""The PyTorch and torchvision side of each benchmark, at its best settings.

Each `next` runs one round, and yields its seconds. Stage II is done the reference's way, with a
network pass for each cell: one cell is timed, and multiplied by 36.
"""

import copy
import functools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as functional
import workloads as w
from torch import Tensor, nn
from torch.utils.data import DataLoader, RandomSampler, Subset
from torchvision import datasets, models, transforms

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
torch.backends.cudnn.benchmark = True
half_precision = functools.partial(torch.autocast, DEVICE, torch.bfloat16, DEVICE == "cuda")
_TO_TENSOR = [
    transforms.ToTensor(),
    transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
]


def _now() -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def _training_set(setting: w.Setting, size: int, jitter: bool = True) -> Any:
    steps = [transforms.RandomResizedCrop(size), transforms.RandomHorizontalFlip()]
    steps += [transforms.ColorJitter(0.4, 0.4, 0.4, 0.2)] * jitter
    return datasets.ImageFolder(setting.data / "train", transforms.Compose(steps + _TO_TENSOR))


def _validation_set(setting: w.Setting, size: int) -> Any:
    steps = [transforms.Resize(round(size / 0.875)), transforms.CenterCrop(size)]
    return datasets.ImageFolder(setting.data / "val", transforms.Compose(steps + _TO_TENSOR))


def _loader(data: Any, batch: int, **options: Any) -> Any:
    options |= {"persistent_workers": True, "pin_memory": DEVICE == "cuda"}
    context = torch.multiprocessing.get_context("fork")
    return DataLoader(data, batch, num_workers=w.CORES, multiprocessing_context=context, **options)


def input_jpeg(setting: w.Setting, jitter: bool = True) -> Iterator[float]:
    data = _training_set(setting, 224, jitter)
    loader = _loader(data, w.INPUT_BATCH, sampler=RandomSampler(data, num_samples=w.INPUT_IMAGES))
    while True:
        began = _now()
        assert sum(len(labels) for _, labels in loader) == w.INPUT_IMAGES
        yield _now() - began


input_packed = input_jpeg
without_jitter = functools.partial(input_jpeg, jitter=False)


def _resnet18(layout: Any = torch.channels_last) -> tuple[nn.Module, nn.Module]:
    """The trunk and a branch."""
    *trunk, layer4, pool, _ = models.resnet18().to(DEVICE, memory_format=layout).children()
    return nn.Sequential(*trunk), nn.Sequential(layer4, pool, nn.Flatten())


def _head(classes: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(classes, 512, device=DEVICE).uniform_(-1, 1) / 512**0.5)


def _on_sphere(x: Tensor) -> Tensor:
    return 4 * functional.normalize(x.float(), dim=-1)


def _stepper(parameters: Iterable[nn.Parameter], loss_of: Callable[..., Tensor]) -> Any:
    optimiser = torch.optim.SGD(parameters, 0.1, 0.9, weight_decay=1e-4, fused=True)

    def step(images: Tensor, labels: Tensor) -> None:
        optimiser.zero_grad()
        with half_precision():
            loss = loss_of(images, labels)
        loss.backward()
        optimiser.step()

    return step


def _cosine_stepper(network: nn.Module, head: nn.Parameter, compiled: bool = False) -> Any:
    def loss_of(images: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(_on_sphere(network(images)) @ _on_sphere(head).T, labels)

    trained = [p for p in network.parameters() if p.requires_grad]
    return _stepper([*trained, head], torch.compile(loss_of) if compiled else loss_of)


def train_step(setting: w.Setting) -> Iterator[float]:
    def rounds(layout: Any) -> Iterator[float]:
        step = _cosine_stepper(nn.Sequential(*_resnet18(layout)), _head(40), DEVICE == "cuda")
        images = torch.randn(setting.step_batch, 3, 224, 224).to(DEVICE, memory_format=layout)
        labels = torch.randint(40, (setting.step_batch,), device=DEVICE)
        while True:
            began = _now()
            for _ in range(setting.steps):
                step(images, labels)
            yield _now() - began

    layouts = [rounds(torch.channels_last), rounds(torch.contiguous_format)]
    yield min(map(next, layouts))
    yield from min(layouts, key=next)


def _batches(loader: Any, epochs: int = 1) -> Iterator[tuple[Tensor, Tensor]]:
    for _ in range(epochs):
        for images, labels in loader:
            moved = images.to(DEVICE, memory_format=torch.channels_last, non_blocking=True)
            yield moved, labels.to(DEVICE, non_blocking=True)


class _Fused:
    """One cell's combiner on frozen branches, at alpha 0.4 and beta 0.8."""

    def __init__(
        self, trunk: nn.Module, branches: Sequence[nn.Module], heads: Sequence[Tensor]
    ) -> None:
        self.trunk, self.branches, self.sizes = trunk, branches, [len(head) for head in heads]
        self.plain = torch.block_diag(*(_on_sphere(head.detach()) for head in heads))
        self.task_of = torch.repeat_interleave(torch.tensor(self.sizes)).to(DEVICE)
        self.delta = nn.Parameter(torch.empty_like(self.plain).uniform_(-0.02, 0.02))

    def logits(self, images: Tensor, later: Tensor | float = 1.0) -> Tensor:
        with torch.no_grad():
            shared = self.trunk(images)
            first, *rest = (_on_sphere(branch(shared)) for branch in self.branches)
        features = torch.cat([first, *(later * h for h in rest)], 1)
        return features @ (self.plain + self.delta * (self.plain == 0)).T

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        tasks = self.task_of[labels]
        logits = self.logits(images, torch.where(tasks == 0, 0.8, 1.0)[:, None])
        best = torch.stack([part.amax(1) for part in logits.split(self.sizes, 1)], 1)
        each = functional.cross_entropy(best, tasks, reduction="none")
        routing = (each / torch.bincount(tasks)[tasks]).sum() / len(self.sizes)
        return 0.6 * functional.cross_entropy(logits, labels) + 0.4 * routing

    def fit(self, exemplars: Any) -> None:
        step = _stepper([self.delta], self.loss)
        for batch in _batches(exemplars, w.STAGE2_EPOCHS):
            step(*batch)

    def correct(self, loader: Any) -> int:
        with torch.no_grad(), half_precision():
            return int(sum((self.logits(x).argmax(1) == y).sum() for x, y in _batches(loader)))


def _part(data: Any, classes: range, within: slice = slice(None)) -> Any:
    each = len(data) // len(data.classes)
    return Subset(data, [c * each + i for c in classes for i in range(each)[within]])


def stage2(setting: w.Setting) -> Iterator[float]:
    trunk, branch = (part.eval() for part in _resnet18())
    branches = [copy.deepcopy(branch) for _ in w.STAGE2_TASKS]
    train, val = _training_set(setting, 224), _validation_set(setting, 224)
    train.target_transform = val.target_transform = (1000 // w.STAGE2_CLASSES).__mul__
    batch = setting.step_batch  # On the CPU, batches of 32 run faster than the recipe's 256.
    exemplars = _loader(train, batch, shuffle=True)
    dev = _loader(_part(val, range(w.STAGE2_CLASSES), slice(w.STAGE2_DEV)), batch)
    heads, began = [_head(size) for size in w.STAGE2_TASKS], _now()
    _Fused(trunk, branches, heads).correct(dev)  # Enough to warm up.
    yield _now() - began
    while True:
        began, cell = _now(), _Fused(trunk, branches, heads)
        cell.fit(exemplars)
        cell.correct(dev)
        yield w.CELLS * (_now() - began)


def _whole_run(setting: w.Setting) -> float:
    began, other_cells = _now(), 0.0
    train, val = _training_set(setting, w.RUN_SIZE), _validation_set(setting, w.RUN_SIZE)
    (trunk, first), branches, heads = _resnet18(), list[nn.Module](), list[Tensor]()
    for task, size in enumerate(w.RUN_TASKS):
        seen = range(sum(w.RUN_TASKS[: task + 1]))
        branch = copy.deepcopy(first).train() if task else first
        step = _cosine_stepper(nn.Sequential(trunk, branch), head := _head(size))
        loader = _loader(_part(train, seen[-size:]), w.RUN_BATCH, shuffle=True)
        for images, labels in _batches(loader, w.RUN_BRANCH_EPOCHS if task else w.RUN_BASE_EPOCHS):
            step(images, labels - seen[-size])
        trunk.eval().requires_grad_(False)
        branches, heads = [*branches, branch.eval()], [*heads, head]
        cell, half = _Fused(trunk, branches, heads), w.RUN_VAL // 2
        if task:
            cell_began, few = _now(), _part(train, seen, slice(w.RUN_EXEMPLARS))
            cell.fit(_loader(few, w.RUN_BATCH, shuffle=True))
            cell.correct(_loader(_part(val, seen, slice(half)), w.RUN_BATCH))
            other_cells += (w.CELLS - 1) * (_now() - cell_began)
        cell.correct(_loader(_part(val, seen, slice(half, None)), w.RUN_BATCH))
    return _now() - began + other_cells


def end_to_end(setting: w.Setting) -> Iterator[float]:
    while True:
        yield _whole_run(setting)
