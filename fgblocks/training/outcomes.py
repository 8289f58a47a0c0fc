"""What each run of `compare` gave: as plain data that a folder keeps, and summed up over seeds."""

import inspect
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import torch

from ..files import digest, write_json
from ..models.model import Model
from ..saving.sharing import shareable_spec
from ..tasks.significance import p_value

FORMAT, RESULT = 1, "result.json"
_LIBRARIES = ("fgblocks", "timm", "torch", "torchvision", "transformers")


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """One spec and one seed. Its fields are the keys of `result.json`."""

    spec: str
    seed: int
    epoch: int  # that was scored; 0 is the start
    measure: str
    sign: int  # 1 if a higher figure is better
    figures: dict[str, Any]  # on the test examples
    merits: list[float]  # of each test example, as is its group
    groups: list[int]
    notes: list[str]
    costs: dict[str, Any]
    curves: dict[str, list[float]]  # by epoch
    one_sided: list[str] | None  # the labels that were not mirrored, if the photos decided that
    identity: dict[str, Any]  # all that the run depends on

    def save(self, folder: Path) -> None:
        spec = shareable_spec(self.spec)
        write_json(folder / RESULT, {"format": FORMAT, **asdict(self), "spec": spec})


def folder_of(out: Path, spec: str, seed: int) -> Path:
    """Name a run's folder. The digest keeps apart specs that differ only in signs or case."""
    words = "-".join(re.findall(r"[A-Za-z0-9_]+", spec))[:80]
    return out / f"{words}-{digest(spec.encode())[:6]}" / f"seed-{seed}"


def read_outcome(folder: Path, identity: Mapping[str, Any], overwrite: bool) -> Outcome | None:
    """Return the finished run in `folder`. One that differs needs `overwrite`."""
    if not (path := folder / RESULT).exists():
        return None
    try:
        saved = json.loads(path.read_bytes())
        if saved.pop("format") > FORMAT:
            raise OSError(f"{path} has a newer format; upgrade fgblocks")
        outcome = Outcome(**saved)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise OSError(f"{path} is damaged; delete it, and that run is made again") from error
    now = json.loads(json.dumps(identity))
    changed = [key for key, value in now.items() if outcome.identity.get(key, value) != value]
    if changed and not overwrite:
        raise FileExistsError(
            f"{folder} holds a run that differs in its {', '.join(changed)}; name another --out, "
            "or pass --overwrite to make such runs again"
        )
    return None if changed else outcome


def code_digest(model: Model) -> str:
    """Digest the files that define a model's own layers, so that an edited head runs again."""
    sources = set()
    for kind in {type(module) for module in model.modules()}:
        if kind.__module__.partition(".")[0] not in _LIBRARIES:
            with suppress(OSError, TypeError):  # A notebook's cell is no file.
                sources.add(Path(inspect.getfile(kind)).read_bytes())
    return digest(b"".join(sorted(sources)))[:12]


def summarize(outcomes: Iterable[Outcome]) -> list[dict[str, Any]]:
    """Return a record for each spec, best first. Figures are means over the seeds."""
    by_spec = defaultdict(list)
    for outcome in outcomes:
        by_spec[outcome.spec].append(outcome)
    order = sorted(
        by_spec.values(), key=lambda runs: -fmean(r.sign * r.figures[r.measure] for r in runs)
    )
    best, *others = (torch.tensor([run.merits for run in runs]) for runs in order)
    groups = torch.tensor(order[0][0].groups)
    p_values = [None, *(p_value(own, best, groups, len(order)) for own in others)]
    return [_record(runs) | {"p_value": p} for runs, p in zip(order, p_values, strict=True)]


def _record(runs: list[Outcome]) -> dict[str, Any]:
    first, measure = runs[0], runs[0].measure
    values = [run.figures[measure] for run in runs]
    ends = [run.figures["interval"] for run in runs if run.figures.get("interval")]
    record = {
        "spec": first.spec,
        measure: fmean(values),
        f"{measure}_std": stdev(values) if values[1:] else None,
        f"{measure}_by_seed": values,
        "epoch_by_seed": [run.epoch for run in runs],
        "interval": [fmean(side) for side in zip(*ends, strict=True)] or None,
        **first.costs,
        "milliseconds": min(run.costs["milliseconds"] for run in runs),
        "seconds": fmean(run.costs["seconds"] for run in runs),
        **first.curves,
        "best_epoch": first.epoch,
    }
    for name, value in first.figures.items():
        if isinstance(value, float):
            record.setdefault(name, fmean(run.figures[name] for run in runs))
    return record | {key: first.figures[key] for key in ["confused"] if key in first.figures}
