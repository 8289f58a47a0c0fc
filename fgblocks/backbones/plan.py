"""Plan a backbone's cut and taps, and verify each against the whole network."""

import re
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..graph.step import MAP
from ..spec.errors import suggest
from .readout import (
    Reader,
    Readout,
    Recorder,
    is_map,
    read_map,
    read_pooled,
    read_token,
    tokens_to_map,
)
from .source import BackboneError, Source
from .surgery import prune, skip
from .trace import Trace, Watched, attempt, first_tensor, same, trace

_CLASS_TOKEN = re.compile(r"(^|\.)(cls|class)(_?token|_embed|_embedding)?_?\d*$")
_WAY_OUT = "Use pooled, the vector that its own classifier would get."


class Stage(NamedTuple):
    given: int | str  # as the spec wrote it
    path: str
    number: int | None  # its index among the source's stages, if it is one of them


class Cut(NamedTuple):
    """A verified way to end a network at a stage: skip some modules, then use `readout`."""

    stage: Stage
    readout: Readout
    run: Trace  # of the cut network
    beyond: set[str]  # every module that no longer does its work
    output: Tensor | None  # of the stage's module, in the whole network


class Tap(NamedTuple):
    reader: Reader
    expected: Tensor  # for the dry run's image, computed without the reader
    end: Cut | None  # the earliest that the network can stop; None is its own end
    source: Recorder | int | None = None  # the hook or the intermediate map that it reads
    norm: str | None = None  # the module that it runs, which a cut must leave in place


class Plan:
    """Collects the taps of one network, which stays unchanged until `carry_out`."""

    def __init__(
        self, source: Source, net: nn.Module, shape: tuple[int, ...], stage: int | str | None
    ) -> None:
        self.source, self.net, self.shape = source, net, shape
        self.readout, self.run = _final_readout(net, shape)
        self.stages = source.stages(net, self.run)
        self.taps: dict[str, Tap] = {}
        self._cuts: dict[str, Cut] = {}
        self.cut = None if stage is None else self._cut_at(self._find_stage(stage))
        self.map: Tensor = (self.cut or self).run.output

    @property
    def reads_maps(self) -> bool:
        return not self.taps or any(tap.expected.ndim == 4 for tap in self.taps.values())

    def open_stages(self) -> list[str]:
        """Return the stages that a tap can name: modules that run once, up to the cut."""
        stages = [Stage(path, path, index) for index, path in enumerate(self.stages)]
        return [s.path for s in stages if self.run.calls[s.path] == 1 and not self._past_cut(s)]

    def add(self, kind: str, given: int | str | None, norm: bool) -> str:
        """Plan a tap, and return its key."""
        stage = None if given is None else self._find_stage(given)
        if stage and self.cut and self._past_cut(stage):
            raise BackboneError(
                f"stage {given!r} lies past its cut at {self.cut.stage.path}. "
                "Tap an earlier stage, or cut the backbone later."
            )
        if kind == "cls" and stage is None and self.cut:
            stage = self.cut.stage
        key = kind + (f"@{stage.path}" if stage else "") + ("" if norm else ",raw")
        if key in self.taps:
            return key
        if kind == "tap" and stage:
            self.taps[key] = self._stage_map(self._cut_at(stage))
        elif kind == "cls":
            self.taps[key] = self._class_token(stage, norm)
        elif kind == "pooled":
            self.taps[key] = self._pooled()
        else:
            raise BackboneError(f"it gives cls, pooled or the tap of a stage, but no {key!r}")
        return key

    def carry_out(self, map_used: bool) -> tuple[Readout, Trace]:
        """Cut, hook and prune the network. Returns the way to run it, and a trace of that."""
        norm = next((tap.norm for tap in self.taps.values() if tap.norm), None)
        if map_used and self.cut and norm:
            # The final norm stays for the class token, so the map is read before it.
            self.taps[MAP] = self._stage_map(self.cut)
        elif map_used and self.taps:
            self.taps[MAP] = Tap(read_map, self.map, self.cut)
        ends = [tap.end for tap in self.taps.values()] or [self.cut]
        end = min(filter(None, ends), key=lambda cut: len(cut.beyond)) if all(ends) else None
        readout, run = (end or self).readout, (end or self).run
        if end and not readout.stop_early:
            kept = {p for p in end.beyond if norm and (_inside(p, norm) or _inside(norm, p))}
            skip(self.net, end.beyond - kept)
        if self.taps:
            readout, run = self._attach_taps(readout)
        prune(self.net, readout, self.shape, run)
        return readout, run

    def _attach_taps(self, readout: Readout) -> tuple[Readout, Trace]:
        sources = {tap.source for tap in self.taps.values()}
        for source in sources:
            if isinstance(source, Recorder):
                self.net.get_submodule(source.path).register_forward_hook(source)
        readout = replace(
            readout if self.reads_maps or readout.stop_early else Readout(),
            readers={key: tap.reader for key, tap in self.taps.items()},
            indices=sorted(source for source in sources if isinstance(source, int)),
            to_the_end=any(not tap.end and tap.expected.ndim == 2 for tap in self.taps.values()),
        )
        expected = {key: tap.expected for key, tap in self.taps.items()}
        if not (run := attempt(self.net, readout, self.shape, gives=expected)):
            raise BackboneError(
                f"one pass through the backbone does not give {' and '.join(self.taps)} as the "
                "network itself computes them. Read fewer of them, or choose another backbone."
            )
        return readout, run

    def _stage_map(self, cut: Cut) -> Tap:
        stage, expected = cut.stage, cut.run.output
        layout = _layout_of(cut.output, expected)
        # Tokens do not say what grid they lie on, so they must share the last map's.
        if layout and (layout != "NLC" or expected.shape[2:] == self.run.output.shape[2:]):
            hook = Recorder(stage.path)
            return Tap(partial(read_map, key=hook.key, layout=layout), expected, cut, hook)
        if stage.number is not None:
            reader = partial(read_map, key=stage.number)
            readout = replace(self.readout, readers={MAP: reader}, indices=[stage.number])
            if attempt(self.net, readout, self.shape, gives={MAP: expected}):
                return Tap(reader, expected, cut, stage.number)
        raise BackboneError(
            f"stage {stage.given!r} can be cut at, but cannot be read on the way to a later one. "
            "Write it as the backbone's own stage=, or tap another."
        )

    def _class_token(self, stage: Stage | None, normed: bool) -> Tap:
        position, carriers, final_norm = _follow_class_token(self.net, self.shape, self.stages)
        path = stage.path if stage else final_norm or carriers[-1]
        calls = trace(self.net, Readout(), self.shape, watch=path).watched
        if path not in carriers or len(calls) != 1:
            raise BackboneError(
                f"the output of {path} does not hold its class token; some networks add it late "
                "or keep it apart. Use cls with no stage on the uncut network, or pooled."
            )
        at_norm, norm = path == final_norm, final_norm if normed else None
        hook = Recorder(path, "input" if at_norm else "output")
        tokens: Any = calls[0].input if at_norm and not norm else calls[0].output
        if norm and not at_norm:
            if self.run.output.shape[1] != tokens.shape[-1]:
                message = f"its final norm does not fit the class token of {path}; add norm=false"
                raise BackboneError(message)
            tokens = self.net.get_submodule(norm)(tokens).detach()
        end = self.cut
        if stage:
            with suppress(BackboneError):  # Then the network runs on past the stage.
                end = self._cut_at(stage)
        reader = partial(read_token, key=hook.key, position=position, norm=norm)
        return Tap(reader, tokens[:, position], end, hook, norm)

    def _pooled(self) -> Tap:
        if self.cut and (self.cut.beyond or not same(self.map, self.run.output)):
            raise BackboneError(
                f"pooled needs the whole network, which lies past its cut at "
                f"{self.cut.stage.path}. Drop the backbone's stage=, and read that map with "
                f"tap(stage={self.cut.stage.path})."
            )
        run = attempt(self.net, _pre_logits, self.shape)
        if not run or run.output is None or run.output.shape[2:].numel() != 1:
            raise BackboneError(
                "it has no pool of its own: there is no forward_head, or its classifier gets no "
                "vector. Pool its map instead, as with avg."
            )
        return Tap(read_pooled, run.output.flatten(1), None)

    def _find_stage(self, given: int | str) -> Stage:
        """Resolve a module path, or an index into the stages."""
        stages = self.stages
        if isinstance(given, int):
            if not -len(stages) <= given < len(stages):
                raise self._bad_stage(f"it has no stage {given}, only {len(stages)}.")
            return Stage(given, stages[given], given % len(stages))
        paths = [path for path, _ in self.net.named_modules() if path]
        if given not in paths:
            raise self._bad_stage(f"stage {given!r} is none of its modules.{suggest(given, paths)}")
        return Stage(given, given, stages.index(given) if given in stages else None)

    def _bad_stage(self, message: str) -> BackboneError:
        choices = f" Its stages are {', '.join(self.stages)}." if self.stages else ""
        return BackboneError(message + choices, "stage")

    def _cut_at(self, stage: Stage) -> Cut:
        if stage.path not in self._cuts:
            self._cuts[stage.path] = self._find_cut(stage)
        return self._cuts[stage.path]

    def _find_cut(self, stage: Stage) -> Cut:
        """End the network at `stage` by skipping what follows, or else by timm's early stop."""
        net, shape = self.net, self.shape
        calls = trace(net, self.readout, shape, watch=stage.path).watched
        call = calls[0] if len(calls) == 1 else None
        if call:
            later = set(list(self.run.calls)[call.started_so_far :])
            with skip(net, later):
                run = attempt(net, self.readout, shape)
            if run and _matches(run, call, shape):
                return Cut(stage, self.readout, run, later, call.output)
        early = Readout(stage.number, stop_early=True)
        run = None if stage.number is None else attempt(net, early, shape)
        if run and is_map(run.output):
            later = self.run.calls.keys() - run.calls.keys()
            cut = Cut(stage, early, run, later, call.output if call else None)
            if call and _matches(run, call, shape):
                return cut
            # An index means timm's stage, which need not be the output of any one module.
            if stage.given != stage.path and attempt(net, Readout(stage.number), shape, run.output):
                return cut
        reason = (
            "the cut network would not give that module's output as a map, as happens inside a "
            "residual block"
            if call
            else f"that module runs {len(calls)} times on the way to the features, not once"
        )
        raise self._bad_stage(f"it cannot be cut at stage {stage.given!r}: {reason}.")

    def _past_cut(self, stage: Stage) -> bool:
        if self.cut is None:
            return False
        if stage.number is not None and self.cut.stage.number is not None:
            return stage.number > self.cut.stage.number
        reached = stage.path in self.cut.run.calls
        return not reached or any(_inside(path, stage.path) for path in self.cut.beyond)


def _final_readout(net: nn.Module, shape: tuple[int, ...]) -> tuple[Readout, Trace]:
    """Choose the readout that gives the last map of `net`, and return it with its trace."""
    run = trace(net, readout := Readout(), shape)
    if not is_map(run.output) and hasattr(net, "forward_intermediates"):
        try:
            run = trace(net, readout := Readout(-1, norm=True), shape)
        except AssertionError:  # Hiera has no norm to apply.
            run = trace(net, readout := Readout(-1), shape)
    if not is_map(run.output):
        raise BackboneError(
            "it gives no feature map (B, C, H, W). A network of your own must return one from "
            "forward_features or forward; for one of timm's, choose another or a newer timm"
        )
    return readout, run


def _pre_logits(net: Any, x: Tensor) -> Tensor:
    return net.forward_head(net.forward_features(x), pre_logits=True)


def _matches(run: Trace, call: Watched, shape: tuple[int, ...]) -> bool:
    """Whether a cut network gives, as a map, what its last module gave in the whole network."""
    # A zero-initialised branch that bypasses the cut adds nothing yet, but shows in the graph.
    if not is_map(run.output) or not run.live <= call.live:
        return False
    # A skipped permutation would leave the channels where the rows belong.
    rows, columns = run.output.shape[2:]
    if abs(rows - columns * shape[1] / shape[2]) > 1 + shape[1] / shape[2] + 0.1 * rows:
        return False
    return _layout_of(call.output, run.output) is not None


def _layout_of(output: Tensor | None, as_map: Tensor) -> str | None:
    """Return the layout in which a module's `output` holds `as_map` (B, C, H, W), if it does."""
    rows, columns = as_map.shape[2:]
    if output is not None and output.ndim == 3 and output.shape[1] >= rows * columns:
        return "NLC" if same(tokens_to_map(output, rows, columns), as_map) else None
    if same(output, as_map):
        return "NCHW"
    return "NHWC" if same(output, as_map.permute(0, 2, 3, 1)) else None


def _inside(path: str, outer: str) -> bool:
    """Whether the module at `path` is the one at `outer`, or a part of it."""
    return f"{path}.".startswith(f"{outer}.")


def _follow_class_token(
    net: nn.Module, shape: tuple[int, ...], stages: list[str]
) -> tuple[int, list[str], str | None]:
    """Run `net` with NaN for a class token, and see where that turns up.

    Returns its position, the modules whose output holds it, and the network's final norm, if any.
    """
    tokens = [p for name, p in net.named_parameters() if _CLASS_TOKEN.search(name)]
    if not tokens:
        raise BackboneError(f"it has no class token. {_WAY_OUT}")
    sightings: list[tuple[str, Tensor]] = []  # a module's path, and (N,) True at each NaN token

    def look(path: str, module: nn.Module, *values: object) -> None:
        sequence = first_tensor(values[-1])  # the input before a call, and the output after it
        if sequence is not None and sequence.ndim == 3 and len(sequence) == 1:
            sightings.append((path, sequence[0].isnan().any(1).cpu()))

    # The last one, since CoaT has one a stage; its first row, since PiT's second is for distilling.
    token = tokens[-1].detach().view(-1, tokens[-1].shape[-1])[0]
    with ExitStack() as stack:
        for path, module in net.named_modules():
            stack.enter_context(module.register_forward_pre_hook(partial(look, "")))
            stack.enter_context(module.register_forward_hook(partial(look, path)))
        stack.callback(token.copy_, token.clone())
        token.fill_(torch.nan)
        run = trace(net, Readout(), shape)
    # Attention spreads it to every token, so only the first sighting tells its place.
    first = next((marked for _, marked in sightings if marked.any()), torch.zeros(0))
    position = int(first.nonzero()[0]) if first.sum() == 1 else 0
    if 0 < position == len(first) - 1:
        position = -1
    carriers = [p for p, marked in sightings if p and len(marked) > position and marked[position]]
    if first.sum() != 1 or not carriers or run.output is None:
        raise BackboneError(f"it has no single class token that can be followed. {_WAY_OUT}")
    last = list(run.calls)[-1]
    is_final_norm = (
        last in carriers
        and re.search("Norm|Identity", type(net.get_submodule(last)).__name__)
        and not any(_inside(last, stage) for stage in stages if stage != last)
    )
    return position, carriers, last if is_final_norm else None
