"""Self-training on made-up vectors, where the truth is known."""

import torch
from torch.nn.functional import normalize

from fgblocks.ops.folds import deal_folds
from fgblocks.training.self_training import self_train, surest

CLASSES, WIDTH = 10, 40


def world(spread=0.25):
    """A function that draws photos of given classes, and names that are a rough guide to them."""
    centres = normalize(torch.randn(CLASSES, WIDTH))
    names = 10 * normalize(centres + 0.2 * torch.randn(CLASSES, WIDTH))
    return lambda y: normalize(centres[y] + spread * torch.randn(len(y), WIDTH)), names


def fitted(vectors, labels, names):
    groups, known = torch.arange(len(labels)), labels[labels >= 0]
    folds = deal_folds(known, groups[: len(known)]) if len(known) else []
    return self_train(vectors, labels, groups, folds, names)


def gain(sizes):
    """The points that self-training adds to the names, on even test photos."""
    draw, names = world()
    pool, truth = torch.arange(CLASSES).repeat_interleave(sizes), torch.arange(2000) % CLASSES
    found, x = fitted(draw(pool), torch.full_like(pool, -1), names), draw(truth)
    after, before = ((s.argmax(1) == truth) for s in (x @ found.weight.T + found.bias, x @ names.T))
    return 100 * float(after.float().mean() - before.float().mean())


def test_unlabelled_photos_help():
    assert gain(torch.full((CLASSES,), 50)) > 10


def test_a_class_with_few_photos_leans_on_its_name():
    assert gain(torch.tensor([50, 50, 0, 0, 0, 1, 1, 2, 2, 3])) > -3
    assert gain(torch.ones(CLASSES).long()) > -3


def test_the_folds_prefer_many_labels_to_poor_names():
    draw, names = world()
    labels = torch.arange(600) % CLASSES
    names[:5] = names[:5].roll(1, 0)
    assert fitted(draw(labels), labels, names).share_of_names <= 0.25


def test_names_that_are_half_wrong_do_not_lead_the_guesses():
    draw, names = world(0.2)
    labels, truth = torch.arange(50) % CLASSES, torch.arange(1000) % CLASSES
    names[:4], vectors, x = names[:4].roll(1, 0), draw(torch.arange(550) % CLASSES), draw(truth)
    alone = fitted(vectors[:50], labels, 0 * names)
    both = fitted(vectors, torch.cat([labels, torch.full((500,), -1)]), names)
    right = [((x @ f.weight.T + f.bias).argmax(1) == truth).float().mean() for f in (alone, both)]
    assert right[1] >= right[0]


def test_guesses_do_not_carry_a_label_into_its_own_fold():
    """Each labelled photo has its own cluster of unlabelled ones, and an arbitrary label."""
    centres, labels = normalize(torch.randn(40, 200)), torch.arange(40) % 4
    vectors = normalize(centres.repeat(6, 1) + 0.01 * torch.randn(240, 200))
    found = fitted(vectors, torch.cat([labels, torch.full((200,), -1)]), torch.zeros(4, 200))
    assert ((centres @ found.weight.T + found.bias).argmax(1) == labels).float().mean() > 0.8
    assert (found.scores[:40].argmax(1) == labels).float().mean() < 0.45


def test_each_class_keeps_its_own_surest():
    scores = torch.tensor([[9.0, 0], [7, 0], [8, 0], [6, 0], [0, 1]])
    assert surest(scores, 0.5).tolist() == [0, 2, 4]
