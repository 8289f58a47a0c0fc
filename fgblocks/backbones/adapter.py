"""One module and one way to build it, for every backbone."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..spec.errors import suggest
from .from_timm import TimmSource
from .from_torchvision import PREFIX, TorchvisionSource
from .readout import BackboneError, Readout, final_readout
from .source import Size, Source
from .surgery import cut, prune
from .trace import Trace

# These choose weights, files or the network's outer shape, all of which `build_model` owns.
LOADER_ARGUMENTS = frozenset(
    {"cache_dir", "checkpoint_path", "weights", "progress", "device", "dtype"}
    | {"num_classes", "in_chans", "features_only", "out_indices", "feature_cls"}
    | {"scriptable", "exportable", "no_jit"}
)


class Backbone(nn.Module):
    """Images (B, C, H, W) -> a map (B, C', H', W')."""

    gain: Tensor | None
    offset: Tensor | None

    def __init__(self, name: str, net: nn.Module, readout: Readout, size: Size) -> None:
        super().__init__()
        self.name, self.net, self.readout, self.size = name, net, readout, size
        self.keep_statistics = False
        # Set where the model's images are normalised for another backbone.
        self.register_buffer("gain", None)
        self.register_buffer("offset", None)

    def forward(self, x: Tensor) -> Tensor:
        if self.gain is not None and self.offset is not None:
            x = x * self.gain + self.offset
        try:
            return self.readout(self.net, x)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, AssertionError, ValueError) as error:
            if "more than 1 value per channel" in str(error):
                raise ValueError(
                    f"backbone {self.name} cannot train its BatchNorm on one value per channel. "
                    "Use batches of two or more (drop_last=True), or model.freeze_backbone()."
                ) from error
            if tuple(x.shape[2:]) != self.size:
                raise ValueError(
                    f"backbone {self.name} was built for input_size={self.size} and failed on "
                    f"images of {tuple(x.shape[2:])}: {error}. Resize them, or pass that "
                    "input_size to build_model."
                ) from error
            raise

    def train(self, mode: bool = True) -> Self:
        """With no trainable parameter it stays in eval mode, so its statistics are frozen too."""
        super().train(mode)
        if mode and not any(p.requires_grad for p in self.parameters()):
            super().train(False)
        elif self.keep_statistics:
            for module in self.modules():
                if getattr(module, "track_running_stats", False):
                    module.training = False
        return self

    def extra_repr(self) -> str:
        return self.name


@dataclass(frozen=True)
class Built:
    module: Backbone
    options: dict[str, Any]  # all that it takes to build it again
    shape: tuple[int, ...]


def _check_options(options: dict[str, Any]) -> None:
    for key in options:
        if key in LOADER_ARGUMENTS or key.startswith("pretrained"):
            raise BackboneError(
                f"the loader argument {key!r} has no place in a spec; build_model takes "
                "pretrained, num_classes, in_chans and input_size",
                key,
            )
    if "stage" in options and type(options["stage"]) not in (int, str):
        raise BackboneError("stage must be an index or a module path, such as layer3", "stage")


def find_source(name: str, options: dict[str, Any], pretrained: bool) -> Source:
    """Look a backbone up, without building it."""
    _check_options(options)
    library = TorchvisionSource if name.startswith(PREFIX) else TimmSource
    return library(name, {k: v for k, v in options.items() if k != "stage"}, pretrained)


def build_backbone(source: Source, stage: int | str | None, in_chans: int, size: Size) -> Built:
    net, options, readout, run = _first_that_runs(source, in_chans, size)
    shape = (in_chans, *size)
    if stage is not None:
        readout, run = cut(net, readout, shape, source.stages(net, run), stage)
        options = {"stage": stage, **options}
    prune(net, readout, shape, run)
    module = Backbone(source.name, net, readout, size)
    return Built(module, options, tuple(run.output.shape[1:]))


def _first_that_runs(
    source: Source, in_chans: int, size: Size
) -> tuple[nn.Module, dict[str, Any], Readout, Trace]:
    failures = []
    for options in source.candidates(size):
        _check_options(options)
        try:
            net = source.create(options, in_chans, size)
            return net, options, *final_readout(net, (in_chans, *size))
        except BackboneError:
            raise
        except (
            ArithmeticError,
            AssertionError,
            LookupError,
            RuntimeError,
            TypeError,
            ValueError,
        ) as e:
            failures.append((options, e))
    options, error = failures[0]
    for key in options:
        if isinstance(error, TypeError) and f"keyword argument '{key}'" in str(error):
            raise BackboneError(f"it has no option {key!r}.{suggest(key, ['stage'])}", key)
    own = tuple(source.data_config["input_size"][1:])
    asked = [f"input_size={size}"] * (size != own) + [f"in_chans={in_chans}"] * (in_chans != 3)
    asked += [f"{key}={value!r}" for key, value in options.items() if key != "img_size"]
    message = f"it fails with {', '.join(asked)}" if asked else "it fails"
    hint = f" Its own size is input_size={own}." if size != own else ""
    raise BackboneError(f"{message}: {str(error) or type(error).__name__}.{hint}") from error
