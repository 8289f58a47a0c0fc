import pytest
import torch

from fgblocks.workflows.places import HardNegativeMiner, ranking_loss, recall_at
from tests.helpers import assert_equal_to


def along(*metres):
    return [(695_000.0, 5_711_000.0 + m) for m in metres]


def column(*values):
    return torch.tensor(values)[:, None]


def test_the_loss_equals_its_equation():
    x = 0.3 * torch.randn(9, 3, dtype=torch.float64)
    roles = torch.tensor([2, 1, 1, 0, 0, 2, 0, 1, 0])

    def one(q, positives, negatives):
        best = min(((x[q] - x[p]) ** 2).sum() for p in positives)
        return sum(max(0, best + 0.1 - ((x[q] - x[n]) ** 2).sum()) for n in negatives)

    expected = (one(0, [1, 2], [3, 4]) + one(5, [7], [6, 8])) / 2
    assert expected > 0
    assert_equal_to(ranking_loss(x, roles), expected)
    assert torch.autograd.gradcheck(lambda x: ranking_loss(x, roles), [x.requires_grad_()])


@pytest.mark.parametrize(
    ("roles", "message"),
    [([2, 0, 0], "no positive"), ([1, 2, 0], "start with a query"), ([2, 1, 7], "class labels")],
)
def test_bad_roles(roles, message):
    with pytest.raises(ValueError, match=message):
        ranking_loss(torch.zeros(3, 2), torch.tensor(roles))


def test_mining_takes_the_best_positive_and_the_hardest_violators():
    miner = HardNegativeMiner(along(0, 5000, 100), along(3, 9, 20, 30, 40, 50, 100), negatives=2)
    mined = miner.mine(column(0.0, 0.0, 9.0), column(0.9, 0.5, 0.0, 0.55, 0.2, 0.3, 9.0))
    assert [tuple(t) for t in mined.tuples] == [(0, 1, [4, 5])]  # never the image at 20 m
    assert mined.tuples[0].roles == [2, 1, 0, 0]
    assert (mined.without_positive, mined.without_violation) == (1, 1)


def test_hard_negatives_are_remembered():
    miner = HardNegativeMiner(along(0), along(0, *range(30, 50)), pool=2, negatives=1)
    database = column(1.0, *torch.linspace(0.1, 0.9, 20).tolist())
    found = [miner.mine(column(0.0), database).tuples[0].negatives[0] for _ in range(60)]
    assert found == sorted(found, reverse=True)
    assert found[-1] == 1 < found[0]


def test_recall_counts_results_within_the_radius():
    arguments = column(0.0, 1.0, 2.0), column(0.1, 0.8, 2.0), along(0, 0, 999), along(25, 25.2, 60)
    assert recall_at(*arguments, ranks=(1, 2, 9)) == pytest.approx(
        {1: 100 / 3, 2: 200 / 3, 9: 200 / 3}
    )
    with pytest.raises(ValueError, match="one per position"):
        recall_at(column(0.0), *arguments[1:])
    with pytest.raises(ValueError, match="no query has a database image"):
        HardNegativeMiner(along(0), along(99)).mine(column(0.0), column(0.0))


def test_a_restored_miner_mines_as_the_original_does():
    first, second = (
        HardNegativeMiner(along(0), along(0, *range(30, 50)), pool=2, negatives=1, seed=seed)
        for seed in (0, 1)
    )
    descriptors = column(0.0), column(1.0, *torch.linspace(0.1, 0.9, 20).tolist())
    first.mine(*descriptors)
    second.load_state_dict(first.state_dict())
    for _ in range(10):
        assert second.mine(*descriptors) == first.mine(*descriptors)
