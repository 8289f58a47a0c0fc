import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fgblocks import SpecError, testing
from fgblocks.testing import check_block, runner
from tests.kit.faulty import FAULTY, CountsPadding, IgnoresMask, Sound


@pytest.fixture
def offer(register):
    def offer(module):
        @register("set", "vector")
        def mine(ctx):
            return module(ctx.dim)

    return offer


def test_the_sound_block_passes_and_random_state_is_kept(offer):
    offer(Sound)
    state = torch.get_rng_state()
    check_block("mine")
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("module", FAULTY, ids=lambda module: module.__name__)
def test_each_fault_is_first_caught_by_its_own_check(offer, module):
    offer(module)
    with pytest.raises(AssertionError, match=f"mine fails the check '{module.caught_by}'"):
        check_block("mine")


def test_every_check_is_proven_by_a_fault():
    assert {module.caught_by for module in FAULTY} == set(runner.CHECKS)


def test_what_a_gpu_allows_passes_the_check_of_devices(offer):
    class Mixing(Sound):
        def calibrate(self, data):
            rows = data.sample(100) * self.gain.cpu()
            self.gain.copy_((rows @ torch.eye(rows.shape[1])).std(0))

        def finish(self, y):
            n = y.shape[1]
            y = y[:, torch.arange(n).flip(0)] * torch.tensor(2.0) + y[y > 0].sum().item()
            y = y + torch.from_numpy(y.detach().cpu().numpy()).to(y.device)
            y[:, :1] = torch.ones(1)
            y = torch.vmap(lambda row: row * self.gain)(y)
            eye = torch.eye(n)
            eyes = eye.to(y), eye.type_as(y), y.new_tensor(eye.tolist()), eye.to(device=y.device)
            y = y @ sum(eyes, torch.eye(n, device=str(self.gain.device)))
            return super().finish(y + torch.as_tensor((eye + torch.eye(n))[0], device=y.device))

        def loss(self, output, aux, targets):
            return {"own": output[torch.arange(len(output)), targets["label"]].mean()}

    offer(Mixing)
    check_block("mine", skip=set(runner.CHECKS) - {"device"})


def test_the_counterexample_is_small_and_explained(offer):
    offer(IgnoresMask)
    with pytest.raises(AssertionError) as caught:
        check_block("mine")
    what, why, example = str(caught.value).splitlines()
    assert "masked padding" in what
    assert why.startswith("Why it matters: Padding may hold anything")
    assert example == "Counterexample: a set input of shape (2, 1, 2), seed 0"


def test_a_block_may_refuse_shapes_but_not_all(offer):
    def picky(width):
        def make(dim):
            if dim % width:
                raise ValueError(f"the width must divide by {width}")
            return Sound(dim)

        return make

    offer(picky(4))
    check_block("mine", skip=["compile"])
    offer(picky(7))
    with pytest.raises(AssertionError, match=r"refuses every example.*divide by 7"):
        check_block("mine")
    check_block("mine", shape=(3, 7), skip=["compile"])


def test_a_loss_gets_its_own_targets(offer):
    class Regressor(Sound):
        def loss(self, output, aux, targets):
            return {"age": (output[:, 0] - targets["age"]).square().mean()}

    offer(Regressor)
    with pytest.raises(AssertionError, match="needs the target 'age'"):
        check_block("mine")
    check_block("mine", targets=lambda batch: {"age": torch.ones(batch)}, skip=["compile"])


def test_a_pinned_version_leaves_out_later_checks(monkeypatch):
    later = runner.Check("later", lambda case: 1 / 0, "", ("vector",), 2, 1)
    monkeypatch.setitem(runner.CHECKS, "later", later)
    check_block("l2", version=1, skip=["compile"])
    with pytest.raises(AssertionError, match="'later'"):
        check_block("l2", skip=["compile"])


def test_bad_arguments():
    with pytest.raises(SpecError, match="Did you mean 'avg'"):
        check_block("avgg")
    with pytest.raises(ValueError, match="Did you mean 'compile'"):
        check_block("avg", skip=["compil"])
    with pytest.raises(ValueError, match="versions 1 to 2"):
        check_block("avg", version=9)


def test_expected_failures_are_strict(offer):
    offer(CountsPadding)
    marked = testing.parametrize_with_checks(["mine", "l2"], lambda spec: {"set_padding": "known"})
    cases = {case.id: case for case in marked.args[1]}
    assert [name for name, case in cases.items() if case.marks] == ["mine-set_padding"]
    assert cases["mine-set_padding"].marks[0].kwargs == {"reason": "known", "strict": True}
    spec, check = cases["mine-set_padding"].values
    with pytest.raises(AssertionError, match="set_padding"):
        check(spec)


@given(testing.maps(dim=3, height=st.integers(5, 6)), testing.sets(batch=2), st.data())
def test_strategies(feature_map, members, data):
    assert feature_map.shape[1] == 3
    assert feature_map.shape[2] in (5, 6)
    mask = data.draw(testing.masks(members, allow_empty=False))
    assert (mask.shape, mask.dtype) == (members.shape[:2], torch.bool)
    assert mask.any(1).all()


def test_a_failure_that_does_not_repeat_is_reported_like_any_other(offer):
    faults = [RuntimeError("just once")]

    class Flaky(Sound):
        def forward(self, x, mask=None):
            if faults and x.requires_grad:
                raise faults.pop()
            return super().forward(x, mask)

    offer(Flaky)
    with pytest.raises(AssertionError, match=r"fails the check .*: RuntimeError: just once"):
        check_block("mine")
