"""Translate another project's checkpoint, through the importers that are installed.

An importer is a function `(state, input_size) -> Imported | None` in the entry-point group
`fgblocks.importers`. It only renames weights; `import_checkpoint` builds the model.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from ..backbones.weights import read_state, shared_prefix
from ..files import File
from ..spec import registry

GROUP = "fgblocks.importers"
# A network that was wrapped in nn.Sequential has numbers in place of its children's names.
_RESNET_CHILDREN = {"0": "conv1", "1": "bn1", **{str(i + 3): f"layer{i}" for i in range(1, 5)}}
# By the blocks in layer2 and layer3, and whether they are bottlenecks.
_RESNETS = {
    (2, 2, False): "resnet18",
    (4, 6, False): "resnet34",
    (4, 6, True): "resnet50",
    (4, 23, True): "resnet101",
    (8, 36, True): "resnet152",
}

log = logging.getLogger("fgblocks")


@dataclass(frozen=True, kw_only=True)
class Imported:
    """What an importer makes of a checkpoint.

    Attributes:
        backbone: The backbone's spec. Leave it out for torchvision's ResNets, VGG-16 and AlexNet,
            which are recognised from their keys, be those names or `nn.Sequential`'s numbers.
        backbone_weights: Under the network's own keys, such as `layer1.0.conv1.weight`.
        head: The spec of what follows the backbone.
        head_weights: Under the steps' paths, such as `netvlad.centroids`.
        input_size: (H, W): the size that the user asked for, or else the authors'.
        preprocessing: timm's keys, where the authors do other than resize the whole image
            bilinearly and normalise it with ImageNet's statistics. A `mean` of None says that the
            file lacks it, so that the user must give `pixel_mean`.
    """

    backbone: str | None = None
    backbone_weights: Mapping[str, Tensor]
    head: str
    head_weights: Mapping[str, Tensor]
    input_size: tuple[int, int]
    preprocessing: Mapping[str, Any] = field(default_factory=dict)


def translate(path: File, size: tuple[int, int] | None) -> Imported:
    """Ask every importer, so that one that is broken or half right hides no other.

    If none reads the file as it is, they are asked again without the prefix that all keys share.
    """
    importers, state = registry.installed(GROUP), read_state(path)
    found, refusals, crashes = {}, {}, {}
    for prefix in dict.fromkeys(("", shared_prefix(state))):
        inner = {key.removeprefix(prefix): value for key, value in state.items()}
        for entry in importers:
            origin = f"the importer {entry.name!r} of the distribution {entry.distribution}"
            try:
                if imported := _ask(entry.load(), inner, size):
                    found[entry.qualified] = imported
            except KeyError as error:
                refusals[origin] = f"it lacks the key {error}, which {origin} needs"
            except ValueError as error:
                refusals[origin] = f"{origin} refuses it: {error}"
            except (Exception, SystemExit) as error:
                crashes[origin] = f"{origin} failed: {error!r}"
        if found:
            break
    else:
        unknown = (
            f"it has an unknown layout, with keys such as {', '.join(list(state)[-4:])}. "
            f"The importers asked were: {', '.join(entry.qualified for entry in importers)}. "
            "SALAD, MegaLoc, BoQ, MixVPR, Conv-AP, CosPlace and EigenPlaces need the plugin "
            "fgblocks-places. In a checkout of fgblocks, run: pip install ./plugins/fgblocks-places"
        )
        causes = [*(refusals.values() or [unknown]), *crashes.values()]
        raise ValueError(f"cannot import {path}: {'. Also, '.join(causes)}")
    if len(found) > 1:
        raise ValueError(f"{' and '.join(found)} both import {path}; uninstall one of them")
    if prefix:
        log.warning("Took the weights from under the prefix %r.", prefix)
    for crash in crashes.values():
        log.warning("%s", crash)
    return found.popitem()[1]


def _ask(importer: Any, state: Mapping[str, Any], size: tuple[int, int] | None) -> Imported | None:
    """Run one importer. None means another layout; keys that it leaves over are an error."""
    tensors = {key: value for key, value in state.items() if isinstance(value, Tensor)}
    others = [key for key in state if key not in tensors]
    if (imported := importer(tensors, size)) is None:
        return None
    if not isinstance(imported, Imported):
        raise TypeError(f"it gave a {type(imported).__name__}, not fgblocks.Imported")
    if left := [*tensors, *others]:
        more = f" and {len(left) - 8} more" if len(left) > 8 else ""
        raise ValueError(f"there are keys that it does not explain: {', '.join(left[:8])}{more}")
    if imported.backbone is None:
        spec, weights = _torchvision_backbone(imported.backbone_weights)
        return replace(imported, backbone=spec, backbone_weights=weights)
    return imported


def _torchvision_backbone(weights: Mapping[str, Tensor]) -> tuple[str, dict[str, Tensor]]:
    """Return the spec of the network that `weights` fit, and them under torchvision's names."""
    children = {key.partition(".")[0] for key in weights}
    named = _renamed(weights, _RESNET_CHILDREN)
    second, third, fourth = (
        len({key.split(".")[1] for key in named if key.startswith(f"layer{i}.")}) for i in (2, 3, 4)
    )
    if resnet := _RESNETS.get((second, third, "layer1.0.conv3.weight" in named)):
        return f"torchvision:{resnet}(stage=layer{4 if fourth else 3})", named
    named = _renamed(weights, {child: f"features.{child}" for child in children})
    if "28" in children:
        return "torchvision:vgg16(stage=features.28)", named
    if children == {"0", "3", "6", "8", "10"}:
        return "torchvision:alexnet(stage=features.10)", named
    raise ValueError(
        "the backbone's keys are those of no VGG-16, AlexNet or ResNet cut at its usual place: "
        f"{', '.join(list(weights)[-4:]) or 'there are none'}"
    )


def _renamed(weights: Mapping[str, Tensor], names: Mapping[str, str]) -> dict[str, Tensor]:
    renamed = {}
    for key, value in weights.items():
        child, _, rest = key.partition(".")
        renamed[f"{names.get(child, child)}.{rest}"] = value
    return renamed
