"""timm's networks, by name, from the Hugging Face Hub or from a local folder."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import timm
from timm.models import PretrainedCfg, _hub, get_arch_pretrained_cfgs, split_model_name_tag
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from ..spec.errors import suggest
from .hub import OTHER_LAYOUT, Place
from .registered import own_backbones
from .source import BackboneError, HeightWidth, Request, Source, data_config_of
from .weights import State, check_fit, checkpoint_state, load_part, misfit, outline

log = logging.getLogger("fgblocks")


class TimmSource(Source):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        name = request.name
        prefix, colon, where = name.partition(":")
        place: Place = Path(where) if prefix == "local-dir" else where
        if colon:
            if request.saved is not None:
                raise BackboneError("a saved spec names architectures, never a place to load from")
            cfg, architecture, arguments = _external_config(place)
            # `build_model` sets these two itself.
            stored = {k: v for k, v in arguments.items() if k not in ("in_chans", "num_classes")}
            self.options = stored | self.options
            request.warn_if_untrained()
        else:
            cfg, architecture = _registered_config(name), split_model_name_tag(name)[0]
        tagged, tags = f"{architecture}.{cfg.get('tag')}", get_arch_pretrained_cfgs(architecture)
        self.name = tagged if tagged in tags else architecture
        self.file = cfg.get("hf_hub_filename")
        # timm reads the weights that it publishes itself, some of which lack a final norm.
        published = tags.get(tagged, PretrainedCfg())
        self.place = place if colon and name != f"hf-hub:{published.hf_hub_id}" else None
        # timm builds some CLIP towers with GELU, so weights from elsewhere may have had either.
        needs_quick_gelu = "QuickGELU" in str(published.notes) and "quickgelu" not in architecture
        if needs_quick_gelu and request.saved is None and "act_layer" not in self.options:
            if self.place or request.state is not None:
                raise BackboneError(
                    f"the weights of {self.name} were trained with QuickGELU, but timm fine-tunes "
                    "them with GELU. Add the option act_layer=quick_gelu for the original weights, "
                    "or act_layer=gelu for such a fine-tuned copy."
                )
            self.options["act_layer"] = "quick_gelu"
        self.fixed_size = cfg.get("fixed_input_size", False)
        self.data_config = data_config_of(cfg)
        if isinstance(size := self.options.get("img_size"), int | list):
            self.data_config["input_size"] = (3, *(size if isinstance(size, list) else [size] * 2))

    def candidates(self, size: HeightWidth) -> list[dict[str, Any]]:
        sized = {**self.options, "img_size": size[0] if size[0] == size[1] else list(size)}
        if "img_size" in self.request.options or size == self.own_size:
            return [self.options]
        # Some networks are bound to a size without saying so, and some say so needlessly.
        return [sized, self.options] if self.fixed_size else [self.options, sized]

    def create(self, options: dict[str, Any], in_chans: int, size: HeightWidth) -> nn.Module:
        request = self.request
        arguments: Any = {k: tuple(v) if isinstance(v, list) else v for k, v in options.items()}
        arguments |= {"num_classes": 0, "in_chans": in_chans}
        create = partial(timm.create_model, request.name, **arguments)
        state = checkpoint_state(request, self.place, self.file) if self.place else request.state
        if state is not None:
            return load_part(state, outline(create).state_dict(), partial(_create_from, create))
        with _on_loading(_warn_of_missing_keys):
            return create(pretrained=request.pretrained)


def _create_from(create: Callable[..., Any], state: State) -> nn.Module:
    """Let timm load `state`, since it converts other layouts and resizes positions and channels."""
    # Its count of classes is one that we never have, so that it drops the file's classifier.
    overlay = {"state_dict": state, "source": "", "custom_load": False, "num_classes": 1}
    if not state:  # timm would download its own in their place.
        raise BackboneError("the weights hold no tensor")
    with _on_loading(_check_keys):
        net = create(pretrained=True, pretrained_cfg_overlay=overlay)
    net.pretrained_cfg.pop("state_dict", None)  # A second copy of the weights.
    return net


@contextmanager
def _on_loading(hook: Callable[..., None]) -> Iterator[None]:
    """Give the modules that this thread makes a temporary `load_state_dict` pre-hook.

    timm converts a state and loads it loosely in one call, so only a hook sees the converted keys.
    """
    thread, hooked = threading.get_ident(), set()

    def attach(parent: nn.Module, name: str, child: nn.Module) -> None:
        if threading.get_ident() == thread and parent not in hooked:
            hooked.add(parent)
            stack.enter_context(parent.register_load_state_dict_pre_hook(hook))

    with ExitStack() as stack, register_module_module_registration_hook(attach):
        yield


def _warn_of_missing_keys(net: Any, state: State, prefix: str, *_: object) -> None:
    if not prefix and (faults := misfit(net.state_dict().keys() - state.keys())):
        log.warning("The pretrained weights leave some of the backbone untrained: %s.", faults)


def _check_keys(net: Any, state: State, prefix: str, *_: object) -> None:
    if prefix:  # The hook is also called for each inner module.
        return
    classifiers = net.pretrained_cfg.get("classifier") or ()
    names = [classifiers] if isinstance(classifiers, str) else list(classifiers)
    # With no classes, Identity stands where the classifier was; some hold a norm of their own.
    names += [
        path
        for path, module in net.named_modules()
        if isinstance(module, nn.Identity) and any(name.startswith(f"{path}.") for name in names)
    ]
    spare, own = tuple(f"{name}." for name in names), net.state_dict()
    unknown = state.keys() - own.keys() - dict(net.named_buffers()).keys()
    check_fit(own.keys() - state.keys(), [key for key in unknown if not key.startswith(spare)], ())


def _external_config(place: Place) -> tuple[dict[str, Any], str, dict[str, Any]]:
    try:
        if isinstance(place, Path):
            return _hub.load_model_config_from_path(place)
        return _hub.load_model_config_from_hf(place)
    except KeyError as error:
        raise BackboneError(OTHER_LAYOUT) from error


def _registered_config(name: str) -> dict[str, Any]:
    architecture, tag = split_model_name_tag(name)
    if not timm.is_model(architecture):
        from torchvision.models import list_models

        names = [*timm.list_models(), *(f"torchvision:{n}" for n in list_models())]
        names += [entry.name for entry in own_backbones()]
        explicit = f"torchvision:{name}"
        hint = f" Did you mean {explicit!r}?" if explicit in names else suggest(name, names)
        raise BackboneError(f"timm has no model of that name, and none is registered.{hint}")
    tags = get_arch_pretrained_cfgs(architecture)
    if tag and name not in tags:
        raise BackboneError(
            f"timm has no tag {tag!r} for it.{suggest(name, tags)} It has: {', '.join(tags)}."
        )
    cfg = timm.models.get_pretrained_cfg(name)
    return cfg.to_dict() if cfg else {}
