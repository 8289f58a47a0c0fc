"""Every block against a literal transcription of its equation, and gradcheck."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fgblocks
from tests import reference
from tests.helpers import assert_equal_to, gradcheck, randomize

sizes = st.integers(1, 4)
map_shapes = st.tuples(st.integers(1, 3), st.integers(2, 5), sizes, sizes)
switches = st.fixed_dictionaries(
    {
        "normalize_input": st.booleans(),
        "normalize_clusters": st.booleans(),
        "normalize_output": st.booleans(),
        "eps": st.sampled_from([1e-12, 1e-3, 0.5]),
    }
)


def normal(*shape):
    return torch.randn(*shape, dtype=torch.float64)


@st.composite
def maps(draw):
    torch.manual_seed(draw(st.integers(0, 999)))
    return normal(*draw(map_shapes))


@st.composite
def sets(draw):
    """(input, mask, each sample's valid descriptors), as a map or a set."""
    x = draw(maps())
    members = x.flatten(2).transpose(1, 2)
    mask = torch.rand(members.shape[:2]) < 0.7 if draw(st.booleans()) else None
    valid = [list(m if mask is None else m[mask[i]]) for i, m in enumerate(members)]
    return (x if draw(st.booleans()) else members.contiguous()), mask, valid, x.shape[1]


def check(module, x, expected, **kwargs):
    with torch.no_grad():
        assert_equal_to(module(x, **kwargs), torch.stack(list(expected)))
    assert gradcheck(module, x, **kwargs)


def block(spec, shape, **kwargs):
    return next(fgblocks.build_head(spec, shape, **kwargs).steps.children()).double()


@given(sets(), sizes, st.booleans(), switches)
def test_netvlad(data, clusters, bias, options):
    x, mask, valid, dim = data
    pool = randomize(fgblocks.NetVLADPool(dim, clusters=clusters, bias=bias, **options))
    check(pool, x, (reference.vlad(pool, v) for v in valid), mask=mask)


@given(sets(), sizes, st.integers(0, 3), switches)
def test_ghostvlad(data, clusters, ghosts, options):
    x, mask, valid, dim = data
    pool = randomize(fgblocks.GhostVLADPool(dim, clusters=clusters, ghosts=ghosts, **options))
    assert pool.assign.out_features == clusters + ghosts
    check(pool, x, (reference.vlad(pool, v) for v in valid), mask=mask)


@given(maps(), sizes, sizes, switches)
def test_actionvlad(x, frames, clusters, options):
    clips = normal(len(x), frames, *x.shape[1:])
    mask = torch.rand(clips.shape[:2]) < 0.7
    pool = randomize(fgblocks.ActionVLADPool(x.shape[1], clusters=clusters, **options))
    valid = [
        [v for frame in clip[keep] for v in reference.positions(frame)]
        for clip, keep in zip(clips, mask, strict=True)
    ]
    check(pool, clips, (reference.vlad(pool, v) for v in valid), mask=mask)


@pytest.mark.parametrize("dim", [32, 75])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_wide_maps_agree_with_the_traced_form(dim, layout):
    pool = randomize(fgblocks.GhostVLADPool(dim, clusters=3))
    x = normal(2, dim, 3, 2).contiguous(memory_format=layout).requires_grad_()
    ramp, found = normal(3 * dim), []
    for y in (pool(x), torch.export.export(pool, (x,)).module()(x)):
        found.append((y, torch.autograd.grad((y @ ramp).sum(), x)[0]))
    for ours, plain in zip(*found, strict=True):
        assert_equal_to(ours, plain)


@given(maps())
def test_cas(x):
    module = randomize(fgblocks.CasAttention(x.shape[1]))
    check(module, x, (reference.cas(module, sample) for sample in x))


@given(sets(), st.integers(1, 9), st.sampled_from([None, 0.7, 3.0]), st.booleans())
def test_fourier(data, features, sigma, normalize):
    x, mask, valid, dim = data
    module = fgblocks.FourierKernelEncoder(dim, features=features, sigma=sigma, normalize=normalize)
    check(randomize(module), x, (reference.fourier(module, v) for v in valid), mask=mask)


@given(maps(), st.tuples(sizes, sizes), st.integers(1, 9), st.booleans())
def test_fourier_transverse(x, grid, features, normalize):
    module = fgblocks.FourierKernelEncoder(
        x.shape[1], features=features, direction="transverse", grid=grid, normalize=normalize
    )
    pooled = torch.nn.functional.adaptive_avg_pool2d(x, grid)
    check(randomize(module), x, (reference.fourier(module, list(p.flatten(1))) for p in pooled))


tree_options = st.fixed_dictionaries(
    {
        "height": st.integers(1, 3),
        "width": st.sampled_from([None, 2, 3]),
        "scale": st.sampled_from([1.0, 5.0]),
        "center": st.booleans(),
        "residual": st.booleans(),
        "dilations": st.sampled_from([(1,), (1, 2)]),
    }
)


@settings(max_examples=12)
@given(maps(), sizes, tree_options)
def test_tree(x, classes, options):
    tree = randomize(fgblocks.BinaryNeuralTree(x.shape[1], num_classes=classes, **options))
    tree(normal(4, *x.shape[1:]))  # moves the BatchNorm statistics
    tree.eval()
    labels = torch.randint(classes, (len(x),))
    with torch.no_grad():
        leaves = [reference.tree(tree, sample, **options) for sample in x]
        output, aux = tree.forward_aux(x)
    mixtures = [sum(r * p for r, p in sample) for sample in leaves]
    check(tree, x, (mixture.log() for mixture in mixtures))
    assert_equal_to(aux["routes"], x.new_tensor([[r for r, _ in sample] for sample in leaves]))
    losses = [
        -mixture[y].log() - sum(p[y].log() for _, p in sample)
        for mixture, sample, y in zip(mixtures, leaves, labels, strict=True)
    ]
    assert_equal_to(sum(tree.loss(output, aux, {"label": labels}).values()), sum(losses) / len(x))


@given(
    maps(),
    st.integers(2, 5),
    st.lists(st.integers(2, 4), min_size=1, max_size=3),
    st.booleans(),
    st.sampled_from([None, 0.0, 1.0]),
)
def test_semantic(x, classes, dims, normalize, margin):
    x, labels = x[:, :, 0, 0], torch.randint(classes, (len(x),))
    head = fgblocks.SemanticProjectionHead(
        x.shape[1], num_classes=classes, dims=dims, normalize=normalize, scale=3.0, margin=margin
    )
    tables = [normal(classes, width) for width in dims]
    randomize(head).set_embeddings(tables)
    seen = normal(4, x.shape[1])
    head(seen)
    with torch.no_grad():
        distances = [reference.semantic_distances(head, v - seen.mean(0), tables) for v in x]
    check(head.eval(), x, (-3.0 * d for d in distances))
    gaps = [
        d[y] - min(d[other] for other in range(classes) if other != y)
        for d, y in zip(distances, labels, strict=True)
    ]
    losses = gaps if margin is None else [(gap + margin).relu() for gap in gaps]
    assert_equal_to(head.loss(head(x), {}, {"label": labels})["ranking"], sum(losses) / len(x))


POOLS = {
    "avg": lambda rows: sum(rows) / len(rows),
    "max": lambda rows: torch.stack(rows).amax(0),
    "gem(p=1)": lambda rows: sum(r.clamp_min(1e-6) for r in rows) / len(rows),
    "gem(p=2.5)": lambda rows: (sum(r.clamp_min(1e-6) ** 2.5 for r in rows) / len(rows)) ** 0.4,
}


@given(sets(), st.sampled_from(list(POOLS)))
def test_plain_pools(data, spec):
    x, mask, valid, dim = data
    expected = (POOLS[spec](rows) if rows else x.new_zeros(dim) for rows in valid)
    check(block(spec, (3, dim)), x, expected, mask=mask)


@given(sets(), st.integers(1, 6))
def test_attention_pool(data, queries):
    x, mask, valid, dim = data
    pool = randomize(block(f"attention_pool(queries={queries})", (3, dim)))
    assert pool.queries.shape == (min(queries, dim), dim)
    expected = (reference.attention_pool(pool, v) if v else x.new_zeros(dim) for v in valid)
    check(pool, x, expected, mask=mask)
    attention = pool.forward_aux(x, mask)[1]["attention"]
    assert_equal_to(attention.sum(1), x.new_tensor([bool(v) for v in valid]))
    assert mask is None or not attention[~mask].any()


@given(maps(), sizes)
def test_vector_blocks(x, width):
    x, shape = x[:, :, 0, 0], (x.shape[1],)
    check(block("l2", shape), x, map(reference.unit, x))
    unit = block("unit(share=0.09)", shape)
    unit.mean.normal_()
    check(unit, x, (0.3 * reference.unit(v - unit.mean) for v in x))
    check(block("dropout", shape).eval(), x, x)
    linear = block(f"linear(dim={width})", shape)
    check(linear, x, (reference.affine(linear, v) for v in x))
    norm = randomize(block("bn", shape))
    norm(normal(5, *shape))
    check(norm.eval(), x, (reference.batch_norm(norm, v) for v in x))


@given(maps(), sizes, st.sampled_from([1.0, 20.0]))
def test_classifier(x, classes, scale):
    x, shape = x[:, :, 0, 0], (x.shape[1],)
    head = randomize(block(f"classifier(scale={scale})", shape, num_classes=classes))
    seen = normal(2, 3, *shape)

    def logits(v, mean):
        return reference.affine(head.fc, scale * reference.unit(v - mean))

    for batch in seen:
        assert_equal_to(head(batch), torch.stack([logits(v, batch.mean(0)) for v in batch]))
    check(head.eval(), x, (logits(v, seen.mean((0, 1))) for v in x))
    assert gradcheck(head.train(), seen[0])
    plain = block("classifier(scale=none)", shape, num_classes=classes)
    check(plain, x, (reference.affine(plain.fc, v) for v in x))


@given(maps())
def test_classifier_loss(x):
    logits, labels = x[:, :, 0, 0], torch.randint(x.shape[1], (len(x),))
    head = block("classifier", (2,), num_classes=x.shape[1])
    rows = zip(logits.tolist(), labels, strict=True)
    expected = -sum(math.log(reference.softmax(row)[y]) for row, y in rows) / len(x)
    assert_equal_to(float(head.loss(logits, {}, {"label": labels})["cross_entropy"]), expected)


@given(st.integers(0, 99), st.integers(4, 12), st.integers(3, 12), st.integers(1, 3))
def test_whiten(seed, count, dim, width):
    """With fewer samples than dimensions, and with more."""
    torch.manual_seed(seed)
    points, x = normal(count, dim) * torch.arange(1, dim + 1) + 3, normal(2, dim)
    module = block(f"whiten(dim={width},eps=0.01)", (dim,))
    fgblocks.calibrate(module, points.split(3))
    values, vectors = torch.linalg.eigh(torch.cov(points.T))
    basis = vectors.flip(1)[:, :width].T / (values.flip(0)[:width, None] + 0.01).sqrt()
    basis *= (basis * module.weight).sum(1, keepdim=True).sign()  # an eigenvector's sign is free
    check(module, x, (reference.unit(basis @ (v - points.mean(0))) for v in x))


@given(maps())
def test_box(x):
    x, target = x[:, :, 0, 0], torch.rand(len(x), 4).double()
    module = block("box", (x.shape[1],))
    check(module, x, x)
    output, aux = module.forward_aux(x)
    boxes = [0.5 + reference.affine(module.fc, v) / math.sqrt(len(v)) for v in x]
    loss = sum(((t - b) ** 2).sum() for t, b in zip(target, boxes, strict=True)) / len(x)
    assert_equal_to(module.loss(output, aux, {"box": target})["box"], 0.85 * loss)


def test_box_overlap():
    module = block("box", (2,))
    true = torch.tensor([[0.5, 0.5, 0.4, 0.2]] * 4 + [[0.5, 0.5, 0, 0]])
    shifts = [[0, 0, 0, 0], [0.2, 0, 0, 0], [0, 0.3, 0, 0], [0, 0, -0.8, -0.4], [0, 0, 0, 0]]
    aux = {"box": true + torch.tensor(shifts)}
    overlaps = module.metrics(None, aux, {"box": true})["box_overlap"]
    assert_equal_to(overlaps, torch.tensor([1, 1 / 3, 0, 0, 0]))
    assert module.metrics(None, aux, {}) == {}


@pytest.mark.parametrize("direction", ["longitudinal", "transverse"])
def test_fourier_features_converge_to_the_gaussian_kernel(direction):
    x = torch.randn(30, 6)
    kernel = torch.exp(-(torch.cdist(x, x) ** 2) / (2 * 2.5**2))
    dim, grid = (6, None) if direction == "longitudinal" else (1, (2, 3))
    errors = []
    for features in (64, 1024, 16384):
        z = fgblocks.FourierKernelEncoder(
            dim,
            features=features,
            direction=direction,
            grid=grid,
            sigma=2.5,
            normalize=False,
            share=1,
        )(x.view(30, dim, *(grid or (1, 1))))
        errors.append(float((z @ z.T - kernel).detach().square().mean().sqrt()))
        assert errors[-1] < 1.5 / math.sqrt(features)
    assert errors == sorted(errors, reverse=True)
