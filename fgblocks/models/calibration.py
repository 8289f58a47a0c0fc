"""Fit the blocks that start from data, each on a sample of its own input."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ..backbones.trace import dry_run
from ..graph.chain import Features, own_map
from ..graph.combinators import Each
from ..graph.step import can, join, names_step, unwrap
from ..ops.numerics import widen
from ..ops.sets import check_mask, frames_to_set, members_of
from ..spec.errors import suggest
from ..spec.protocols import Calibrates
from .model import Model


def calibrate(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    seed: int = 0,
    only: str | Iterable[str] | None = None,
    resources: Mapping[str, Any] | None = None,
    supervised: bool = False,
    forward: Callable[[Any], object] | None = None,
) -> None:
    """Fit each block that has a `calibrate` method, in order and in place.

    Args:
        model: A built model, a standalone block, or any module that holds such blocks.
        batches: A list or a DataLoader, which is read once per block. Each batch is `x`,
            `(x, anything...)`, or a mapping with `input` and optionally `mask`.
        seed: Seeds the sampling, the fits and a shuffling loader.
        only: Names or paths of the steps to fit; by default all.
        resources: What blocks may ask for, such as `class_embeddings`.
        supervised: Let blocks use the labels, so that `classifier` is fitted in closed form.
            Batches are then `(x, labels)`, or have `label` and optionally `group`.
        forward: Runs the model on a batch, if `model(x)` does not.
    """
    if isinstance(batches, Iterator):
        raise TypeError(
            "batches is read once per block, which a generator or an iterator cannot do; "
            "pass a list or a DataLoader"
        )
    if isinstance(batches, Tensor | Mapping):
        raise TypeError("batches must hold batches; wrap a single one in a list")
    model = unwrap(model)
    for path in _chosen([path for path, _ in calibratable(model)], only):
        calibrate_block(model, path, batches, seed, resources, supervised, forward)


def calibrate_block(
    model: nn.Module,
    path: str,
    batches: Iterable[Any],
    seed: int = 0,
    resources: Mapping[str, Any] | None = None,
    supervised: bool = False,
    forward: Callable[[Any], object] | None = None,
) -> "BlockInput | None":
    """Fit one block. Returns what it saw and reported, or None if it could not be fitted."""
    block = dict(calibratable(model))[path]
    # The innermost built model around the block knows its classes, and notes that it is fitted.
    owners = [m for m in model.modules() if isinstance(m, Model) and block in set(m.modules())]
    config = owners[-1].config if owners else None
    names = config.class_names if config else None
    # Fits run on the CPU and in full precision, whatever the caller's defaults are.
    with torch.device("cpu"), torch.autocast("cpu", enabled=False):
        generator = torch.Generator().manual_seed(seed)
        data = BlockInput(
            generator, resources or {}, names, supervised, model, block, batches, forward
        )
        try:
            with dry_run(model, seed), torch.no_grad():
                fitted = block.calibrate(data) is not False
        except ValueError as error:
            kind = NoDataError if isinstance(error, NoDataError) else ValueError
            raise kind(f"cannot calibrate {path or 'the block'}: {error}") from error
    if config and fitted:
        own_path = next(p for p, module in calibratable(owners[-1]) if module is block)
        if own_path not in config.calibrated:
            config.calibrated.append(own_path)
        config.min_probability = None  # Any fit changes the scores of which it made a promise.
        if data.held_out:  # They belonged to the scores that this fit has replaced.
            config.forget_confidence()
    return data if fitted else None


def calibrate_without_data(
    model: Model, resources: Mapping[str, Any] | None, paths: Iterable[str]
) -> list[str]:
    """Fit those steps at `paths` that need only `resources`, and return their paths."""
    fitted, able = [], dict(calibratable(model))
    for path in filter(able.__contains__, paths):
        with suppress(NoDataError):
            if calibrate_block(model, path, [], resources=resources):
                fitted.append(path)
    return fitted


def check_resources(model: Model, resources: Mapping[str, Any] | None) -> None:
    """Let the blocks that give scores refuse their `resources` before any photo is read."""
    if resources:
        scorers = [path for path, step in model.blocks() if step.gives.kind == "scores"]
        calibrate_without_data(model, resources, scorers)


def uncalibrated(model: Model) -> list[str]:
    """Return the paths of the blocks that need calibration, and have not had it."""
    return [
        path
        for path, block in calibratable(model)
        if getattr(block, "needs_calibration", True) and path not in model.config.calibrated
    ]


def calibratable(module: nn.Module, path: str = "") -> Iterator[tuple[str, Any]]:
    """Return the outermost modules that have a `calibrate` method, with their paths."""
    module = unwrap(module)
    if isinstance(module, Model):
        yield from calibratable(module.steps, path)
    elif can(module, Calibrates):
        yield path, module
    else:
        for name, child in module.named_children():
            yield from calibratable(child, join(path, name))


def _chosen(paths: list[str], only: str | Iterable[str] | None) -> list[str]:
    if only is None:
        return paths
    names = [only] if isinstance(only, str) else list(only)
    for name in names:
        if not any(names_step(name, path) for path in paths):
            raise ValueError(
                f"only={name!r} names no step that calibrates.{suggest(name, paths)} "
                f"These do: {', '.join(paths) or 'none'}."
            )
    return [path for path in paths if any(names_step(name, path) for name in names)]


class NoDataError(ValueError):
    """A block asked for descriptors, and the batches gave none."""


class _Reached(Exception):
    """Carries a block's input out of the forward pass, whose rest is not needed."""


@dataclass
class BlockInput:
    """The `CalibrationData` of one block."""

    generator: torch.Generator
    resources: Mapping[str, Any]
    class_names: list[str] | None
    supervised: bool
    _model: nn.Module
    _block: nn.Module
    _batches: Iterable[Any]
    _forward: Callable[[Any], object] | None
    held_out: tuple[Tensor, Tensor] | None = None
    # If the block asked for labels: the group, and the batches' "row", of each descriptor given.
    given: tuple[Tensor, Tensor] | None = None

    def sample(self, n: int) -> Tensor:
        return self._smallest_keys(([rows] for _, rows, _ in self._descriptors()), n)[0]

    def labelled(self, n: int) -> tuple[Tensor, Tensor, Tensor]:
        if not self.supervised:
            raise ValueError("it needs labels; pass supervised=True, and batches that hold them")
        descriptors, labels, groups, rows = self._smallest_keys(self._labelled_descriptors(), n)
        self.given = groups, rows
        return descriptors, labels, groups

    def report_held_out(self, groups: Tensor, scores: Tensor) -> None:
        self.held_out = groups, scores

    def held_out_rows(self) -> tuple[list[int], Tensor] | None:
        """Return the rows that got held-out scores, in order, and the first scores of each.

        A block reports by group, so the k-th scores of a group belong to its k-th descriptor.
        """
        if self.held_out is None or self.given is None:
            return None
        waiting = defaultdict[int, deque[int]](deque)
        for group, row in zip(*(column.tolist() for column in self.given), strict=True):
            waiting[group].append(row)
        first: dict[int, int] = {}
        for index, group in enumerate(self.held_out[0].tolist()):
            if waiting[group]:
                first.setdefault(waiting[group].popleft(), index)
        return sorted(first), self.held_out[1][[first[row] for row in sorted(first)]]

    def _smallest_keys(self, tables: Iterable[list[Tensor]], n: int) -> list[Tensor]:
        """Sample n rows of the tables uniformly, by keeping those with the smallest random keys."""
        parts: list[list[Tensor]] = []  # the keys, then the columns
        held, bar = 0, 1.0

        def keep_smallest() -> None:
            nonlocal held, bar
            held, bar = n, float(torch.cat([part[0] for part in parts]).kthvalue(n).values)
            for part in parts:
                part[:] = [column[part[0] <= bar] for column in part]

        for rows, *others in tables:
            keys = torch.rand(len(rows), generator=self.generator, dtype=torch.float64)
            keep = keys < bar
            rows = widen(rows[keep.to(rows.device)].cpu())
            if not rows.isfinite().all():
                raise ValueError(
                    "its input holds NaN or infinity; mask padding, and check the data"
                )
            parts.append([keys[keep], rows, *(column[keep] for column in others)])
            held += len(rows)
            if held > 1.25 * n:
                keep_smallest()
        if not held:
            raise NoDataError("the batches are empty, or hold only padding")
        if held > n:
            keep_smallest()
        # Each part is freed as it is copied, so the sample is never in memory twice.
        joined = [column.new_empty(held, *column.shape[1:]) for column in parts[0][1:]]
        while parts:
            keys, *columns = parts.pop()
            for whole, column in zip(joined, columns, strict=True):
                whole[held - len(keys) : held] = column
            held -= len(keys)
        return joined

    def _labelled_descriptors(self) -> Iterator[list[Tensor]]:
        seen = 0
        for batch, rows, owners in self._descriptors():
            named = _named(batch)
            labels = _labels(named.get("label"))
            if len(owners) and int(owners.max()) >= len(labels):
                raise ValueError(f"a batch has {len(labels)} labels, but more samples")
            counted = seen + torch.arange(len(labels))
            seen += len(labels)
            numbers = [counted if named.get(k) is None else named[k] for k in ("group", "row")]
            yield [rows, *(torch.as_tensor(column).cpu()[owners] for column in (labels, *numbers))]

    def _descriptors(self) -> Iterator[tuple[Any, Tensor, Tensor]]:
        """Yield each batch, the block's valid descriptors, and the sample that each is from."""
        around = [
            module
            for module in self._model.modules()
            if isinstance(module, Each) and any(self._block is m for m in module.modules())
        ]
        owners: list[Tensor] = []  # of each level's rows, from the outermost `each` inwards

        def enter(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            owners.append(_member_owners(args[0], kwargs.get("mask")))

        def stop(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            raise _Reached(args[0], args[1] if len(args) > 1 else kwargs.get("mask"))

        for batch in self._batches:
            owners.clear()
            try:
                with ExitStack() as hooks:
                    for each in around:
                        hooks.push(each.register_forward_pre_hook(enter, with_kwargs=True))
                    hooks.push(self._block.register_forward_pre_hook(stop, with_kwargs=True))
                    (self._forward or self._run)(batch)
            except _Reached as reached:
                rows, samples = _valid_rows(*reached.args)
            else:
                continue
            for level in reversed(owners):
                samples = level[samples]
            yield batch, rows, samples

    def _run(self, batch: Any) -> None:
        named = _named(batch)
        x, mask = named.get("input"), named.get("mask")
        if not isinstance(x, Tensor):
            raise TypeError(
                "each batch must be a tensor, a tuple that starts with one, or a mapping with "
                f"'input' and optionally 'mask'; got {type(batch).__name__}"
            )
        like = next(chain(self._model.parameters(), self._model.buffers()), x)
        masks = {} if mask is None else {"mask": mask.to(like.device)}
        self._model(x.to(like.device), **masks)


def _named(batch: Any) -> Mapping[str, Any]:
    if isinstance(batch, tuple | list):
        return dict(zip(("input", "label"), batch, strict=False))
    return batch if isinstance(batch, Mapping) else {"input": batch}


def _labels(found: Any) -> Tensor:
    if found is None:
        raise ValueError("supervised=True needs batches that are (x, labels) or have 'label'")
    labels = torch.as_tensor(found).cpu()
    if labels.ndim != 1 or labels.is_floating_point():
        raise ValueError(
            f"labels must be one integer a sample, got {labels.dtype} of {tuple(labels.shape)}"
        )
    if len(labels) and labels.min() < 0:
        raise ValueError(f"labels must be from 0 up, but one is {int(labels.min())}")
    return labels.long()


def _member_owners(x: Features, mask: Tensor | None) -> Tensor:
    members = members_of(own_map(x))
    return (torch.ones(members.shape[:2]) if mask is None else mask.cpu()).nonzero()[:, 0]


def _valid_rows(x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the descriptors, (n, D), and the index of each one's sample."""
    if x.ndim == 5:
        x, mask = frames_to_set(x, mask)
    x = x[:, None] if x.ndim == 2 else members_of(x)
    if mask is not None:
        check_mask(mask, x)
    return x.flatten(0, 1) if mask is None else x[mask], _member_owners(x, mask)
