"""Find a task by its name, or choose the one that the data and a model imply."""

from collections import Counter
from collections.abc import Sequence

from ..data.examples import Examples, label_indices
from ..files import File
from ..models.model import Model
from ..spec import registry
from .classification import Classification
from .matching import Descriptors
from .recall import queries_and_database
from .task import Task, log

GROUP = "fgblocks.tasks"


def named_task(name: str) -> Task:
    """Load the task from its entry point. Where providers clash, `distribution:name` picks one."""
    entries = registry.installed(GROUP)
    found = [entry for entry in entries if name in (entry.name, entry.qualified)]
    found = [entry for entry in found if entry.distribution == "fgblocks"] or found
    if len(found) != 1:
        names = [e.qualified for e in found] or sorted({entry.name for entry in entries})
        raise ValueError(
            f"the task must be one of {', '.join(names)}, got {name!r}. "
            "Any other comes with a plugin, which must be installed"
        )
    origin = f"the task {name!r} of the distribution {found[0].distribution}"
    try:
        task = found[0].load()()
    except Exception as error:
        raise ValueError(f"{origin} failed to load: {type(error).__name__}: {error}") from error
    if not isinstance(task, Task):
        raise ValueError(f"{origin} is no subclass of fgblocks.Task")
    return task.changed(name=str(name))


def choose_task(
    examples: Examples, asked: str | None = None, model: Model | None = None, radius: float = 25.0
) -> Task:
    """Return the task named `asked`, or else the only one that fits the data and the model.

    For a sequence, `radius` is the tolerance in frames.
    """
    task = named_task(asked) if asked else None
    if not examples.has_positions:
        examples.require_labels()
    return (task or named_task(_implied(examples, model))).changed(radius=radius)


def task_for_fitting(examples: Examples, asked: str | None, radius: float, searches: bool) -> Task:
    """Like `choose_task`, but data with no labels can still calibrate one spec."""
    if asked or examples.labelled or examples.has_positions:
        return choose_task(examples, asked, None, radius)
    if searches:
        raise ValueError(
            f"{examples.source} has no labels or positions, so heads cannot be told apart. Put "
            'photos in class folders, or name one head, as in "resnet18(stage=layer3)+netvlad"'
        )
    if examples.splits != ["all"]:  # Splits without classes are a mistake.
        examples.require_labels()
    return Descriptors()


def task_of(model: Model) -> Task:
    """Return the task that puts a model's scores in words. It will refuse a model without any."""
    return named_task((model.output_kind == "scores" and model.config.task) or "classify")


def tasks_for_scoring(
    examples: Examples,
    asked: str | None,
    model: Model,
    ranks: Sequence[int],
    radius: float,
    taxonomy: File | None,
) -> list[Task]:
    """Return the task for one split and, if `ranks` are asked of a classifier, retrieval too.

    What cannot be scored is refused here, before the pass.
    """
    task = choose_task(examples, asked, model, radius).with_options(taxonomy=taxonomy)
    task, extra = task.for_model(model), []
    if isinstance(task, Classification):
        labels, known = {example.label for example in examples}, set(label_indices(task.names))
        if asked or labels <= known or (labels & known and not ranks):
            extra = [named_task("retrieval")] if ranks else []
        else:
            log.warning(
                "The model does not know %d of the %d classes, such as %r, so it is scored by "
                "recall.",
                *(len(labels - known), len(labels), min(labels - known)),
            )
            task = named_task("retrieval")
    if isinstance(task, Descriptors):
        queries_and_database(examples)
        task.for_data(examples)
    elif not (isinstance(task, Classification) and labels & known):  # Those are an open set.
        task.targets(examples)
    *others, last = [task, *extra]
    return [*others, last.with_options(ranks=ranks or None)]


def _implied(examples: Examples, model: Model | None) -> str:
    gives_scores = model.output_kind == "scores" if model else None
    if examples.has_positions and examples.labelled:
        raise ValueError(
            f"{examples.source} has both labels and positions; pass --task places to judge matches "
            "by distance, or --task retrieval or --task classify to use the labels"
        )
    if examples.has_positions:
        return "places"
    if model and gives_scores and model.config.task not in (None, "classify"):
        return str(model.config.task)
    if examples.several_labels:
        return "multilabel"
    if examples.has_roles or gives_scores is False:
        return "retrieval"
    if not gives_scores:
        _refuse_combinations(examples)
    labels = {name: {example.label for example in examples.split(name)} for name in examples.splits}
    seen = labels.get("train")
    scored = labels.get("test") or labels.get("val")
    if not seen or not scored or scored <= seen:
        return "classify"
    if not scored & seen:
        return "retrieval"
    raise ValueError(
        f"{examples.source} has held-out classes with no training image, such as "
        f"{min(scored - seen)!r}, beside others that have some. To classify, add or remove those; "
        "to match new classes, pass --task retrieval"
    )


def _refuse_combinations(examples: Examples) -> None:
    """Refuse a label such as "sky;tree" if another shares a part, as several labels would."""
    parts = {example.label: set(example.labels) for example in examples}
    uses = Counter(part for own in parts.values() for part in own)
    for label, own in parts.items():
        if len(own) > 1 and any(uses[part] > 1 for part in own):
            raise ValueError(
                f"{examples.source} has the label {label!r}, which may be one class or several "
                "labels; pass --task classify or --task multilabel"
            )
