"""Choose the device and precision, load batches, and coordinate the processes of a run."""

import atexit
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, Self, TypeVar

import psutil
import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from .options.shared import RunOptions

Key = tuple[int, int]  # (example, view)
Batch = dict[str, Tensor]
Module = TypeVar("Module", bound=nn.Module)
Item = TypeVar("Item")

PRECISIONS = {"no": None, "fp16": torch.float16, "bf16": torch.bfloat16}
CHANNELS_LAST = ("cpu", "cuda")  # MPS gives wrong gradients in that layout.
# For one process to download or save while the others wait. NCCL's own limit is ten minutes.
MAX_WAIT = timedelta(hours=6)

_OWN_CGROUPS, _CGROUP_MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By controller, which cgroup v2 leaves empty: the limit, the usage, and the prefix of statistics.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    dtype: torch.dtype | None  # of autocast
    batch_size: int  # per process
    workers: int
    rank: int = 0
    processes: int = 1
    # Kept for reuse, by the id of their data set, since spawning a worker takes seconds.
    _loaders: dict[int, DataLoader[Any]] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def create(
        cls,
        device: str | torch.device | None = None,
        precision: str = "no",
        batch_size: int | None = None,
        workers: int = 0,
    ) -> Self:
        """Pick the device and, under torchrun, join the process group."""
        processes = int(os.environ.get("WORLD_SIZE", 1))
        chosen = _choose_device(device, processes)
        if processes > 1 and not distributed.is_initialized():
            backend = distributed.get_default_backend_for_device(chosen)
            distributed.init_process_group(backend, timeout=MAX_WAIT)
            atexit.register(distributed.destroy_process_group)
        if precision == "auto":
            precision = "bf16" if _is_fast_at_bfloat16(chosen) else "no"
        # On a CPU, small batches stay in the cache and run faster.
        size = batch_size or (8 if chosen.type == "cpu" else 64)
        rank = distributed.get_rank() if processes > 1 else 0
        return cls(chosen, PRECISIONS[precision], size, workers, rank, processes)

    @classmethod
    def of(cls, options: RunOptions) -> Self:
        # Features are cached by precision, so `auto` takes the one that `predict` looks for.
        is_plain = options.precision == "auto" and getattr(options, "cache", None) is not None
        precision = "no" if is_plain else options.precision
        return cls.create(options.device, precision, options.batch_size, options.workers)

    @property
    def is_first(self) -> bool:
        """Whether this is the process that writes."""
        return self.rank == 0

    @property
    def on_this_machine(self) -> int:
        """How many processes share this one's memory."""
        return int(os.environ.get("LOCAL_WORLD_SIZE", 1))

    def alone(self) -> Self:
        """Return the runtime for work that this process does by itself."""
        return replace(self, workers=0, rank=0, processes=1)

    def place(self, model: Module) -> Module:
        """Move `model` to the device, and make its convolutions channels-last for speed."""
        model.to(self.device)
        for layer in model.modules() if self.device.type in CHANNELS_LAST else ():
            if self.device.type == "cpu" and _crashes_channels_last(layer):
                if _channels_first not in layer._forward_pre_hooks.values():
                    layer.register_forward_pre_hook(_channels_first)
            elif isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
                nn.utils.convert_conv2d_weight_memory_format(layer, torch.channels_last)
        return model

    def lay_out(self, x: Tensor) -> Tensor:
        """Return images that lie channels last in a layout that the device can take."""
        return x if self.device.type in CHANNELS_LAST else x.contiguous()

    def seed(self, seed: int) -> None:
        """Seed the CPU and this device. `torch.manual_seed` would reset every other device too."""
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            with torch.accelerator.device_index(self.device.index):
                torch.get_device_module(self.device).manual_seed(seed)

    def keeping_random_state(self) -> AbstractContextManager[None]:
        """Return a context that restores the generators which `seed` sets, and wakes no other."""
        devices = [] if self.device.type == "cpu" else [self.device]
        return torch.random.fork_rng(devices, device_type=self.device.type)

    def autocast(self) -> AbstractContextManager[Any]:
        """Return the context in which a forward pass has the chosen precision."""
        if self.dtype:
            return torch.autocast(self.device.type, self.dtype)
        return _without_tf32() if self.device.type == "cuda" else nullcontext()

    def read(self, data: Any, batches: Sequence[Sequence[Key]]) -> Iterator[Batch]:
        """Yield the batches of `data` on the CPU, in order, while later ones are read."""
        return (self._by_workers if self.workers else self._by_threads)(data, batches)

    def send(self, x: Tensor) -> Tensor:
        """Copy `x` to the device. On CUDA, that does not wait for the work queued there."""
        # MPS may free unpinned memory before a non-blocking copy has read it.
        pins = self._pins and x.is_cpu
        return (x.pin_memory() if pins else x).to(self.device, non_blocking=pins)

    def fetch(self, x: Tensor) -> Tensor:
        """Start to copy `x` to the CPU. Read the copy only once it has come through `arrived`."""
        return x.to("cpu", non_blocking=self._pins)

    def arrived(self, items: Iterable[Item]) -> Iterator[Item]:
        """Yield each item once its copies are done. CUDA works on the next one meanwhile."""
        if not self._pins:
            yield from items
            return
        stream = torch.cuda.current_stream(self.device)
        marked = ((item, stream.record_event()) for item in items)
        last: Any = None  # pairs with the final item
        for (item, event), _ in pairwise(chain(marked, [last])):
            event.synchronize()
            yield item

    def progress(self, items: Iterable[Item], total: int, label: str) -> Iterable[Item]:
        """Show a progress bar on a terminal, if there is a `label`."""
        hidden = None if label and self.is_first else True
        return tqdm(items, label, total, leave=False, disable=hidden)

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        """Return the items that fall to this process."""
        return items[self.rank :: self.processes]

    def gather(self, items: Sequence[Item]) -> list[Item]:
        """Concatenate the `items` of all processes, in order of rank."""
        if self.processes == 1:
            return list(items)
        parts: list[Any] = [None] * self.processes
        # Copies, since a view is pickled with all of its storage.
        distributed.all_gather_object(parts, tree_map_only(Tensor, Tensor.clone, list(items)))
        return [item for part in parts for item in part]

    def total(self, x: Tensor) -> Tensor:
        """Sum `x` over all processes, in place."""
        if self.processes > 1:
            distributed.all_reduce(x)
        return x

    def wrap(self, module: nn.Module) -> nn.Module:
        """Make the processes average the gradients of the parameters that are now trainable."""
        return DistributedDataParallel(module) if self.processes > 1 else module

    def align_buffers(self, module: nn.Module) -> None:
        """Give every process the first one's buffers. DDP leaves the last step's apart."""
        for buffer in module.buffers() if self.processes > 1 else ():
            distributed.broadcast(buffer, 0)

    def wait(self) -> None:
        if self.processes > 1:
            distributed.barrier()

    @contextmanager
    def first_process_first(self) -> Iterator[None]:
        """Run the block on rank 0 before the others, so that only one process downloads."""
        if self.rank > 0:
            self.wait()
        yield
        if self.rank == 0:
            self.wait()

    def _by_threads(self, data: Any, batches: Sequence[Sequence[Key]]) -> Iterator[Batch]:
        def read(keys: Sequence[Key]) -> Batch:
            batch = data.collate(data.__getitems__(keys))
            return {k: v.pin_memory() for k, v in batch.items()} if self._pins else batch

        # A CPU needs its cores for the model, and an accelerator needs them for its input.
        cores = os.cpu_count() or 1
        threads = max(1, min(8, cores // 4 if self.device.type == "cpu" else cores))
        with ThreadPoolExecutor(threads) as pool:
            waiting: deque[Future[Batch]] = deque()
            for keys in batches:
                waiting.append(pool.submit(read, keys))
                if len(waiting) > threads + 1:
                    yield waiting.popleft().result()
            yield from (future.result() for future in waiting)

    def _by_workers(self, data: Any, batches: Sequence[Sequence[Key]]) -> Iterator[Batch]:
        # Taken out while it is in use, so that a pass inside a pass gets workers of its own.
        loader = self._loaders.pop(id(data), None)
        if loader is None:
            loader = DataLoader(
                data,
                batch_sampler=[],
                num_workers=self.workers,
                collate_fn=data.collate,
                pin_memory=self._pins,
                persistent_workers=True,
                generator=torch.Generator(),  # leaves the global random stream alone
            )
        loader.batch_sampler[:] = batches  # type: ignore[index]
        try:
            yield from loader
        finally:
            self._loaders[id(data)] = loader

    @property
    def _pins(self) -> bool:
        return self.device.type == "cuda"


def _crashes_channels_last(layer: nn.Module) -> bool:
    """Whether its backward pass corrupts memory in PyTorch 2.14 with AVX-512, as in MobileOne."""
    if not isinstance(layer, nn.Conv2d):
        return False
    return layer.kernel_size == (1, 1) and layer.stride != (1, 1) and layer.in_channels < 16


def _channels_first(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].contiguous()


def host_memory() -> int:
    """Return the bytes of memory available: the host's, or less under a container's limit."""
    return max(0, min([psutil.virtual_memory().available, *_cgroup_memory()]))


def _cgroup_memory() -> Iterator[int]:
    """Yield the bytes left in this process's cgroup, and in each one above it, that has a limit."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []:
        _, controller, name = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit, usage, prefix = _CGROUP_FILES[controller]
        own = Path(name.lstrip("/"))
        for group in (own, *own.parents):
            folder = _CGROUP_MOUNT / controller / group
            # A container sees only its own part of the tree, and v2 writes "max" for no limit.
            with suppress(OSError, ValueError):
                free = int((folder / limit).read_text()) - int((folder / usage).read_text())
                yield free + _file_cache(folder / "memory.stat", prefix)


def _file_cache(statistics: Path, prefix: str) -> int:
    """Return the bytes of cached files, which count as used but are given back on demand."""
    lines = statistics.read_text().splitlines() if statistics.exists() else []
    names = (f"{prefix}active_file", f"{prefix}inactive_file")
    return sum(int(size) for name, size in map(str.split, lines) if name in names)


@contextmanager
def _without_tf32() -> Iterator[None]:
    """Keep cuDNN's convolutions in float32. By default it rounds their inputs to 10 bits."""
    cudnn: Any = torch.backends.cudnn
    # Reading the older flag fails once a program has set the newer one, and torch.compile reads it.
    if allowed := cudnn.conv.fp32_precision == "tf32":
        cudnn.allow_tf32 = False
    try:
        yield
    finally:
        if allowed:
            cudnn.allow_tf32 = True


def _choose_device(name: str | torch.device | None, processes: int) -> torch.device:
    if name in (None, "auto"):
        name = torch.accelerator.current_accelerator(check_available=True) or "cpu"
        if processes > 1 and torch.device(name).type == "mps":  # It has no collectives.
            name = "cpu"
    try:
        device = torch.device(name)  # type: ignore[arg-type]
        if processes > 1 and device.type != "cpu":
            device = torch.device(device.type, int(os.environ.get("LOCAL_RANK", 0)))
            torch.accelerator.set_device_index(device)
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise ValueError(f"the device {str(name)!r} cannot be used: {cause}") from error
    return device


def _is_fast_at_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
