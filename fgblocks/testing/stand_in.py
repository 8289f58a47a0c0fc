"""A backbone's stand-in, so that a head which taps one can be checked on drawn maps."""

from torch import Tensor, nn

from ..graph.step import MAP


class StandInBackbone(nn.Module):
    """Gives the map that it is fed, and a smooth function of it for each tap."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.shape = shape
        self.kinds: list[str] = []

    def add_tap(
        self, kind: str, stage: int | str | None = None, norm: bool = True
    ) -> tuple[str, tuple[int, ...]]:
        self.kinds.append(kind)
        return str(len(self.kinds)), self.shape if kind == "tap" else self.shape[:1]

    def finish(self, map_used: bool) -> None:
        pass

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        features = {MAP: x}
        for number, kind in enumerate(self.kinds, 1):
            # The first tap is the input itself, so that a block which changes it is caught.
            own = x if number == 1 else x.roll(number, 1)
            features[str(number)] = own if kind == "tap" else own[:, :, 0, 0]
        return features
