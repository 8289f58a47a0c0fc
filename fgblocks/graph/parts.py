"""The combinators that run one chain on parts of their input: `each` and `channels`."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..ops.sets import check_mask, members_of
from ..spec.contract import Flow
from ..spec.parser import Term
from .chain import Chain, Features, own_map, steps_of, terms_of, walk
from .combinator import BuildSteps, Combinator, Site
from .record import Pass
from .step import Step


class Each(Combinator, Chain):
    """Run a chain on every valid member, (B, T, ...), and give one set of all their descriptors."""

    @classmethod
    def _build(cls, term: Term, site: Site, build_steps: BuildSteps) -> Step:
        flow = site.flow.as_set()
        member = {"images": "image", "set": "vector"}.get(flow.kind)
        if member is None:
            raise term.error(
                f"each takes several images or a set but is fed a {flow}; "
                "start every stream with it"
            )
        inner = Site(Flow(member, flow.shape[1:]), first_channel=site.first_channel)
        steps = build_steps(term.chains[0], inner)
        module, last = cls(steps), steps[-1].gives.as_set()
        if last.kind == "scores" or any(step.has_loss for _, step in walk(module)):
            raise term.error(
                "targets belong to whole sets, so scores and losses go after each(...)"
            )
        count = flow.shape[0] * (last.shape[0] if last.kind == "set" else 1)
        gives = Flow("set", (count, last.dim))
        return Step("each", module, Term("each", (terms_of(steps),)), flow, gives)

    def forward(  # type: ignore[override]
        self, x: Features, mask: Tensor | None = None, *, record: Pass | None = None
    ) -> Tensor:
        x, record = own_map(x), record or Pass()
        x = members_of(x)
        batch, members = x.shape[:2]
        if mask is not None:
            check_mask(mask, x)
        # A graph cannot pick rows by value; in eval mode, rows of zeros affect no other row.
        traced = torch.compiler.is_compiling() and not self.training
        if members == 0 or (mask is not None and not traced and not bool(mask.any())):
            record.mask = x.new_zeros(batch, 1, dtype=torch.bool)
            return x.new_zeros(batch, 1, steps_of(self)[-1].gives.dim)
        rows = x.flatten(0, 1)
        if mask is None:
            y = self._describe(rows, record)
        elif traced:
            valid = mask.reshape(-1, *[1] * (rows.ndim - 1))
            y = self._describe(torch.where(valid, rows, 0.0), record)
        else:
            index = mask.flatten().nonzero()[:, 0]
            y = self._describe(rows[index], record)
            y = y.new_zeros(batch * members, *y.shape[1:]).index_copy(0, index, y)
        if mask is not None:
            record.mask = mask[:, :, None].expand(-1, -1, y.shape[1]).flatten(1)
        return y.reshape(batch, -1, y.shape[2])

    def _describe(self, rows: Tensor, record: Pass) -> Tensor:
        """One set of descriptors for each member."""
        y = super().forward(rows, record=record)
        if y.ndim == 2:
            return y[:, None]
        return members_of(y)


class Channels(Combinator, Chain):
    """A chain that sees only the channels `start:stop` of images or maps."""

    def __init__(self, steps: Sequence[Step], start: int, stop: int) -> None:
        super().__init__(steps)
        self._start, self._stop = start, stop

    @classmethod
    def _build(
        cls,
        term: Term,
        site: Site,
        build_steps: BuildSteps,
        *,
        start: int = 0,
        stop: int | None = None,
    ) -> Step:
        flow = site.flow
        if flow.kind not in ("image", "images", "map"):
            raise term.error(f"channels takes images or a map but is fed a {flow}")
        *members, count, height, width = flow.shape
        stop = count if stop is None else stop
        if not 0 <= start < stop <= count:
            hint = "" if flow.kind == "map" else "; in_chans must count the channels of all streams"
            raise term.error(
                f"channels {start}:{stop} are not within the {count} that it is fed{hint}"
            )
        inner = replace(flow, shape=(*members, stop - start, height, width))
        steps = build_steps(term.chains[0], Site(inner, first_channel=site.first_channel + start))
        written = Term("channels", (terms_of(steps),), {"start": start, "stop": stop})
        return Step("channels", cls(steps, start, stop), written, flow, steps[-1].gives)

    def forward(  # type: ignore[override]
        self, x: Features, mask: Tensor | None = None, *, record: Pass | None = None
    ) -> Tensor:
        return super().forward(own_map(x)[..., self._start : self._stop, :, :], mask, record=record)
