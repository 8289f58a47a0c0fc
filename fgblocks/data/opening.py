"""Open a model, and the photos that it is to run on."""

import copy
import logging
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from ..backbones.backbone import has_random_backbone
from ..files import File
from ..models.calibration import uncalibrated
from ..models.extractor import Extractor
from ..models.load import load_model
from ..models.model import Model
from ..options.shared import RunOptions
from ..runtime import Runtime
from .cache import FeatureCache
from .examples import Example, Examples, count, first_few
from .inputs import Inputs
from .reading import Unusable, gather
from .views import note_boxes

log = logging.getLogger("fgblocks")


def open_model(source: Model | File) -> Model:
    """Load a model, or copy one so that the caller's keeps its device, type and mode."""
    model = copy.deepcopy(source) if isinstance(source, Model) else load_model(source)
    if steps := uncalibrated(model):
        log.warning(
            "These steps were never calibrated, so the results will be poor: %s. "
            "`fgblocks fit` calibrates a spec on your photos, and fgblocks.calibrate a model.",
            ", ".join(steps),
        )
    if has_random_backbone(model):
        log.warning(
            "The backbone of this model is random: it never had weights or training, so the "
            "results will be poor. Build it with pretrained=True or weights=FILE, or train it."
        )
    return model.float()


def is_multi_image(model: Model) -> bool:
    return model.config.input_kind == "images"


def open_photos(model: Model, photos: Any, options: RunOptions, unusable: Unusable) -> Examples:
    """Read files, folders, tables or photos in memory, in the way that `model` takes them."""
    return gather(
        photos,
        multi_image=is_multi_image(model),
        columns=options.columns,
        layout=options.layout,
        images=options.images,
        crop_to_box=options.crop_to_box,
        model=model,
        unusable=unusable,
        cache=getattr(options, "cache", None),
    )


def note_faults(examples: Sequence[Example]) -> list[str]:
    """Return a sentence on the examples that no model can run on, if there are any."""
    faults = [f"{e.path.name} ({e.fault})" for e in examples if e.fault]
    if not faults:
        return []
    return [f"No result for {len(faults):,} of {count(examples)}: {first_few(faults)}."]


def inputs_for(
    model: Model, examples: Examples, runtime: Runtime, cache: File | None = None, **options: Any
) -> Inputs:
    """Serve `examples` to `model`, through a folder of cached features if one is named."""
    takes_photos = model.config.input_kind == "image" and model.config.input_shape[0] in (1, 3)
    if not (examples[0].shape or takes_photos or is_multi_image(model)):
        raise ValueError(
            f"{model.spec!r} takes neither one RGB or grey photo, nor a set or a clip; "
            "call it on tensors in Python"
        )
    note_boxes(examples, model)
    inputs = Inputs.of(examples, model, runtime, **options)
    if cache is None:
        return inputs
    if not ((extractor := Extractor.of(model)) and extractor.serves(model)):
        log.warning("%s does not read photos with one backbone, so it is not cached.", model.spec)
        return inputs
    return inputs.with_cache(FeatureCache(extractor, runtime, Path(cache)))


def scored_split(examples: Examples) -> str:
    return next(name for name in ("test", "val", "train", "all") if name in examples.splits)


def name_of(source: Any) -> str:
    """Name a model or some data in a title."""
    if isinstance(source, Model):
        return source.spec
    return str(source) if isinstance(source, str | PathLike) else "the data"
