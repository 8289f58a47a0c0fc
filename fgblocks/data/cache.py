"""What a frozen backbone gives for each view: computed once, and read by many heads."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from math import prod
from pathlib import Path
from weakref import WeakSet

import torch
from torch import Tensor
from tqdm import tqdm

from ..files import digest, file_digest
from ..models.extractor import Extractor, Feature, features_of
from ..models.model import Model
from ..options import scripts
from ..photos.images import PIXELS
from ..runtime import Batch, Key, Runtime, host_memory
from .passes import image_counts, one_pass
from .store import Store
from .views import Views

log = logging.getLogger("fgblocks")

# These are stored like features, since it takes the photo to work them out.
BOX, SKETCH = Feature("box"), Feature("sketch")
MEMORY_SHARE = 0.25  # of the GPU's free memory, or else of the host's, that features may fill
MOST_MAPPED = 10_000  # examples; of more, a folder gets only the maps that are read again

Row = dict[Feature, Tensor]  # of one view: (images, width) each
_CACHES: WeakSet["FeatureCache"] = WeakSet()


class FeatureCache:
    """Holds features in memory up to a budget, and on disk past it. In `folder`, they last.

    The caches on one device share that budget.
    """

    def __init__(self, extractor: Extractor, runtime: Runtime, folder: Path | None = None) -> None:
        self.extractor, self.runtime, self.lasting = extractor, runtime, folder is not None
        self._computed: set[str] = set()
        self._served: set[str] = set()
        self._disk = Store(folder, lasting=self.lasting and runtime.is_first)
        self._held: dict[str, Row] = {}
        self._copies = runtime.on_this_machine  # Every process holds every view's features.
        on_gpu = runtime.device.type == "cuda"
        free = torch.cuda.mem_get_info(runtime.device)[0] if on_gpu else host_memory()
        self._bytes = 0
        self._budget = MEMORY_SHARE * (free / (1 if on_gpu else self._copies) + self._taken)
        _CACHES.add(self)
        self._origins = extractor.origins() if folder else {}
        self._origins[SKETCH] = extractor.model.fingerprint() if folder else ""

    def keep(self, views: Views, keys: Sequence[Key]) -> None:
        """Compute and keep every feature of those `keys` that are not held yet."""
        new = [key for key in keys if views.name(key) not in self._held]
        for _ in self.rows(views, new, [*self.extractor.shapes], keep=True):
            pass

    def rows(
        self,
        views: Views,
        keys: Sequence[Key],
        features: Sequence[Feature],
        keep: bool,
        instead: Sequence[Feature] = (),
    ) -> Iterator[Row]:
        """Yield the `features` of each view. Without `keep`, new ones only pass through.

        A view that lacks them may come with those `instead`, which `put_instead` has stored.
        """
        names, choices = [views.name(key) for key in keys], [features, instead or features]
        has = (any(self._has(name, choice) for choice in choices) for name in names)
        lacking = set(self.runtime.gather([k for k, ok in zip(keys, has, strict=True) if not ok]))
        stores = keep or (self.lasting and not (instead and len(views) > MOST_MAPPED))
        if lacking and stores:
            self._check_room(views, lacking)
        fresh = self._compute(views, [key for key in keys if key in lacking], self.runtime, stores)
        every = [*self.extractor.shapes, SKETCH, *([BOX] if views.has_boxes else [])]
        for key, name in zip(keys, names, strict=True):
            stored = filter(None, (self._read(name, choice) for choice in choices))
            row = None if key in lacking else self._held.get(name) or next(stored, None)
            if row is None:  # An entry that turns out damaged is mended by this process alone.
                alone = self.runtime.alone()
                new = next(fresh if key in lacking else self._compute(views, [key], alone, stores))
                row = self._on_device(new)
                is_held = keep and self._hold(name, row)
                if stores and (self._disk.lasting or (keep and not is_held)):
                    self._write(name, new)
            elif keep and name not in self._held and self._size(views, key) <= self._room:
                self._hold(name, self._read(name, every))
            self._served.update([name] if self.lasting else ())
            yield row

    def vector_of(self, head: Model) -> Feature:
        """Name the vector that `head` pools from stored features, by all that it depends on."""
        origins = [self._origins[feature] for feature in features_of(head)]
        origins += map(file_digest, scripts.imported)  # Their blocks have no version.
        facts = origins, head.fingerprint(), dict(head.named_steps()).keys(), head.config.blocks
        return Feature("vector", digest(repr(facts).encode()))

    def put_instead(self, name: str, row: Row, features: Sequence[Feature]) -> None:
        """Store `row` for later runs, unless they have the `features` that it was made from."""
        if self._disk.lasting and not self._has(name, features):
            self._write(name, row)

    def report(self) -> None:
        if self.lasting:
            reused, computed = len(self._served - self._computed), len(self._computed)
            log.info("The cache gave %s views, and %s are new.", f"{reused:,}", f"{computed:,}")

    @property
    def _taken(self) -> int:
        """The bytes that all the caches on this device hold."""
        return sum(one._bytes for one in _CACHES if one.runtime.device == self.runtime.device)

    @property
    def _room(self) -> float:
        return self._budget - self._taken

    def _size(self, views: Views, key: Key) -> int:
        """Return the most bytes that the features of a view take."""
        return 4 * views.length(key[0]) * sum(map(prod, self.extractor.shapes.values()))

    def _compute(
        self, views: Views, keys: Sequence[Key], runtime: Runtime, stores: bool
    ) -> Iterator[Row]:
        """Yield new rows. Those bound for the disk or for other processes come on the CPU."""

        def extract(own: list[Key], batch: Batch) -> tuple[Row, Tensor, list[int]]:
            x = batch["input"]
            if "mask" in batch:
                x = x.flatten(0, 1)[runtime.send(batch["host_mask"].flatten().nonzero()[:, 0])]
            parts = [self.extractor(part) for part in x.split(runtime.batch_size)]
            found = {f: torch.cat([part[f] for part in parts]) for f in parts[0]}
            found |= {BOX: batch["box"]} if views.has_boxes else {}
            sums = torch.stack([values.sum(1) for values in found.values()]).sum(0)
            pending = 2 * sum(values.nbytes for values in found.values())  # with the batch before
            spills = stores and (self.lasting or pending > self._room)
            if spills or runtime.processes > 1:
                found = {f: runtime.fetch(values) for f, values in found.items()}
            return found, runtime.fetch(sums), image_counts(batch, len(own))

        model = self.extractor.model
        for own, (found, sums, counts), sketches in one_pass(
            model, views, keys, runtime, extract, "Running the backbone"
        ):
            assert sketches is not None
            for (index, _), part in zip(own, sums.split(counts), strict=True):
                if not part.isfinite().all():
                    raise ValueError(
                        f"the backbone's features of {views.examples[index].path} are not finite; "
                        "check its weights, or pass --precision no"
                    )
            self._computed.update(map(views.name, own) if self.lasting else ())
            columns = [values.split(counts) for values in found.values()]
            for parts in zip(*columns, sketches.split(1), strict=True):
                yield dict(zip([*found, SKETCH], parts, strict=True))

    def _entry(self, name: str, feature: Feature) -> str:
        return f"{PIXELS} {self._origins.get(feature, feature)} {self.runtime.dtype} {name}"

    def _has(self, name: str, features: Sequence[Feature]) -> bool:
        return name in self._held or all(self._disk.has(self._entry(name, f)) for f in features)

    def _read(self, name: str, features: Sequence[Feature]) -> Row | None:
        row = {}
        for feature in features:
            if (data := self._disk.get(self._entry(name, feature))) is None:
                return None
            values = torch.frombuffer(bytearray(data), dtype=torch.float32)
            width = prod(self.extractor.shapes.get(feature, values.shape))
            row[feature] = values.view(-1, width)
        return self._on_device(row)

    def _on_device(self, row: Row) -> Row:
        return {f: v if f == SKETCH else self.runtime.send(v) for f, v in row.items()}

    def _write(self, name: str, row: Row) -> None:
        for feature, values in row.items():
            self._disk.put(self._entry(name, feature), values.cpu().numpy().tobytes())

    def _hold(self, name: str, row: Row | None) -> bool:
        size = sum(values.nbytes for values in row.values()) if row else 0
        if not row or size > self._room:
            return False
        self._held[name] = row
        self._bytes += size
        return True

    def _check_room(self, views: Views, keys: set[Key]) -> None:
        size: float = sum(self._size(views, key) for key in keys)
        if not self._disk.lasting:
            size = (size - max(0, self._room)) * self._copies
        folder = self._disk.folder
        folder.mkdir(parents=True, exist_ok=True)
        if size > (free := shutil.disk_usage(folder).free):
            other = "name another --cache" if self.lasting else "point TMPDIR at a larger disk"
            needed, left = tqdm.format_sizeof(size, "B"), tqdm.format_sizeof(free, "B")
            raise OSError(
                f"the features need about {needed} in {folder}, which has {left} free; "
                f"free some, {other}, or lower --input-size"
            )
