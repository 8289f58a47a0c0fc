"""The models of transformers, with timm's methods and under their own module names.

That library renames its modules between releases, but keeps the keys of its files. So a saved model
has those keys, while a model in memory has the modules' names.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

State = dict[str, Tensor]

_AFTER_LAYERS = r"^(layernorm|norm|post_layernorm|head)"
# Format 2 has the module names of transformers 5.27. These turn them into the keys of its files.
_ATTENTION = {
    "q_proj": "attention.query",
    "k_proj": "attention.key",
    "v_proj": "attention.value",
    "o_proj": "output.dense",
}
_DINOV2 = {**_ATTENTION, "(gate|up)_proj": "weights_in", "down_proj": "weights_out"}
_VIT = {"^layers": "encoder.layer", "mlp.fc1": "intermediate.dense", "mlp.fc2": "output.dense"}
_FORMAT_2 = {"vit": _ATTENTION | _VIT, "dinov2": _DINOV2, "dinov2_with_registers": _DINOV2}


def to_saved_keys(model: nn.Module, state: Mapping[str, Tensor]) -> State:
    """Rename the state of `model` for saving."""
    return _for_each_trunk(model, state, _Trunk.to_file)


def from_saved_keys(model: nn.Module, state: Mapping[str, Tensor]) -> State:
    """Rename a saved state, of any format, for loading into `model`."""
    return _for_each_trunk(model, state, _Trunk.from_file)


def file_keys(model: Any) -> dict[str, list[str]]:
    """Map each key of the library's files to the keys of the tensors that it holds, in order."""
    from transformers.core_model_loading import revert_weight_conversion

    keys = list(model.state_dict())
    model._weight_conversions = None  # Otherwise the names follow the file that it was read from.
    # Indices stand in for the tensors, so the result shows what was renamed or joined.
    indices = {key: torch.tensor([index], device="cpu") for index, key in enumerate(keys)}
    saved = revert_weight_conversion(model, indices)
    return {name: [keys[index] for index in held.tolist()] for name, held in saved.items()}


class _Trunk(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model_type, self.file_keys = model.config.model_type, file_keys(model)
        for name, child in model.named_children():
            self.add_module(name, child)
        # The list whose members are the stages.
        self.layer_path = next(p for p, m in self.named_modules() if isinstance(m, nn.ModuleList))

    def stages(self) -> list[str]:
        layers = self.get_submodule(self.layer_path).named_children()
        return [f"{self.layer_path}.{name}" for name, _ in layers]

    def group_matcher(self, coarse: bool = False) -> Any:
        blocks = [(rf"^{self.layer_path}\.(\d+)", None), (_AFTER_LAYERS, (99999,))]
        return {"stem": r"^embed|^pre_", "blocks": blocks}

    def to_file(self, state: State) -> State:
        for file_key, keys in self.file_keys.items():
            if all(key in state for key in keys):
                state[file_key] = _joined([state.pop(key) for key in keys])
        return state

    def from_file(self, saved: State) -> State:
        parts = defaultdict(list)
        for key, value in sorted(saved.items()):  # gate_proj comes before up_proj
            for pattern, name in _FORMAT_2.get(self.model_type, {}).items():
                key = re.sub(pattern, name, key)
            parts[key].append(value)
        state: State = {}
        for file_key, values in parts.items():
            keys, value = self.file_keys.get(file_key, [file_key]), _joined(values)
            state.update(zip(keys, value.chunk(len(keys)) if keys[1:] else [value], strict=False))
        return state


class TokenTrunk(_Trunk):
    """ViT and DINOv2, and the base of the other transformers.

    `forward_features` gives tokens (B, N, C), with the patches last.
    """

    embeddings: Any
    layernorm: nn.Module

    def __init__(self, model: Any, with_patch_mean: bool) -> None:
        super().__init__(model)
        self.size = _pair(model.config.image_size)
        self.patch = _pair(model.config.patch_size)
        self.prefix_tokens = 1 + getattr(model.config, "num_register_tokens", 0)
        self.with_patch_mean = with_patch_mean

    def forward_features(self, x: Tensor) -> Tensor:
        return self.layernorm(self.encode(self.embeddings(x, **self.resizing(x))))

    def forward_head(self, tokens: Tensor, pre_logits: bool = True) -> Tensor:
        if self.with_patch_mean:
            return torch.cat([tokens[:, 0], tokens[:, self.prefix_tokens :].mean(1)], 1)
        return tokens[:, 0]

    def encode(self, tokens: Tensor, **arguments: Any) -> Tensor:
        for layer in self.get_submodule(self.layer_path).children():
            tokens = layer(tokens, **arguments)
        return tokens

    def resizing(self, x: Tensor) -> dict[str, bool]:
        """Return the argument that resamples the positions to `x`. DINO's models need none."""
        if self.model_type.startswith("dino"):
            return {}
        return {"interpolate_pos_encoding": tuple(x.shape[2:]) != self.size}

    def patch_grid(self, x: Tensor) -> tuple[int, int]:
        return x.shape[2] // self.patch[0], x.shape[3] // self.patch[1]

    def no_weight_decay(self) -> set[str]:
        names = (name for name, _ in self.embeddings.named_parameters())
        return {f"embeddings.{name}" for name in names if not name.startswith("patch_")}


class RotaryTrunk(TokenTrunk):
    """DINOv3, whose layers rotate the patches by their positions."""

    rotary_emb: nn.Module
    norm: nn.Module

    def forward_features(self, x: Tensor) -> Tensor:
        return self.norm(self.encode(self.embeddings(x), position_embeddings=self.rotary_emb(x)))


class TowerTrunk(TokenTrunk):
    """The image tower of CLIP or SigLIP. As in timm, the final norm applies to every token."""

    pre_layrnorm: nn.Module  # the library's spelling
    post_layernorm: nn.Module
    head: nn.Module

    def forward_features(self, x: Tensor) -> Tensor:
        tokens = self.embeddings(x, **self.resizing(x))
        if self.model_type == "clip_vision_model":
            tokens = self.pre_layrnorm(tokens)
        return self.post_layernorm(self.encode(tokens, attention_mask=None))

    def forward_head(self, tokens: Tensor, pre_logits: bool = True) -> Tensor:
        return tokens[:, 0] if self.model_type == "clip_vision_model" else self.head(tokens)


class MapTrunk(_Trunk):
    """ResNet, RegNet and ConvNeXt. `forward_features` gives a map (B, C, H, W)."""

    encoder: Any
    layernorm: nn.Module

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.stem = next(iter(self._modules))

    def forward_features(self, x: Tensor) -> Tensor:
        x = getattr(self, self.stem)(x)
        for stage in self.encoder.stages:
            x = stage(x)
        return x

    def forward_head(self, features: Tensor, pre_logits: bool = True) -> Tensor:
        pooled = features.mean((2, 3))
        return self.layernorm(pooled) if hasattr(self, "layernorm") else pooled

    def stages(self) -> list[str]:
        # The stem comes first, as in this library's hidden states and in timm's ResNet.
        return [self.stem, *super().stages()]


def _pair(size: Any) -> tuple[int, ...]:
    return (size, size) if isinstance(size, int) else tuple(size)


def _for_each_trunk(
    model: nn.Module, state: Mapping[str, Tensor], convert: Callable[[Any, State], State]
) -> State:
    result = dict(state)
    for path, module in model.named_modules():
        if isinstance(module, _Trunk):
            prefix = f"{path}.".replace("._orig_mod.", ".")
            own = {k.removeprefix(prefix): result.pop(k) for k in state if k.startswith(prefix)}
            result |= {prefix + key: value for key, value in convert(module, own).items()}
    return result


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat(tensors) if tensors[1:] else tensors[0]
