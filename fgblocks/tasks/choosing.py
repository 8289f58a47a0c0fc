"""Which task some data and a model imply."""

from collections.abc import Sequence

from ..data.examples import Data
from .classification import Classification
from .places import Places
from .retrieval import Retrieval
from .task import Task

NAMES = (Classification.name, Retrieval.name, Places.name)


def has_ground_truth(data: Data) -> bool:
    """Whether any task can use `data`. Without it, blocks can still be calibrated."""
    return data.labelled or data.has_positions


def choose_task(
    data: Data,
    asked: str | None = None,
    *,
    gives_scores: bool | None = None,
    ranks: Sequence[int] = (1, 5, 10),
    radius: float = 25.0,
) -> Task:
    """The task named `asked`, or else the only one that fits.

    `gives_scores` says whether the model gives class scores or descriptors; None means that it is
    still to be built. For a sequence, `radius` is the tolerance in frames.
    """
    if asked is not None and asked not in NAMES:
        raise ValueError(f"the task must be one of {', '.join(NAMES)}, got {asked!r}")
    if not has_ground_truth(data):
        data.require_labels()
    name = asked or _implied(data, gives_scores)
    if name == Places.name:
        if not (data.has_positions and data.has_roles):
            raise ValueError(
                f"the task places needs a position and a role (query or database) for each photo, "
                f"which {data.source} does not give"
            )
        return Places(ranks, radius)
    if not data.labelled:
        raise ValueError(f"the task {name} needs labels, but {data.source} has only positions")
    return Retrieval(ranks) if name == Retrieval.name else Classification()


def _implied(data: Data, gives_scores: bool | None) -> str:
    if data.has_positions and data.labelled:
        raise ValueError(
            f"{data.source} has both labels and positions; pass --task places to judge matches by "
            "distance, or --task retrieval or --task classify to use the labels"
        )
    if data.has_positions:
        return Places.name
    if data.has_roles or gives_scores is False:
        return Retrieval.name
    labels = {name: {example.label for example in split} for name, split in data.splits.items()}
    seen = labels.get("train")
    scored = labels.get("test") or labels.get("val")
    if not seen or not scored or scored <= seen:
        return Classification.name
    if not scored & seen:
        return Retrieval.name
    raise ValueError(
        f"{data.source} has held-out classes with no training image, such as "
        f"{min(scored - seen)!r}, beside others that have some. To classify, add or remove those; "
        "to match new classes, pass --task retrieval"
    )
