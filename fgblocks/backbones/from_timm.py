"""timm's networks, by name, from the Hugging Face Hub or from a local folder."""

from collections.abc import Iterator
from typing import Any

import timm
from timm.models import PretrainedCfg, _hub, get_arch_pretrained_cfgs, split_model_name_tag
from torch import nn

from ..spec.errors import suggest
from .readout import BackboneError
from .source import Size
from .trace import Trace

EXTERNAL = {
    "hf-hub:": _hub.load_model_config_from_hf,
    "local-dir:": _hub.load_model_config_from_path,
}
_DATA_KEYS = ("input_size", "mean", "std", "interpolation", "crop_pct", "crop_mode")


class TimmSource:
    def __init__(self, name: str, options: dict[str, Any], pretrained: bool) -> None:
        self.given, self.pretrained = name, pretrained
        prefix, colon, place = name.partition(":")
        if colon:
            cfg, architecture, arguments = _external_config(prefix + colon, place)
            # The adapter sets these two itself.
            stored = {k: v for k, v in arguments.items() if k not in ("in_chans", "num_classes")}
            options = {**stored, **options}
        else:
            cfg, architecture = _registered_config(name), split_model_name_tag(name)[0]
        tagged = f"{architecture}.{cfg.get('tag')}"
        self.name = tagged if tagged in get_arch_pretrained_cfgs(architecture) else architecture
        self.options = options
        self.fixed_size = cfg.get("fixed_input_size", False)
        defaults = PretrainedCfg()
        self.data_config = {key: cfg.get(key) or getattr(defaults, key) for key in _DATA_KEYS}
        if isinstance(size := options.get("img_size"), int | list):
            self.data_config["input_size"] = (3, *(size if isinstance(size, list) else [size] * 2))

    def candidates(self, size: Size) -> Iterator[dict[str, Any]]:
        settled = "img_size" in self.options or size == tuple(self.data_config["input_size"][1:])
        sized = {**self.options, "img_size": size[0] if size[0] == size[1] else list(size)}
        if settled:
            yield self.options
        else:
            # Some networks are bound to a size without saying so, and some say so needlessly.
            yield from (sized, self.options) if self.fixed_size else (self.options, sized)

    def create(self, options: dict[str, Any], in_chans: int, size: Size) -> nn.Module:
        arguments: dict[str, Any] = {
            k: tuple(v) if isinstance(v, list) else v for k, v in options.items()
        }
        return timm.create_model(
            self.given, pretrained=self.pretrained, num_classes=0, in_chans=in_chans, **arguments
        )

    def stages(self, net: nn.Module, run: Trace) -> list[str]:
        return [stage["module"] for stage in getattr(net, "feature_info", None) or []]


def _external_config(prefix: str, place: str) -> tuple[dict[str, Any], str, dict[str, Any]]:
    if prefix not in EXTERNAL:
        known = [*EXTERNAL, "torchvision:"]
        raise BackboneError(
            f"{prefix!r} is no source of backbones.{suggest(prefix, known)} "
            f"The sources are {', '.join(known)} and, with no prefix, timm."
        )
    try:
        return EXTERNAL[prefix](place)  # type: ignore[operator]
    except (OSError, KeyError, ValueError) as error:
        raise BackboneError(f"its timm config.json cannot be read: {error}") from error


def _registered_config(name: str) -> dict[str, Any]:
    architecture, tag = split_model_name_tag(name)
    if not timm.is_model(architecture):
        from torchvision.models import list_models

        names = [*timm.list_models(), *(f"torchvision:{n}" for n in list_models())]
        explicit = f"torchvision:{name}"
        hint = f" Did you mean {explicit!r}?" if explicit in names else suggest(name, names)
        raise BackboneError(f"timm has no model of that name.{hint}")
    tags = get_arch_pretrained_cfgs(architecture)
    if tag and name not in tags:
        raise BackboneError(
            f"timm has no tag {tag!r} for it.{suggest(name, tags)} It has: {', '.join(tags)}."
        )
    cfg = timm.models.get_pretrained_cfg(name)
    return cfg.to_dict() if cfg else {}
