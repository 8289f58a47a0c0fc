"""The whitenings that the search tries after a candidate for descriptors."""

from collections.abc import Iterator
from functools import partial

from torch import Tensor

from ..models.build import build_head
from ..models.calibration import calibrate
from .candidates import Candidate, LeftOut, core_name
from .judging import MatchJudge

WIDEST = 1024
# Full whitening did much harm on small databases, so the total covariance gets half of it.
OF_ALL, WITHIN_CLASSES = "power=0.25,shrinkage=0.1", "within_class=true"


def whitened(
    plain: Candidate, vectors: Tensor, judge: MatchJudge, final_rows: int, left_out: LeftOut
) -> Iterator[Candidate]:
    """`vectors` are what `plain` gives for the judge's rows. The winner gets `final_rows`."""
    for options in (OF_ALL, WITHIN_CLASSES) if judge.labels.any() else (OF_ALL,):
        width = _width(options, plain.width, final_rows)
        spec = f"{plain.spec}+{_term(options, width)}"
        with left_out.noting_failure(spec):
            verdict = judge.of_similarity(partial(_similarity, options, vectors, judge.labels))
            cost = plain.cost._replace(parameters=plain.cost.parameters + width * plain.width)
            yield Candidate(spec, width, cost, verdict)


def _similarity(
    options: str, vectors: Tensor, labels: Tensor, fitted: Tensor, queries: Tensor, searched: Tensor
) -> Tensor:
    if not len(fitted):
        raise ValueError("it takes four classes to judge a whitening")
    width = _width(options, vectors.shape[1], len(fitted))
    head = build_head(_term(options, width), vectors.shape[1:])
    calibrate(head, [(vectors[fitted], labels[fitted])], supervised=True)
    return head(vectors[queries]) @ head(vectors[searched]).T


def _width(options: str, width: int, rows: int) -> int:
    """Only whitening within classes can pass the rank of the rows, which copies may lower."""
    rank = width if options == WITHIN_CLASSES else max(1, rows * 9 // 10)
    return min(width, rank, WIDEST)


def _term(options: str, width: int) -> str:
    return f"{core_name('whiten')}(dim={width},{options})"
