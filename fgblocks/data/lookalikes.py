"""Find bursts that nothing names, from a sketch of each photo's colour and texture.

Two photos of one class are linked when they are more alike than three in four photos are to their
nearest of another class. A class with over a twentieth as many photos as the rest has more chances
of a false link, so it needs a closer likeness. The groups are the connected components, less the
weakest links where a group would hold over 80% of its class.

Nothing is linked unless 15% of the photos, and at least 12, have a very close twin: one that 5%
would have by chance, at under 0.3 of the usual distance in its class. So independent photos stay
apart. A twin that is in the photo's group already, as its copy is, does not count.

The links miss the bursts of one shelf or one day that look a little different. So for the folds,
the groups of each class are joined further, into one of Ward's clusters for each fold. That would
cost independent photos about 20 points, so it too waits for bursts.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ..backbones.trace import first_tensor
from ..models.model import Model
from ..ops.folds import FOLDS
from .examples import Examples, group_numbers, numbered, rarest_labels
from .groups import Link, merged
from .neighbours import HELD, nearest_others

FALSE_SHARE, OTHERS_PER_PHOTO, LARGEST_SHARE = 0.25, 20, 0.8
LEAST_LINKED, FEWEST_LINKED, CHANCE_LINKED, BURST_RATIO = 0.15, 12, 0.05, 0.3
NEIGHBOURS, SAMPLED = 10, 2000
ROUNDS = 8  # Few will do, since a burst holds together by any of its many links.


@contextmanager
def sketching(model: Model | None) -> Iterator[list[Tensor]]:
    """Collect a sketch, (images, D), from each pass of the model's first backbone.

    It is the cubic mean of two early stages. Late ones see the class, and miss the burst.
    """
    sketches: list[Tensor] = []
    parts: list[Tensor] = []

    def keep(net: Any, stage: str, _: Any, inputs: Any, output: Any) -> None:
        x: Any = first_tensor(output)
        parts.append(_pooled(x, _has_channels_last(net, stage, x)))

    def finish(_: Any, inputs: Any, output: Any) -> None:
        last = next(iter(output.values())) if isinstance(output, dict) else output
        sketches.append(torch.cat(parts or [_pooled(last, channels_last=False)], 1))
        parts.clear()

    with ExitStack() as hooks:
        for _, backbone in list(model.backbones())[:1] if model else ():
            stages = backbone.stages
            for stage in {stages[len(stages) // n] for n in (4, 2)} if stages else ():
                hook = partial(keep, backbone.net, stage)
                hooks.enter_context(backbone.net.get_submodule(stage).register_forward_hook(hook))
            hooks.enter_context(backbone.register_forward_hook(finish))
        yield sketches


def _has_channels_last(net: Any, stage: str, x: Tensor) -> bool:
    """Read the layout from the network's format, or from the width that it gives for the stage."""
    widths = {own["module"]: own.get("num_chs") for own in getattr(net, "feature_info", None) or []}
    is_last = x.shape[-1] == widths.get(stage) != x.shape[1]
    return is_last or getattr(net, "output_fmt", None) == "NHWC"


def _pooled(x: Tensor, channels_last: bool) -> Tensor:
    """A map in either layout, tokens or a vector -> (B, C) of unit length."""
    if x.ndim == 4 and not channels_last:
        x = x.permute(0, 2, 3, 1)
    cubes = x.detach().to(torch.float32, copy=True).pow_(3)  # one copy, in any precision
    means = cubes.reshape(len(x), -1, x.shape[-1]).mean(1)
    return normalize(means.sign() * means.abs().pow(1 / 3))


def with_lookalikes(examples: Examples, sketches: Tensor) -> Examples:
    """Merge the groups of bursts, if there are any, given a sketch of each example, (n, D)."""
    labels = torch.tensor(numbered(example.label for example in examples))
    groups = torch.tensor(group_numbers(examples))
    sketches = normalize(sketches - sketches.mean(0))
    links = _links(sketches, labels, groups) if labels.any() else []
    examples = replace(merged(examples, links), grouping="found" if links else "none")
    return _with_clusters(examples, sketches) if links else examples


def _with_clusters(examples: Examples, sketches: Tensor) -> Examples:
    """Cut each class into clusters. A photo stands at its group's mean, so no group is divided."""
    from scipy.cluster.hierarchy import fcluster, ward
    from sklearn.metrics import pairwise_distances_argmin

    groups = torch.tensor(group_numbers(examples))
    sums = sketches.new_zeros(int(groups.max()) + 1, sketches.shape[1])
    means = (sums.index_add_(0, groups, sketches) / groups.bincount()[:, None]).numpy()
    labels = rarest_labels(examples) if examples.several_labels else [e.label for e in examples]
    first, classes, clusters = dict[int, str](), defaultdict(list), {}
    for group, label in zip(groups.tolist(), labels, strict=True):
        classes[first.setdefault(group, label)].append(group)
    for label, members in classes.items():
        sample, own = means[members[:: 1 + len(members) // SAMPLED]], sorted(set(members))
        numbers = fcluster(ward(sample), FOLDS, "maxclust") if len(sample) > 1 else [1]
        for group, nearest in zip(own, pairwise_distances_argmin(means[own], sample), strict=True):
            clusters[group] = f"{label}/{numbers[nearest]}"
    pairs = zip(examples, groups.tolist(), strict=True)
    return examples.with_rows(replace(example, cluster=clusters[group]) for example, group in pairs)


def _links(sketches: Tensor, labels: Tensor, groups: Tensor) -> list[Link]:
    sampled = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))[:SAMPLED]
    strangers = torch.cat(
        [
            (sketches[rows] @ sketches.T).masked_fill_(labels[rows, None] == labels, -1).amax(1)
            for rows in sampled.split(max(1, HELD // len(labels)))
        ]
    )
    classes = defaultdict(list)
    for row, label in enumerate(labels.tolist()):
        classes[label].append(row)
    links, linked = [], 0
    for rows in (rows for rows in classes.values() if len(rows) > 1):
        share = FALSE_SHARE * min(1, (len(labels) - len(rows)) / (OTHERS_PER_PHOTO * len(rows)))
        loose, strict = (strangers.quantile(1 - p) for p in (share, min(share, CHANCE_LINKED)))
        own = sketches[rows]
        usual = float(1 - own.mean(0).square().sum()) * len(rows) / (len(rows) - 1)
        if 1 - usual > loose:  # Any two would be linked: that is an easy class, and no burst.
            continue
        cosines, neighbours = nearest_others(own, NEIGHBOURS, float(loose), ROUNDS)
        twins = cosines.masked_fill(groups[rows][neighbours] == groups[rows, None], -1).amax(1)
        linked += int((twins > max(float(strict), 1 - BURST_RATIO * usual)).sum())
        links += [(rows[a], rows[b]) for a, b in _unchained(cosines, neighbours, float(loose))]
    return links if linked >= max(FEWEST_LINKED, LEAST_LINKED * len(labels)) else []


def _unchained(cosines: Tensor, neighbours: Tensor, threshold: float) -> list[Link]:
    """Return the links above `threshold`, strongest first, until one group would be too large."""
    from scipy.cluster.hierarchy import DisjointSet

    count, links = len(cosines), []
    groups, order = DisjointSet(range(count)), cosines.flatten().argsort(descending=True)
    order = order[: int((cosines > threshold).sum())]
    starts, ends = order // cosines.shape[1], neighbours.flatten()[order]
    for a, b in zip(starts.tolist(), ends.tolist(), strict=True):
        if groups.merge(a, b):
            if groups.subset_size(a) > LARGEST_SHARE * count:
                break
            links.append((a, b))
    return links
