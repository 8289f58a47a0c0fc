"""Tell an ordinary call from one that PyTorch is recording or transforming."""

import torch


def is_traced() -> bool:
    """Whether this runs under torch.compile, an exporter, torch.jit.trace or torch.func.

    Those need plain tensor operations, with no shortcut chosen by a size or a value, and no
    hand-written backward.
    """
    return (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
    )
