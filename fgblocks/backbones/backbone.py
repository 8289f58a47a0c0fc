"""The module that wraps a library's network as a model's backbone."""

import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .plan import Plan
from .readout import Recorder
from .source import BackboneError
from .surgery import COLLECTIONS

SAMPLED_WEIGHTS = 64  # of each parameter, to tell whether it has changed
_GROUP_OF_BLOCKS = re.compile("Stage|Encoder$|MaxVitBlock")


class Backbone(nn.Module):
    """Images (B, C, H, W) -> a map (B, C', H', W').

    With taps it gives a dict of them instead, which holds the map under "map" if that is used.
    Whoever builds a model calls `add_tap` for each, and then `finish`, before the first pass.
    """

    gain: Tensor | None
    offset: Tensor | None

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.name, self.net, self.size = plan.source.name, plan.net, plan.shape[1:]
        self.stages = plan.open_stages()
        self.is_transformer = _has_attention(plan.net)
        self.keep_statistics = False
        self._plan = plan
        self._held_norms: list[Any] = []
        self._random_sample: list[Tensor] = []  # of its weights, while they were known to be random
        # Set where the model's images are normalised for another backbone.
        self.register_buffer("gain", None)
        self.register_buffer("offset", None)

    def add_tap(
        self, kind: str, stage: int | str | None = None, norm: bool = True
    ) -> tuple[str, tuple[int, ...]]:
        """Add a "tap", "cls" or "pooled" output. Return its key and its shape without the batch."""
        try:
            key = self._plan.add(kind, stage, norm)
        except BackboneError as error:
            raise BackboneError(f"backbone {self.name}: {error}", error.option) from error
        return key, tuple(self._plan.taps[key].expected.shape[1:])

    def finish(self, map_used: bool = True) -> None:
        """Remove the parts of the network that no output depends on."""
        plan = self._plan
        del self._plan  # It holds the tensors of its dry runs.
        blocks = [path for path in _find_blocks(self.net) if path in plan.run.calls]
        self.readout, run = plan.carry_out(map_used)
        self._running_order = list(run.calls)
        self.block_paths = [p for p in run.calls if p in blocks and self._parameters_of([p])]
        if plan.reads_maps or self.readout.index is not None:
            self._keep_every_patch()
        mark_random(self, plan.source.is_random)

    def forward(self, x: Tensor) -> Tensor | dict[str, Tensor]:
        if self.gain is not None and self.offset is not None:
            x = x * self.gain + self.offset
        if self._held_norms and self._held_norms[0].momentum is None:
            # `swa_utils.update_bn` has wiped the statistics, and asks for new ones in this way.
            for norm in self._held_norms:
                norm.training = True
        try:
            return self.readout(self.net, x)
        except (RuntimeError, AssertionError, ValueError) as error:
            if x.shape[2:] == self.size or isinstance(error, torch.OutOfMemoryError):
                raise
            raise ValueError(
                f"backbone {self.name} was built for input_size={self.size} and failed on images "
                f"of {tuple(x.shape[2:])}: {error}. Resize them, or build it for that size."
            ) from error

    def train(self, mode: bool = True) -> Self:
        """Set the mode. A frozen backbone stays in eval mode, which holds its statistics."""
        frozen = not any(p.requires_grad for p in self.parameters())
        super().train(mode and not frozen)
        self._held_norms = []
        if mode and (frozen or self.keep_statistics):
            for module in self.modules():
                if getattr(module, "track_running_stats", False):
                    module.training = False
                    if getattr(module, "momentum", None) is not None:
                        self._held_norms.append(module)
        return self

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        """Save memory in training by computing activations again in the backward pass."""
        net: Any = self.net
        hooks = [hook for module in net.modules() for hook in module._forward_hooks.values()]
        tapped = [h.path for h in hooks if isinstance(h, Recorder) and h.side == "output"]
        # A hook inside a checkpoint cannot be compiled, and timm's checkpoints enclose the hooks.
        if hasattr(net, "set_grad_checkpointing") and not tapped:
            with suppress(AssertionError):  # timm's way to say that a family has none
                return net.set_grad_checkpointing(enable)
        for path in self.block_paths:
            block = net.get_submodule(path)
            vars(block).pop("forward", None)
            if enable and block._modules and not any(p.startswith(f"{path}.") for p in tapped):
                block.forward = partial(_checkpointed, block)  # A wrapper would change its keys.

    def last_blocks(self, count: int) -> list[nn.Parameter]:
        """Return the parameters of the last `count` blocks, and of all that runs after them."""
        if count >= len(self.block_paths):
            return list(self.parameters())
        if count < 1:
            return []
        first = self._running_order.index(self.block_paths[-count])
        return self._parameters_of(self._running_order[first:])

    def extra_repr(self) -> str:
        return self.name

    def _parameters_of(self, paths: list[str]) -> list[nn.Parameter]:
        return list(nn.ModuleList(map(self.net.get_submodule, paths)).parameters())

    def _keep_every_patch(self) -> None:
        """Turn patch dropout off, since it would leave holes in the map."""
        for module in self.modules():
            rate = "prob" if "PatchDropout" in type(module).__name__ else "patch_drop_rate"
            if getattr(module, rate, 0):
                setattr(module, rate, 0.0)
                warnings.warn(
                    f"patch_drop_rate is turned off in {self.name}, since a map needs every "
                    "patch. It applies where a model reads only cls or pooled.",
                    stacklevel=2,
                )


def mark_random(model: nn.Module, random: bool) -> None:
    """Record whether the weights that the backbones in `model` now have are random."""
    for module in model.modules():
        if isinstance(module, Backbone):
            module._random_sample = _sample_of(module) if random else []


def has_random_backbone(model: nn.Module) -> bool:
    """Whether a backbone in `model` has had neither weights nor training.

    A sample of each parameter is compared with the one that `mark_random` took. So any loop and any
    way of loading ends it, whereas a new device, dtype or BatchNorm statistics do not.
    """
    for module in model.modules():
        if isinstance(module, Backbone) and (before := module._random_sample):
            now = _sample_of(module)
            pairs = zip(before, now, strict=True)
            if len(now) == len(before) and all(old.to(new.dtype).equal(new) for old, new in pairs):
                return True
    return False


def _sample_of(backbone: Backbone) -> list[Tensor]:
    rows = (p.detach().flatten() for p in backbone.parameters() if not p.is_meta)
    return [row[:: 1 + len(row) // SAMPLED_WEIGHTS].to("cpu", copy=True) for row in rows]


def _find_blocks(parent: nn.Module, prefix: str = "") -> Iterator[str]:
    """The paths of residual blocks and transformer layers, or of a plain network's convolutions."""
    for name, child in parent.named_children():
        has_parts = next(child.children(), None) is not None
        has_matrix = any(parameter.ndim > 1 for parameter in child.parameters())
        if isinstance(child, COLLECTIONS) or _GROUP_OF_BLOCKS.search(type(child).__name__):
            yield from _find_blocks(child, f"{prefix}{name}.")
        elif has_matrix and (has_parts or isinstance(parent, COLLECTIONS)):
            yield prefix + name


def _has_attention(net: nn.Module) -> bool:
    """Whether `net` is a transformer; a ResNet with channel attention has no such norms."""
    names = " ".join({type(module).__name__ for module in net.modules()})
    return bool(
        re.search("Attention|Attn|MHSA", names) and re.search("(?i)LayerNorm|RmsNorm", names)
    )


def _checkpointed(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Run `block` in a checkpoint, on copies of any lists: DenseNet and HRNet change theirs."""

    def copied(values: tuple[Any, ...]) -> list[Any]:
        return [list(value) if isinstance(value, list) else value for value in values]

    def run(*values: Any) -> Any:
        return type(block).forward(block, *copied(values), **kwargs)

    return checkpoint(run, *copied(args), use_reentrant=False)
