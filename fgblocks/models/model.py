"""The module that `build_model`, `build_head` and `load_model` return."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..backbones.backbone import has_random_backbone
from ..backbones.transformers_trunks import to_saved_keys
from ..files import File
from ..graph.chain import Chain, Container, Features, is_backbone, steps_of, terms_of, walk
from ..graph.chunks import Chunk, pool_chunks, pools_across_members
from ..graph.combinators import Site
from ..graph.step import Pass, Step, can
from ..ops.sets import check_mask
from ..photos.preprocessing import create_transform
from ..saving.config import ModelConfig
from ..saving.format import plain_state, write_model
from ..saving.sharing import without_folders
from ..spec.contract import AXES
from ..spec.parser import parse, unparse
from ..spec.protocols import Calibrates
from .builder import Builder, checked_classes, gives_scores


class Model(nn.Module):
    """Named steps, as in `model.steps.netvlad`, and the config that built them."""

    def __init__(self, steps: Chain, config: ModelConfig) -> None:
        super().__init__()
        self.steps, self.config = steps, config

    # No argument of a forward is keyword-only: PyTorch's tracing exporter passes all by position.
    def forward(self, x: Tensor, mask: Tensor | None = None, record: Pass | None = None) -> Tensor:
        """Run the model. `mask` is (B, T) for images or (B, N) for a set; True means valid."""
        self._check_input(x, mask)
        return self._tempered(self.steps(x, mask=mask, record=record))

    def embed(self, x: Tensor, mask: Tensor | None = None, *, record: Pass | None = None) -> Tensor:
        """Return the vector before the scores, (B, D), or the output if there are no scores."""
        self._check_input(x, mask)
        return self.steps(x, mask=mask, record=record, stop=self._embedding_stop())

    def forward_features(self, x: Tensor) -> Features:
        """Return the backbone's map or, if the head taps it, a dict of all that the head reads."""
        self._only_backbone()
        self._check_input(x, None)
        return self.steps(x, stop=1)

    def forward_head(self, x: Features, pre_logits: bool = False) -> Tensor:
        """Run the head on what `forward_features` gave. `pre_logits` stops at the embedding."""
        self._only_backbone()
        if pre_logits:
            return self.steps(x, start=1, stop=self._embedding_stop())
        return self._tempered(self.steps(x, start=1))

    def forward_aux(
        self, x: Tensor, mask: Tensor | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the output, and what the blocks expose beside it under `step.name`."""
        record = self.record(x, mask)
        named = {f"{path}.{k}": v for path, aux in record.aux.items() for k, v in aux.items()}
        return record.output, named

    def forward_chunks(self, chunks: Iterable[Chunk]) -> Tensor:
        """Run the model on one long clip or set that arrives in chunks, in constant memory.

        Each chunk is `x` or `(x, mask)`. For inference: it needs eval mode and gives no gradients.
        """
        if self.training or self.config.input_kind not in ("images", "set"):
            raise ValueError(
                "forward_chunks needs a model of several images or a set, in eval mode"
            )
        return pool_chunks(self.steps, self, chunks)

    def record(self, x: Tensor, mask: Tensor | None = None) -> Pass:
        """Run the model, and keep every step's output and aux."""
        record = Pass([path for path, _ in self.named_steps()])
        record.output = self(x, mask, record=record)
        return record

    def metrics(self, record: Pass, targets: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the blocks' metrics, (B,) each. A repeated name is prefixed with its path."""
        found: dict[str, Tensor] = {}
        for path, step in self.blocks():
            if step.has_metrics:
                own = step.module.metrics(record.outputs[path], record.aux.get(path, {}), targets)
                found |= {f"{path}.{k}" if k in found else k: v for k, v in own.items()}
        return found

    @property
    def pools_by_chunks(self) -> bool:
        pools = pools_across_members(self.steps).values()
        multi_image = self.config.input_kind in ("images", "set")
        return multi_image and bool(pools) and all(step.accumulates for step in pools)

    @property
    def has_metrics(self) -> bool:
        return any(step.has_metrics for _, step in self.blocks())

    @property
    def spec(self) -> str:
        return self.config.spec

    @property
    def num_classes(self) -> int | None:
        return self.config.num_classes

    @property
    def class_names(self) -> list[str] | None:
        return self.config.class_names

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The output's shape without the batch, at the size the model was built for."""
        return steps_of(self.steps)[-1].gives.shape

    @property
    def output_kind(self) -> str:
        return steps_of(self.steps)[-1].gives.kind

    @property
    def num_features(self) -> int:
        """As in timm: the channels of the first backbone's map, or a bare head's input width."""
        inputs = (step.gives for _, step in self.named_steps() if is_backbone(step))
        return next(inputs, steps_of(self.steps)[0].takes).dim

    @property
    def pretrained_cfg(self) -> dict[str, Any]:
        """The preprocessing, for `timm.data.resolve_model_data_config`. Empty for a head."""
        config = self.config.preprocessing or {}
        return {key: tuple(v) if isinstance(v, list) else v for key, v in config.items()}

    def create_transform(
        self, is_training: bool = False, **options: Any
    ) -> Callable[[Any], Tensor]:
        """Return timm's transform from a PIL image to this model's input; `options` go to timm."""
        if not self.pretrained_cfg:
            raise ValueError("a head has no backbone, and so no preprocessing")
        return create_transform(self.pretrained_cfg, is_training, **options)

    def get_classifier(self) -> nn.Module:
        """Return the module that gives the scores or, as in timm, an identity if there is none."""
        return steps_of(self.steps)[-1].module if self.output_kind == "scores" else nn.Identity()

    @torch.inference_mode(False)
    def reset_classifier(self, num_classes: int, class_names: Sequence[str] | None = None) -> None:
        """Replace the classifier with a new one. With 0, the model becomes an embedder."""
        steps, config = steps_of(self.steps), self.config
        flow = steps[-1].takes if self.output_kind == "scores" else steps[-1].gives
        old = steps.pop() if self.output_kind == "scores" else None
        if old and (isinstance(old.module, Container) or not (steps or num_classes)):
            raise ValueError(f"{self.spec!r} has no single classifier to take away or replace")
        count, names = checked_classes(num_classes, class_names) if num_classes else (None, None)
        builder, spec = Builder(count), config.spec
        if count:
            scorer = unparse((old.term,)) if old else "fgblocks:classifier"
            head = Chain(builder.steps(parse(scorer), Site(flow))).train(self.training)
            for like in list(self.parameters())[-1:]:
                head.to(like.device, like.dtype)
            steps += steps_of(head)
        elif old and gives_scores(parse(spec)[-1]):
            spec = unparse(terms_of(steps))
        self.steps = Chain(steps)
        self.steps.training = self.training
        self.config = replace(
            config,
            spec=spec,
            resolved_spec=unparse(terms_of(steps)),
            num_classes=count,
            class_names=names,
            blocks=config.blocks | builder.blocks,
            calibrated=[path for path in config.calibrated if not old or path != old.name],
            temperature=1.0,
            novelty_threshold=None,
            min_probability=None,
            least_contrast=None,
            task=None,
            taxonomy=None,
        )

    def freeze_backbone(
        self, frozen: bool = True, *, keep_statistics: bool = False, last_blocks: int | None = None
    ) -> None:
        """Stop, or with False resume, the training of backbone weights and BatchNorm statistics.

        With `keep_statistics`, only the weights resume: the head then goes on from the features
        that it was calibrated and trained on. With `last_blocks`, only so many blocks resume.

        Wrap the objective in DistributedDataParallel anew after each call.
        """
        for _, backbone in self.backbones():
            backbone.keep_statistics = keep_statistics
            backbone.requires_grad_(not frozen and last_blocks is None)
            if not frozen and last_blocks is not None:
                for parameter in backbone.last_blocks(last_blocks):
                    parameter.requires_grad_()
            backbone.train(self.training)
            backbone.zero_grad()  # An optimiser would go on applying an old gradient.

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        """Recompute the backbones' activations in the backward pass, to save memory."""
        for _, backbone in self.backbones():
            backbone.set_grad_checkpointing(enable)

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
        """Return the depth of each parameter, for timm's layer-wise decay. The head is deepest."""
        from timm.models import group_parameters

        depths: dict[str, int] = {}
        for path, backbone in self.backbones():
            net = backbone.net
            matcher = net.group_matcher(coarse=coarse) if hasattr(net, "group_matcher") else {}
            for name, depth in group_parameters(net, matcher, reverse=True).items():
                depths[f"steps.{path}.net.{name}"] = depth
        head = max(depths.values(), default=-1) + 1
        return lambda name: depths.get(name, head)

    def save_pretrained(self, folder: File) -> None:
        """Write `config.json` and `model.safetensors`. A failed save keeps the earlier one."""
        self.config.random_backbone = has_random_backbone(self)
        write_model(Path(folder), self.config, to_saved_keys(self, plain_state(self.state_dict())))

    def fingerprint(self) -> str:
        """Return a hash of the steps, the preprocessing and the weights."""
        facts = [without_folders(self.config.resolved_spec)[0], self.config.preprocessing]
        digest = hashlib.sha256(json.dumps(facts, sort_keys=True).encode())
        for value in plain_state(self.state_dict()).values():
            digest.update(value.flatten().contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def named_steps(self) -> Iterator[tuple[str, Step]]:
        return walk(self.steps)

    def blocks(self) -> Iterator[tuple[str, Step]]:
        """Yield the steps that are neither containers nor backbones, in running order."""
        for path, step in self.named_steps():
            if not isinstance(step.module, Container) and not is_backbone(step):
                yield path, step

    def backbones(self) -> Iterator[tuple[str, Any]]:
        return ((path, step.module) for path, step in self.named_steps() if is_backbone(step))

    def extra_repr(self) -> str:
        return self.spec

    def _save_to_state_dict(self, state: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        if hasattr(state, "_metadata"):  # PyTorch's place for facts that are no weights
            state._metadata[prefix[:-1]]["calibrated"] = list(self.config.calibrated)

    def _load_from_state_dict(self, state: Any, prefix: str, facts: Any, *rest: Any) -> None:  # type: ignore[override]
        """A block is as calibrated as the weights that it gets. Bare ones are taken to be so."""
        super()._load_from_state_dict(state, prefix, facts, *rest)
        for name, block in self.steps.named_modules():
            needs = can(block, Calibrates) and getattr(block, "needs_calibration", True)
            if needs and any(key.startswith(f"{prefix}steps.{name}.") for key in state):
                path = name.replace("._orig_mod", "")
                others = [one for one in self.config.calibrated if one != path]
                is_fitted = path in facts.get("calibrated", [path])
                self.config.calibrated[:] = [*others, path] if is_fitted else others

    def _tempered(self, output: Tensor) -> Tensor:
        return output if self.config.temperature == 1 else output / self.config.temperature

    def _embedding_stop(self) -> int | None:
        """Return the index at which the chain stops to give the embedding."""
        last = steps_of(self.steps)[-1]
        if last.gives.kind == "vector":
            return None
        if last.gives.kind != "scores" or last.takes.kind != "vector":
            raise ValueError(f"{self.spec!r} has no single vector to give as a descriptor")
        return -1

    def _only_backbone(self) -> None:
        if not is_backbone(steps_of(self.steps)[0]):
            raise ValueError(
                f"{self.spec!r} does not start with one backbone, so it has no single place "
                "where the features end and the head begins"
            )

    def _check_input(self, x: Tensor, mask: Tensor | None) -> None:
        kind, shape = self.config.input_kind, self.config.input_shape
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
