"""The promise of `recalibrate --accuracy`, by simulation."""

import math

import pytest
import torch

from fgblocks.tasks.selective import least_probability


def threshold(probabilities, right, accuracy, groups=None):
    groups = torch.arange(len(right)) if groups is None else groups
    return least_probability(probabilities, right, groups, accuracy, len(right))


@pytest.mark.parametrize(("burst", "overconfidence"), [(1, 0.0), (1, 0.04), (5, 0.0)])
def test_the_promise_fails_at_most_one_time_in_twenty(burst, overconfidence):
    """Probabilities are even from a half to 1, so the accuracy above t is known."""
    runs, broken, answered = 200, 0, []
    groups = torch.arange(400).repeat_interleave(burst)
    for _ in range(runs):
        probabilities = (0.5 + 0.5 * torch.rand(400))[groups]
        right = torch.rand(400)[groups] < probabilities - overconfidence
        try:
            least = threshold(probabilities, right, 0.85, groups)
        except ValueError:
            continue
        broken += (1 + least) / 2 - overconfidence < 0.85
        answered.append(2 * (1 - least))
    assert broken <= 0.05 * runs + 2 * math.sqrt(0.05 * 0.95 * runs)
    if not overconfidence:  # It is no promise kept by silence. At most 60% could be answered.
        assert len(answered) > 0.6 * runs and sum(answered) / len(answered) > 0.3


@pytest.mark.parametrize(("accuracy", "fewest"), [(0.9, 29), (0.98, 149)])
def test_with_no_mistake_it_takes_the_binomial_number(accuracy, fewest):
    probabilities, right = torch.linspace(0.99, 0.999, fewest), torch.ones(fewest, dtype=torch.bool)
    assert threshold(probabilities, right, accuracy) == pytest.approx(0.99)
    with pytest.raises(ValueError, match=rf"about \d+ more .* {fewest} independent"):
        threshold(probabilities[1:], right[1:], accuracy)
    with pytest.raises(ValueError, match="too few"):
        threshold(probabilities, right, accuracy, torch.arange(fewest) // 2)


def test_more_photos_are_not_asked_for_where_they_cannot_help():
    with pytest.raises(ValueError, match="not right that often"):
        threshold(torch.linspace(0.5, 1, 1000), torch.arange(1000) % 2 == 0, 0.9)
