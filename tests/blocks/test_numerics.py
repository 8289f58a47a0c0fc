"""Half precision, zeros, padding, memory and wrong shapes."""

import copy

import pytest
import torch

import fgblocks
from fgblocks.blocks import fourier
from fgblocks.ops.numerics import l2_normalize, signed_sqrt
from tests.helpers import LargestTensor, assert_equal_to, kept_for_backward, randomize

SET_BLOCKS = [
    "avg",
    "max",
    "gem",
    "netvlad",
    "ghostvlad",
    "actionvlad",
    "fourier",
    "attention_pool",
]
HEADS = [*SET_BLOCKS, "aken", "acnet(width=8)", "avg+l2", "avg+unit", "avg+semantic", "avg+whiten"]
POOLS = [fgblocks.NetVLADPool, fgblocks.GhostVLADPool, fgblocks.ActionVLADPool]


def head(spec, shape):
    scores = "acnet" in spec or "semantic" in spec
    return fgblocks.build_head(spec, shape, num_classes=3 if scores else None).eval()


@pytest.mark.parametrize("spec", HEADS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("size", [0.0, 1e3])
def test_half_precision_is_finite_and_close(spec, dtype, size):
    model = head(spec, (8, 64, 64))
    x = (size * (1 + 0.2 * torch.randn(1, 8, 64, 64))).to(dtype)
    with torch.no_grad():
        expected = model(x.float())
        with torch.autocast("cpu", dtype=dtype):
            mixed = model(x)
        cast = copy.deepcopy(model).to(dtype)(x)
    assert cast.dtype == dtype
    for y in (mixed, cast):
        assert (y.float() - expected).norm() <= 0.05 * expected.norm()


@pytest.mark.parametrize("spec", HEADS)
@pytest.mark.parametrize("value", [0.0, 1e-12, -1e-12])
def test_gradients_are_bounded_at_zero(spec, value):
    model, x = head(spec, (8, 3, 3)), torch.full((2, 8, 3, 3), value, requires_grad=True)
    model(x).mean().backward()
    for gradient in (x.grad, *(p.grad for p in model.parameters())):
        assert gradient.abs().max() < 1e5


@pytest.mark.parametrize(("function", "bound"), [(signed_sqrt, 1e3), (l2_normalize, 1e4)])
def test_roots_and_norms_have_their_stated_bounds(function, bound):
    x = torch.tensor([0.0, 1e-12, -1e-12], requires_grad=True)
    function(x).sum().backward()
    assert x.grad.tolist() == pytest.approx([bound] * 3, rel=1e-4)


@pytest.mark.parametrize("spec", SET_BLOCKS)
def test_padding_changes_nothing_and_gets_no_gradient(spec):
    model, x = head(spec, (5, 6)), torch.randn(3, 5, 6)
    mask = torch.tensor([[1, 0, 1, 1, 0], [1, 1, 1, 1, 1], [0, 0, 0, 0, 0]]).bool()
    padded = torch.where(mask[..., None], x, torch.nan).requires_grad_()
    y = model(padded, mask)
    for row, members, valid in zip(y, x, mask, strict=True):
        assert_equal_to(row, model(members[valid][None])[0], 1e-5)
    (y * torch.randn_like(y)).sum().backward()
    assert not y[2].any()
    assert not padded.grad[~mask].any()
    assert all(t.grad.isfinite().all() for t in (padded, *model.parameters()))


@pytest.mark.parametrize("pool", [*POOLS, fgblocks.FourierKernelEncoder, fgblocks.GeMPool])
def test_wrong_shapes_and_masks_are_named(pool):
    module = pool(6)
    for shape in [(4, 6), (2, 6, 5), (2, 5, 3, 3)]:
        with pytest.raises(ValueError, match=r"\(B, 6, H, W\) or a set \(B, N, 6\), got shape"):
            module(torch.zeros(shape))
    with pytest.raises(ValueError, match=r"boolean tensor .* got torch.float32"):
        module(torch.zeros(2, 3, 6), torch.ones(2, 3))
    with pytest.raises(ValueError, match=r"mask must have shape \(2, 3\)"):
        module(torch.zeros(2, 3, 6), torch.ones(1, 3, dtype=torch.bool))


@pytest.mark.parametrize("pool", [*POOLS, fgblocks.FourierKernelEncoder, fgblocks.GeMPool])
def test_standalone_pools_state_their_output_width(pool):
    module = pool(6)
    assert module(torch.randn(2, 6, 3, 3)).shape == (2, module.out_features)


def test_vlad_makes_no_tensor_of_size_k_d_n():
    pool, x = fgblocks.NetVLADPool(16, clusters=1024), torch.randn(1, 16, 64, 64)
    with LargestTensor() as largest:
        pool(x.requires_grad_()).sum().backward()
    assert largest.elements <= (1024 + 1024) * 4096


def test_vlad_keeps_little_beside_its_input():
    x = torch.randn(2, 512, 30, 40, requires_grad=True)
    assert kept_for_backward(fgblocks.NetVLADPool(512), x) <= 1.3 * x.nbytes


def test_vlad_has_second_derivatives():
    pool = randomize(fgblocks.GhostVLADPool(3, clusters=2))
    x = torch.randn(2, 4, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(pool, [x])


def test_fourier_keeps_no_phases_on_large_maps():
    x = torch.randn(2, 16, 40, 40, requires_grad=True)
    assert kept_for_backward(fgblocks.FourierKernelEncoder(16), x) < 2 * 1600 * 2048 * 4 / 10


@pytest.mark.parametrize("chunk", [7, 21, 80])
def test_fourier_by_chunks_equals_one_pass(monkeypatch, chunk):
    module = randomize(fgblocks.FourierKernelEncoder(4, features=7))
    x, mask = torch.randn(3, 5, 4).double().requires_grad_(), torch.rand(3, 5) < 0.8

    def values():
        y = module(x, mask)
        return y, *torch.autograd.grad(y.square().sum(), [x, *module.parameters()])

    whole = values()
    monkeypatch.setattr(fourier, "KEPT_PHASES", 0)
    monkeypatch.setattr(fourier, "CHUNK_PHASES", chunk)
    assert_equal_to(values(), whole, 1e-12)


def test_a_tall_tree_with_saturated_routers_stays_finite():
    tree = fgblocks.BinaryNeuralTree(4, num_classes=3, height=7, width=4).eval()
    with torch.no_grad():
        for router in tree.routers:
            router.fc.weight.mul_(1e4)
    output, aux = tree.forward_aux(torch.randn(2, 4, 2, 2))
    assert aux["routes"].min() == 0
    assert_equal_to(aux["routes"].sum(1), torch.ones(2))
    assert_equal_to(output.exp().sum(1), torch.ones(2))
    sum(tree.loss(output, aux, {"label": torch.tensor([0, 2])}).values()).backward()
    assert all(p.grad.isfinite().all() for p in tree.parameters())


@pytest.mark.parametrize("spec", ["avg+bn", "acnet(width=4)", "avg+classifier"])
def test_a_head_trains_on_one_sample(spec):
    model = fgblocks.build_head(spec, (4, 1, 1), num_classes=3)
    fgblocks.Objective(model)(torch.randn(1, 4, 1, 1), torch.tensor([1])).loss.backward()
    assert all(p.grad.isfinite().all() for p in model.parameters())


def test_the_vlad_pools_agree_where_the_papers_say_so():
    plain, x = fgblocks.NetVLADPool(5, clusters=3), torch.randn(2, 5, 3, 4)
    ghost = fgblocks.GhostVLADPool(5, clusters=3, ghosts=0, normalize_clusters=True)
    action = fgblocks.ActionVLADPool(5, clusters=3)
    for other in (ghost, action):
        other.load_state_dict(plain.state_dict())
    assert_equal_to(ghost(x), plain(x))
    assert_equal_to(action(x[:, None]), plain(x))


def test_a_member_weighs_its_non_ghost_mass():
    pool, x = fgblocks.GhostVLADPool(5, clusters=3, ghosts=2), torch.randn(2, 4, 5)
    mask = torch.tensor([[True, True, False, True]] * 2)
    ghosts = pool.assign(x / x.norm(dim=2, keepdim=True)).softmax(2)[..., 3:].sum(2)
    assert_equal_to(pool.forward_aux(x, mask)[1]["weight"], (1 - ghosts) * mask)
