"""Find the library of each backbone that a spec names, and build its network."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from os import PathLike
from statistics import fmean
from typing import Any

import torch

from ..spec import registry
from ..spec.contract import Flow
from ..spec.parser import Term, expressible
from .backbone import Backbone
from .plan import Plan
from .registered import FactorySource, own_backbones
from .source import BackboneError, HeightWidth, Request, Source
from .weights import read_state

# Each prefix's module and class. They are imported when a spec names them, since that is slow.
SOURCES = {
    "hf-hub": ("from_timm", "TimmSource"),
    "local-dir": ("from_timm", "TimmSource"),
    "torchvision": ("from_torchvision", "TorchvisionSource"),
    "transformers": ("from_transformers", "TransformersSource"),
}
# These choose weights, files or the network's outer shape, all of which `build_model` owns.
LOADER_ARGUMENTS = frozenset(
    {"cache_dir", "checkpoint_path", "weights", "progress", "device", "dtype"}
    | {"num_classes", "in_chans", "features_only", "out_indices", "feature_cls"}
    | {"scriptable", "exportable", "no_jit"}
)


class BackboneLoader:
    """Finds and builds one model's backbones, and settles the preprocessing that they share.

    Args:
        pretrained: Load each library's own weights.
        weights: A local file of weights to load instead, into every backbone.
        saved: The `saved_configs` of an earlier build, to repeat that build offline.
    """

    def __init__(
        self,
        pretrained: bool = False,
        weights: str | PathLike[str] | None = None,
        saved: dict[str, Any] | None = None,
    ) -> None:
        self._pretrained, self._saved = pretrained and weights is None, saved
        self._state = None if weights is None else read_state(weights)
        self._sources: dict[str, Source] = {}
        self._statistics: dict[int, tuple[float, float]] = {}  # mean and deviation, by channel

    def find(self, term: Term) -> Source:
        """Look a backbone up, without building it or fetching its weights."""
        options = {key: value for key, value in term.options.items() if key != "stage"}
        if type(term.options.get("stage", 0)) not in (int, str):
            raise term.error("stage must be an index or a module path, such as layer3", "stage")
        key = repr((term.name, options))
        if key not in self._sources:
            request = Request(term.name, options, self._pretrained, self._state, self._saved)
            with _blamed_on(term):
                source = _find_source(request)
                _check_options(source.options)  # with those of a checkpoint's config
            self._sources[key] = source
        return self._sources[key]

    def default_size(self) -> HeightWidth:
        """Return the first backbone's own (H, W)."""
        return next(iter(self._sources.values())).own_size

    def build(
        self, term: Term, flow: Flow, first_channel: int = 0
    ) -> tuple[Backbone, Term, tuple[int, ...]]:
        """Return the unfinished backbone, a term that rebuilds it, and the shape of its map."""
        source, (channels, height, width) = self.find(term), flow.shape
        stage = term.options.get("stage")
        with _blamed_on(term):
            plan, options = _plan(source, stage, channels, (height, width))
        if odd := [key for key, value in options.items() if not expressible(value)]:
            raise term.error(f"backbone {term.name} needs {odd[0]!r}, which no spec can hold")
        backbone = Backbone(plan)
        self._share_statistics(backbone, range(first_channel, first_channel + channels), source)
        resolved = Term(source.name, (), options if stage is None else {"stage": stage, **options})
        return backbone, resolved, tuple(plan.map.shape[1:])

    def preprocessing(self, shape: tuple[int, ...]) -> dict[str, Any]:
        """timm's data config for the model's images (C, H, W), once its backbones are built."""
        pairs = [self._statistics.get(channel, (0.0, 1.0)) for channel in range(shape[0])]
        mean, std = map(list, zip(*pairs, strict=True))
        first = next(iter(self._sources.values()))
        return {**first.data_config, "input_size": list(shape), "mean": mean, "std": std}

    @property
    def saved_configs(self) -> dict[str, Any]:
        """The libraries' configs that a saved model needs to rebuild its backbones offline."""
        return {s.name: s.saved_config for s in self._sources.values() if s.saved_config}

    def _share_statistics(self, backbone: Backbone, channels: range, source: Source) -> None:
        """Let a channel's first backbone set its mean and deviation, and later ones convert."""
        mean, std = (_per_channel(source.data_config[k], len(channels)) for k in ("mean", "std"))
        shared = any(channel in self._statistics for channel in channels)
        given = [
            self._statistics.setdefault(channel, (m, s))
            for channel, m, s in zip(channels, mean, std, strict=True)
        ]
        if shared:
            given_mean, given_std = torch.tensor(given).T[:, :, None, None]
            own_mean, own_std = torch.tensor([mean, std])[:, :, None, None]
            backbone.gain, backbone.offset = given_std / own_std, (given_mean - own_mean) / own_std


def _per_channel(values: tuple[float, ...], channels: int) -> list[float]:
    return list(map(float, values)) if len(values) == channels else [fmean(values)] * channels


@contextmanager
def _blamed_on(term: Term) -> Iterator[None]:
    try:
        yield
    except BackboneError as error:
        if term.name in registry.list_blocks():
            raise term.error(
                f"{term.name} is a block, but an image needs a backbone first, as in "
                f"'resnet18+{term.name}'. build_head builds blocks alone."
            ) from None
        raise term.error(f"backbone {term.name}: {error}", error.option) from error


def _find_source(request: Request) -> Source:
    prefix, colon, bare = request.name.partition(":")
    if colon and prefix in SOURCES:
        module, name = SOURCES[prefix]
        try:
            return getattr(import_module(f".{module}", __package__), name)(request)
        except BackboneError:
            raise
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise BackboneError(f"its config cannot be read: {error}") from error

    import timm

    from .from_timm import TimmSource

    own = [entry for entry in own_backbones() if request.name in (entry.name, entry.qualified)]
    # A bare name is timm's first, so installing a backbone never changes what a spec means.
    if not colon and (timm.is_model(request.name) or not own):
        return TimmSource(request)
    if len(own) == 1:
        return FactorySource(request, own[0])
    if own:
        names = " or ".join(entry.qualified for entry in own)
        raise BackboneError(f"several distributions provide it. Write {names}.")
    if prefix == registry.LOCAL:
        message = f"it is not registered; call fgblocks.register_backbone({bare!r}, factory) first"
        raise BackboneError(f"{message}, or pass its script as --import FILE.py")
    raise BackboneError(
        f"'{prefix}:' is none of {', '.join(f'{name}:' for name in SOURCES)}. If {bare!r} is a "
        f"plugin's backbone, install the distribution {prefix}, from a source that you trust."
    )


def _check_options(options: dict[str, Any]) -> None:
    for key in options:
        if key in LOADER_ARGUMENTS or key.startswith("pretrained"):
            raise BackboneError(
                f"the loader argument {key!r} has no place in a spec; build_model takes "
                "pretrained, weights, num_classes, in_chans and input_size",
                key,
            )


def _plan(
    source: Source, stage: int | str | None, in_chans: int, size: HeightWidth
) -> tuple[Plan, dict[str, Any]]:
    """Build the network with the first candidate options that run. Return its plan, and those."""
    shape, failures = (in_chans, *size), []
    for options in source.candidates(size):
        try:
            return Plan(source, source.create(options, in_chans, size), shape, stage), options
        except (BackboneError, OSError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # A network can fail in any way on options that do not suit it.
            failures.append(error)
    own, first = source.own_size, failures[0]
    asked = [f"input_size={size}"] * (size != own) + [f"in_chans={in_chans}"] * (in_chans != 3)
    asked += [f"{key}={value!r}" for key, value in source.options.items() if key != "img_size"]
    message = f"it fails with {', '.join(asked)}" if asked else "it fails"
    hint = f" Its own size is input_size={own}." if size != own else ""
    raise BackboneError(f"{message}: {str(first) or type(first).__name__}.{hint}") from first
