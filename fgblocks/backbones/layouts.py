"""Tell whose checkpoint a `config.json` belongs to, when a spec names it with the wrong prefix."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

MAX_CONFIG_BYTES = 16 << 20


def read_config(place: str, file: str = "config.json") -> dict[str, Any]:
    """A JSON file of a folder, or of the Hub's `owner/name[@revision]`."""
    if Path(place).is_dir():
        path = Path(place, file)
    else:
        repository, _, revision = place.partition("@")
        path = Path(hf_hub_download(repository, file, revision=revision or None))
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise ValueError(f"{file} is over the limit of {MAX_CONFIG_BYTES >> 20} MiB")
    config = json.loads(path.read_bytes())
    if not isinstance(config, dict):
        raise ValueError(f"{file} holds no JSON object")
    return config


def name_layout(config: dict[str, Any], place: str) -> str:
    """What kind of checkpoint has this config, and what to type to use it."""
    is_folder = Path(place).is_dir()
    if "resolved_spec" in config:
        source = place if is_folder else f"hf-hub:{place}"
        return (
            f"it is a whole model that fgblocks saved. Open it with fgblocks.load_model({source!r})"
            ", or give it to a command in place of the spec."
        )
    if "model_type" in config:
        return f"it is in the layout of transformers. Write transformers:{place}."
    if "architecture" in config:
        return f"it is in timm's layout. Write {'local-dir' if is_folder else 'hf-hub'}:{place}."
    return "its config.json has neither timm's 'architecture' nor the 'model_type' of transformers."
