"""How a model is trained, as plain data: read from TOML, checked, and suited to a model."""

import logging
import math
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import MISSING, asdict, dataclass, fields, is_dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import timm.optim
import tomli_w
import torch

from ..files import check_replaceable, writing
from ..models.model import Model
from ..options.declaring import check_number
from ..photos.preprocessing import CROP_AREA
from ..saving.folder import RECIPE
from ..spec.errors import suggest
from ..tasks.task import Task
from .preparing import chosen_mirror
from .throwaway import can_be_thrown_away

log = logging.getLogger("fgblocks")

SHIPPED = {path.stem: path for path in sorted(Path(__file__).with_name("recipes").glob("*.toml"))}
TRANSFORMER_LR = 1e-5
RELATIVE_RATE, FULL_RATE_BLOCKS = 6e-3, 3

# Numbers are 0 or more, unless they have these bounds. None is spelled "auto".
Count = Annotated[int, 1, math.inf]
Share = Annotated[float, 0, 1]


@dataclass(frozen=True, kw_only=True)
class Phase:
    """Some epochs with an optimiser and a schedule of their own."""

    epochs: Count
    train: Literal["head", "all"] = "all"
    optimizer: str = "adamw"
    momentum: Share = 0.9
    lr: float
    backbone_lr: float | None  # A file that leaves it out means `lr`.
    weight_decay: float = 0.0
    schedule: Literal["constant", "cosine", "step"] = "cosine"
    warmup_epochs: float = 0.0
    decay_epochs: Count = 30  # of the step schedule
    decay_rate: Share = 0.1

    def __post_init__(self) -> None:
        name = self.optimizer
        if name not in (known := timm.optim.list_optimizers()):
            raise ValueError(f"timm has no optimizer {name!r}.{suggest(name, map(str, known))}")
        try:
            timm.optim.get_optimizer_class(name)
        except (ImportError, AssertionError) as error:
            raise ValueError(f"the optimizer {name} cannot be used here: {error}") from error
        if self.momentum != Phase.momentum and not timm.optim.get_optimizer_info(name).has_momentum:
            raise ValueError(f"the optimizer {name} takes no momentum")
        decay = (self.decay_epochs, self.decay_rate)
        if self.schedule != "step" and decay != (Phase.decay_epochs, Phase.decay_rate):
            raise ValueError('decay_epochs and decay_rate need schedule = "step"')

    @property
    def name(self) -> str:
        return "head" if self.train == "head" else "fine-tuning"

    def lasting(self, epochs: int) -> "Phase":
        """Return it at another length, with the same share of warm-up."""
        warmup = round(self.warmup_epochs * epochs / self.epochs, 9)
        return replace(self, epochs=epochs, warmup_epochs=warmup)


@dataclass(frozen=True, kw_only=True)
class Augment:
    """What an epoch shows of each photo."""

    mirror: bool | None = None  # None lets the photos decide, label by label
    # 0 draws a new crop in every epoch. More take turns among so many fixed views: the centre,
    # its mirror image, and then random crops.
    views: int | None = 0
    scale: tuple[Share, Share] = CROP_AREA
    trim: Share | None = None  # in place of `scale`, the most of a side that a squashed photo loses
    auto_augment: str = ""
    mixup: float = 0.0

    def __post_init__(self) -> None:
        if not 0 < self.scale[0] <= self.scale[1]:
            raise ValueError(f"scale is a least area above 0 and a greatest, got {[*self.scale]}")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """All that decides how a model trains. docs/training.md explains the keys."""

    start: Literal["given", "calibrated", "fitted"] = "fitted"
    keep: Literal["best", "last"] = "best"
    monitor: Literal["score", "loss"] = "score"
    validations: int = 0  # in the whole run; 0 is one after each epoch
    margin: float = 0.0  # standard errors that count as a tie
    go_on: Share = 0.0  # of the kept epoch's length, with the validation photos included
    average: tuple[Share, ...] = ()  # shares of the starting weights, of which the best is kept
    temporary_classifier: bool = False  # see throwaway.py
    batch_size: Count = 32
    accumulate: Count = 1
    label_smoothing: Share = 0.0
    unfreeze: int = 0  # how many of the backbone's last blocks train; 0 is all
    update_statistics: bool | None = None
    augment: Augment = Augment()
    phase: tuple[Phase, ...]

    def __post_init__(self) -> None:
        if self.temporary_classifier and not self.needs_validation:
            raise ValueError('temporary_classifier is refitted with held-out photos: keep = "best"')
        if (self.average[1:] or self.margin or self.go_on) and not self.needs_validation:
            raise ValueError('margin, go_on and several shares in average need keep = "best"')
        if self.go_on and (self.temporary_classifier or self.average):
            raise ValueError("go_on would undo the refit or the average that was validated")

    @property
    def epochs(self) -> int:
        return sum(phase.epochs for phase in self.phase)

    @property
    def trains_backbone(self) -> bool:
        return any(phase.train == "all" for phase in self.phase)

    @property
    def needs_validation(self) -> bool:
        return self.keep == "best"

    def to_dict(self) -> dict[str, Any]:
        """Return every key as TOML has it, which `read_recipe` takes back."""
        return asdict(self, dict_factory=lambda d: {k: "auto" if v is None else v for k, v in d})

    def save(self, folder: Path) -> None:
        """Write `recipe.toml`. One that a resumed run finds edited or copied is left alone."""
        with suppress(ValueError):
            check_replaceable(folder / RECIPE)
            with writing(folder / RECIPE) as draft:
                draft.write_text(tomli_w.dumps(self.to_dict()), encoding="utf-8")


def read_recipe(source: Any) -> Recipe:
    """Read and check a recipe, given as the name of a shipped one, a path or a mapping."""
    if not isinstance(source, str | PathLike):
        return _checked(Recipe, source, "recipe")
    if not (path := SHIPPED.get(str(source), Path(source))).is_file():
        raise ValueError(
            f"the recipe {str(source)!r} is no file, and none of {', '.join(SHIPPED)}."
            + suggest(str(source), SHIPPED)
        )
    try:
        return _checked(Recipe, tomllib.loads(path.read_text("utf-8-sig")), "recipe")
    except (tomllib.TOMLDecodeError, UnicodeError) as error:
        raise ValueError(f"{path} is not valid TOML: {error}") from error


def _checked(kind: Any, value: Any, key: str) -> Any:
    """Return `value` as the type `kind`, or say what is wrong with it."""
    origin, parts = get_origin(kind), get_args(kind)
    if type(None) in parts:
        is_auto = value in (None, "auto")
        return None if is_auto else _checked(parts[0], value, f'{key}, if not "auto",')
    if is_dataclass(kind):
        return _table(kind, value, key)
    if origin is tuple:
        if not isinstance(value, list | tuple) or (... not in parts and len(value) != len(parts)):
            wanted = "a list" if ... in parts else "two numbers"
            wanted += " of tables, each headed [[phase]]" if parts[0] is Phase else ""
            raise ValueError(f"{key} must be {wanted}, got {value!r}")
        return tuple(_checked(parts[0], one, key) for one in value)
    if origin is Literal and value not in parts:
        hint = suggest(str(value), parts)
        raise ValueError(f"{key} must be one of {', '.join(parts)}, got {value!r}.{hint}")
    if kind in (str, bool) and not isinstance(value, kind):
        raise ValueError(
            f"{key} must be {'text' if kind is str else 'true or false'}, got {value!r}"
        )
    if origin is Annotated or kind in (int, float):
        number, least, most = parts or (kind, 0, math.inf)
        check_number(key, value, number, least, most)
        return number(value)
    return value


def _table(kind: Any, values: Any, key: str) -> Any:
    if not isinstance(values, Mapping):
        raise ValueError(f"{key} must be a table of keys, got {values!r}")
    known = {field.name: field for field in fields(kind)}
    for name in sorted(values.keys() - known.keys(), key=str):
        hint = suggest(str(name), known) or f" Its keys are {', '.join(known)}."
        raise ValueError(f"{key} has no key {name!r}.{hint}")
    values = {**values, "backbone_lr": values.get("backbone_lr", values.get("lr"))}
    for name, field in known.items():
        if field.default is MISSING and name not in values:
            raise ValueError(f"{key} needs the key {name!r}")
    given = (name for name in known if name in values)
    return kind(**{n: _checked(known[n].type, values[n], f"{key}.{n}") for n in given})


def default_recipe(options: Any, model: Model, task: Task) -> str:
    """Name the recipe that `train` takes if it is given none."""
    head_alone = options.head_epochs == (options.epochs or read_recipe("refit").epochs)
    return "refit" if can_be_thrown_away(model, task) and not head_alone else "two-phase"


def resolve_recipe(options: Any, default: str, model: Model, task: Task) -> Recipe:
    """Return `options.recipe` or else `default`, as `model` will follow it.

    Each flag that `options` has, and that is not None, overrides its key. Every "auto" is settled
    but those of `mirror` and `trim`. A phase with nothing to train is dropped, so none may be left.
    """

    def flags(*names: str) -> dict[str, Any]:
        return {n: value for n in names if (value := getattr(options, n, None)) is not None}

    recipe = read_recipe(default if options.recipe is None else options.recipe)
    keys = ("batch_size", "accumulate", "label_smoothing", "unfreeze", "update_statistics")
    recipe = replace(recipe, **flags(*keys))
    rate = _backbone_lr(recipe, model, task)
    phases = [replace(p, backbone_lr=rate) if p.backbone_lr is None else p for p in recipe.phase]
    phases = [replace(p, **flags("lr", "backbone_lr")) for p in phases]
    groups = (g for g in model.param_groups(0) if any(p.requires_grad for p in g["params"]))
    parts, lengths = {g["name"].split("_")[0] for g in groups}, flags("epochs", "head_epochs")
    if options.recipe is None and recipe.trains_backbone and len(parts) == 1:
        # The default gives all its epochs to the only part that can learn.
        only = lengths.get("epochs", recipe.epochs) if "head" in parts else 0
        lengths["head_epochs"] = only or lengths.get("head_epochs", 0)
    phases = _divided(phases, **lengths)
    able = [p for p in phases if "head" in parts or (parts and p.train == "all")]
    if skipped := sum(p.epochs for p in phases if p not in able):
        log.info("The head of %s has no weights to train: skipping %d epochs.", model.spec, skipped)
    recipe = replace(recipe, phase=tuple(able))
    augment = replace(recipe.augment, **flags("mirror", "views"))
    if augment.mirror is None:
        augment = replace(augment, mirror=chosen_mirror(options, task, model))
    stored = bool(flags("cache") and recipe.unfreeze)
    if augment.views is None:
        # Stored features hold no random crops, and two crops of a place may have little in common.
        whole = stored or not task.mirror or not recipe.trains_backbone
        augment = replace(augment, views=1 + (augment.mirror is not False) if whole else 0)
    if recipe.update_statistics is None:
        recipe = replace(recipe, update_statistics=not (options.pretrained or stored))
    return replace(recipe, augment=augment)


def _divided(phases: list[Phase], epochs: int = 0, head_epochs: int | None = None) -> list[Phase]:
    """Share `epochs` among the phases as their lengths do. `head_epochs` of them come first."""
    if not phases:
        raise ValueError("a recipe needs at least one [[phase]]")
    epochs, first = epochs or sum(phase.epochs for phase in phases), []
    if head_epochs is not None:
        if head_epochs > epochs:
            raise ValueError(f"--head-epochs is part of --epochs, so it can be at most {epochs}")
        first = [replace(phases[0], train="head").lasting(head_epochs)]
        phases, epochs = [p for p in phases if p.train == "all"] or phases, epochs - head_epochs
    total, left = sum(phase.epochs for phase in phases), epochs
    for phase in phases[:-1]:
        first.append(phase.lasting(min(left, max(1, epochs * phase.epochs // total))))
        left -= first[-1].epochs
    return [phase for phase in (*first, phases[-1].lasting(left)) if phase.epochs]


def _backbone_lr(recipe: Recipe, model: Model, task: Task) -> float:
    if recipe.temporary_classifier:
        return relative_rate(model, recipe.unfreeze)
    is_transformer = any(backbone.is_transformer for _, backbone in model.backbones())
    return TRANSFORMER_LR if is_transformer else task.backbone_lr


def relative_rate(model: Model, unfreeze: int | None) -> float:
    """Return a learning rate for the backbone: 0.006 of the typical size of its weights.

    Adam's steps ignore that size, which differs eightfold between two pretrained ResNet-18s. When
    more than three blocks of a transformer train, they share the rate of three.
    """
    rates = []
    for _, backbone in model.backbones():
        sizes = [p.detach().square().mean().sqrt() for p in backbone.parameters() if p.ndim > 1]
        blocks = len(backbone.block_paths[-(unfreeze or 0) :]) if backbone.is_transformer else 0
        share = FULL_RATE_BLOCKS / max(FULL_RATE_BLOCKS, blocks)
        rates += [RELATIVE_RATE * share * float(torch.stack(sizes).median())] if sizes else []
    return float(f"{min(rates, default=0):.2g}")
