"""`fit` as a scikit-learn estimator."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d

from .data.examples import Examples, clean_name, count
from .data.opening import inputs_for, is_multi_image, open_model, open_photos
from .data.readers.memory import text_of
from .data.reading import paths_among
from .options.commands import FrozenOptions, LabelOptions
from .runtime import Runtime
from .training.fit import fit

__all__ = ["ImageClassifier"]


@dataclass(eq=False, repr=False)
class ImageClassifier(
    ClassifierMixin, TransformerMixin, BaseEstimator, LabelOptions, FrozenOptions
):
    """Classify photos with a frozen backbone. The parameters are those of `fgblocks.fit`.

    `X` is a list of paths, PIL images or uint8 arrays, one array, a DataFrame or a dataset.

    Attributes:
        classes_: The sorted labels, in their own type.
        model_: The fitted `fgblocks.Model`, whose `spec` names the head that won.
        ranking_: The heads that were tried, the best first.
    """

    spec: str | Sequence[str] = "resnet18"

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Fit the model. None or NaN in `y` is no label. A group stays in one inner fold."""
        _refuse_folders(X)
        y = [None] * len(X) if y is None else y
        # As objects, since NumPy would turn a NaN among texts into the text "nan".
        labels = [clean_name(text_of(label)) for label in column_or_1d(y, dtype=object, warn=True)]
        known = column_or_1d(y)[[bool(label) for label in labels]]
        check_classification_targets(known.tolist())
        options = self.get_params(deep=False)
        fitted = fit(options.pop("spec"), (X, labels, groups), task="classify", **options)
        classes, names = np.unique(known), fitted.model.class_names or []
        if len(names) > len(classes):  # The others come from `classes` or `teacher`.
            given = () if isinstance(self.classes, str | os.PathLike | None) else self.classes
            own_type = {clean_name(text_of(label)): label for label in given}
            classes = np.unique([own_type.get(name, name) for name in names])
        if len(names) != len(classes):
            raise ValueError(
                f"y has {len(classes)} classes, but {len(names)} were fitted: some have no "
                "readable photo, or differ only in their spaces or accents"
            )
        self.classes_, self.model_, self.ranking_ = classes, fitted.model, fitted.ranking
        self._order = [names.index(clean_name(text_of(label))) for label in classes]
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return each row's likeliest label."""
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return (n, classes) probabilities, in the order of `classes_`."""
        return self._run(X, embed=False).double().softmax(1)[:, self._order].numpy()

    def transform(self, X: Any) -> np.ndarray:
        """Return the (n, D) float32 vectors that are classified, as `fgblocks.embed` does."""
        return self._run(X, embed=True).float().numpy()

    def _run(self, X: Any, embed: bool) -> torch.Tensor:
        check_is_fitted(self)
        model = open_model(self.model_)  # a copy, so that what is pickled stays on the CPU
        if not is_multi_image(model):
            _refuse_folders(X)
        examples = open_photos(model, X, self, "refuse")
        _check_one_for_each(X, examples)
        runtime = Runtime.create(self.device, "no", self.batch_size, self.workers)
        inputs = inputs_for(model, examples, runtime, self.cache)
        return torch.cat([batch.values for batch in inputs.run(model, embed=embed)])


def _refuse_folders(X: Any) -> None:
    for path in filter(os.path.isdir, paths_among(X)):
        raise ValueError(f"{path} is a folder, but each row of X must be one photo or video")


def _check_one_for_each(X: Any, examples: Examples) -> None:
    """Refuse a table or a folder that stands for several rows, and rows that join into one set."""
    paths = paths_among(X)
    for path, example in zip_longest(paths, examples[: len(paths)]):
        if not example or example.path != Path(path):
            raise ValueError(f"each row of X must be one {examples[0].unit}, but {path} is not")
    if examples.multi_image and not paths and len(examples) != len(X):
        raise ValueError(f"the {len(X):,} rows of X make {count(examples)}; pass a folder for each")
