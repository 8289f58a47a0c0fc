"""The importer of other projects' NetVLAD checkpoints."""

import re
from typing import NamedTuple

from torch import Tensor

from .importing import Imported

DEFAULT_SIZE = (480, 640)


class _Layout(NamedTuple):
    backbone: str
    assignment: str
    centres: str
    whitening: str | None
    # hloc stores centres as (D, K), flattens as d·K + k, and takes 0-255 minus a mean.
    hloc: bool = False


_LAYOUTS = (
    _Layout("encoder", "pool.conv", "pool.centroids", "WPCA.0"),  # pytorch-NetVlad, Patch-NetVLAD
    _Layout("backbone", "aggregation.conv", "aggregation.centroids", None),  # the benchmark
    _Layout("backbone", "netvlad.score_proj", "netvlad.centers", "whiten", hloc=True),
)


def importer(state: dict[str, Tensor], input_size: tuple[int, int] | None) -> Imported | None:
    """NetVLAD as pytorch-NetVlad, Patch-NetVLAD, the geo-localization benchmark or hloc save it."""
    layout = next((each for each in _LAYOUTS if each.centres in state), None)
    if layout is None:
        return None
    keys = [key for key in state if re.match(rf"{layout.backbone}\.\d+\.", key)]
    head, head_weights = _head(state, layout)
    return Imported(
        backbone_weights={key.partition(".")[2]: state.pop(key) for key in keys},
        head=head,
        head_weights=head_weights,
        input_size=input_size or DEFAULT_SIZE,
        # hloc keeps its mean pixel outside the module's state.
        preprocessing={"mean": None, "std": [1 / 255] * 3} if layout.hloc else {},
    )


def _head(state: dict[str, Tensor], layout: _Layout) -> tuple[str, dict[str, Tensor]]:
    """Take the pool's and the whitening's weights out of `state`."""
    centres = state.pop(layout.centres).T if layout.hloc else state.pop(layout.centres)
    weights = {
        "netvlad.centroids": centres,
        "netvlad.assign.weight": state.pop(f"{layout.assignment}.weight").flatten(1),
    }
    if bias := f"{layout.assignment}.bias" in state:
        weights["netvlad.assign.bias"] = state.pop(f"{layout.assignment}.bias")
    spec = f"fgblocks:netvlad(clusters={len(centres)},bias={str(bias).lower()},eps=1e-12"
    spec += ",order=dk)" if layout.hloc else ")"
    if f"{layout.whitening}.weight" in state:
        weights["whiten.weight"] = matrix = state.pop(f"{layout.whitening}.weight").flatten(1)
        weights["whiten.bias"] = state.pop(f"{layout.whitening}.bias")
        spec += f"+fgblocks:whiten(dim={len(matrix)})"
    return spec, weights
