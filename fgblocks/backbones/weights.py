"""Start a backbone from the weights in a local file, and fit its first layer to other channels."""

import warnings
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path

import torch
from torch import Tensor, nn

from .source import BackboneError, Request


def read_weights(path: str | PathLike[str]) -> dict[str, Tensor]:
    """A state dict from safetensors or `torch.save`, also out of a trainer's checkpoint."""
    from timm.models import load_state_dict

    if not Path(path).is_file():
        raise FileNotFoundError(f"weights={str(path)!r} is no file; pass a state dict's file")
    try:
        state = load_state_dict(str(path), weights_only=True)
    except Exception as error:  # A damaged file can fail in any way.
        raise ValueError(
            f"{path} cannot be read as a state dict ({type(error).__name__}). Pass a .safetensors "
            "file, or one that torch.save(network.state_dict(), path) wrote."
        ) from error
    return {key: value for key, value in state.items() if isinstance(value, Tensor)}


def load_weights(net: nn.Module, state: Mapping[str, Tensor], spare: tuple[str, ...] = ()) -> None:
    """Load all of `state`, but for keys that start with one of `spare`, such as a classifier."""
    own = {key: value for key, value in net.state_dict().items() if not key.startswith(spare)}
    state = {key: value for key, value in state.items() if not key.startswith(spare)}
    if first := first_convolution(net):
        key = f"{first[0]}.weight"
        if key in state and state[key].ndim == 4 and state[key].shape[1] == 3:
            state[key] = _adapted(state[key], first[1].in_channels)
    reshaped = [key for key in own if key in state and state[key].shape != own[key].shape]
    check_fit(own.keys() - state.keys(), state.keys() - own.keys(), reshaped)
    net.load_state_dict(state, strict=False)


def check_fit(missing: Iterable[str], unexpected: Iterable[str], reshaped: Iterable[str]) -> None:
    """Raise an error that names the keys in which a file and a network differ, if any."""
    missing = [key for key in missing if not key.endswith("num_batches_tracked")]
    kinds = {"missing": missing, "unexpected": unexpected, "of another shape": reshaped}
    faults = [
        f"{len(keys)} {kind} ({', '.join(keys[:3])}{', ...' if len(keys) > 3 else ''})"
        for kind, found in kinds.items()
        if (keys := sorted(found))
    ]
    if faults:
        raise BackboneError(
            f"the weights do not fit it: {'; '.join(faults)}. "
            "Name the network that they were saved from, with the same options."
        )


def first_convolution(net: nn.Module) -> tuple[str, nn.Conv2d] | None:
    return next(((p, m) for p, m in net.named_modules() if isinstance(m, nn.Conv2d)), None)


def adapt_channels(net: nn.Module, in_chans: int) -> None:
    """Make a network for RGB take `in_chans` channels, by timm's rule."""
    first = first_convolution(net)
    if first and first[1].in_channels == 3 != in_chans:
        conv = first[1]
        conv.weight = nn.Parameter(_adapted(conv.weight.detach(), in_chans))
        conv.in_channels = in_chans


def warn_if_untrained(request: Request) -> None:
    """For a name that points at a checkpoint, whose weights are most likely wanted."""
    if request.untrained:
        warnings.warn(
            f"{request.name} is built with random weights. Pass pretrained=True to load its own.",
            stacklevel=2,
        )


@torch.no_grad()
def _adapted(weight: Tensor, in_chans: int) -> Tensor:
    from timm.models import adapt_input_conv

    return adapt_input_conv(in_chans, weight.clone())
