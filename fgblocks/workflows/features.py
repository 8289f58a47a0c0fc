"""Run frozen backbones once, and keep their maps for many heads."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from tempfile import SpooledTemporaryFile
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.utils.data import Dataset

from ..backbones.trace import same
from ..models.model import Model
from .engine import Key, loader, place, progress
from .views import Views

IN_MEMORY_BYTES = 128 << 20


class Features(Dataset[dict[str, Any]]):
    """Maps and targets by (photo, view). Past `IN_MEMORY_BYTES` they move to a temporary file."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape
        self.file = SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115
        self.places: dict[Key, tuple[int, dict[str, Any]]] = {}

    def append(self, keys: Sequence[Key], maps: Tensor, targets: dict[str, Tensor]) -> None:
        for i, key in enumerate(keys):
            self.places[key] = self.file.tell(), {k: v[i].tolist() for k, v in targets.items()}
            self.file.write(maps[i].float().cpu().permute(1, 2, 0).contiguous().numpy().data)

    def __getitem__(self, key: Key) -> dict[str, Any]:
        offset, targets = self.places[key]
        x = torch.empty(*self.shape[1:], self.shape[0])
        self.file.seek(offset)
        self.file.readinto(x.numpy().data.cast("B"))
        return {"input": x.permute(2, 0, 1), **{k: torch.tensor(v) for k, v in targets.items()}}


@torch.no_grad()
def extract(
    accelerator: Accelerator,
    backbones: Sequence[Model],
    views: Views,
    keys: Sequence[Key],
    workers: int,
) -> list[Features]:
    """The features of backbones that share one preprocessing, in their order.

    A cut whose map appears inside a longer backbone is read from there, at no cost.
    """
    stores = [Features(backbone.output_shape) for backbone in backbones]
    for backbone in backbones:
        place(backbone, accelerator.device).eval()
    probe = views[keys[0]]["input"][None].to(accelerator.device)
    leaders: dict[int, dict[int, nn.Module]] = {}
    for i in sorted(range(len(backbones)), key=lambda i: -len(backbones[i].state_dict())):
        taps = ((j, _giver(backbones[j], probe, backbones[i](probe))) for j in leaders)
        leader, tap = next(((j, tap) for j, tap in taps if tap is not None), (i, backbones[i]))
        leaders.setdefault(leader, {})[i] = tap

    # On a CPU, small batches stay in the cache and run faster.
    size = 4 if accelerator.device.type == "cpu" else 64
    batches = [keys[i : i + size] for i in range(0, len(keys), size)]
    shown = progress(loader(views, batches, workers), "features", accelerator)
    for batch_keys, batch in zip(batches, shown, strict=True):
        x = batch.pop("input").to(accelerator.device, memory_format=torch.channels_last)
        for leader, tapped in leaders.items():
            with _outputs(tapped) as maps:
                backbones[leader](x)
            for i in tapped:
                stores[i].append(batch_keys, maps[i][0], batch)
    return stores


def _giver(backbone: Model, probe: Tensor, wanted: Tensor) -> nn.Module | None:
    """A module of `backbone` that runs once and gives `wanted`."""
    modules = dict(enumerate(backbone.modules()))
    with _outputs(modules) as outputs:
        backbone(probe)
    found = (modules[i] for i, ys in outputs.items() if len(ys) == 1 and same(ys[0], wanted))
    return next(found, None) if wanted.any() else None


@contextmanager
def _outputs(modules: dict[int, nn.Module]) -> Iterator[dict[int, list[Tensor]]]:
    outputs: dict[int, list[Tensor]] = {}

    def keep(index: int, module: nn.Module, inputs: object, y: object) -> None:
        if isinstance(y, Tensor):
            outputs.setdefault(index, []).append(y.clone())

    with ExitStack() as stack:
        for index, module in modules.items():
            stack.enter_context(module.register_forward_hook(partial(keep, index)))
        yield outputs
