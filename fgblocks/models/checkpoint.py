"""The two files of a saved model: writing them atomically, and reading them strictly."""

import hashlib
import json
import os
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from .recipe import Recipe

FORMAT = 1
CONFIG, WEIGHTS = "config.json", "model.safetensors"
MAX_CONFIG_BYTES = 256 << 20
# The earlier weights keep this name until the new config is in place.
_EARLIER = ".model.safetensors.earlier"
_WAY_OUT = "Restore the folder from a copy, or save the model again."


@dataclass(frozen=True)
class Checkpoint:
    recipe: Recipe
    state: dict[str, Tensor]
    # A file that fails its checksum. It is reported last, since other errors say more.
    altered: Path | None


def damaged(path: Path, cause: str) -> ValueError:
    return ValueError(f"{path} is damaged or was altered: {cause}. {_WAY_OUT}")


def write_checkpoint(
    folder: str | os.PathLike[str], recipe: Recipe, state: dict[str, Tensor]
) -> None:
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    new_weights, new_config = folder / f".{WEIGHTS}.new", folder / f".{CONFIG}.new"
    # Copies, since safetensors refuses tensors that share memory.
    tensors = {
        key.replace("._orig_mod.", "."): value.detach().cpu().contiguous().clone()
        for key, value in state.items()
    }
    _settle(folder)
    try:
        save_file(tensors, new_weights, metadata={"format": "pt"})
        config = {"format": FORMAT, **asdict(recipe), "weights_sha256": _file_digest(new_weights)}
        config["config_sha256"] = _config_digest(config)
        new_config.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        new_weights.chmod(new_config.stat().st_mode)  # safetensors ignores the umask
        for path in (new_weights, new_config):
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        if (folder / WEIGHTS).exists():
            os.replace(folder / WEIGHTS, folder / _EARLIER)
        os.replace(new_weights, folder / WEIGHTS)
        os.replace(new_config, folder / CONFIG)  # This one rename commits the save.
        (folder / _EARLIER).unlink(missing_ok=True)
    finally:
        new_weights.unlink(missing_ok=True)
        new_config.unlink(missing_ok=True)
        _settle(folder)


def read_checkpoint(folder: Path) -> Checkpoint:
    config = _read_config(folder / CONFIG)
    weights = folder / (_EARLIER if _earlier_is_current(folder) else WEIGHTS)
    if not weights.is_file():
        raise FileNotFoundError(f"{folder} has no {WEIGHTS}; copy the whole saved folder")
    try:
        state = load_file(weights)
    except SafetensorError as error:
        raise damaged(weights, f"it is truncated or no safetensors file ({error})") from error
    altered = None
    if _config_digest(config) != config["config_sha256"]:
        altered = folder / CONFIG
    elif _file_digest(weights) != config["weights_sha256"]:
        altered = weights
    return Checkpoint(Recipe(**{f.name: config[f.name] for f in fields(Recipe)}), state, altered)


def _read_config(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(
            f"{path.parent} has no {CONFIG}; pass a folder that save_pretrained wrote"
        )
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise damaged(path, f"it is over the limit of {MAX_CONFIG_BYTES >> 20} MiB")
    try:
        config = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"it is truncated or no JSON ({error})") from error
    found = config.get("format") if isinstance(config, dict) else None
    if type(found) is not int or found < 1:
        raise ValueError(
            f"{path} has no format number, so fgblocks did not save it. "
            "A timm checkpoint serves as a backbone, under 'hf-hub:' or 'local-dir:' in a spec."
        )
    if found > FORMAT:
        raise ValueError(
            f"{path} has the newer format {found}, and this fgblocks reads up to format {FORMAT}. "
            "Upgrade fgblocks."
        )
    keys = [f.name for f in fields(Recipe)] + ["weights_sha256", "config_sha256"]
    if missing := [key for key in keys if key not in config]:
        raise damaged(path, f"it lacks {', '.join(missing)}")
    return config


def _earlier_is_current(folder: Path) -> bool:
    """Whether a save stopped between its first rename and its last."""
    earlier, config = folder / _EARLIER, folder / CONFIG
    return (
        earlier.exists()
        and config.exists()
        and _file_digest(earlier).encode() in config.read_bytes()
    )


def _settle(folder: Path) -> None:
    """Undo an unfinished save."""
    if _earlier_is_current(folder):
        os.replace(folder / _EARLIER, folder / WEIGHTS)


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _config_digest(config: dict[str, Any]) -> str:
    """Of the values, so that line endings and indentation do not count."""
    values = {key: value for key, value in config.items() if key != "config_sha256"}
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()
