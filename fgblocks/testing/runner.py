"""Choose the checks for a spec, and run each on drawn examples."""

import random
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import hypothesis
import numpy as np
import torch
from hypothesis import strategies as st

from ..models import builder
from ..models.build import build_head
from ..spec import registry
from ..spec.contract import declaration
from ..spec.errors import suggest
from ..spec.parser import Terms, parse
from .case import CLASSES, Case, Targets, Unsuitable
from .checks import CHECKS, Check

Reasons = Mapping[str, str]

_WIDTHS = st.sampled_from([2, 3, 4, 5, 8, 12, 16])
_SIDES = st.integers(1, 4)
_SHAPES = {
    "map": st.tuples(_WIDTHS, _SIDES, _SIDES),
    "set": st.tuples(st.integers(1, 6), _WIDTHS),
    "vector": st.tuples(_WIDTHS),
}
# A few draws can all be degenerate, so each check ends on the first of these that suits the block.
_ROOMY: dict[str, list[tuple[int, ...]]] = {
    "map": [(width, 3, 4) for width in (8, 12, 64, 512)],
    "set": [(5, width) for width in (8, 12, 64, 512)],
    "vector": [(width,) for width in (8, 12, 64, 512)],
}
_SETTINGS = hypothesis.settings(
    derandomize=True,
    database=None,
    deadline=None,
    phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
    report_multiple_bugs=False,
    suppress_health_check=list(hypothesis.HealthCheck),
    verbosity=hypothesis.Verbosity.quiet,
)


def check_block(
    spec: str,
    *,
    skip: Collection[str] = (),
    version: int | None = None,
    shape: Sequence[int] | None = None,
    targets: Targets | None = None,
) -> None:
    """Run every check that suits the block; raise AssertionError with a small counterexample.

    Args:
        spec: A block, with options if you like, or a chain of blocks.
        skip: Names of checks to leave out, such as `compile`.
        version: Pins the set of checks, so that a later fgblocks adds none.
        shape: One input shape without the batch, for a block that refuses the drawn ones.
        targets: Gives a batch size's further targets, for a loss beyond `label` and `box`.
    """
    for check in checks_for(spec, version, skip):
        run_check(spec, check=check, shape=shape, targets=targets)


def parametrize_with_checks(
    specs: Iterable[str],
    expected_failures: Reasons | Callable[[str], Reasons] | None = None,
    *,
    version: int | None = None,
    shape: Sequence[int] | None = None,
    targets: Targets | None = None,
) -> Any:
    """Decorate `def test(spec, check): check(spec)`, to get one pytest case per spec and check.

    `expected_failures` maps a check's name to the reason why it must fail, or is a function from
    a spec to such a mapping. The other arguments are those of `check_block`.
    """
    import pytest

    cases = []
    for spec in [specs] if isinstance(specs, str) else specs:
        reasons = expected_failures(spec) if callable(expected_failures) else expected_failures
        _require_known(reasons or ())
        for check in checks_for(spec, version):
            reason = (reasons or {}).get(check.name)
            marks = [] if reason is None else [pytest.mark.xfail(reason=reason, strict=True)]
            run = partial(run_check, check=check, shape=shape, targets=targets)
            cases.append(pytest.param(spec, run, id=f"{spec}-{check.name}", marks=marks))
    return pytest.mark.parametrize(("spec", "check"), cases)


def checks_for(spec: str, version: int | None = None, skip: Collection[str] = ()) -> list[Check]:
    _require_known(skip)
    latest = max(check.since for check in CHECKS.values())
    if version is not None and not 1 <= version <= latest:
        raise ValueError(f"this fgblocks has versions 1 to {latest} of the checks, not {version}")
    kind = _input_kind(spec)
    suited = [c for c in CHECKS.values() if kind in c.takes and c.since <= (version or latest)]
    return [check for check in suited if check.name not in skip]


def run_check(
    spec: str, *, check: Check, shape: Sequence[int] | None = None, targets: Targets | None = None
) -> None:
    __tracebackhide__ = True
    kind = _input_kind(spec)

    def attempt(case: Case) -> Unsuitable | None:
        try:
            check.run(case)
        except Unsuitable as refusal:
            return refusal
        except Exception as error:
            what = error if type(error) is AssertionError else f"{type(error).__name__}: {error}"
            raise AssertionError(
                f"{spec} fails the check {check.name!r}: {what}\n"
                f"Why it matters: {check.why}\nCounterexample: {case}"
            ) from error
        return None

    @hypothesis.settings(_SETTINGS, max_examples=max(1, check.examples))
    @hypothesis.given(st.just(tuple(shape)) if shape else _SHAPES[kind], st.integers(2, 4))
    def drawn(shape: tuple[int, ...], batch: int) -> None:
        attempt(Case(spec, shape, batch, 0, targets))

    with _random_state_kept():
        try:
            if check.examples:
                drawn()
        except ExceptionGroup as flaky:  # Hypothesis wraps a failure that it cannot repeat.
            raise AssertionError(flaky.exceptions[0]) from flaky
        for roomy in [tuple(shape)] if shape else _ROOMY[kind]:
            if not (refusal := attempt(Case(spec, roomy, 3, 1, targets))):
                return
    raise AssertionError(
        f"{spec} refuses every example of the check {check.name!r}; pass a shape= that it accepts. "
        f"The last refusal: {refusal}"
    )


def _input_kind(spec: str) -> str:
    terms = parse(spec)
    builder.check(terms)
    kind = _takes(terms)
    return "map" if kind == "set" and _needs_backbone(spec) else kind


def _needs_backbone(spec: str) -> bool:
    """Whether a head for sets taps a backbone, whose features are a map."""
    try:
        with _random_state_kept():
            build_head(spec, _ROOMY["set"][0], num_classes=CLASSES)
    except Exception as error:  # The checks report any other fault, with an example.
        return isinstance(error, builder.NoBackboneError)
    return False


def _takes(terms: Terms) -> str:
    first = terms[0]
    if first.chains and first.name in ("each", "changes", "channels"):
        return "map" if first.name == "channels" else "set"
    if first.chains:
        kinds = [_takes(chain) for chain in first.chains]
        return "map" if "map" in kinds else kinds[0]  # A map also serves a branch for sets.
    declared = declaration(registry.resolve(first)[1])
    assert declared is not None
    return declared.takes


def _require_known(names: Iterable[str]) -> None:
    for name in names:
        if name not in CHECKS:
            raise ValueError(
                f"there is no check {name!r}.{suggest(name, CHECKS)} They are: {', '.join(CHECKS)}"
            )


@contextmanager
def _random_state_kept() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
