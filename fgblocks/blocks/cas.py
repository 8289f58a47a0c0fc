"""Cascaded attention, after AKEN: Hu et al., TCSVT 2021."""

from torch import Tensor, nn

from ._checks import at_least, expect_map, within_budget


class CasAttention(nn.Module):
    """Two masks of the input X, applied in cascade: X + M2(X) ⊙ (X + M1(X) ⊙ X).

    (B, C, H, W) -> (B, C, H, W). M1 is a 1×1 and M2 a 3×3 convolution, each under a sigmoid. Both
    start at 1/2, so a new module only scales its input and leaves pretrained features intact.

    Args:
        dim: Number C of channels.
    """

    def __init__(self, dim: int) -> None:
        super().__init__()
        at_least(1, dim=dim)
        within_budget(10 * dim * dim, "cut the backbone at a narrower stage")
        self.first = nn.Conv2d(dim, dim, 1)
        self.second = nn.Conv2d(dim, dim, 3, padding=1)
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_aux(x)[0]

    def forward_aux(self, x: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Also gives `attention`, (B, H, W): the gain at each position, averaged over channels."""
        expect_map(x, self.first.in_channels, "CasAttention")
        gain = 1 + self.second(x).sigmoid() * (1 + self.first(x).sigmoid())
        return x * gain, {"attention": gain.mean(1)}
