"""Meta's DINOv2 as timm's, with the same outputs at one image size."""

import math

import torch
from torch import Tensor, nn

PATCH = 14
# By width: timm's name for the size, and its number of blocks.
_SIZES = {384: ("small", 12), 768: ("base", 12), 1024: ("large", 24), 1536: ("giant", 40)}


def as_timm(
    weights: dict[str, Tensor], size: tuple[int, int], *, final_norm: bool = True
) -> tuple[str, dict[str, Tensor]]:
    """The backbone's spec, and Meta's `weights` as timm's model of images of `size` holds them."""
    if any(side % PATCH for side in size):
        nearest = "x".join(str(max(1, round(side / PATCH)) * PATCH) for side in size)
        raise ValueError(f"DINOv2 needs sides that are multiples of {PATCH}, such as {nearest}")
    width = weights["cls_token"].shape[-1]
    if width not in _SIZES:
        raise ValueError(f"its backbone is {width} wide, but DINOv2 is one of {list(_SIZES)}")
    name, usual_depth = _SIZES[width]
    depth = len({key.split(".")[1] for key in weights if key.startswith("blocks.")})
    options, unused = [f"img_size=[{size[0]},{size[1]}]"], {"mask_token"}
    if depth != usual_depth:
        options.append(f"depth={depth}")
    if not final_norm:
        options.append(f"stage=blocks.{depth - 1}")
        unused |= {"norm.weight", "norm.bias"}
    renamed = {
        key.replace(".mlp.w12.", ".mlp.fc1.").replace(".mlp.w3.", ".mlp.fc2."): value  # the giant's
        for key, value in weights.items()
        if key not in unused
    }
    renamed["pos_embed"] = _resized(weights["pos_embed"], size[0] // PATCH, size[1] // PATCH)
    return f"vit_{name}_patch14_dinov2({','.join(options)})", renamed


def _resized(table: Tensor, rows: int, columns: int) -> Tensor:
    """The position table, (1, 1 + side², D), resized as Meta does it. timm's way differs."""
    side = math.isqrt(table.shape[1] - 1)
    if rows == columns == side:
        return table
    first, patches = table.float().tensor_split([1], dim=1)
    grid = nn.functional.interpolate(
        patches.transpose(1, 2).unflatten(2, (side, side)),
        scale_factor=((rows + 0.1) / side, (columns + 0.1) / side),
        mode="bicubic",
    )
    return torch.cat([first, grid.flatten(2).transpose(1, 2)], 1)
