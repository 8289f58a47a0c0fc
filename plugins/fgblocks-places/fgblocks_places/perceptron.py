"""The two-layer perceptron that SALAD has three of."""

import torch
from torch import Tensor, nn

from .common import check_parameters


class Perceptron(nn.Module):
    """Two layers with a ReLU between them: (..., D) -> (..., width)."""

    def __init__(self, dim: int, hidden: int, width: int, dropout: float = 0.0) -> None:
        super().__init__()
        check_parameters(hidden * (dim + width), "ask for a smaller hidden")
        self.hidden, self.out = nn.Linear(dim, hidden), nn.Linear(hidden, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(self.dropout(self.hidden(x).relu_()))

    def start_linear(self, inner: Tensor, shift: Tensor, outer: Tensor) -> None:
        """Become x -> outer (inner x + shift), since v = relu(v) − relu(−v).

        `inner` is (h, D) for h up to half of the hidden units, and `outer` is (width, h).
        """
        used = 2 * len(inner)
        self.hidden.weight[:used] = torch.cat([inner, -inner])
        self.hidden.bias[:used] = torch.cat([shift, -shift])
        self.out.weight.zero_()[:, :used] = torch.cat([outer, -outer], 1)
        self.out.bias.zero_()
