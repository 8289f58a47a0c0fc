"""Train several heads on frozen backbones, and score each on the test photos."""

import copy
import json
import math
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from accelerate import Accelerator

from ..models.build import build_head, build_model
from ..models.calibration import calibrate
from ..models.model import Model
from ..spec.parser import parse, unparse
from .data import Splits
from .engine import (
    Phase,
    Scores,
    Settings,
    calibration_batches,
    check_trainable,
    place,
    score,
    start,
)
from .features import Features, extract
from .views import Views


@dataclass(frozen=True)
class Plan:
    epochs: int = 6
    views: int = 2  # stored per training photo
    pretrained: bool = True
    input_size: int | None = None


@dataclass(frozen=True)
class Outcome:
    spec: str
    seed: int
    test: Scores
    width: int  # of what the last block reads
    parameters: int  # trained ones
    seconds: float  # without the stored features
    losses: list[float]  # by epoch, as is `validation`
    validation: list[float]
    best_epoch: int


def compare(
    specs: Sequence[str],
    splits: Splits,
    plan: Plan,
    settings: Settings,
    seeds: Sequence[int],
    resources: Mapping[str, Any] | None = None,
) -> Iterator[Outcome]:
    """One outcome per seed and spec, as each finishes."""
    accelerator = start()
    if accelerator.num_processes > 1:
        raise ValueError("compare runs in one process; start it without a launcher")
    names, options = (
        splits.class_names,
        {"input_size": plan.input_size, "pretrained": plan.pretrained},
    )
    photos = [*splits.train, *splits.val, *splits.test]
    fitted = len(splits.train) + len(splits.val)
    torch.manual_seed(settings.seed)

    # A spec that starts with one backbone trains its head on stored maps; others see the photos.
    backbones: dict[str, Model] = {}
    stems = {spec: _stem(spec) for spec in specs}

    def build(spec: str) -> Model:
        if (stem := stems[spec]) is None:
            return build_model(spec, class_names=names, **options)  # type: ignore[arg-type]
        if stem not in backbones:
            backbones[stem] = build_model(stem, **options)  # type: ignore[arg-type]
        head = unparse(parse(spec)[1:])
        return build_head(head, backbones[stem].output_shape, class_names=names)

    for spec in specs:  # Every spec is refused now or never.
        check_trainable(build(spec), photos, resources)

    alike = defaultdict(list)
    for name, backbone in backbones.items():
        alike[json.dumps(backbone.pretrained_cfg)].append(name)
    keys = [(i, v) for i in range(len(photos)) for v in range(plan.views if i < fitted else 1)]
    stored: dict[str, Features] = {}
    for group in alike.values():
        views = Views(photos, backbones[group[0]].pretrained_cfg, names, settings.seed)
        stores = extract(accelerator, [backbones[s] for s in group], views, keys, settings.workers)
        stored.update(zip(group, stores, strict=True))

    for seed in seeds:
        for spec in specs:
            torch.manual_seed(seed)
            model, stem = build(spec), stems[spec]
            data = stored[stem] if stem else Views(photos, model.pretrained_cfg, names, seed)
            # A worker process would share the feature file's position.
            own = replace(settings, seed=seed, workers=0 if stem else settings.workers)
            yield _fit(accelerator, spec, model, data, splits, plan, own, resources)
    for store in stored.values():
        store.file.close()


def _stem(spec: str) -> str | None:
    terms = parse(spec)
    return unparse(terms[:1]) if len(terms) > 1 and not terms[0].chains else None


def _fit(
    accelerator: Accelerator,
    spec: str,
    model: Model,
    data: Any,
    splits: Splits,
    plan: Plan,
    settings: Settings,
    resources: Mapping[str, Any] | None,
) -> Outcome:
    began = time.perf_counter()
    train = range(len(splits.train))
    both = range(len(train) + len(splits.val))
    val, test = both[len(train) :], range(len(both), len(both) + len(splits.test))
    model.freeze_backbone()
    place(model, accelerator.device)
    batches = calibration_batches(data, train, settings)
    calibrate(model, batches, seed=settings.seed, resources=resources)

    def run(phase: Phase, epoch: int, label: str) -> float:
        return phase.train(epoch, lambda row: (row + epoch) % plan.views, label)

    phase = Phase(accelerator, model, data, train, plan.epochs, settings)
    losses, validation, best_epoch, best = [], [], 0, None
    for epoch in range(plan.epochs):
        losses.append(run(phase, epoch, "training"))
        validation.append(score(accelerator, model, data, val, settings).top1)
        # A later epoch has seen more, so it wins unless it is behind by more than chance.
        peak = max(validation)
        if validation[-1] >= peak - math.sqrt(peak * (100 - peak) / len(val)):
            best_epoch, best = epoch + 1, copy.deepcopy(model.state_dict())
    assert best is not None
    model.load_state_dict(best)

    epochs = math.ceil(best_epoch * 2 / 3)
    phase = Phase(accelerator, model, data, both, epochs, settings)
    for epoch in range(epochs):
        run(phase, epoch, "refitting")
    return Outcome(
        spec,
        settings.seed,
        score(accelerator, model, data, test, settings),
        width=list(model.blocks())[-1][2].takes.dim,
        parameters=sum(p.numel() for p in model.parameters() if p.requires_grad),
        seconds=time.perf_counter() - began,
        losses=losses,
        validation=validation,
        best_epoch=best_epoch,
    )
