"""Fusion's keys, and what changing them does to a finished run."""

import dataclasses

from cil_jax import Branching, Change, InputError, Recipe, common, require

_GRID = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
_STAGE_TWO_KEYS = ("fusion.", "memory.", "run.", "data.path")
_STATISTICS_KEYS = ("fusion.replay.views", "fusion.replay.rank")
_VIEW_KEYS = (
    *("seed", "fusion.views", "fusion.epochs"),
    *(f"data.{key}" for key in ("min_area", "padding", "flip", "jitter", "trivial", "erasing")),
)


@dataclasses.dataclass(frozen=True)
class ReplayOptions:
    views: int = 0
    rank: int = 8
    epochs: int = 500
    penalty: float = 3.0


@dataclasses.dataclass(frozen=True)
class Options(Recipe):
    """The `fusion.*` keys. It is also the grid's recipe."""

    epochs: int = 5
    batch_size: int = 256
    learning_rate: float = 0.1
    drops: tuple[float, ...] = (1 / 3, 2 / 3)
    weight_decay: float = 1e-4
    combiner: str = "transfer"
    alphas: tuple[float, ...] = _GRID
    betas: tuple[float, ...] = _GRID
    views: int = 0
    seeds: int = 1
    pooling: str = "max"
    mirror: bool = False
    negatives_below: int = 3
    grid_bytes: int = 4 << 30
    replay: ReplayOptions = ReplayOptions()

    @property
    def replays(self) -> bool:
        return self.combiner == "replay"


def check(options: Options, network: Branching) -> None:
    choices = {"combiner": ("transfer", "logits", "replay"), "pooling": ("max", "mean")}
    for name, allowed in choices.items():
        value = getattr(options, name)
        require(f"fusion.{name}", value, value in allowed, f"one of {', '.join(allowed)}")
    for name, values in {"alphas": options.alphas, "betas": options.betas}.items():
        shares = bool(values) and all(0 <= value <= 1 for value in values)
        require(f"fusion.{name}", list(values), shares, "some numbers from 0 to 1")
    for name, count in {"seeds": options.seeds, "replay.rank": options.replay.rank}.items():
        require(f"fusion.{name}", count, count > 0, "a number above 0")
    require("fusion.sizes", options.sizes, not options.sizes, "none: the grid reads stored scores")


def _stale_on_add(change: Change) -> list[str]:
    options: Options = change.options
    common.fixed_keys(*_STATISTICS_KEYS)(change)
    if options.seeds > 1:
        raise InputError("`add` can't redraw old exemplars. Give --config.fusion.seeds=1.")
    if options.replays and change.touches("fusion.combiner"):
        raise InputError(
            "The run keeps no class statistics for 'replay'. First `refit` it with "
            "--config.fusion.combiner=replay, which needs its original data."
        )
    dropped = ["redrawn*"]
    dropped += ["scores/views*"] if change.touches(*_VIEW_KEYS) else []
    return dropped + ([] if options.replays else ["statistics/*"])


def _stale_on_refit(change: Change) -> list[str]:
    for key in change.keys:
        if not key.startswith(_STAGE_TWO_KEYS) or key == "fusion.negatives_below":
            raise InputError(
                f"`refit` keeps the branches, so it can't change {key!r}. Change only stage II "
                "(fusion.*, memory.*), or use `train`."
            )
    redraws = change.touches("memory.per_class", "memory.total", "fusion.seeds")
    measures = change.touches("fusion.combiner", *_STATISTICS_KEYS)
    needy = redraws + (measures if change.options.replays else [])
    if needy and not change.has_images:
        raise InputError(
            f"Changing {needy[0]!r} needs the original training images: the run keeps no "
            "exemplars or class statistics for these settings. For a run made by `train`, give "
            "them with --config.data.path=FOLDER."
        )
    dropped = ["rules", "notes", *(["statistics/*"] if measures else [])]
    # Replay herds its exemplars as it measures, and a fixed total has cut the early steps' own.
    if change.has_images and (redraws or measures or change.shrinks_memory):
        dropped += ["exemplars/*", "redrawn*", "statistics/*"]
    return dropped


def stale(change: Change) -> list[str]:
    return _stale_on_refit(change) if change.command == "refit" else _stale_on_add(change)
