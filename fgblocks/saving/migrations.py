"""Bring what an earlier release saved up to the present format.

Each step takes the plain dict of one format, and returns that of the next. The steps are listed
under the format that they read.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

Saved = dict[str, Any]


def migrate(saved: Saved, version: int, steps: Mapping[int, Callable[[Saved], Saved]]) -> Saved:
    """Apply each step from `version` on."""
    while version in steps:
        saved, version = steps[version](saved), version + 1
    return saved


def _model_1(config: Saved) -> Saved:
    return config | {"backbones": {}, "temperature": 1.0, "novelty_threshold": None}


def _model_2(config: Saved) -> Saved:
    unknown = dict.fromkeys(("task", "frames", "taxonomy", "fitted_on"))
    return config | unknown | {"crop_to_box": False}


def _model_3(config: Saved) -> Saved:
    unknown = dict.fromkeys(("mirror", "least_contrast", "tuned_on"))
    return config | unknown | {"random_backbone": False}


def _model_4(config: Saved) -> Saved:
    return config | {"min_probability": None}


def _checkpoint_1(saved: Saved) -> Saved:
    """Format 1 only classified, and left its best model in the folder alone."""
    identity, size = saved["identity"], saved["identity"]["input_size"]
    implied = {"task": "classify", "label_smoothing": 0.0, "mirror": True, "frames": 25}
    identity = implied | {"balance": False, "unfreeze": None} | identity
    identity["input_size"] = [size, size] if isinstance(size, int) else size
    trainer = {"optimizer": saved["optimizer"], "scaler": saved["scaler"] or {}}
    trainer |= {"sampler": {}, "loss": {}}
    return saved | {
        "identity": identity,
        "trainer": trainer if saved["done"] else None,
        "kept": None,
        "fitted": [],
    }


def _checkpoint_2(saved: Saved) -> Saved:
    """Format 2 knew no groups or crops, and kept an epoch by one of its figures."""
    identity = saved["identity"] | {"crop_to_box": False, "cache": False}
    if kept := saved["kept"]:
        names = ("balanced_accuracy",) if identity["balance"] else ("top1", "recall@1")
        kept["merit"] = next(kept["figures"][name] for name in names if name in kept["figures"])
    return saved | {"identity": identity, "groups": None}


def _checkpoint_3(saved: Saved) -> Saved:
    """Format 3 held only the options of a run, and "recipe" was the config of a model."""
    then, kept = saved["identity"], saved["kept"]
    throwaway, is_places = then.get("refits", False), then["task"] == "places"
    lengths = {"head": then["head_epochs"], "fine-tuning": then["epochs"] - then["head_epochs"]}
    phases = [
        {
            "epochs": epochs,
            "train": "head" if name == "head" else "all",
            "lr": then["lr"],
            "backbone_lr": then["backbone_lr"],
            "weight_decay": 0.05,
            "warmup_epochs": (0.15 if throwaway else 0.05) * epochs,
        }
        for name, epochs in lengths.items()
        if epochs
    ]
    # Smoothing reached only a cross-entropy.
    own_loss = re.search(r"\b(tree|semantic)\(", saved["recipe"]["resolved_spec"])
    recipe = {name: then[name] for name in ("batch_size", "accumulate")} | {
        "phase": phases,
        "label_smoothing": 0 if own_loss else then["label_smoothing"] or 0,
        "unfreeze": then["unfreeze"] or 0,
        "update_statistics": not then["keep_statistics"],
        "temporary_classifier": throwaway,
        "monitor": "loss" if throwaway else "score",
        "validations": 4 if throwaway else 0,
        "augment": {
            "mirror": then["mirror"],
            "views": 1 + then["mirror"] if then.get("cache") or is_places else 0,
            "trim": 0.3 if throwaway else 0.1,
        },
    }
    unknown = {"tuned_on": None}
    kept = kept and kept | {"config": kept["recipe"] | unknown, "bar": kept["merit"], "average": 0}
    changed = {"config": saved["recipe"] | unknown, "recipe": recipe, "kept": kept}
    added: Saved = {"frozen": [], "one_sided": None, "initial": {}, "seen": [], "history": []}
    return saved | changed | added | {"copies_validate": True}


MODEL_STEPS = {1: _model_1, 2: _model_2, 3: _model_3, 4: _model_4}  # of config.json
CHECKPOINT_STEPS = {1: _checkpoint_1, 2: _checkpoint_2, 3: _checkpoint_3}  # of checkpoint.pt
