"""What a frozen backbone gives for some photos: computed once, and read by many heads."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from ..models.extractor import Extractor, Feature
from ..runtime import Key, Runtime
from .examples import Example
from .store import Store
from .views import Views

log = logging.getLogger("fgblocks")

# A view's box is stored like a feature, since it takes the photo to work it out.
BOX = Feature("box")
# Features that are read only once stay on disk for this many batches.
PASSING_BATCHES = 32


@contextmanager
def stored_features(
    extractor: Extractor, views: Views, runtime: Runtime, cache: Path | None = None
) -> Iterator["Features"]:
    """They last in the folder `cache`, or else until the block ends."""
    with TemporaryDirectory(prefix="fgblocks-") as temporary:
        features = Features(extractor, views, runtime, Store(cache or Path(temporary)), bool(cache))
        yield features
        if cache:
            computed, reused = len(features.computed), len(features.reused - features.computed)
            log.info("The cache gave %s views, and %s are new.", f"{reused:,}", f"{computed:,}")


class Features:
    def __init__(
        self, extractor: Extractor, views: Views, runtime: Runtime, store: Store, lasting: bool
    ) -> None:
        self.extractor, self.views, self.runtime = extractor, views, runtime
        self.store, self.lasting = store, lasting
        self.computed: set[Key] = set()
        self.reused: set[Key] = set()
        self._checked: set[str] = set()
        self._origin = f"{extractor.model.fingerprint()} {runtime.dtype}" if lasting else ""

    def dataset(self, features: Sequence[Feature]) -> "StoredFeatures":
        """Serves the views that are kept."""
        return StoredFeatures(self.store, self._origin, self.views, features)

    def check_room(self, keys: Sequence[Key], features: Sequence[Feature]) -> None:
        size = 0
        for feature in set(self._to_store(features)) - {BOX}:
            new = sum(not self.store.has(self._name(key, feature)) for key in keys)
            size += 4 * prod(self.extractor.shapes[feature]) * new
        other = "name another --cache" if self.lasting else "point TMPDIR at a larger disk"
        self.store.check_room(size, f"free some, {other}, or lower --input-size")

    def keep(self, keys: Sequence[Key], features: Sequence[Feature], label: str = "") -> list[str]:
        """Run the backbone on those of `keys` that lack a feature. Returns the new entries."""
        runtime, features = self.runtime, self._to_store(features)
        lacking = [key for key in keys if not all(self._is_whole(key, f) for f in features)]
        self.reused.update(keys)
        batches = runtime.batched(sorted(set(runtime.gather(lacking))))
        runtime.place(self.extractor.model).eval()
        mine = batches[runtime.rank :: runtime.processes]
        loaded, added = runtime.load(self.views, mine), []
        rounds = range(len(batches[:: runtime.processes]))
        for turn in runtime.progress(rounds, len(rounds), label):
            # In the last round, a process may have no batch.
            found = [(own, self._extract(next(loaded), features)) for own in mine[turn : turn + 1]]
            for own, rows in runtime.gather(found):
                added += self._put(own, rows)
        return added

    def passing(self, keys: Sequence[Key], features: Sequence[Feature]) -> Iterator[Sequence[Key]]:
        """Some of `keys` at a time, each kept until the next are asked for."""
        size = PASSING_BATCHES * self.runtime.batch_size
        starts = range(0, len(keys), size)
        for start in self.runtime.progress(starts, len(starts), "Running the model"):
            added = self.keep(keys[start : start + size], features)
            yield keys[start : start + size]
            for name in () if self.lasting else added:
                self.store.remove(name)
                self._checked.discard(name)

    def _to_store(self, features: Sequence[Feature]) -> list[Feature]:
        # A later search may read other features than this one.
        wanted = self.extractor.shapes if self.lasting else dict.fromkeys(features)
        return [*wanted, BOX] if self.views.has_boxes else [*wanted]

    def _name(self, key: Key, feature: Feature) -> str:
        return _entry_name(self._origin, self.views, key, feature)

    def _is_whole(self, key: Key, feature: Feature) -> bool:
        name = self._name(key, feature)
        if name not in self._checked and self.store.get(name) is not None:
            self._checked.add(name)
        return name in self._checked

    def _extract(self, batch: dict[str, Tensor], features: list[Feature]) -> dict[Feature, Tensor]:
        with torch.no_grad(), self.runtime.autocast():
            rows = self.extractor(batch["input"], [f for f in features if f != BOX])
        return rows | ({BOX: batch["box"].cpu()} if BOX in features else {})

    def _put(self, keys: Sequence[Key], rows: dict[Feature, Tensor]) -> list[str]:
        added = []
        for feature, values in rows.items():
            for key, row in zip(keys, values, strict=True):
                if not row.sum().isfinite():
                    raise ValueError(
                        f"the backbone's features of {self.views.examples[key[0]].path} are not "
                        "finite; check its weights, or pass --precision no"
                    )
                if (name := self._name(key, feature)) not in self._checked:
                    self.store.put(name, row)
                    self._checked.add(name)
                    added.append(name)
        self.computed.update(keys)
        return added


@dataclass(frozen=True)
class StoredFeatures:
    """Indexed like `Views`. The input is the features side by side, as `Unpack` takes them."""

    store: Store
    origin: str
    views: Views
    features: Sequence[Feature]

    collate = staticmethod(default_collate)

    @property
    def examples(self) -> Sequence[Example]:
        return self.views.examples

    def __getitem__(self, key: Key) -> dict[str, Any]:
        label = self.views.labels.get(self.examples[key[0]].label, -1)
        x = torch.cat([self._read(key, feature) for feature in self.features])
        boxes = {"box": self._read(key, BOX)} if self.views.has_boxes else {}
        return {"input": x, "label": label, "group": key[0], **boxes}

    def _read(self, key: Key, feature: Feature) -> Tensor:
        row = self.store.get(_entry_name(self.origin, self.views, key, feature))
        if row is None:
            raise OSError(f"features in {self.store.folder} changed during the run; run it again")
        return row


def _entry_name(origin: str, views: Views, key: Key, feature: Feature) -> str:
    row, view = key
    example = views.examples[row]
    crop = (views.seed, row, views.mirror) if views.is_random(view) else None
    box = example.box if feature == BOX else None
    return f"{origin} {tuple(feature)} {example.digest} {view} {crop} {box}"
