import copy

import pytest
import torch
from pytorch_metric_learning import losses
from torch import nn
from torch.nn import functional as F

from fgblocks import Objective, build_head
from tests.helpers import assert_equal_to

X, LABELS = torch.arange(24.0).view(6, 4).sin(), torch.arange(6) % 3


def test_terms_are_weighted_and_summed():
    model, box = build_head("box", (4,), num_classes=3).eval(), torch.rand(6, 4)
    targets = {"label": LABELS, "box": box, "ignored": "anything"}
    result = Objective(model, weights={"box": 2, "classifier": 0.5})(X, targets)
    assert list(result.terms) == ["box", "cross_entropy"]
    assert torch.equal(result.output, model(X))
    assert_equal_to(result.loss, 2 * result.terms["box"] + 0.5 * result.terms["cross_entropy"])


def test_in_late_fusion_each_stream_has_its_own_loss():
    model = build_head("mean(classifier,classifier,weights=[1,2])", (4,), num_classes=3).eval()
    result = Objective(model)(X, LABELS)
    streams = [branch.classifier for branch in model.steps.mean.children()]
    own = [s.loss(s(X), {}, {"label": LABELS})["cross_entropy"] for s in streams]
    assert list(result.terms) == [f"mean.branch{i}.classifier.cross_entropy" for i in (1, 2)]
    assert_equal_to(result.loss, sum(own))
    assert_equal_to(result.output, (streams[0](X) + 2 * streams[1](X)) / 3)


def test_a_metric_learning_loss_fits_and_its_parameters_train():
    model, criterion = build_head("linear(dim=5)+l2", (4,)), losses.ArcFaceLoss(3, 5)
    objective = Objective(model, criterion)
    assert_equal_to(objective(X, LABELS).loss, criterion(model(X), LABELS))
    assert any(p is criterion.W for p in objective.parameters())


def test_scores_without_a_loss_train_by_cross_entropy(register):
    @register("vector", "scores")
    def bare(ctx):
        return nn.Linear(ctx.dim, ctx.num_classes)

    model = build_head("bare", (4,), num_classes=3)
    assert_equal_to(Objective(model)(X, LABELS).loss, F.cross_entropy(model(X), LABELS))


@pytest.mark.parametrize(
    ("targets", "weights", "message"),
    [
        (LABELS, None, "box needs the target 'box'"),
        ({"box": torch.rand(6, 4)}, None, "classifier needs the target 'label'"),
        ({"label": LABELS, "box": torch.rand(4)}, None, r"shape \(6, 4\)"),
        ({"label": LABELS, "box": torch.full((6, 4), 90.0)}, None, "fractions"),
        ({"label": LABELS, "box": torch.full((6, 4), torch.nan)}, None, "fractions"),
        ({"label": LABELS, "box": torch.rand(6, 4)}, {"bx": 1}, "Did you mean 'box'"),
    ],
)
def test_bad_targets_and_weights(targets, weights, message):
    with pytest.raises(ValueError, match=message):
        Objective(build_head("box", (4,), num_classes=3), weights=weights)(X, targets)


def test_a_model_without_a_loss_says_what_to_pass():
    with pytest.raises(ValueError, match="num_classes, or pass a criterion"):
        Objective(build_head("l2", (4,)))(X, LABELS)


@pytest.mark.filterwarnings("ignore:Not calibrated")
@pytest.mark.parametrize("spec", ["avg", "max", "gem", "netvlad", "aken", "acnet", "avg+semantic"])
def test_every_head_learns_with_one_optimiser_setting(spec):
    labels = torch.arange(64) % 4
    x = (torch.randn(4, 16, 1, 1)[labels] + torch.randn(64, 16, 2, 2)).relu()
    model = build_head(spec, (16, 2, 2), num_classes=4)
    objective, optimizer = Objective(model), torch.optim.AdamW(model.parameters(), 1e-3)
    for _ in range(40):
        optimizer.zero_grad()
        objective(x[:32], labels[:32]).loss.backward()
        optimizer.step()
    predicted = copy.deepcopy(model).eval()(x[32:]).argmax(1)
    assert (predicted == labels[32:]).float().mean() > 0.85
