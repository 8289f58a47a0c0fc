"""Read a file of weights without running anything in it, and load it into a network.

Every file that fgblocks did not write comes through here: `weights=`, a checkpoint that a spec
names, and `import`.
"""

import argparse
import logging
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import takewhile
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub as hub
import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from .hub import Place, fetch, fetch_first, read_json
from .source import BackboneError, Request

log = logging.getLogger("fgblocks")

State = dict[str, Tensor]
Loaded = TypeVar("Loaded")

_HUB = "hf-hub:"
_SUFFIXES = (".safetensors", ".pth", ".tar", ".bin", ".pt", ".ckpt", ".torch")
# The names that timm, transformers and open_clip save under, in their order of preference.
_USUAL_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "pytorch_model.pth",
    "model.pth",
    "open_clip_model.safetensors",
    "open_clip_pytorch_model.bin",
)
# Where trainers keep the network. As in timm, its running average is preferred.
_CONTAINERS = ("state_dict_ema", "model_ema", "state_dict", "model_state_dict", "model")
_MAX_NESTING = 4
# Counters of BatchNorm and of AveragedModel, which no output depends on.
_COUNTERS = ("num_batches_tracked", "n_averaged")


def read_state(source: str | PathLike[str]) -> dict[str, Any]:
    """Read the state dict in a file, or in `hf-hub:owner/name[/file][@revision]`.

    It is taken out of a trainer's checkpoint, and nested state dicts get dotted keys.
    """
    name = str(source)
    path = _download(name) if name.startswith(_HUB) else Path(source)
    if not path.is_file():
        raise FileNotFoundError(f"{name} is no file; pass a state dict's file")
    content = _load(path, name)
    if not _holds(content, Tensor, Mapping):
        raise ValueError(f"{name} has an unknown layout: it holds no state dict")
    for _ in range(_MAX_NESTING):
        if key := next((k for k in _CONTAINERS if _holds(content.get(k), Tensor, Mapping)), None):
            log.info("Reading the weights under %r in %s.", key, name)
            content = content[key]
    flat: dict[Any, Any] = {}
    for key, value in content.items():
        flat |= {f"{key}.{k}": value[k] for k in value} if _holds(value, Tensor) else {key: value}
    state = {_unwrapped(str(key)): value for key, value in flat.items()}
    if len(state) < len(flat):
        raise ValueError(f"{name} has keys both with and without 'module.'; save one set alone")
    return state


def _unwrapped(key: str) -> str:
    """Remove the names that DataParallel, DDP and torch.compile insert into a key."""
    return re.sub(r"(?<![^.])(module|_orig_mod)\.", "", key)


def _holds(value: object, *kinds: type) -> bool:
    return isinstance(value, Mapping) and any(isinstance(item, kinds) for item in value.values())


def _load(path: Path, name: str) -> Any:
    with path.open("rb") as file:
        start = file.read(9)
    try:
        if start[8:] == b"{":  # A safetensors file opens with eight bytes of length and then JSON.
            return load_file(path)
        if not (start.startswith(b"PK\3\4") and _fails_checksums(path)):
            return _unpickle(path)
    except MemoryError:
        raise
    except Exception as error:  # A damaged pickle can fail in any way.
        cause = "is truncated or no checkpoint"
        if refused := re.search(r"(?:GLOBAL |but got <class ')([\w.]+)", str(error)):
            cause = f"holds a {refused[1]}, which is not unpickled"
        raise ValueError(
            f"{name} cannot be read as a state dict: it {cause}. Pass a .safetensors file, or one "
            "that torch.save(network.state_dict(), path) wrote."
        ) from error
    raise ValueError(f"{name} is damaged: it fails its zip checksums. Download or copy it again.")


def _fails_checksums(path: Path) -> bool:
    """Test the zip checksums, which torch.load ignores. All zeros means that none were written."""
    with zipfile.ZipFile(path) as archive:
        return any(member.CRC for member in archive.infolist()) and bool(archive.testzip())


def _unpickle(path: Path) -> Any:
    """Load tensors, and also a trainer's flags and NumPy's scalars and plain arrays."""
    makers = {"scalar": np.float64(0).__reduce__()[0], "_reconstruct": np.ones(1).__reduce__()[0]}
    allowed: list[Any] = [argparse.Namespace, bytes, np.ndarray, np.dtype]
    allowed += {type(np.dtype(code)) for code in "?bBhHiIlLqQefdSU"}
    for package in ("numpy.core", "numpy._core"):  # NumPy 1 and 2
        allowed += [(maker, f"{package}.multiarray.{name}") for name, maker in makers.items()]
    with torch.serialization.safe_globals(allowed), path.open("rb") as file:
        return torch.load(file, map_location="cpu", weights_only=True)


def _download(source: str) -> Path:
    path, at, revision = source.removeprefix(_HUB).partition("@")
    parts = path.split("/")
    repository, name = "/".join(parts[:2]), "/".join(parts[2:])
    place = repository + at + revision
    if found := fetch_first(place, [name or _USUAL_FILES[0]]):
        return found
    listed = hub.list_repo_files(repository, revision=revision or None)
    files = [file for file in listed if file.endswith(_SUFFIXES)]
    if name or len(files) != 1:
        raise ValueError(
            f"{source} does not pick one checkpoint. Write {_HUB}{repository}/FILE; "
            f"the checkpoints there are: {', '.join(files) or 'none'}"
        )
    return fetch(place, files[0])


def checkpoint_state(request: Request, place: Place, file: str | None = None) -> State | None:
    """Return the weights for a backbone that names a checkpoint: the user's, its own, or none.

    Its own lie beside its `config.json`, in one file or in shards. `file` is tried first.
    """
    if request.state is not None or not request.pretrained:
        return request.state
    try:
        names = (file, *_USUAL_FILES) if file else _USUAL_FILES
        path = fetch_first(place, names) or _any_weights_file(place)
        if path.suffix != ".json":
            return read_state(path)
        shards = {Path(name).name for name in read_json(path)["weight_map"].values()}
        return {k: v for name in sorted(shards) for k, v in read_state(fetch(place, name)).items()}
    except (OSError, ValueError, LookupError) as error:
        raise BackboneError(f"its weights cannot be read: {error}") from error


def _any_weights_file(place: Place) -> Path:
    files = place.iterdir() if isinstance(place, Path) else []
    found = sorted(file for file in files if file.suffix in _SUFFIXES)
    if not found:
        raise FileNotFoundError(f"{place} has no {_USUAL_FILES[0]}, nor other weights")
    if len(found) > 1:
        names = ", ".join(file.name for file in found)
        raise ValueError(f"{place} has several files of weights ({names}); pass one as weights")
    return found[0]


def outline(construct: Callable[[], nn.Module]) -> nn.Module:
    """Make a network for the sake of its keys alone, with no effect on the random state."""
    with torch.random.fork_rng(devices=[]):
        with suppress(RuntimeError, TypeError), torch.device("meta"):
            return construct()
        return construct()  # Some constructors read the values of their tensors.


def load_part(
    state: Mapping[str, Any], keys: Iterable[str], load: Callable[[State], Loaded]
) -> Loaded:
    """Call `load` on the one part of `state` that fits a network with these keys.

    A part is the tensors under a prefix, such as `backbone.`. `load` raises if one does not fit.
    """
    tensors = {key: value for key, value in state.items() if isinstance(value, Tensor)}
    names = {_unwrapped(key): key for key in keys}

    def part(prefix: str) -> State:
        inner = {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}
        return {names.get(key, key): value for key, value in inner.items()}

    taken, failures = None, []
    # The whole file comes last, for the layouts that a library converts by itself.
    likely = _prefixes_of(names, tensors) or [shared_prefix(tensors)]
    for prefix in dict.fromkeys([*likely, ""]):
        if taken is not None and (not prefix or _equal(part(prefix), part(taken))):
            continue
        try:
            loaded = load(part(prefix))
        except Exception as failure:
            failures.append(failure)
            continue
        if taken is not None:
            raise BackboneError(
                f"the weights hold it twice, under {taken!r} and {prefix!r}. "
                "Save the one that you want in a file of its own."
            )
        taken = prefix
    if taken is None:
        raise failures[0]
    if taken:
        log.info("Took the backbone's weights from under the prefix %r alone.", taken)
    return loaded


def shared_prefix(keys: Iterable[str]) -> str:
    """Return the dotted prefix that all of `keys` start with, or an empty string."""
    levels = zip(*(key.split(".")[:-1] for key in keys), strict=False)
    return "".join(f"{names[0]}." for names in takewhile(lambda n: len(set(n)) == 1, levels))


def load_weights(net: nn.Module, state: Mapping[str, Any], spare: tuple[str, ...] = ()) -> None:
    """Load all of `net`, except for keys that start with one of `spare`, such as a classifier."""
    own = {key: value for key, value in net.state_dict().items() if not key.startswith(spare)}
    first = next((f"{p}.weight" for p, m in net.named_modules() if isinstance(m, nn.Conv2d)), "")

    def load(part: State) -> None:
        part = {key: value for key, value in part.items() if not key.startswith(spare)}
        if first in own and first in part and part[first].shape[1:2] == (3,):
            part[first] = _adapted(part[first], own[first].shape[1])
        reshaped = [key for key in own if key in part and part[key].shape != own[key].shape]
        check_fit(own.keys() - part.keys(), part.keys() - own.keys(), reshaped)
        net.load_state_dict(part, strict=False)

    load_part(state, own, load)


def misfit(
    missing: Iterable[str], unexpected: Iterable[str] = (), reshaped: Iterable[str] = ()
) -> str:
    """Name the keys in which a file and a network differ. Empty if there are none."""
    kinds = {"missing": missing, "unexpected": unexpected, "of another shape": reshaped}
    faults = []
    for kind, found in kinds.items():
        if keys := sorted(key for key in found if not key.endswith(_COUNTERS)):
            faults.append(f"{len(keys)} {kind} ({', '.join(keys[:3])}{', ...' * (len(keys) > 3)})")
    return "; ".join(faults)


def check_fit(missing: Iterable[str], unexpected: Iterable[str], reshaped: Iterable[str]) -> None:
    if faults := misfit(missing, unexpected, reshaped):
        raise BackboneError(
            f"the weights do not fit it: {faults}. "
            "Name the network that they were saved from, with the same options."
        )


def adapt_channels(net: nn.Module, in_chans: int) -> None:
    """Make a network for RGB take `in_chans` channels, by timm's rule."""
    conv = next((module for module in net.modules() if isinstance(module, nn.Conv2d)), None)
    if conv and conv.in_channels == 3 != in_chans:
        conv.weight = nn.Parameter(_adapted(conv.weight, in_chans))
        conv.in_channels = in_chans


def _prefixes_of(names: Mapping[str, str], state: State) -> list[str]:
    """The prefixes under which `state` has a quarter of `names` or more, the fullest first."""
    counts: Counter[str] = Counter()
    for key in state:
        starts = [0, *(at + 1 for at, character in enumerate(key) if character == ".")]
        counts.update(key[:start] for start in starts if key[start:] in names)
    return [prefix for prefix, count in counts.most_common() if 4 * count >= len(names)]


def _equal(a: State, b: State) -> bool:
    return a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)


def _adapted(weight: Tensor, in_chans: int) -> Tensor:
    from timm.models import adapt_input_conv

    return adapt_input_conv(in_chans, weight.detach().clone())
