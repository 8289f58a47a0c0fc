"""The module that `build_model`, `build_head` and `load_model` return."""

from collections.abc import Callable, Iterable, Iterator
from os import PathLike
from typing import Any

from torch import Tensor, nn

from ..ops.sets import check_mask
from ..spec.containers import Call, Chain, Container, Link, links, plain_call, walk
from ..spec.contract import AXES
from .checkpoint import write_checkpoint
from .chunks import pool_chunks
from .recipe import Recipe


class Model(nn.Module):
    """Named steps, as in `model.steps.netvlad`, and the recipe that built them."""

    def __init__(self, steps: Chain, recipe: Recipe) -> None:
        super().__init__()
        self.steps, self.recipe = steps, recipe

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """`mask` is (B, T) for several images or (B, N) for a set; True means valid."""
        return self.run(x, mask, plain_call)

    def forward_aux(
        self, x: Tensor, mask: Tensor | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The output, and what the blocks expose beside it under `step.name`."""
        extras: dict[str, Tensor] = {}

        def call(path: str, block: Any, x: Tensor, mask: Tensor | None) -> Tensor:
            y, aux = call_with_aux(block, x, mask)
            extras.update({f"{path}.{name}": value for name, value in aux.items()})
            return y

        return self.run(x, mask, call), extras

    def forward_chunks(self, chunks: Iterable[Tensor | tuple[Tensor, Tensor | None]]) -> Tensor:
        """The output for one long clip or set that arrives in chunks, in constant memory.

        Each chunk is `x` or `(x, mask)`. For inference: it needs eval mode and gives no gradients.
        """
        if self.training or self.recipe.input_kind not in ("images", "set"):
            raise ValueError(
                "forward_chunks needs a model of several images or a set, in eval mode"
            )
        return pool_chunks(self.steps, self.run, chunks)

    def run(self, x: Tensor, mask: Tensor | None, call: Call) -> Tensor:
        self._check_input(x, mask)
        return self.steps.run(x, mask, call, "")[0]

    @property
    def spec(self) -> str:
        return self.recipe.spec

    @property
    def num_classes(self) -> int | None:
        return self.recipe.num_classes

    @property
    def class_names(self) -> list[str] | None:
        return self.recipe.class_names

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The output's shape without the batch, at the size the model was built for."""
        return links(self.steps)[-1].gives.shape

    @property
    def pretrained_cfg(self) -> dict[str, Any]:
        """The preprocessing, for `timm.data.resolve_model_data_config`. Empty for a head."""
        config = self.recipe.preprocessing or {}
        return {key: tuple(v) if isinstance(v, list) else v for key, v in config.items()}

    def create_transform(
        self, is_training: bool = False, **options: Any
    ) -> Callable[[Any], Tensor]:
        """timm's transform from a PIL image to this model's input; `options` go to timm."""
        from timm.data import create_transform

        if not self.pretrained_cfg:
            raise ValueError("a head has no backbone, and so no preprocessing")
        return create_transform(**{**self.pretrained_cfg, "is_training": is_training, **options})

    def freeze_backbone(self, frozen: bool = True, *, keep_statistics: bool = False) -> None:
        """Stop, or with False resume, the training of backbone weights and BatchNorm statistics.

        With `keep_statistics`, only the weights resume: the head then goes on from the features
        that it was calibrated and trained on.

        Wrap the objective in DistributedDataParallel anew after each call.
        """
        for _, backbone in self.backbones():
            backbone.keep_statistics = keep_statistics
            backbone.requires_grad_(not frozen).train(self.training)
            backbone.zero_grad()  # An optimiser would go on applying an old gradient.

    def param_groups(
        self, lr: float, *, backbone_lr: float | None = None, weight_decay: float = 0.0
    ) -> list[dict[str, Any]]:
        """Optimiser groups named `head`, `backbone` and, for biases and norms, `..._no_decay`.

        Frozen parameters are included, so that one optimiser outlives an unfreezing.
        """
        in_backbone = {id(p) for _, backbone in self.backbones() for p in backbone.parameters()}
        exempt, groups = self.no_weight_decay(), dict[str, dict[str, Any]]()
        for name, parameter in self.named_parameters():
            part = "backbone" if id(parameter) in in_backbone else "head"
            decays = parameter.ndim > 1 and name not in exempt
            group = {
                "name": part if decays else f"{part}_no_decay",
                "params": [],
                "lr": backbone_lr if part == "backbone" and backbone_lr is not None else lr,
                "weight_decay": weight_decay if decays else 0.0,
            }
            groups.setdefault(str(group["name"]), group)["params"].append(parameter)
        return list(groups.values())

    def no_weight_decay(self) -> set[str]:
        """The backbones' exemptions from weight decay, under this model's parameter names."""
        return {
            f"steps.{path}.net.{name}"
            for path, backbone in self.backbones()
            for name in getattr(backbone.net, "no_weight_decay", set)()
        }

    def group_matcher(self, coarse: bool = False) -> Callable[[str], int]:
        """The depth of each parameter, for timm's layer-wise decay. The head is deepest."""
        from timm.models import group_parameters

        depths: dict[str, int] = {}
        for path, backbone in self.backbones():
            net = backbone.net
            matcher = net.group_matcher(coarse=coarse) if hasattr(net, "group_matcher") else {}
            for name, depth in group_parameters(net, matcher, reverse=True).items():
                depths[f"steps.{path}.net.{name}"] = depth
        head = max(depths.values(), default=-1) + 1
        return lambda name: depths.get(name, head)

    def save_pretrained(self, folder: str | PathLike[str]) -> None:
        """Write `config.json` and `model.safetensors`. A failed save keeps the earlier one."""
        write_checkpoint(folder, self.recipe, self.state_dict())

    def blocks(self) -> Iterator[tuple[str, Any, Link]]:
        """The steps that are neither containers nor backbones, in running order."""
        for path, step, link in walk(self.steps):
            if not isinstance(step, Container) and link.takes.kind != "image":
                yield path, step, link

    def backbones(self) -> Iterator[tuple[str, Any]]:
        for path, step, link in walk(self.steps):
            if not isinstance(step, Container) and link.takes.kind == "image":
                yield path, step

    def extra_repr(self) -> str:
        return self.spec

    def _check_input(self, x: Tensor, mask: Tensor | None) -> None:
        kind, shape = self.recipe.input_kind, self.recipe.input_shape
        axes = ["B", *AXES[kind]]
        axis = axes.index("C" if "C" in axes else "D")
        width = shape[-1] if kind == "set" else shape[0]
        if not isinstance(x, Tensor) or x.ndim != len(axes) or x.shape[axis] != width:
            axes[axis] = str(width)
            found = f"shape {tuple(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
            raise ValueError(
                f"{self.spec!r} expects a tensor of shape ({', '.join(axes)}), got {found}"
            )
        if not x.is_floating_point():
            raise ValueError(f"{self.spec!r} expects floating-point input, got {x.dtype}")
        if mask is not None:
            if kind not in ("images", "set"):
                raise ValueError(
                    f"{self.spec!r} takes one {kind} per sample, and so no mask; "
                    "masks go with each(...) or with a head built for a set"
                )
            check_mask(mask, x)


def call_with_aux(block: Any, x: Tensor, mask: Tensor | None) -> tuple[Tensor, dict[str, Tensor]]:
    if not hasattr(block, "forward_aux"):
        return plain_call("", block, x, mask), {}
    return block.forward_aux(x) if mask is None else block.forward_aux(x, mask=mask)


def unwrap(module: nn.Module) -> nn.Module:
    """`module` without its `torch.compile` and data-parallel wrappers."""
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap(module.module)
    inner = module._modules.get("_orig_mod")
    return module if inner is None else unwrap(inner)
