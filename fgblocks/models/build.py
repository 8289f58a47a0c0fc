"""The two ways to build a model from a spec."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from math import prod
from numbers import Integral

import torch

from ..spec import registry
from ..spec.containers import Chain
from ..spec.contract import Flow
from ..spec.errors import SpecError
from ..spec.parser import Terms, parse, unparse
from .builder import Builder, check
from .combinators import NOMINAL_MEMBERS, resolved
from .model import Model
from .recipe import Recipe
from .streams import Streams

MAX_SIDE = 4096
MAX_CHANNELS = 1024
MAX_CLASSES = 10_000_000
MAX_INPUT_VALUES = 1 << 27


def build_model(
    spec: str,
    *,
    num_classes: int | None = None,
    pretrained: bool = False,
    input_size: int | tuple[int, int] | None = None,
    in_chans: int = 3,
    class_names: Sequence[str] | None = None,
) -> Model:
    """Build a backbone and its head, such as `"resnet18(stage=layer3)+netvlad"`.

    Args:
        spec: The model, in the spec language.
        num_classes: With it, a chain that ends in a vector gets a `classifier`.
        pretrained: Load the backbones' pretrained weights.
        input_size: One side, or (H, W). By default the first backbone's own.
        in_chans: Channels of the input, over all streams.
        class_names: Names in label order. They are saved, and imply `num_classes`.
    """
    _check_count("in_chans", in_chans, MAX_CHANNELS)
    size: Sequence[int] = ()
    if input_size is not None:
        size = tuple(input_size) if isinstance(input_size, Sequence) else (input_size, input_size)
        if len(size) != 2:
            raise SpecError(f"input_size must be one side or (H, W), got {input_size!r}")
    return _build(spec, "image", (in_chans, *size), num_classes, class_names, Streams(pretrained))


def build_head(
    spec: str,
    shape: Sequence[int],
    *,
    num_classes: int | None = None,
    class_names: Sequence[str] | None = None,
) -> Model:
    """Build blocks alone, for your own backbone or for stored features.

    `shape` has no batch axis: (C, H, W) is a map, (N, D) a set and (D,) a vector.
    """
    if not isinstance(shape, Sequence) or not 1 <= len(shape) <= 3:
        raise SpecError(f"shape must be (C, H, W), (N, D) or (D,), without a batch; got {shape!r}")
    kind = ("vector", "set", "map")[len(shape) - 1]
    return _build(spec, kind, tuple(shape), num_classes, class_names, Streams())


def rebuild(recipe: Recipe) -> Model:
    """An untrained model with the state keys of the one that `recipe` describes."""
    kind = recipe.input_kind.replace("images", "image")
    shape, streams = tuple(recipe.input_shape), Streams(offline=True)
    model = _build(
        recipe.resolved_spec, kind, shape, recipe.num_classes, recipe.class_names, streams
    )
    model.recipe = replace(
        model.recipe,
        spec=recipe.spec,
        preprocessing=recipe.preprocessing,
        calibrated=list(recipe.calibrated),
    )
    return model


# The dry run reads the autograd graph, whatever mode the caller is in.
@torch.inference_mode(False)
def _build(
    spec: str,
    kind: str,
    shape: tuple[int, ...],
    num_classes: int | None,
    class_names: Sequence[str] | None,
    streams: Streams,
) -> Model:
    terms = parse(spec)
    num_classes, names = _classes(num_classes, class_names)
    images = kind == "image"
    check(terms, images, streams)
    if images and len(shape) == 1:
        shape = (*shape, *streams.first_data_config()["input_size"][1:])
    shape = _checked_shape(shape, images)
    several = images and _starts_with_each(terms)
    flow = Flow("images", (NOMINAL_MEMBERS, *shape)) if several else Flow(kind, shape)

    builder = Builder(num_classes, streams)
    steps = builder.steps(terms, flow)
    last = steps[-1][2].gives
    if num_classes is not None and last.kind == "vector":
        steps += builder.steps(parse("fgblocks:classifier"), last)
    elif num_classes is not None and last.kind != "scores":
        raise terms[-1].error(
            f"num_classes needs a chain that ends in a vector or scores, but this gives a {last}. "
            "Add a pool such as +avg."
        )
    resolved_spec = unparse(resolved(steps))
    try:
        parse(resolved_spec)
    except SpecError as error:
        raise SpecError(f"with its defaults written out, this spec is too big: {error}") from None
    blocks = {
        name: {"distribution": entry.distribution, "version": registry.version(entry.distribution)}
        for name, entry in builder.entries.items()
    }
    preprocessing = streams.preprocessing(shape) if images else None
    recipe = Recipe(
        spec, resolved_spec, flow.kind, list(shape), num_classes, names, preprocessing, blocks
    )
    return Model(Chain(steps), recipe)


def _starts_with_each(terms: Terms) -> bool:
    first = terms[0]
    return first.name == "each" or any(map(_starts_with_each, first.chains))


def _check_count(name: str, value: object, most: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not 1 <= int(value) <= most:
        raise SpecError(f"{name} must be an integer from 1 to {most:,}, got {value!r}")


def _checked_shape(shape: tuple[int, ...], images: bool) -> tuple[int, ...]:
    for side in shape[1:] if images else ():
        _check_count("each side of input_size", side, MAX_SIDE)
    for length in shape:
        _check_count("each entry of shape", length, MAX_INPUT_VALUES)
    shape = tuple(map(int, shape))
    if prod(shape) > MAX_INPUT_VALUES:
        raise SpecError(f"an input is limited to {MAX_INPUT_VALUES:,} values, got shape {shape}")
    return shape


def _classes(count: int | None, names: Sequence[str] | None) -> tuple[int | None, list[str] | None]:
    if names is not None:
        if isinstance(names, str) or not all(isinstance(name, str) for name in names):
            raise SpecError("class_names must be a list of strings")
        names = list(map(str, names))
        if repeated := [name for name, times in Counter(names).items() if times > 1]:
            raise SpecError(f"class_names must differ, but {repeated[0]!r} is repeated")
        if count is not None and count != len(names):
            raise SpecError(f"num_classes is {count}, but there are {len(names)} class_names")
        count = len(names)
    if count is not None:
        _check_count("num_classes", count, MAX_CLASSES)
        count = int(count)
    return count, names
