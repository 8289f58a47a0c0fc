"""A PyTorch dataset in the place of photos on disk."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import default_collate

from ..data.examples import Data, Example
from ..models.collate import collate_sets
from ..models.model import Model

SPLITS = ("train", "val", "test")


class Samples:
    """Some examples of datasets by split, indexed like `Views`. Every view is the sample itself."""

    def __init__(
        self,
        datasets: Mapping[str, Any],
        examples: Sequence[Example],
        class_names: Sequence[str],
        several: bool,
    ) -> None:
        self.datasets, self.examples, self.several = datasets, examples, several
        self.labels = {name: label for label, name in enumerate(class_names)}
        self.collate = collate_sets if several else default_collate

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, key: tuple[int, int]) -> dict[str, Any]:
        example = self.examples[key[0]]
        split, index = example.path.parts
        label = self.labels.get(example.label, -1)
        return _as_mapping(self.datasets[split][int(index)]) | {"label": label, "group": key[0]}


def by_split(data: Any) -> Mapping[str, Any]:
    datasets = data if isinstance(data, Mapping) else {"train": data}
    if "train" not in datasets or not datasets.keys() <= set(SPLITS):
        raise ValueError(
            f"datasets go under 'train', and optionally 'val' and 'test'; got {list(datasets)}"
        )
    for split, dataset in datasets.items():
        if not hasattr(dataset, "__getitem__") or isinstance(dataset, torch.Tensor | tuple):
            raise ValueError(
                f"the {split} data is a {type(dataset).__name__}; pass a path, or a dataset that "
                "can be indexed, such as TensorDataset(inputs, labels)"
            )
        if not len(dataset):
            raise ValueError(f"the {split} dataset is empty")
    return datasets


def read_datasets(datasets: Mapping[str, Any], model: Model | None) -> tuple[Data, list[str]]:
    """Reads every sample once, for its label. Also gives the class names in label order."""
    labels = {
        split: [int(_as_mapping(dataset[index])["label"]) for index in range(len(dataset))]
        for split, dataset in datasets.items()
    }
    found = {label for split in labels.values() for label in split}
    names = getattr(datasets["train"], "classes", None) or (model and model.class_names) or []
    if min(found) < 0:
        raise ValueError(f"labels count from 0, but one is {min(found)}")
    # Classes without a name, as the new ones of a test split may be, go by their numbers.
    names = [*names, *map(str, range(len(names), max(found) + 1))]
    splits = {
        split: [Example(Path(split, str(index)), names[label]) for index, label in enumerate(part)]
        for split, part in labels.items()
    }
    return Data(Path("the dataset"), "samples", splits), names


def _as_mapping(sample: Any) -> dict[str, Any]:
    if isinstance(sample, tuple | list) and len(sample) == 2:
        sample = {"input": sample[0], "label": sample[1]}
    if not (isinstance(sample, Mapping) and "label" in sample):
        raise ValueError("a sample must be (input, label), or a mapping with 'input' and 'label'")
    if not isinstance(sample.get("input"), torch.Tensor):
        raise ValueError(
            f"a sample's input must be a tensor, got {type(sample.get('input')).__name__}; "
            "give the dataset a transform, such as model.create_transform()"
        )
    return dict(sample)
