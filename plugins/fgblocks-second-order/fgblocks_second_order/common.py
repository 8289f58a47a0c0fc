"""What the three pools share: masking, precision and the final normalisation."""

from torch import Tensor, nn

from fgblocks import ops

MAX_OUTPUT = 1 << 24


class SecondOrderPool(nn.Module):
    """A set (B, N, D), with an optional mask (B, N) -> a vector. Subclasses give `pool`."""

    def __init__(self, width: int) -> None:
        super().__init__()
        if not 1 <= width <= MAX_OUTPUT:
            raise ValueError(f"the output width must be from 1 to {MAX_OUTPUT:,}, got {width:,}")
        self.out_features = width

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        x, mask = ops.as_set(x, mask, type(self).__name__)
        # Products of features overflow float16 and lose their small terms in bfloat16.
        with ops.full_precision(x):
            wide = ops.widen(x)
            pooled = self.pool(wide, ops.mean_weights(wide, mask)[..., None])
        return ops.narrow_like(pooled, x)

    def pool(self, x: Tensor, shares: Tensor) -> Tensor:
        """`shares`, (B, N, 1), average the valid members; padding is zero in both."""
        raise NotImplementedError


def root_and_norm(v: Tensor) -> Tensor:
    """Signed square root, then L2. Floors keep both gradients bounded at zero."""
    return ops.l2_normalize(ops.signed_sqrt(v), eps=1e-3)
