"""Build the models of `fit` and `compare`, so that those on one backbone share its pass."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..backbones.backbone import has_random_backbone, mark_random
from ..backbones.loading import BackboneLoader
from ..data.cache import FeatureCache
from ..data.examples import UNLABELLED, Example, Examples
from ..data.inputs import Inputs
from ..data.views import adapted_to_pixels, note_boxes
from ..graph.combinators import is_combinator
from ..models.build import build_with_loader, is_multi_image
from ..models.calibration import check_resources
from ..models.extractor import Extractor, Feature, TappingLoader, features_wanted, streams_of, uncut
from ..models.load import is_saved, load_model
from ..models.model import Model
from ..options.commands import CompareOptions, FitOptions
from ..photos.preprocessing import with_resize
from ..runtime import Runtime
from ..spec.parser import Term, parse, unparse
from ..tasks.splitting import is_fitted_on
from ..tasks.task import Task
from . import preparing
from .candidates import Branch, pair_spec, searched_features
from .framing import should_squash

log = logging.getLogger("fgblocks")


class SpecBuilder:
    """Builds the models and inputs of some specs. A saved model stands for its backbone."""

    def __init__(self, options: FitOptions | CompareOptions) -> None:
        specs = options.specs
        given = [specs] if isinstance(specs, str | os.PathLike | Model) else list(specs)
        if not given:
            raise ValueError('name a backbone or a spec, such as "resnet18"')
        self.options, self.runtime = options, Runtime.of(options)
        self.saved, specs = _saved_backbone(given)
        self.specs = list(dict.fromkeys(specs))
        self.bare = [spec for spec in self.specs if _is_bare(spec)]
        if options.precision == "auto" and any(map(preparing.is_head, self.specs)):
            self.runtime = replace(self.runtime, dtype=None)  # as for heads on cached features
        self.resources: dict[str, Any] = {}
        self._training: Sequence[Example] = ()
        self._caches: list[FeatureCache] = []
        self._resize = options.resize
        self._folder = None if options.cache is None else Path(options.cache)

    @property
    def named(self) -> list[str]:
        """The specs as they were given, with a saved model as MODEL."""
        saved = [unparse((Term("MODEL"), *parse(spec)[1:])) for spec in self.specs]
        return saved if self.saved else self.specs

    @property
    def searches(self) -> bool:
        return bool(self.bare or self.specs[1:])

    def take(self, spec: str) -> None:
        """Build this one spec in the place of those that were given."""
        self.specs, self.bare = [spec], []

    def read(self, guesses: bool = False) -> Examples:
        """Read photos or, if the specs take them, sets or clips. Bare backbones take either."""
        if len(kinds := {is_multi_image(s) for s in self.specs if s not in self.bare}) > 1:
            raise ValueError(
                "some of these specs take sets or clips, and others single photos; "
                "start all of them with each(...), or none"
            )
        multi_image = kinds.pop() if kinds else None
        return preparing.read_examples(self.options, multi_image, self.saved, self.specs, guesses)

    def prepare(
        self, task: Task, examples: Examples, trains: bool = False
    ) -> tuple[dict[str, Model], dict[str, Inputs]]:
        """Return the models of the whole specs, and the inputs of every spec.

        All are built now, so that a bad spec fails before the work, as does one that `trains`
        without its targets. Unless `resize` is set, the training photos choose it.
        """
        self.resources = preparing.class_resources(self.options, task, examples, self.specs[0])
        self._training = examples.split("train", "all") or examples.split(UNLABELLED)
        preparing.note_dropped_classes(self.saved, task)
        models, inputs = self._prepare(task, _with_tuning_marked(examples, self.saved))
        for spec, model in models.items() if trains else ():
            preparing.check_targets(model, inputs[spec])
        spec, first = next(iter(inputs.items()))
        note_boxes(examples, first.model)
        train = first.split("train", "all").where(is_fitted_on)
        if train and not (self.saved or self._resize):
            probe = models.get(spec) or _cheap_head(spec, first)
            if should_squash(task, probe, train, self.options.seed, self._folder):
                self._resize = "squash"
                return self._prepare(task, examples)
        return models, inputs

    def mirror(self, task: Task) -> bool | None:
        return preparing.chosen_mirror(self.options, task, self.saved) if task.mirror else False

    def _prepare(
        self, task: Task, examples: Examples
    ) -> tuple[dict[str, Model], dict[str, Inputs]]:
        mirror, folder = self.mirror(task) is not False, self._folder
        with self.runtime.first_process_first():
            models = {s: self.build(s, task) for s in self.specs if s not in self.bare}
            extractors = self._extractors(models)
        inputs, caches = {}, dict[int, FeatureCache]()
        for spec, extractor in extractors.items():
            model = models[spec] if spec in models or not extractor else extractor.model
            inputs[spec] = preparing.make_inputs(
                examples, model, task, self.options, self.runtime, mirror
            )
            if extractor and (not inputs[spec].views.ready_made or spec in self.bare):
                if id(extractor) not in caches:
                    caches[id(extractor)] = FeatureCache(extractor, self.runtime, folder)
                inputs[spec] = inputs[spec].with_cache(caches[id(extractor)])
            elif folder:
                log.warning("%s does not read photos with one backbone, so it is not cached.", spec)
        self._caches = list(caches.values())
        return models, inputs

    def build(
        self, spec: str, task: Task, seed: int | None = None, like: Inputs | None = None
    ) -> Model:
        """Build a model, with the backbone's weights of the inputs `like` if those have a cache."""
        model = self._built(spec, BackboneLoader(**self._weights()), seed, task.class_names)
        if like and like.cache:  # Random weights differ between seeds, and between two streams.
            _adopt(model, like.cache.extractor.model)
        preparing.check_gives_vector(model)
        check_resources(model, self.resources)
        return model

    def report(self) -> None:
        for cache in self._caches:
            cache.report()

    def _extractors(self, models: dict[str, Model]) -> dict[str, Extractor | None]:
        """Give each spec the extractor that serves it, if one can."""
        wanted, users = defaultdict[str, list[Feature]](list), defaultdict[str, int](int)
        for spec, model in models.items():
            for stream in streams_of(model):
                wanted[network_of(spec)] += features_wanted(stream).values()
                users[network_of(spec)] += 1

        def extractor(backbone: str, searched: bool) -> Extractor:
            def choose(stages: list[str]) -> Iterable[Feature]:
                own = searched_features(stages) if searched else []
                if self.saved:  # It may have lost the layers that other vectors come from.
                    read = [f for s in streams_of(self.saved) for f in features_wanted(s).values()]
                    own = [f for f in own if f.kind == "tap" or f.kind in {r.kind for r in read}]
                return [*own, *wanted[network_of(backbone)]]

            loader = TappingLoader(choose, **self._weights())
            return Extractor(self._built(backbone, loader), loader.keys, loader.shapes)

        found: dict[str, Extractor | None] = {spec: extractor(spec, True) for spec in self.bare}
        shared = [one for one in found.values() if one]
        for spec, model in models.items():
            if users.pop(network_of(spec), 0) > 1 and not any(e.serves(model) for e in shared):
                shared.append(extractor(network_of(spec), False))
            found[spec] = next((e for e in shared if e.serves(model)), None) or Extractor.of(model)
        return {spec: found[spec] for spec in self.specs}

    def _weights(self) -> dict[str, Any]:
        """Tell a `BackboneLoader` where the weights come from."""
        if self.saved:
            return {"saved": self.saved.config.backbones}
        return {"pretrained": self.options.pretrained, "weights": self.options.weights}

    def _built(
        self, spec: str, loader: Any, seed: int | None = None, names: Sequence[str] | None = None
    ) -> Model:
        """Build a model from the seed, so that it does not depend on those built before it."""
        options, size, channels = self.options, self.options.input_size, self.options.in_chans
        self.runtime.seed(options.seed if seed is None else seed)
        if head := preparing.head_for(spec, self._training, names):
            return head
        if not self.saved:
            model = build_with_loader(spec, loader, size, channels, self._resize, None, names)
            config = model.config.preprocessing or {}
            model.config.preprocessing = adapted_to_pixels(config, self._training)
            return model
        channels, height, width = self.saved.config.input_shape
        preparing.check_keeps_its_own(self.saved, options)
        model = build_with_loader(spec, loader, (height, width), channels, None, None, names)
        model.config.preprocessing = with_resize(
            self.saved.config.preprocessing or {}, options.resize
        )
        for name in ("fitted_on", "tuned_on", "mirror"):
            setattr(model.config, name, getattr(self.saved.config, name))
        _adopt(model, self.saved)
        return model


def _saved_backbone(given: Sequence[Any]) -> tuple[Model | None, list[str]]:
    """Return the saved model among the `given`, and the specs with its backbone in its place."""
    parts = [
        (one, "") if isinstance(one, Model) or is_saved(one) else str(one).partition("+")[::2]
        for one in given
    ]
    sources = {source for source, _ in parts if isinstance(source, Model) or is_saved(source)}
    if not sources:
        return None, list(map(str, given))
    if len({source for source, _ in parts}) > 1:
        raise ValueError(
            "a saved model cannot be ranked beside other backbones, since a spec does not say "
            "whose weights it has; give it alone, or with heads, as in FOLDER+gem FOLDER+avg"
        )
    source = sources.pop()
    model = source if isinstance(source, Model) else load_model(source)
    if not (streams := streams_of(model)) or len({uncut(s[0].term) for s in streams}) > 1:
        raise ValueError(f"{model.spec!r} has no single backbone to fit new heads on")
    step = max((stream[0] for stream in streams), key=lambda step: len(step.module.state_dict()))
    term, keys = step.term, list(step.module.state_dict())
    kept = [s for s in step.module.stages if any(key.startswith(f"net.{s}.") for key in keys)]
    if kept and kept[-1] != step.module.stages[-1]:  # Its head read only the earlier stages.
        term = replace(term, options=term.options | {"stage": kept[-1]})
    log.info("Taking the backbone of the saved model, %s, with its weights.", unparse((term,)))
    return model, ["+".join(filter(None, (unparse((term,)), head))) for _, head in parts]


def _cheap_head(backbone: str, inputs: Inputs) -> Model:
    """Return `gem` of every stage that is stored for a bare backbone."""
    assert inputs.cache
    extractor, over = inputs.cache.extractor, "each" if inputs.views.multi_image else ""
    maps = [feature for feature, shape in extractor.shapes.items() if len(shape) == 3]
    branches, term = [Branch(feature, "gem", over) for feature in maps], parse(backbone)[0]
    spec = pair_spec(term, branches, [1] * len(maps)) if maps[1:] else branches[0].spec(term)
    return extractor.build_head(spec)


def _with_tuning_marked(examples: Examples, saved: Model | None) -> Examples:
    """Keep out of the folds the photos that a saved backbone has trained on, and knows too well."""
    if not saved:
        return examples
    tuned, fitted = saved.config.tuned_on, set(saved.config.fitted_on or ())
    if tuned is None and any(example.short_digest in fitted for example in examples):
        log.warning(
            "The saved model has seen some of these photos. If `train` made it, the folds and the "
            "probabilities are too high; give it photos that it has not seen."
        )
    known = set(tuned or ())
    return examples.with_rows(replace(e, trained_on=e.short_digest in known) for e in examples)


def _adopt(model: Model, other: Model) -> None:
    """Give the backbones of `model` the weights of the deepest one of `other`."""
    state = max((backbone.net.state_dict() for _, backbone in other.backbones()), key=len)
    for _, backbone in model.backbones():
        if missing := backbone.net.load_state_dict(state, strict=False).missing_keys:
            raise ValueError(f"{model.spec!r} needs {missing[0]}, which the saved model has lost")
    model.config.random_backbone = has_random_backbone(other)
    mark_random(model, model.config.random_backbone)


def network_of(spec: str) -> str:
    """Return the first backbone of a spec, without its cut."""
    return uncut(preparing.first_term(spec))


def _is_bare(spec: str) -> bool:
    first, *rest = parse(spec)
    return not (rest or is_combinator(first) or preparing.is_head(spec))
