"""The models of transformers, with timm's methods and under their own module names."""

from typing import Any

from torch import Tensor, cat, nn


class _Trunk(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        for name, child in model.named_children():
            self.add_module(name, child)

    def layer_list(self) -> str:
        """The path of the list whose members are the stages."""
        return next(path for path, m in self.named_modules() if isinstance(m, nn.ModuleList))

    def stages(self) -> list[str]:
        path = self.layer_list()
        return [f"{path}.{name}" for name, _ in self.get_submodule(path).named_children()]

    def group_matcher(self, coarse: bool = False) -> Any:
        blocks = [(rf"^{self.layer_list()}\.(\d+)", None), (r"^layernorm", (99999,))]
        return {"stem": r"^embed", "blocks": blocks}


class TokenTrunk(_Trunk):
    """ViT and DINOv2. `forward_features` gives tokens (B, N, C), with the patches last."""

    embeddings: Any
    encoder: Any
    layernorm: nn.Module

    def __init__(self, model: Any, with_patch_mean: bool) -> None:
        super().__init__(model)
        self.is_vit = model.config.model_type == "vit"
        self.size = _pair(model.config.image_size)
        self.patch = _pair(model.config.patch_size)
        self.prefix_tokens = 1 + getattr(model.config, "num_register_tokens", 0)
        self.with_patch_mean = with_patch_mean

    def forward_features(self, x: Tensor) -> Tensor:
        if self.is_vit:  # DINOv2 resamples its positions without being asked.
            resized = tuple(x.shape[2:]) != self.size
            tokens, layers = self.embeddings(x, interpolate_pos_encoding=resized), self.layers
        else:
            tokens, layers = self.embeddings(x), self.encoder.layer
        for layer in layers:  # type: ignore[union-attr]
            tokens = layer(tokens)
        return self.layernorm(tokens)

    def forward_head(self, tokens: Tensor, pre_logits: bool = True) -> Tensor:
        if self.with_patch_mean:
            return cat([tokens[:, 0], tokens[:, self.prefix_tokens :].mean(1)], 1)
        return tokens[:, 0]

    def patch_grid(self, x: Tensor) -> tuple[int, int]:
        return x.shape[2] // self.patch[0], x.shape[3] // self.patch[1]

    def no_weight_decay(self) -> set[str]:
        names = ("cls_token", "register_tokens", "position_embeddings")
        return {f"embeddings.{name}" for name in names}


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
