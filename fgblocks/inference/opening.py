"""A saved model, checked and ready to run on files, and the split that it runs on."""

import copy
import logging
from os import PathLike

from ..data.examples import Data
from ..models.calibration import uncalibrated
from ..models.load import load_model
from ..models.model import Model

log = logging.getLogger("fgblocks")


def open_model(source: Model | str | PathLike[str]) -> Model:
    """In float32. A `Model` is copied, so that the caller's keeps its device, type and mode."""
    model = copy.deepcopy(source) if isinstance(source, Model) else load_model(source)
    takes_photos = model.recipe.input_kind == "image" and model.recipe.input_shape[0] in (1, 3)
    if not (takes_photos or takes_several(model)):
        raise ValueError(
            f"{model.spec!r} takes neither one RGB or grey photo, nor a set or a clip; "
            "call it on tensors in Python"
        )
    if steps := uncalibrated(model):
        log.warning(
            "These steps were never calibrated, so the results will be poor: %s. "
            "`fgblocks fit` calibrates a spec on your photos, and fgblocks.calibrate a model.",
            ", ".join(steps),
        )
    return model.float()


def takes_several(model: Model) -> bool:
    return model.recipe.input_kind == "images"


def class_names(model: Model) -> list[str]:
    return model.class_names or list(map(str, range(model.num_classes or 0)))


def scored_split(data: Data) -> str:
    return next(name for name in ("test", "val", "train", "all") if name in data.splits)
