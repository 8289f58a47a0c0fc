"""torchvision's classifiers, reduced to the part before their pool."""

from collections.abc import Iterator
from typing import Any

import torch
from einops import rearrange, repeat
from timm.layers import resample_abs_pos_embed
from timm.models import adapt_input_conv
from torch import Tensor, nn
from torchvision import models

from ..spec.errors import suggest
from .readout import BackboneError
from .source import Size
from .trace import Trace

PREFIX = "torchvision:"
_AFTER_FEATURES = ("avgpool", "classifier", "fc", "permute")
_AUXILIARY = ("aux1", "aux2", "AuxLogits")
_SEQUENCES = ("features", "layers", "trunk_output", "blocks")


class TorchvisionSource:
    def __init__(self, name: str, options: dict[str, Any], pretrained: bool) -> None:
        self.architecture, _, tag = name.removeprefix(PREFIX).partition(".")
        known = models.list_models(module=models)
        if self.architecture not in known:
            hint = suggest(name, [PREFIX + n for n in known])
            raise BackboneError(f"torchvision has no classifier of that name.{hint}")
        tags = models.get_model_weights(self.architecture).__members__
        if tag and tag not in tags:
            raise BackboneError(f"it has no weights {tag!r}; it has: {', '.join(tags)}")
        self.weights = tags[tag or "DEFAULT"]
        self.name = f"{PREFIX}{self.architecture}.{self.weights.name}"
        self.pretrained, self.options = pretrained, dict(options)
        if self.architecture in ("googlenet", "inception_v3"):
            # Their weights expect other statistics, which they derive from ImageNet's.
            self.options.setdefault("transform_input", pretrained)
        preset = self.weights.transforms()
        self.crop = preset.crop_size[0]
        self.data_config = {
            "input_size": (3, self.crop, self.crop),
            "mean": preset.mean,
            "std": preset.std,
            "interpolation": preset.interpolation.value,
            "crop_pct": self.crop / preset.resize_size[0],
            "crop_mode": "center",
        }

    def candidates(self, size: Size) -> Iterator[dict[str, Any]]:
        yield self.options

    def create(self, options: dict[str, Any], in_chans: int, size: Size) -> nn.Module:
        fixed: dict[str, Any] = {"weights": self.weights if self.pretrained else None}
        if not self.pretrained:
            if "transform_input" in options:
                fixed |= {"init_weights": True, "aux_logits": False}
            elif self.architecture.startswith("maxvit"):
                fixed["input_size"] = size
        net = models.get_model(self.architecture, **fixed, **options)
        trunk = PatchTrunk(net, size) if isinstance(net, models.VisionTransformer) else Trunk(net)
        if in_chans != 3:
            _adapt_first_convolution(trunk, in_chans)
        return trunk

    def stages(self, net: Any, run: Trace) -> list[str]:
        if isinstance(net, PatchTrunk):
            return [f"encoder.layers.{name}" for name, _ in net.encoder.layers.named_children()]
        # As in timm: the last module at each resolution.
        grid = slice(1, 3) if net.output_fmt == "NHWC" else slice(2, 4)
        return list({run.shapes[path][grid]: path for path in net.units()}.values())


class Trunk(nn.Module):
    """A network's children up to its pool, under their own names."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.transform_input = getattr(net, "transform_input", False)
        self.output_fmt = "NHWC" if isinstance(net, models.SwinTransformer) else "NCHW"
        for name, child in net.named_children():
            if name in _AFTER_FEATURES:
                break
            if name not in _AUXILIARY:
                self.add_module(name, nn.Sequential(*child) if name == "blocks" else child)  # type: ignore[misc]
        if isinstance(net, models.DenseNet):
            self.add_module("relu", nn.ReLU())

    def forward_features(self, x: Tensor) -> Tensor:
        if self.transform_input:
            mean = x.new_tensor([0.485, 0.456, 0.406])[:, None, None]
            std = x.new_tensor([0.229, 0.224, 0.225])[:, None, None]
            if x.shape[1] != 3:
                mean, std = mean.mean(), std.mean()
            x = (x * std + mean - 0.5) / 0.5
        for child in self.children():
            x = child(x)
        return x

    def units(self) -> Iterator[str]:
        for name, child in self.named_children():
            if name in _SEQUENCES:
                yield from (f"{name}.{inner}" for inner, _ in child.named_children())
            else:
                yield name

    def group_matcher(self, coarse: bool = False) -> Any:
        units = [f"{unit}." for unit in self.units()]
        return lambda name: next(i for i, unit in enumerate(units) if name.startswith(unit))


class PatchTrunk(nn.Module):
    """A vision transformer that gives its patch grid, with positions resampled to `size`."""

    def __init__(self, net: Any, size: Size) -> None:
        super().__init__()
        if any(side % net.patch_size for side in size):
            raise ValueError(f"each side must be a multiple of {net.patch_size}")
        self.conv_proj, self.class_token, self.encoder = net.conv_proj, net.class_token, net.encoder
        self.grid = [side // net.patch_size for side in size]
        positions = resample_abs_pos_embed(net.encoder.pos_embedding.detach(), self.grid)
        self.encoder.pos_embedding = nn.Parameter(positions)

    def forward_features(self, x: Tensor) -> Tensor:
        patches = self.conv_proj(x)
        if list(patches.shape[2:]) != self.grid:
            raise ValueError("the position embeddings are for another grid")
        first = repeat(self.class_token, "1 1 c -> b 1 c", b=x.shape[0])
        tokens = self.encoder(torch.cat([first, rearrange(patches, "b c h w -> b (h w) c")], 1))
        return rearrange(tokens[:, 1:], "b (h w) c -> b c h w", h=self.grid[0])

    def no_weight_decay(self) -> set[str]:
        return {"class_token", "encoder.pos_embedding"}

    def group_matcher(self, coarse: bool = False) -> Any:
        blocks = [(r"^encoder\.layers\.encoder_layer_(\d+)", None), (r"^encoder\.ln", (99999,))]
        return {"stem": r"^class_token|conv_proj|encoder\.pos_embedding", "blocks": blocks}


def _adapt_first_convolution(trunk: nn.Module, in_chans: int) -> None:
    conv = next(m for m in trunk.modules() if isinstance(m, nn.Conv2d))
    conv.weight = nn.Parameter(adapt_input_conv(in_chans, conv.weight.detach().clone()))
    conv.in_channels = in_chans
