"""Everything but the weights that it takes to build a model again."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class ModelConfig:
    """Its fields are keys of `config.json`, so they are part of the saved format."""

    spec: str
    resolved_spec: str
    input_kind: str
    input_shape: list[int]  # of one image, where the input is several
    num_classes: int | None
    class_names: list[str] | None
    preprocessing: dict[str, Any] | None
    blocks: dict[str, dict[str, str | None]]  # qualified name -> distribution and version
    calibrated: list[str] = field(default_factory=list)  # paths of steps
    backbones: dict[str, Any] = field(default_factory=dict)  # what their libraries need offline
    temperature: float = 1.0  # divides the scores
    novelty_threshold: float | None = None  # a photo whose novelty is larger counts as unknown
    min_probability: float | None = None  # of an answer, as `recalibrate` set it
    least_contrast: float | None = None  # in grey levels; a photo with less counts as unknown
    task: str | None = None  # that it was fitted for
    frames: int | None = None  # the most of a clip that it reads; None is 25
    crop_to_box: bool = False  # whether it was fitted on crops
    taxonomy: dict[str, Any] | None = None  # "levels", and each label's "kinds", narrowest first
    fitted_on: list[str] | None = field(default=None, repr=False)  # the starts of photos' digests
    mirror: bool | None = None  # as the user set it; None lets the training photos decide
    random_backbone: bool = False  # whether a backbone never had weights or training
    # Those of `fitted_on` that the backbone has trained on. None is unknown, in an older model.
    tuned_on: list[str] | None = field(default_factory=list, repr=False)

    def forget_confidence(self) -> None:
        """Drop the temperature and the thresholds, which hold only for the scores that set them."""
        self.temperature, self.novelty_threshold, self.min_probability = 1.0, None, None
