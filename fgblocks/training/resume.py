"""A run as a checkpoint holds it, and the checks that it goes on as the same run."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ..backbones.backbone import has_random_backbone, mark_random
from ..backbones.transformers_trunks import from_saved_keys, to_saved_keys
from ..data.examples import Examples
from ..files import digest
from ..models.build import rebuild
from ..models.load import load_model
from ..models.model import Model
from ..options.commands import TrainOptions
from ..options.declaring import declared
from ..saving.config import ModelConfig
from ..saving.sharing import shareable_config, shareable_spec
from .closed_form import stamp
from .recipe import read_recipe
from .run import Kept, Run

_KEPT = ("epoch", "figures", "bar", "average")
_DATA_CHANGED = (
    "the photos or their labels have changed since this run began; resume with the same data, "
    "or start again with --overwrite"
)


def state_of(run: Run) -> dict[str, Any]:
    """Return what `restore` needs, as tensors and plain values."""
    kept = run.kept
    return pack(run.model) | {
        "recipe": run.recipe.to_dict(),
        "frozen": list(run.frozen),
        "one_sided": run.one_sided,
        "initial": run.initial,
        "done": run.done,
        "history": run.history,
        "fitted": list(run.fitter.only or ()),
        "trainer": run.trainer_state,
        "kept": pack(kept.model) | {name: getattr(kept, name) for name in _KEPT},
    }


def restore(run: Run, saved: Mapping[str, Any], folder: Path) -> None:
    """Bring a run that was set up from `saved` to the epoch at which that was written."""
    run.done, run.trainer_state, run.initial = saved["done"], saved["trainer"], saved["initial"]
    run.history = saved["history"]
    if kept := saved["kept"]:
        run.kept = Kept(unpack(kept).eval(), *(kept[name] for name in _KEPT))
    elif run.done:  # Format 1 has the best model in the folder alone, without its epoch.
        run.validate(load_model(folder), None)
    else:
        run.validate(run.model, 0)
    if run.kept.model.config.fitted_on is None:
        stamp(run.kept.model, run.fitter.task, run.inputs.split("train"))


def pack(model: Model) -> dict[str, Any]:
    config = shareable_config(asdict(model.config)) | {
        "random_backbone": has_random_backbone(model)
    }
    return {"config": config, "model": to_saved_keys(model, model.state_dict())}


def unpack(saved: Mapping[str, Any]) -> Model:
    model = rebuild(ModelConfig(**saved["config"]))
    model.load_state_dict(from_saved_keys(model, saved["model"]))
    model.config.calibrated = list(saved["config"]["calibrated"])  # A bare state does not say.
    mark_random(model, model.config.random_backbone)
    return model


def check_saves(model: Model) -> None:
    """Refuse a model that its own config does not build, since it could never be loaded."""
    try:
        unpack(pack(model))
    except RuntimeError as error:
        raise ValueError(
            f"the layers of this model are no longer those of {model.spec!r}, as with LoRA, so it "
            "could not be loaded again; train it without `out`, merge those layers, and save it"
        ) from error


def identity_of(run: Run, spec: str, options: TrainOptions) -> dict[str, Any]:
    """Return what must not change between a run and its continuation, as plain values.

    The digests survive a move of the data, and change with any photo or label.
    """
    settings = {
        name: bool(value) if option.placeholder else value
        for name, option, value in declared(options)
        if option.role == "setting"
    }
    train, val = run.inputs.examples.split("train"), run.inputs.examples.split("val")
    names = [(e.path.name, e.label, e.box) for e in (*train, *val)]
    contents = [len(train), *((e.digest, e.role, e.position) for e in (*train, *val))]
    return {
        "spec": shareable_spec(spec),
        **settings,
        "recipe": options.recipe and _digest(read_recipe(options.recipe)),
        "task": run.fitter.task.name,
        "crop_to_box": train[0].cropped,
        "columns": dict(options.columns or {}),
        "input_size": options.size,
        "loss": type(options.loss).__name__ if callable(options.loss) else options.loss,
        "photos": _digest(names),
        "contents": _digest(contents),
        "processes": run.inputs.runtime.processes,
    }


def filled_in(options: TrainOptions, identity: Mapping[str, Any]) -> TrainOptions:
    """Give each setting that the user left open the value that the run began with."""
    earlier: dict[str, Any] = {
        name: identity.get(name)
        for name, option, value in declared(options)
        if value is None and option.role == "setting" and not option.placeholder
    }
    return replace(options, **earlier)


def continued(then: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    """Return the identity of a run that is resumed, or refuse what has changed."""
    then = {**then, "spec": shareable_spec(then["spec"])}  # Earlier formats held folders.
    now = {**now, "recipe": now["recipe"] or then.get("recipe")}
    changed = next((key for key in now if key in then and then[key] != now[key]), None)
    if changed == "recipe":
        raise ValueError("this run began with another recipe; leave out --recipe to go on with it")
    if changed in ("photos", "contents"):
        raise ValueError(_DATA_CHANGED)
    if changed:
        raise ValueError(
            f"this run began with {changed}={then[changed]}, but now has {changed}={now[changed]}; "
            "resume with the same data and options"
        )
    return now


def as_it_was_split(examples: Examples, saved: Mapping[str, Any]) -> Examples:
    """Give the examples the groups by which the run split them, if it had any."""
    if saved["copies_validate"]:  # as they did when a run of an earlier format began
        rows = (replace(e, copy_of=None) if e.split == "val" else e for e in examples)
        examples = examples.with_rows(rows)
    if (groups := saved["groups"]) is None:
        return replace(examples.changed(group=""), grouping="none")
    train, rest = examples.split("train", "all"), examples.split("val", "test")
    if len(groups) != len(train):
        raise ValueError(_DATA_CHANGED)
    pairs = zip(train, groups.tolist(), strict=True)
    return examples.with_rows([*(replace(e, group=f"#{group}") for e, group in pairs), *rest])


def _digest(value: object) -> str:
    return digest(repr(value).encode(errors="backslashreplace"))[:12]
