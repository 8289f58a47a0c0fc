"""Fit the blocks that start from data."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ..backbones.trace import dry_run
from ..ops.numerics import full_precision, widen
from ..ops.sets import check_mask, frames_to_set, map_to_set
from ..spec.errors import suggest
from .model import Model, unwrap


def calibrate(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    seed: int = 0,
    only: str | Iterable[str] | None = None,
    resources: Mapping[str, Any] | None = None,
) -> None:
    """Fit each block that has a `calibrate` method, in order and in place.

    Args:
        model: A built model, a standalone block, or any module that holds such blocks.
        batches: A list or a DataLoader, which is read once per block. Each batch is `x`,
            `(x, anything...)`, or a mapping with `input` and optionally `mask`.
        seed: Seeds the sampling, the fits and a shuffling loader.
        only: Names or paths of the steps to fit; by default all.
        resources: What blocks may ask for, such as `class_embeddings`.
    """
    if isinstance(batches, Iterator):
        raise TypeError(
            "batches is read once per block, which a generator or an iterator cannot do; "
            "pass a list or a DataLoader"
        )
    if isinstance(batches, Tensor | Mapping):
        raise TypeError("batches must hold batches; wrap a single one in a list")
    model = unwrap(model)
    recipe = model.recipe if isinstance(model, Model) else None
    for path, block in _chosen(dict(calibratable(model)), only).items():
        generator = torch.Generator().manual_seed(seed)
        names = recipe.class_names if recipe else None
        data = _Data(generator, resources or {}, names, model, block, batches)
        with dry_run(model, seed), torch.no_grad():
            try:
                with full_precision(torch.empty(0, device="cpu")):
                    fitted = block.calibrate(data) is not False
            except ValueError as error:
                raise ValueError(f"cannot calibrate {path or 'the block'}: {error}") from error
        if recipe and fitted and path not in recipe.calibrated:
            recipe.calibrated.append(path)


def calibratable(module: nn.Module, path: str = "") -> Iterator[tuple[str, Any]]:
    """The outermost modules that have a `calibrate` method, with their paths."""
    if isinstance(module, Model):
        module = module.steps
    # A step of that name is a child module, not a method.
    if hasattr(type(unwrap(module)), "calibrate"):
        yield path, module
    else:
        for name, child in module.named_children():
            yield from calibratable(child, f"{path}.{name}" if path else name)


def _chosen(blocks: dict[str, Any], only: str | Iterable[str] | None) -> dict[str, Any]:
    if only is None:
        return blocks
    names = [only] if isinstance(only, str) else list(only)
    for name in names:
        if not any(names_step(name, path) for path in blocks):
            raise ValueError(
                f"only={name!r} names no step that calibrates.{suggest(name, blocks)} "
                f"These do: {', '.join(blocks) or 'none'}."
            )
    return {p: block for p, block in blocks.items() if any(names_step(n, p) for n in names)}


def names_step(name: str, path: str) -> bool:
    """Whether `name` is `path`, or a run of its parts."""
    return f".{name}." in f".{path}."


class _Reached(Exception):
    """Carries a block's descriptors out of the forward pass, whose rest is not needed."""


@dataclass(frozen=True)
class _Data:
    generator: torch.Generator
    resources: Mapping[str, Any]
    class_names: list[str] | None
    _model: nn.Module
    _block: nn.Module
    _batches: Iterable[Any]

    def sample(self, n: int) -> Tensor:
        """A uniform sample: the rows with the n smallest random keys, in bounded memory."""
        keys, rows, held, bar = [], [], 0, 1.0
        for descriptors in self._descriptors():
            drawn = torch.rand(len(descriptors), generator=self.generator, dtype=torch.float64)
            keep = drawn < bar
            keys.append(drawn[keep])
            rows.append(widen(descriptors[keep.to(descriptors.device)].cpu()))
            if not rows[-1].isfinite().all():
                raise ValueError(
                    "its input holds NaN or infinity; mask padding, and check the data"
                )
            held += len(keys[-1])
            if held > 1.25 * n:
                smallest, index = torch.cat(keys).topk(n, largest=False)
                keys, rows, held, bar = [smallest], [torch.cat(rows)[index]], n, float(smallest[-1])
        if not rows:
            raise ValueError("the batches are empty, or hold only padding")
        joined = torch.cat(rows)
        return joined if held <= n else joined[torch.cat(keys).topk(n, largest=False).indices]

    def _descriptors(self) -> Iterator[Tensor]:
        def stop(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            raise _Reached(_valid_rows(*args, **kwargs))

        tensor = next(chain(self._model.parameters(), self._model.buffers()), None)
        for batch in self._batches:
            x, mask = _split(batch)
            device = x.device if tensor is None else tensor.device
            masks = {} if mask is None else {"mask": mask.to(device)}
            try:
                with self._block.register_forward_pre_hook(stop, with_kwargs=True):
                    self._model(x.to(device), **masks)
            except _Reached as reached:
                yield reached.args[0]


def _split(batch: Any) -> tuple[Tensor, Tensor | None]:
    x, mask = batch, None
    if isinstance(batch, Mapping):
        x, mask = batch.get("input"), batch.get("mask")
    elif isinstance(batch, tuple | list) and batch:
        x = batch[0]
    if not isinstance(x, Tensor):
        raise TypeError(
            "each batch must be a tensor, a tuple that starts with one, or a mapping with "
            f"'input' and optionally 'mask'; got {type(batch).__name__}"
        )
    return x, mask


def _valid_rows(x: Tensor, mask: Tensor | None = None) -> Tensor:
    if x.ndim == 5:
        x, mask = frames_to_set(x, mask)
    elif x.ndim == 4:
        x = map_to_set(x)
    if mask is None:
        return x.reshape(-1, x.shape[-1])
    check_mask(mask, x)
    return x[mask]
