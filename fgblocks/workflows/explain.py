"""Pictures of what a model's blocks expose, drawn over the photo.

The panels follow from the names that `forward_aux` gives, so a plugin that uses them gets them.
"""

from pathlib import Path
from typing import Any

import matplotlib
import torch
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import Tensor

from ..models.model import Model, call_with_aux
from .data import Photo
from .inference import inputs

Grid = tuple[int, ...]


@torch.no_grad()
def explain(model: Model, photo: Photo, title: str, out: Path) -> None:
    x = next(inputs(model, [photo]))
    panels = _panels(model, x)
    mean, std = (torch.tensor(model.pretrained_cfg[key]) for key in ("mean", "std"))
    picture = (x[0].cpu().permute(1, 2, 0) * std + mean).clamp(0, 1).expand(-1, -1, 3)
    # Names are text, never TeX.
    with matplotlib.rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(2.8 * (1 + len(panels)), 3.1), layout="constrained")
        first, *others = figure.subplots(1, 1 + len(panels), squeeze=False)[0]
        _show(first, picture)
        first.set_title(title, fontsize=9)
        for axes, (path, name, value, grid) in zip(others, panels, strict=True):
            _DRAW[name](axes, picture, value, grid)
            axes.set_title(f"{path.rpartition('.')[2]}: {name}", fontsize=9)
        figure.savefig(out, dpi=100)


def _panels(model: Model, x: Tensor) -> list[tuple[str, str, Tensor, Grid]]:
    panels: list[tuple[str, str, Tensor, Grid]] = []
    grids: dict[int, Grid] = {}  # by number of positions, since a set has forgotten its grid

    def call(path: str, block: Any, x: Tensor, mask: Tensor | None) -> Tensor:
        y, aux = call_with_aux(block, x, mask)
        if y.ndim == 4:
            grids[y[0, 0].numel()] = tuple(y.shape[2:])
            if not panels and not aux:
                aux = {"activation": y.norm(dim=1)}
        for name, value in aux.items():
            length = value[0].numel() if name == "attention" else value.shape[1:2].numel()
            if name in _DRAW and (length in grids or name not in ("attention", "assignment")):
                panels.append((path, name, value[0].float().cpu(), grids.get(length, ())))
        return y

    model.run(x, None, call)
    return panels


def _show(axes: Any, picture: Tensor, overlay: Tensor | None = None, **style: Any) -> None:
    axes.imshow(picture, extent=(0, 1, 1, 0))
    if overlay is not None:
        axes.imshow(overlay, extent=(0, 1, 1, 0), alpha=0.55, **style)
    axes.set(aspect=picture.shape[0] / picture.shape[1])
    axes.set_axis_off()


def _heat(axes: Any, picture: Tensor, value: Tensor, grid: Grid) -> None:
    _show(axes, picture, value.view(grid or value.shape), cmap="inferno", interpolation="bicubic")


def _clusters(axes: Any, picture: Tensor, value: Tensor, grid: Grid) -> None:
    _show(axes, picture, value.argmax(1).view(grid) % 20, cmap="tab20", vmin=0, vmax=19)


def _box(axes: Any, picture: Tensor, value: Tensor, grid: Grid) -> None:
    _show(axes, picture)
    x, y, width, height = value.tolist()
    corner = x - width / 2, y - height / 2
    axes.add_patch(Rectangle(corner, width, height, fill=False, color="yellow", linewidth=2))


def _routes(axes: Any, picture: Tensor, value: Tensor, grid: Grid) -> None:
    """The tree, each edge as thick as the share that passes along it."""
    masses, depth = value, 0
    for leaf, mass in enumerate(value.tolist() if len(value) <= 8 else []):
        axes.text((leaf + 0.5) / len(value), -0.08, f"{mass:.0%}", ha="center", va="top")
    while len(masses) > 1 and len(masses) % 2 == 0:
        for node, mass in enumerate(masses.tolist()):
            ends = (node + 0.5) / len(masses), (node // 2 * 2 + 1) / len(masses)
            axes.plot(ends, (depth, depth + 1), "C0", lw=0.5 + 12 * mass, solid_capstyle="round")
        masses, depth = masses.view(-1, 2).sum(1), depth + 1
    axes.set(xlim=(0, 1), ylim=(-0.35, depth + 0.15))
    axes.set_axis_off()


_DRAW = {
    "activation": _heat,
    "attention": _heat,
    "assignment": _clusters,
    "box": _box,
    "routes": _routes,
}
