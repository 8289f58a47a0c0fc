"""The vectors of a fit, read a block at a time: from memory or disk, and shared among processes."""

import tempfile
import weakref
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import IO

import numpy as np
import torch
from torch import Tensor

from .numerics import NORM_FLOOR
from .slices import SLICE, centred_columns

BLOCK_VALUES, BLOCK_ROWS = 1 << 22, (64, 1024)  # the fewest and the most


class Rows:
    """This process's share of `count` numbered vectors.

    The first `room` bytes stay on the `device`, and the rest go to a temporary file. `total` sums
    a tensor over the processes, which must all do the same work.
    """

    whole: Tensor | None = None  # all the vectors, where they are one tensor

    def __init__(
        self,
        count: int,
        width: int,
        device: torch.device,
        room: float = 0,
        total: Callable[[Tensor], Tensor] = lambda x: x,
    ) -> None:
        self.count, self.width, self.room, self.total = count, width, room, total
        # MPS has only lately gained a Cholesky factorisation, which is untried here.
        self.device = torch.device("cpu") if device.type == "mps" else device
        self.block_size = int(np.clip(BLOCK_VALUES // width, *BLOCK_ROWS))
        self._blocks: list[tuple[Tensor, Tensor | int]] = []  # An int is a place in the file.

    @classmethod
    def of(cls, values: "Tensor | Rows", device: torch.device | None = None) -> "Rows":
        """Wrap an (n, D) tensor, without a copy."""
        if isinstance(values, Rows):
            return values
        rows = cls(len(values), values.shape[1], device or values.device)
        numbers = torch.arange(len(values), device="cpu").split(rows.block_size)
        rows._blocks += zip(numbers, values.split(rows.block_size), strict=True)
        rows.whole = values
        return rows

    def add(self, numbers: Tensor, values: Tensor) -> None:
        self.room -= values.nbytes
        if self.room >= 0:
            self._blocks.append((numbers, values.to(self.device)))
            return
        self._blocks.append((numbers, self._file.seek(0, 2)))
        try:
            self._file.write(values.float().cpu().contiguous().numpy().data)
            self._file.flush()
        except OSError as error:
            raise OSError(
                f"cannot store the vectors in {tempfile.gettempdir()}: {error.strerror}; "
                "point TMPDIR at a larger disk"
            ) from error

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the numbers of some rows, on the CPU, and their values, on the device."""
        for numbers, values in self._blocks:
            if isinstance(values, int):
                self._file.seek(values)
                read = np.fromfile(self._file, np.float32, len(numbers) * self.width)
                values = torch.from_numpy(read).view(-1, self.width)
            yield numbers, values.to(self.device, torch.float32)

    def agreed(self, value: float) -> float:
        """Return the mean of the processes' values, so that rounding cannot part their ways."""
        both = self.total(torch.tensor([value, 1], dtype=torch.float32, device=self.device))
        return float(both[0] / both[1])

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.float32, device=self.device)

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.raw.close)  # A write that failed is not tried again.
        return file


class Centred:
    """The rows z = (v − μ) / length, made a block at a time, so that v is never copied.

    μ is the mean of the rows under `weights`, (n,). The length is each row's own with `normalize`,
    and else the root mean square of them all.
    """

    def __init__(self, rows: Rows, weights: Tensor, normalize: bool = True) -> None:
        # Summed as offsets from one row, since vectors may differ only in their last digits.
        origin = next((values[0] for _, values in rows), rows.zeros(rows.width))
        offset, share, squares = rows.zeros(rows.width), 0.0, rows.zeros(rows.count)
        for numbers, values in rows:
            own = weights[numbers]
            share += float(own.sum())
            parts = zip(own.float().to(rows.device).split(16), values.split(16), strict=True)
            offset += sum(amounts @ (part - origin) for amounts, part in parts)
        self.rows, self.mean = rows, rows.total(offset + share * origin)
        if not self.mean.isfinite().all():
            raise ValueError("a classifier cannot be fitted to features that hold NaN or infinity")
        for numbers, values in rows:
            lengths = [(part - self.mean).norm(dim=1) for part in values.split(16)]
            squares[numbers] = torch.cat(lengths).square()
        self.lengths = row_lengths(rows.total(squares), normalize, NORM_FLOOR**2)

    def blocks(self, chosen: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield some of this process's `chosen` row numbers at a time, with their z."""
        is_chosen = chosen.new_zeros(self.rows.count, dtype=torch.bool).index_fill_(0, chosen, True)
        for numbers, values in self.rows:
            own = is_chosen[numbers].nonzero()[:, 0]
            z = values.index_select(0, own.to(values.device)).sub_(self.mean)
            yield numbers[own], z.div_(self.lengths[numbers[own], None])

    def times(self, chosen: Tensor, matrix: Tensor) -> Tensor:
        """Return z @ matrix for the `chosen` rows, on the CPU."""
        place = chosen.new_zeros(self.rows.count)
        place[chosen] = torch.arange(len(chosen), device="cpu")
        products = self.rows.zeros(len(chosen), matrix.shape[1])
        for numbers, z in self.blocks(chosen):
            products[place[numbers]] = z @ matrix
        return self.rows.total(products).cpu()

    def weighted_sums(self, amounts: Tensor) -> Tensor:
        """Return zᵀ @ amounts: (n, k) -> (D, k)."""
        sums = self.rows.zeros(self.rows.width, amounts.shape[1])
        for numbers, values in self.rows:
            own = amounts[numbers].to(sums) / self.lengths[numbers, None]
            for part, columns in zip(
                sums.split(SLICE), centred_columns(values, self.mean), strict=True
            ):
                part.addmm_(columns.T, own)
        return self.rows.total(sums)


def row_lengths(squares: Tensor, normalize: bool, floor: float) -> Tensor:
    return (squares if normalize else squares.mean().expand_as(squares)).clamp_min(floor).sqrt()
