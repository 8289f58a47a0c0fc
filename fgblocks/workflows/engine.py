"""One training epoch and one evaluation pass, on one process or several."""

import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast, gather_object
from rich.console import Console
from rich.progress import track
from timm.optim import create_optimizer_v2
from timm.scheduler import CosineLRScheduler
from torch import Tensor
from torch.utils.data import DataLoader

from ..models.calibration import calibrate
from ..models.model import Model
from ..models.objective import Objective
from .data import Photo, log
from .views import box_overlap

Key = tuple[int, int]  # (photo, view)
CALIBRATION_PHOTOS = 2000
WARM_UP = 0.05
WEIGHT_DECAY = 0.05


@dataclass(frozen=True)
class Settings:
    lr: float = 2e-3
    backbone_lr: float = 2e-4
    batch_size: int = 32  # per process
    accumulate: int = 1
    seed: int = 0
    workers: int = 0


@dataclass(frozen=True)
class Scores:
    labels: list[int]
    predicted: list[int]
    overlaps: list[float]  # of predicted and true boxes, where there are both

    @property
    def top1(self) -> float:
        return 100 * sum(map(int.__eq__, self.labels, self.predicted)) / len(self.labels)


def start(precision: str = "no") -> Accelerator:
    # Without `cpu`, processes started by torchrun would each train alone.
    return Accelerator(cpu=not torch.accelerator.is_available(), mixed_precision=precision)


def place(model: Model, device: torch.device | None) -> Model:
    """Move `model`, with its convolutions channels-last, in which layout they run faster."""
    return model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def loader(data: Any, batches: Sequence[Sequence[Key]], workers: int = 0) -> DataLoader[Any]:
    # With a generator of its own, a loader leaves the global random stream alone.
    return DataLoader(data, batch_sampler=batches, num_workers=workers, generator=torch.Generator())  # type: ignore[arg-type]


def in_order(rows: Sequence[int], size: int, view: int = 0) -> list[list[Key]]:
    return [[(row, view) for row in rows[i : i + size]] for i in range(0, len(rows), size)]


def calibration_batches(data: Any, rows: Sequence[int], settings: Settings) -> DataLoader[Any]:
    chosen = random.Random(settings.seed).sample(rows, min(len(rows), CALIBRATION_PHOTOS))
    return loader(data, in_order(sorted(chosen), settings.batch_size), settings.workers)


def check_trainable(model: Model, photos: Sequence[Photo], resources: Any) -> None:
    """Fail before the long work: on the kind of input, class embeddings and missing boxes."""
    if model.recipe.input_kind == "images":
        raise ValueError(f"{model.spec!r} takes several images a sample; the commands give it one")
    blocks = {path: block for path, block, _ in model.blocks()}
    if tabled := [path for path, block in blocks.items() if hasattr(block, "set_embeddings")]:
        calibrate(model, [], only=tabled, resources=resources)
    if (boxless := [photo for photo in photos if not photo.box]) and len(boxless) < len(photos):
        log.warning("Boxes are ignored: %d photos have none, as %s.", len(boxless), boxless[0].path)


def progress(items: Iterable[Any], label: str, accelerator: Accelerator) -> Iterable[Any]:
    console = Console(stderr=True)
    shown = accelerator.is_main_process and console.is_terminal
    return track(items, label, console=console, transient=True) if shown else items


class Phase:
    """Some epochs of one optimiser and one cosine schedule, over the parameters now trainable."""

    def __init__(
        self,
        accelerator: Accelerator,
        model: Model,
        data: Any,
        rows: Sequence[int],
        epochs: int,
        settings: Settings,
    ) -> None:
        self.accelerator, self.model, self.settings = accelerator, model, settings
        self.data, self.rows = data, rows
        # DDP fixes its set of parameters when it wraps, so each phase wraps anew.
        accelerator.free_memory()
        groups = place(model, accelerator.device).param_groups(
            settings.lr, backbone_lr=settings.backbone_lr, weight_decay=WEIGHT_DECAY
        )
        optimizer = create_optimizer_v2(groups, "adamw", lr=settings.lr, fused=True)
        self.objective, self.optimizer = accelerator.prepare(Objective(model), optimizer)
        # Batches are of nearly one size, so that none is left with a single photo.
        processes = accelerator.num_processes
        self.batches = max(1, math.ceil(len(rows) / processes / settings.batch_size))
        steps = epochs * self.batches
        self.schedule = CosineLRScheduler(
            optimizer, steps + 1, warmup_t=int(WARM_UP * steps), t_in_epochs=False
        )

    def train(self, epoch: int, view: Callable[[int], int], label: str) -> float:
        """Run this phase's epoch number `epoch`, showing `view(photo)`. Returns the mean loss."""
        accelerator, every = self.accelerator, self.settings.accumulate
        seed = f"{self.settings.seed} {label} {epoch}"
        torch.manual_seed(random.Random(f"{seed} {accelerator.process_index}").getrandbits(63))
        batches = [[(row, view(row)) for row in batch] for batch in self._shuffled(seed)]
        self.objective.train()
        total = torch.zeros((), device=accelerator.device)
        shown = progress(loader(self.data, batches, self.settings.workers), label, accelerator)
        for step, batch in enumerate(shown):
            batch = {key: value.to(accelerator.device) for key, value in batch.items()}
            group = min(every, len(batches) - step // every * every)
            updates = step % every + 1 == group
            with accelerator.no_sync(self.objective) if not updates else torch.enable_grad():
                loss = self.objective(batch["input"], batch).loss
                accelerator.backward(loss / group)
            total += loss.detach()
            if updates:
                self.schedule.step_update(epoch * self.batches + step + 1)
                self.optimizer.step()
                self.optimizer.zero_grad()
        if accelerator.num_processes > 1:
            for buffer in self.model.buffers():  # DDP leaves the last step's statistics apart.
                broadcast(buffer)
        mean = float(accelerator.reduce(total, "mean")) / len(batches)
        if not math.isfinite(mean):
            raise ValueError(f"the loss became {mean} in {label}; lower the learning rate")
        return mean

    def _shuffled(self, seed: str) -> Iterator[list[int]]:
        rows = random.Random(seed).sample(self.rows, len(self.rows))
        processes, rank = self.accelerator.num_processes, self.accelerator.process_index
        rows += (rows * processes)[: -len(rows) % processes]  # every rank takes equal steps
        mine = rows[rank::processes]
        return (mine[i :: self.batches] for i in range(self.batches))


@torch.no_grad()
def score(
    accelerator: Accelerator, model: Model, data: Any, rows: Sequence[int], settings: Settings
) -> Scores:
    """Classify each of `rows` exactly once, sharing them among the processes."""
    mine = rows[accelerator.process_index :: accelerator.num_processes]
    place(model, accelerator.device).eval()
    labels: list[int] = []
    predicted: list[int] = []
    overlaps: list[float] = []
    for batch in loader(data, in_order(mine, settings.batch_size), settings.workers):
        x: Tensor = batch["input"].to(accelerator.device)
        output, aux = model.forward_aux(x) if "box" in batch else (model(x), {})
        labels += batch["label"].tolist()
        predicted += output.argmax(1).tolist()
        for boxes in [value for key, value in aux.items() if key.endswith(".box")][:1]:
            overlaps += box_overlap(boxes.cpu(), batch["box"]).tolist()
    return Scores(gather_object(labels), gather_object(predicted), gather_object(overlaps))
