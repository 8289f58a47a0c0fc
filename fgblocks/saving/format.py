"""The two files of a saved model: writing them atomically, and reading them strictly."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save
from torch import Tensor

from ..files import digest, file_digest, locked, writing
from .card import remove_stale_card
from .config import ModelConfig
from .folder import (
    CHECKPOINT,
    CONFIG,
    WEIGHTS,
    check_model_files,
    holds_model,
    is_checkpoint,
    remove_run,
)
from .migrations import MODEL_STEPS, migrate
from .sharing import shareable_config

FORMAT = 5
MAX_CONFIG_BYTES = 256 << 20
# The earlier weights keep this name until the new config is in place.
_EARLIER = ".model.safetensors.earlier"
# These lists of digests lie beside the weights, as (n, 8) bytes. The config has only their lengths.
_PHOTOS = {"fitted_on": "photos.fitted_on", "tuned_on": "photos.tuned_on"}


def write_model(folder: Path, config: ModelConfig, state: dict[str, Tensor]) -> None:
    """Save a `plain_state`. A failure or a kill at any point leaves one whole model."""
    # Copies, since safetensors refuses tensors that share memory.
    tensors = {key: value.contiguous().clone() for key, value in state.items()}
    values = {"format": FORMAT, **shareable_config(asdict(config))}
    for name, key in _PHOTOS.items():
        if digests := values[name]:
            packed = bytearray.fromhex("".join(digests))
            tensors[key] = torch.frombuffer(packed, dtype=torch.uint8).view(len(digests), -1)
        values[name] = None if digests is None else len(digests)
    weights = save(tensors, metadata={"format": "pt"})
    values["weights_sha256"] = digest(weights)
    values["config_sha256"] = checksum = _config_digest(values)
    _settle(folder)
    check_model_files(folder)
    is_same = holds_model(folder) and checksum.encode() in (folder / CONFIG).read_bytes()
    try:
        # The config is renamed last, and that one rename commits the save.
        with writing(folder / CONFIG, listed=False) as new_config:
            new_config.write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")
            with writing(folder / WEIGHTS, listed=False) as new_weights:
                new_weights.write_bytes(weights)
                if (folder / WEIGHTS).exists():
                    os.replace(folder / WEIGHTS, folder / _EARLIER)
            if not is_same:
                remove_run(folder)
        remove_stale_card(folder, checksum)
        (folder / _EARLIER).unlink(missing_ok=True)
    finally:
        _settle(folder)


def plain_state(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """On the CPU, and under the keys that it has when no part of the model is compiled."""
    return {key.replace("._orig_mod.", "."): value.detach().cpu() for key, value in state.items()}


def check_free(folder: Path, overwrite: bool) -> None:
    """Refuse a folder where a save would replace the user's files or, unasked, a model or a run."""
    check_model_files(folder)
    if not overwrite and (holds_model(folder) or is_checkpoint(folder / CHECKPOINT)):
        held = "model" if holds_model(folder) else "run"
        raise ValueError(f"{folder} already holds a {held}; --overwrite replaces it")


@contextmanager
def reserved(folder: Path | None, overwrite: bool) -> Iterator[None]:
    """Keep a free folder, if one is named, for the model that the block will save."""
    with locked(folder) if folder else nullcontext():
        if folder:
            check_free(folder, overwrite)
        yield


def read_model(folder: Path) -> tuple[ModelConfig, dict[str, Tensor]]:
    """Return a saved model's config and state, once both have passed their checksums."""
    values = _read_config(folder / CONFIG)
    weights = folder / (_EARLIER if _earlier_is_current(folder) else WEIGHTS)
    if not weights.is_file():
        raise FileNotFoundError(f"{folder} has no {WEIGHTS}; copy the whole saved folder")
    if file_digest(weights) != values["weights_sha256"]:
        raise _damaged(weights)
    state = load_file(weights)
    for name, key in _PHOTOS.items():
        if isinstance(values[name], int):  # Format 3 listed them in the config.
            rows = state.pop(key).numpy() if values[name] else ()
            values[name] = [row.tobytes().hex() for row in rows]
    return ModelConfig(**{field.name: values[field.name] for field in fields(ModelConfig)}), state


def _read_config(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(
            f"{path.parent} has no {CONFIG}; pass a folder that save_pretrained wrote"
        )
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise _damaged(path, f"it is over the limit of {MAX_CONFIG_BYTES >> 20} MiB")
    try:
        values = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise _damaged(path, f"it is truncated or no JSON ({error})") from error
    found = values.get("format") if isinstance(values, dict) else None
    if type(found) is not int or found < 1:
        raise ValueError(
            f"{path} has no format number, so fgblocks did not save it. "
            "A timm checkpoint serves as a backbone in a spec, under 'hf-hub:' or 'local-dir:', "
            "and one of the transformers library under 'transformers:'."
        )
    if found > FORMAT:
        raise ValueError(
            f"{path} has the newer format {found}, and this fgblocks reads up to format {FORMAT}. "
            "Upgrade fgblocks."
        )
    if _config_digest(values) != values.get("config_sha256"):
        raise _damaged(path)
    return migrate(values, found, MODEL_STEPS)


def _damaged(path: Path, cause: str = "its checksum is not the saved one") -> ValueError:
    return ValueError(
        f"{path} is damaged or was altered: {cause}. "
        "Restore the folder from a copy, or save the model again."
    )


def _earlier_is_current(folder: Path) -> bool:
    """Whether a save stopped between its first rename and its last."""
    earlier, config = folder / _EARLIER, folder / CONFIG
    both = earlier.exists() and config.exists()
    return both and file_digest(earlier).encode() in config.read_bytes()


def _settle(folder: Path) -> None:
    """Undo an unfinished save."""
    if _earlier_is_current(folder):
        os.replace(folder / _EARLIER, folder / WEIGHTS)


def _config_digest(values: dict[str, Any]) -> str:
    """Digest the values, so that line endings and indentation do not count."""
    rest = {key: value for key, value in values.items() if key != "config_sha256"}
    return digest(json.dumps(rest, sort_keys=True).encode())
