"""What `fit` returns, and the plain values in which it reports its search."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from ..data.examples import Example, Examples, count, group_numbers
from ..models.describing import in_words
from ..models.model import Model
from ..tasks.score import Row, Score
from ..tasks.task import Task
from .candidates import Candidate
from .selection import Selection


@dataclass(frozen=True, repr=False, kw_only=True)
class Fitted:
    """A fitted model. What the reference does not list serves the command, and may change."""

    model: Model  # on the CPU and in eval mode, as from `load_model`; `model.spec` is the winner
    mislabelled: list[Row]  # the likeliest first
    to_label: list[Row]  # the examples with no label, the most useful first
    task: Task
    selection: Selection
    score: Score | None  # on the test photos
    folds: Score | None  # of the last fit or, for descriptors, of the search
    examples: Examples  # that it was fitted on
    read: Sequence[Example]  # the examples of every split
    remarks: Mapping[str, str | None]  # sentences for the user, by their keys in the JSON

    @cached_property
    def ranking(self) -> list[Row]:
        """The heads that were tried, best first, by examples that their fits had not seen."""
        return list(map(self._record, self.selection.candidates))

    @cached_property
    def test(self) -> Row | None:
        """The figures of `evaluate --json`, if there is anything to score on."""
        return _figures(self.score)

    @cached_property
    def groups(self) -> Row:
        """The groups' `source`, and their `count` among the training examples."""
        source = "none" if self.examples.grouping == "auto" else self.examples.grouping
        return {"source": source, "count": len(set(group_numbers(self.examples)))}

    @cached_property
    def duplicates(self) -> list[list[str]]:
        """Pairs of a photo and its copy in a later split."""
        pairs = dict.fromkeys((e.copy_of, e.path) for e in self.read if e.copy_of)
        return [[str(original), str(copy)] for original, copy in pairs]

    @cached_property
    def details(self) -> Row:
        left_out = self.selection.left_out
        failed = left_out.failed | left_out.too_large
        agreement = "agreement with the teacher in five-fold cross-validation"
        return {
            "task": self.task.name,
            "description": in_words(self.model),
            "measure": self._measure,
            "method": agreement if self.ranked_by == "agreement" else self.task.method,
            "ranked_on": self._sample_in_words(),
            "baseline": self.selection.baseline,
            "screened": list(map(self._record, self.selection.screened)),
            "failed": [{"spec": spec, "error": why} for spec, why in failed.items()],
            "needs_training": left_out.needs_training,
            "cross_validation": _figures(self.folds),
            **self.remarks,
        }

    @property
    def ranked_by(self) -> str:
        """The key of the ranking's score."""
        return "agreement" if _is_guessed(self._best_score) else self._measure

    def __repr__(self) -> str:
        return f"<Fitted {self.model.spec}: {f'test {self.score}' if self.score else 'no test'}>"

    @property
    def _best_score(self) -> Score | None:
        return next((one.score for one in self.selection.candidates), None)

    @property
    def _measure(self) -> str:
        score = self._best_score or self.score
        return score.measure if score else self.task.watched or "top1"

    def _record(self, candidate: Candidate) -> Row:
        """Describe a candidate. Against guessed labels, its score is only their `agreement`."""
        record = candidate.record(self._measure)
        if not _is_guessed(candidate.score):
            return record
        unknown = dict.fromkeys((self._measure, "interval", "held_out_loss"))
        return record | unknown | {"agreement": record[self._measure]}

    def _sample_in_words(self) -> str | None:
        """Say what the candidates were measured on, which may lack some classes."""
        if not (score := self._best_score):
            return None
        classes, every = len({e.label for e in score.examples}), len(self.task.names)
        if self.task.supervised and classes < every:
            return f"{count(score.examples)} from {classes:,} of the {every:,} classes"
        return count(score.examples)


def _figures(score: Score | None) -> Row | None:
    return {"photos": len(score.examples), **score.figures} if score else None


def _is_guessed(score: Score | None) -> bool:
    return bool(score and any(example.guessed for example in score.examples))
