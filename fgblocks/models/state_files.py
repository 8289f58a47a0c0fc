"""Read the state dict out of another project's checkpoint, without running anything in it."""

import re
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

_HUB = "hf-hub:"
_SUFFIXES = (".safetensors", ".pth", ".pt", ".ckpt", ".bin", ".tar", ".torch")


def read_state(source: str | PathLike[str]) -> dict[str, Any]:
    """The state in a file or at `hf-hub:owner/name[/file][@revision]`, less wrappers' prefixes."""
    path = _download(str(source)) if str(source).startswith(_HUB) else Path(source)
    with path.open("rb") as file:
        start = file.read(9)
    if start.startswith(b"MATLAB") or path.suffix.lower() == ".mat":
        raise ValueError(
            f"{source} is a MATLAB file, which fgblocks does not read. For NetVLAD's original "
            "weights, open it with hloc and save that model's state dict with torch.save."
        )
    try:
        # A safetensors file opens with eight bytes of length and then JSON.
        content = load_file(path) if start[8:] == b"{" else _unpickle(path)
    except MemoryError:
        raise
    except Exception as error:  # A damaged pickle can fail in any way.
        refused = re.search(r"(?:GLOBAL |but got <class ')([\w.]+)", str(error))
        cause = (
            f"holds a {refused[1]}, which is not unpickled"
            if refused
            else "is truncated or no checkpoint"
        )
        raise ValueError(
            f"{source} {cause}. Save its state dict alone, with torch.save."
        ) from error
    for container in ("state_dict", "model_state_dict"):
        if isinstance(content, Mapping) and container in content:
            content = content[container]
    if not isinstance(content, Mapping) or not content:
        raise ValueError(f"{source} has an unknown layout: it holds no state dict")
    return {re.sub(r"\b(module|_orig_mod)\.", "", str(key)): v for key, v in content.items()}


def _unpickle(path: Path) -> Any:
    """Training scripts store scores as NumPy scalars and arrays. Arrays of objects stay refused."""
    makers = {"scalar": np.float64(0).__reduce__()[0], "_reconstruct": np.ones(1).__reduce__()[0]}
    allowed: list[Any] = [bytes, np.ndarray, np.dtype]
    allowed += {type(np.dtype(code)) for code in "?bBhHiIlLqQefdSU"}
    for package in ("numpy.core", "numpy._core"):  # NumPy 1 and 2
        allowed += [(maker, f"{package}.multiarray.{name}") for name, maker in makers.items()]
    with torch.serialization.safe_globals(allowed), path.open("rb") as file:
        return torch.load(file, map_location="cpu", weights_only=True)


def _download(source: str) -> Path:
    from huggingface_hub import hf_hub_download, list_repo_files
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    place, _, tag = source.removeprefix(_HUB).partition("@")
    parts, revision = place.split("/"), tag or None
    repository, name = "/".join(parts[:2]), "/".join(parts[2:])
    try:
        return Path(hf_hub_download(repository, name or "model.safetensors", revision=revision))
    except LocalEntryNotFoundError:  # The Hub is out of reach, so it cannot list files either.
        raise
    except EntryNotFoundError:
        files = [f for f in list_repo_files(repository, revision=revision) if f.endswith(_SUFFIXES)]
    if name or len(files) != 1:
        raise ValueError(
            f"{source} does not pick one checkpoint. Write {_HUB}{repository}/FILE; "
            f"the checkpoints there are: {', '.join(files) or 'none'}"
        )
    return Path(hf_hub_download(repository, files[0], revision=revision))
