"""A linear classifier from the names of its classes, a few labels and its own guesses.

1. The names' scores are 100 times the cosine. Some names attract too many photos, so part of the
   bias that would give every name an equal share of the unlabelled photos is taken off.
2. Three rounds fit a classifier to the labels and to the surest 30, 60 and 90% of the photos that
   are guessed as each class. A photo's next guess comes from the names and a fit that lacked it.
3. The classifier is scaled to the spread of the names' scores, and the two are blended.

Both changes to the names fail where classes have few photos. So they shrink with the coverage κ,
the mean over the classes of n / (n + 3): the bias is 0.6 κ of the whole, and the classifier's share
is 0.65 κ². Folds of the labels change that share where they clearly prefer another: for the result,
and also for the rounds if the labels alone outweigh the names. A class with no photo keeps its
name.

`vectors` are (n, D), and `labels` are (n,) integers, with -1 for no label.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from ..ops.discriminant import fit_discriminant
from ..ops.folds import class_is_seen, deal_folds
from ..tasks.classification import fit_temperature
from ..tasks.score import standard_error

SHARES_KEPT = (0.3, 0.6, 0.9)
HALF_COVERED = 3  # photos of a class
MOST_BIAS, BIAS_STEPS = 0.6, 50
MOST_FITTED_SHARE, OTHER_SHARES = 0.65, (0.0, 0.25, 0.5, 0.75, 1.0)


class SelfTrained(NamedTuple):
    weight: Tensor  # (classes, D)
    bias: Tensor  # (classes,)
    scores: Tensor  # (n, classes), each row from a fit without its label or its guess
    is_scored: Tensor  # (n,) bool: false for a label whose class no other fold holds
    share_of_names: float


class _Parts(NamedTuple):
    """Two classifiers as (classes, D + 1), whose last column is the bias."""

    names: Tensor
    fitted: Tensor
    out_of_fold: Tensor  # (n, classes), of the fitted one
    counts: Tensor  # (classes,) of the rows that it was fitted on

    def usual_share(self, least: float) -> float:
        return max(least, MOST_FITTED_SHARE * _coverage(self.counts) ** 2)

    def weights(self, share: float) -> Tensor:
        return self.names.lerp(self.fitted, share * (self.counts > 0)[:, None].float())

    def scores(self, x: Tensor, share: float) -> Tensor:
        return (x @ self.names.T).lerp(self.out_of_fold, share * (self.counts > 0).float())


def self_train(
    vectors: Tensor,
    labels: Tensor,
    groups: Tensor,
    folds: list[Tensor],
    names: Tensor,
    balance: bool = False,
) -> SelfTrained:
    """Fit the classifier. `names`, (classes, D), give the names' scores; zeros stand for none.

    The labelled rows come first, and `folds` divide them. Guesses would carry a label into every
    fold, so all the rounds are run again without each fold's groups.
    """
    known, least = labels >= 0, 0.0 if names.any() else 1.0  # the classifier's least share
    checked = class_is_seen(labels[known], folds).nonzero()[:, 0]
    if names.any() and len(checked) and not known.all():  # Poor names must not lead the guesses.
        alone = self_train(vectors[known], labels[known], groups[known], folds, names, balance)
        least = 1 - alone.share_of_names if alone.share_of_names < 0.5 else 0.0
    x, names = pad(vectors, (0, 1), value=1.0), pad(names, (0, 1))
    whole, is_scored = _rounds(x, labels, groups, names, least, balance), ~known
    shares = [whole.usual_share(least), *(OTHER_SHARES if names.any() and len(checked) else ())]
    tried = torch.stack([whole.scores(x, share) for share in shares])
    for held in folds if len(checked) else ():
        rest = ~torch.isin(groups, groups[held])
        parts = _rounds(x[rest], labels[rest], groups[rest], names, least, balance)
        tried[:, held] = torch.stack([x[held] @ parts.weights(share).T for share in shares])

    best, temperature = 0, 1.0
    if len(checked):
        best, temperature = _choose(tried[:, checked], labels[checked], groups[checked])
    weights, is_scored[checked] = whole.weights(shares[best]) / temperature, True
    scores = tried[best] / temperature
    return SelfTrained(weights[:, :-1], weights[:, -1], scores, is_scored, 1 - shares[best])


def surest(scores: Tensor, share: float) -> Tensor:
    """Return the surest `share` of the rows that are guessed as each class, rounded up."""
    probabilities, guesses = scores.softmax(1).max(1)
    order = probabilities.argsort(descending=True, stable=True)
    by_class = [order[guesses[order] == label] for label in guesses.unique()]
    return torch.cat([order[:0], *(rows[: math.ceil(share * len(rows))] for rows in by_class)])


def explain_labels(scores: Tensor, labels: Tensor) -> bool:
    """Whether the names' scores make the labels twice as likely as chance does.

    Half of the probability is spread evenly, so that one wrong name cannot outweigh the rest.
    """
    own = scores.softmax(1).gather(1, labels[:, None]) * scores.shape[1]
    return float(((own + 1) / 2).log().sum()) > math.log(2)


def _rounds(
    x: Tensor, labels: Tensor, groups: Tensor, names: Tensor, least: float, balance: bool
) -> _Parts:
    known, pool = (labels >= 0).nonzero()[:, 0], (labels < 0).nonzero()[:, 0]
    names = names - names.mean(0)
    if len(pool) and names.any():
        names[:, -1] -= _bias(x[pool] @ names.T)

    def fit(rows: Tensor, own: Tensor) -> _Parts:
        counts = own.bincount(minlength=len(names))
        if not len(rows):
            return _Parts(names, names, x @ names.T, counts)
        folds = deal_folds(own, groups[rows])
        mean, weight, validated = fit_discriminant(
            x[rows, :-1], own, folds, len(names), balance=balance, normalize=False
        )
        fitted = torch.cat([weight, (validated.bias - weight @ mean)[:, None]], 1)
        scores = (x @ fitted.T).index_copy_(0, rows, validated.scores)
        gain = _spread(x @ names.T) / _spread(scores) if names.any() else 1.0
        fitted, scores = fitted - fitted.mean(0), scores - scores.mean(1, keepdim=True)
        return _Parts(names, gain * fitted, gain * scores, counts)

    parts = fit(known, labels[known])
    for share in SHARES_KEPT if len(pool) else ():
        scores = parts.scores(x, parts.usual_share(least))[pool]
        kept = surest(scores, share)
        guesses = scores[kept].argmax(1)
        parts = fit(torch.cat([known, pool[kept]]), torch.cat([labels[known], guesses]))
    return parts


def _bias(scores: Tensor) -> Tensor:
    classes, bias = scores.shape[1], torch.zeros(scores.shape[1], dtype=torch.float64)
    for _ in range(BIAS_STEPS):
        bias += (classes * (scores - bias).softmax(1).mean(0)).log()
    share = MOST_BIAS * _coverage(scores.argmax(1).bincount(minlength=classes))
    return share * (bias - bias.mean()).float()


def _choose(tried: Tensor, labels: Tensor, groups: Tensor) -> tuple[int, float]:
    """Of (blends, n, classes), take the first unless one is better by a standard error.

    Returns its index and its temperature.
    """
    temperatures = [fit_temperature(scores.double(), labels) for scores in tried]
    pairs = zip(tried, temperatures, strict=True)
    losses = torch.stack([cross_entropy(s / t, labels, reduction="none") for s, t in pairs])
    gains = losses[0] - losses[best := int(losses.mean(1).argmin())]
    best *= float(gains.mean()) > standard_error(gains, groups.unique(return_inverse=True)[1])
    return best, temperatures[best]


def _coverage(counts: Tensor) -> float:
    return float((counts / (counts + HALF_COVERED)).mean())


def _spread(scores: Tensor) -> float:
    return max(float(scores.var(1).mean().sqrt()), 1e-6)
