"""A fully connected layer."""

from torch import nn

from ._checks import at_least, within_budget


class Linear(nn.Linear):
    """Wx + b: (B, in_features) -> (B, dim). It starts at random, so it must be trained."""

    needs_training = True

    def __init__(self, in_features: int, *, dim: int = 512, bias: bool = True) -> None:
        at_least(1, dim=dim)
        within_budget(in_features * dim, "ask for a smaller dim")
        super().__init__(in_features, dim, bias=bias)
