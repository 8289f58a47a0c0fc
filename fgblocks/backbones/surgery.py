"""Cut a network at a stage, and rid it of parameters that cannot learn."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from ..spec.errors import suggest
from .readout import BackboneError, Intermediate, Readout, is_map
from .trace import Trace, Watched, same, trace

# Networks index and slice these, so their members are replaced one by one.
_COLLECTIONS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


class Skipped(nn.Module):
    """Stands for a module after the cut."""

    def forward(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        return x


class Removed(nn.Module):
    """Stands for a module that the dry run never reached."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError("this input needs a module that was unused at the built input_size")


def cut(
    net: nn.Module, readout: Readout, shape: tuple[int, ...], stages: list[str], stage: int | str
) -> tuple[Readout, Trace]:
    """Make `net` end at `stage`, a module path or an index into the paths `stages`."""
    choices = f"Its stages are {', '.join(stages)}." if stages else ""
    if isinstance(stage, int):
        if not -len(stages) <= stage < len(stages):
            raise BackboneError(f"it has no stage {stage}, only {len(stages)}. {choices}", "stage")
        index: int | None = stage % len(stages)
        path = stages[stage]
    else:
        index, path = stages.index(stage) if stage in stages else None, stage
        paths = [name for name, _ in net.named_modules() if name]
        if path not in paths:
            raise BackboneError(
                f"stage {path!r} is none of its modules.{suggest(path, paths)} {choices}", "stage"
            )
    whole = trace(net, readout, shape, watch=path)
    hook = whole.watched[0] if len(whole.watched) == 1 else None
    if hook:
        later = {name for name, order in whole.started.items() if order >= hook.started_so_far}
        undo = _replace(net, lambda name, _: name in later, Skipped)
        run = _attempt(net, readout, shape)
        if run and _matches(run, hook, shape):
            return readout, run
        undo()
    if index is not None and hasattr(net, "forward_intermediates"):
        early = Intermediate(index, norm=False, stop_early=True)
        run = _attempt(net, early, shape)
        if run and hook and _matches(run, hook, shape):
            return early, run
        # An index means timm's stage, which need not be the output of any one module.
        late = _attempt(net, Intermediate(index, norm=False), shape) if stage != path else None
        if run and late and same(run.output, late.output):
            return early, run
    reason = (
        "the cut network would not give that module's output as a map, as happens inside a "
        "residual block"
        if hook
        else f"that module runs {len(whole.watched)} times on the way to the features, not once"
    )
    raise BackboneError(f"it cannot be cut at stage {stage!r}: {reason}. {choices}", "stage")


def prune(net: nn.Module, readout: Readout, shape: tuple[int, ...], run: Trace) -> None:
    """Remove modules that never ran, and turn other dead parameters into buffers, for good."""
    ran = {id(net.get_submodule(path)) for path in run.started}

    def unused(_: str, module: nn.Module) -> bool:
        held = {id(p) for p in module.parameters()}
        return bool(held) and not held & run.live and not ran & set(map(id, module.modules()))

    undo = _replace(net, unused, Removed)
    pruned = _attempt(net, readout, shape)
    if not (pruned and same(pruned.output, run.output)):
        undo()  # The network reads attributes of a module that it never calls.
    for module in net.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if id(parameter) not in run.live:
                delattr(module, name)
                module.register_buffer(name, parameter.detach())


def _attempt(net: nn.Module, readout: Readout, shape: tuple[int, ...]) -> Trace | None:
    try:
        run = trace(net, readout, shape)
    except Exception:  # An altered network can fail in any way, and all mean the same.
        return None
    return run if is_map(run.output) else None


def _matches(run: Trace, hook: Watched, shape: tuple[int, ...]) -> bool:
    y: Tensor = run.output
    # A zero-initialised branch that bypasses the cut adds nothing yet, but shows in the graph.
    if hook.output is None or not run.live <= hook.live:
        return False
    # A skipped permutation would leave the channels where the rows belong.
    rows, columns = y.shape[2:]
    if abs(rows - columns * shape[1] / shape[2]) > 1 + shape[1] / shape[2] + 0.1 * rows:
        return False
    if hook.output.ndim == 3:
        tokens = y.flatten(2).transpose(1, 2)
        return same(tokens, hook.output[:, -rows * columns :])
    return same(y, hook.output) or same(y.permute(0, 2, 3, 1), hook.output)


def _replace(
    net: nn.Module, chosen: Callable[[str, nn.Module], bool], stand_in: type[nn.Module]
) -> Callable[[], None]:
    """Put `stand_in` in place of the outermost chosen modules. Returns the way to undo it."""

    def places(parent: nn.Module, prefix: str) -> Iterator[tuple[nn.Module, str, nn.Module]]:
        for name, child in parent.named_children():
            if type(child) not in _COLLECTIONS and chosen(prefix + name, child):
                yield parent, name, child
            else:
                yield from places(child, f"{prefix}{name}.")

    replaced = list(places(net, ""))
    for parent, name, _ in replaced:
        setattr(parent, name, stand_in())

    def undo() -> None:
        for parent, name, child in replaced:
            setattr(parent, name, child)

    return undo
