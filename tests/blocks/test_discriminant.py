"""The closed-form classifier against a literal float64 form."""

import math

import pytest
import torch

from fgblocks.ops import discriminant
from fgblocks.ops.discriminant import cross_validate, cross_validate_gram, fit_discriminant
from tests import reference
from tests.blocks.memory import peak_bytes

SIZES = [9, 7, 12, 2, 1, 0]  # photos in each class
# Fewer rows than dimensions, as many, and more.
both_forms = pytest.mark.parametrize("width", [200, 62, 61, 8])


def photos(width, sizes=SIZES, apart=0.5):
    """Two views of each photo, in no order: rows, labels and groups."""
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    spread = torch.linspace(0.3, 2, width)
    rows = 5 + apart * torch.randn(len(sizes), width)[labels]
    rows = (rows + spread * torch.randn_like(rows)).repeat(2, 1)
    rows += 0.3 * torch.randn_like(rows)
    order = torch.randperm(len(rows))
    return rows[order], labels.repeat(2)[order], 3 * torch.arange(len(labels)).repeat(2)[order]


def assert_near(actual, expected):
    assert (actual - expected).abs().max() <= 3e-3 * expected.abs().max()


@both_forms
@pytest.mark.parametrize("normalize", [True, False])
def test_the_fit_is_the_equation(width, normalize):
    rows, labels, groups = photos(width)
    mean, weight, chosen = fit_discriminant(rows, labels, groups, 6, normalize=normalize)
    assert_near(mean, rows.double().mean(0))
    centred = rows.double() - rows.double().mean(0)
    size = 1 if normalize else centred.square().sum(1).mean().sqrt()
    z = torch.stack([reference.unit(v) for v in centred]) if normalize else centred / size
    expected = reference.discriminant(z, labels, 6, chosen.shrinkage)
    assert_near(weight, 1.25**0.5 * chosen.temperature * expected / size)


@both_forms
@pytest.mark.parametrize("from_gram", [False, True])
def test_each_fold_is_scored_by_a_fit_without_it(width, from_gram):
    rows, labels, groups = photos(width)
    if from_gram:
        chosen = cross_validate_gram(rows.double() @ rows.double().T, labels, groups, 6)
    else:
        chosen = cross_validate(rows, labels, groups, 6)
    for held in discriminant._held_out(labels, groups, 6):
        fitted = ~torch.isin(groups, groups[held])
        assert fitted.sum() + len(held) == len(rows), "views stay together"
        own_mean = from_gram or len(rows) <= width
        mean = rows[fitted if own_mean else ...].double().mean(0)
        z = torch.stack([reference.unit(v - mean) for v in rows.double()])
        weight = reference.discriminant(z[fitted], labels[fitted], 6, chosen.shrinkage)
        assert_near(chosen.scores[held], chosen.temperature * z[held] @ weight.T)
    expected = -chosen.scores.log_softmax(1)[range(len(rows)), labels]
    torch.testing.assert_close(chosen.losses, expected.where(labels != 4, math.nan), equal_nan=True)


def test_folds_share_out_each_class():
    labels = torch.arange(3).repeat(10)
    for held in discriminant._held_out(labels, torch.arange(30), 3):
        assert labels[held].bincount().tolist() == [2, 2, 2]


def test_shrinkage_and_temperature_minimise_the_loss(monkeypatch):
    rows, labels, groups = photos(40, [60] * 4, apart=0.25)
    chosen = cross_validate(rows, labels, groups, 4)
    for factor in (0.8, 1.25):
        loss = torch.nn.functional.cross_entropy(factor * chosen.scores, labels)
        assert loss > chosen.losses.mean()
    for start in (1e-9, 1e3):
        monkeypatch.setattr(discriminant, "LEAST_GAIN", 0)
        walked = cross_validate(rows, labels, groups, 4, shrinkage=start)
        assert float(walked.losses.mean()) == pytest.approx(float(chosen.losses.mean()), abs=2e-3)


def test_noise_scores_at_chance():
    rows, labels, groups = photos(500, [25] * 4, apart=0)
    assert cross_validate(rows, labels, groups, 4).losses.mean() > 0.95 * math.log(4)


@both_forms
def test_folds_without_an_error_leave_room_for_doubt(width):
    rows, labels, groups = photos(width, [10, 10, 11], apart=30)
    chosen = cross_validate(rows, labels, groups, 3)
    assert torch.equal(chosen.scores.argmax(1), labels)
    assert 0.95 < chosen.scores.softmax(1).amax(1).mean() < 0.999


@pytest.mark.parametrize("width", [1, 50])
@pytest.mark.parametrize("sizes", [[1, 1, 1], [2, 2], [1, 0], [0, 6]])
def test_the_smallest_classes_are_fitted(width, sizes):
    rows, labels, groups = photos(width, sizes, apart=30)
    mean, weight, chosen = fit_discriminant(rows, labels, groups, len(sizes))
    assert weight.isfinite().all() and chosen.scores.isfinite().all()
    assert torch.equal(chosen.losses.isnan(), torch.tensor(sizes)[labels] == 1)
    if width > 1 and all(sizes):
        assert torch.equal(((rows - mean) @ weight.T).argmax(1), labels)


@both_forms
@pytest.mark.parametrize("value", [0.0, 123.456])
def test_constant_features_score_at_chance(width, value):
    _, labels, groups = photos(width, [10, 10, 11])
    rows = torch.full((62, width), value)
    _, weight, chosen = fit_discriminant(rows, labels, groups, 3)
    assert weight.isfinite().all()
    for losses in (chosen.losses, cross_validate_gram(rows @ rows.T, labels, groups, 3).losses):
        assert float(losses.mean()) == pytest.approx(math.log(3), abs=0.05)


@both_forms
def test_bad_labels_and_features_are_named(width):
    rows, labels, groups = photos(width)
    with pytest.raises(ValueError, match="labels must be from 0 to 2"):
        cross_validate(rows, labels, groups, 3)
    rows[3, 1] = math.nan
    with pytest.raises(ValueError, match="NaN or infinity"):
        cross_validate(rows, labels, groups, 6)


@pytest.mark.parametrize(("sizes", "width"), [([4000, 4000], 64), ([50, 50], 20_000)])
def test_the_rows_are_never_copied(sizes, width):
    rows, labels, groups = photos(width, sizes)
    assert peak_bytes(lambda: fit_discriminant(rows, labels, groups, 2)) < 0.75 * rows.nbytes


def test_new_rows_score_as_high_as_held_out_ones():
    """The novelty threshold is a quantile of the held-out scores, and is applied to new ones."""
    labels = torch.arange(6000) % 10
    rows = torch.randn(10, 32)[labels] + torch.randn(6000, 32)
    mean, weight, chosen = fit_discriminant(rows[:2000], labels[:2000], torch.arange(2000), 10)
    best = (torch.nn.functional.normalize(rows[2000:] - mean) @ weight.T).amax(1)
    passing = (best >= chosen.scores.amax(1).quantile(0.05)).float().mean()
    assert 0.93 < passing < 0.98
