"""Take modules out of a network: those after a cut, and those that get no gradient."""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from typing import Any

from torch import nn

from .trace import Read, Trace, attempt

# Networks index and slice these, so their members are replaced one by one.
COLLECTIONS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


class Skipped(nn.Module):
    """Replaces a module after the cut, and passes its input on."""

    def forward(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        return x


class Removed(nn.Module):
    """Replaces a module that the dry run never reached."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError("this input needs a module that was unused at the built input_size")


def skip(net: nn.Module, paths: Collection[str]) -> ExitStack:
    """Make these modules pass their input on. Closing the result undoes it."""
    return _replace(net, lambda path, _: path in paths, Skipped)


def prune(net: nn.Module, read: Read, shape: tuple[int, ...], run: Trace) -> None:
    """Remove modules that never ran, and turn parameters without a gradient into buffers."""
    ran = {id(net.get_submodule(path)) for path in run.calls}

    def unused(_: str, module: nn.Module) -> bool:
        held = {id(p) for p in module.parameters()}
        return bool(held) and not held & run.live and not ran & set(map(id, module.modules()))

    if any(unused(*named) for named in net.named_modules()):
        undo = _replace(net, unused, Removed)
        if not attempt(net, read, shape, gives=run.output):
            undo.close()  # The network reads attributes of a module that it never calls.
    for module in net.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if id(parameter) not in run.live:
                delattr(module, name)
                module.register_buffer(name, parameter.detach())


def _replace(
    parent: nn.Module, chosen: Callable[[str, nn.Module], bool], stand_in: type, prefix: str = ""
) -> ExitStack:
    """Put `stand_in` in place of the outermost chosen modules. Closing the result undoes it."""
    undo = ExitStack()
    for name, child in parent.named_children():
        if type(child) not in COLLECTIONS and chosen(prefix + name, child):
            setattr(parent, name, stand_in())
            undo.callback(setattr, parent, name, child)
        else:
            undo.push(_replace(child, chosen, stand_in, f"{prefix}{name}."))
    return undo
