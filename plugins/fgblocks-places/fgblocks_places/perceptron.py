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
        return self.out(self._activations(x))

    def weighted_sums(self, x: Tensor, weights: Tensor) -> Tensor:
        """Σ_i weights[i, k] · self(x_i): (B, N, D) and (B, N, K) -> (B, K, width).

        The last layer is linear, so it runs on the K sums and not on the N members.
        """
        weights = weights.transpose(1, 2).to(self.out.weight.dtype)
        sums = weights @ self._activations(x) @ self.out.weight.T
        return sums + weights.sum(2, keepdim=True) * self.out.bias

    def start_linear(self, inner: Tensor, shift: Tensor, outer: Tensor) -> None:
        """Become x -> outer (inner x + shift), since v = relu(v) − relu(−v).

        `inner` is (h, D) for h up to half of the hidden units, and `outer` is (width, h).
        """
        used = 2 * len(inner)
        self.hidden.weight[:used] = torch.cat([inner, -inner])
        self.hidden.bias[:used] = torch.cat([shift, -shift])
        self.out.weight.zero_()[:, :used] = torch.cat([outer, -outer], 1)
        self.out.bias.zero_()

    def _activations(self, x: Tensor) -> Tensor:
        # On plain rows the result is no view, so the ReLU can work in place without a copy.
        rows = self.dropout(self.hidden(x.flatten(0, -2)).relu_())
        return rows.unflatten(0, x.shape[:-1])
