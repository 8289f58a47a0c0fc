"""The model card: a README.md that says what a saved model is, and holds no path of the user's."""

import json
import platform
import re
import shlex
import textwrap
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import huggingface_hub as hub

from ..backbones import registered
from ..data.examples import SPLITS, Examples, count
from ..models.model import Model
from ..options.commands import FitOptions
from ..options.declaring import spell_flags
from ..options.shared import RunOptions
from ..saving.card import write_readme
from ..saving.folder import CONFIG
from ..saving.sharing import shareable_spec
from ..spec import registry
from ..tasks import registry as tasks
from ..tasks.score import measure_name, shown
from ..tasks.task import Task

MAX_CLASSES = 1000
# All that Markdown, HTML or the Hub could take for markup. An underscore within a word is none.
_MARKUP = re.compile(r"[^\w ,.'()/-]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.")


def describe_model(
    folder: Path,
    model: Model,
    task: Task,
    examples: Examples,
    scores: Mapping[str, Mapping[str, Any] | None],
    specs: Sequence[str],
    options: RunOptions,
    story: str = "",
) -> None:
    """Describe the model that is saved in `folder`. `scores` holds figures under their titles."""
    kind = "classification" if model.output_kind == "scores" else "feature-extraction"
    tag = f"image-{kind}" if model.config.input_kind == "image" else None
    data = hub.ModelCardData(library_name="fgblocks", pipeline_tag=tag, tags=["fgblocks"])
    splits = [examples.split(name) for name in examples.splits]
    libraries = ["fgblocks", "torch", "torchvision", "timm"]
    libraries += ["transformers"] if "transformers:" in model.spec else []
    versions = ", ".join(f"{name} {registry.version(name)}" for name in libraries)
    checksum = json.loads((folder / CONFIG).read_bytes())["config_sha256"]
    parts = [
        f"---\n{data.to_yaml()}\n---",
        f"# An fgblocks model{f' for the task {_text(task.name)}' if task.name else ''}",
        _code(shareable_spec(model.spec)),
        'Open it with `fgblocks.load_model(folder)`, or with `"hf-hub:owner/name"` as the folder.',
        "## Scores",
        "\n".join(_score(title, found, task) for title, found in scores.items() if found)
        or "Nothing could be measured.",
        "Only a test score is of photos that played no part in choosing the model.",
        "## Data",
        "\n".join(f"- {name}: {count(part)}" for name in SPLITS if (part := examples.split(name))),
        *_classes(model.class_names or [], splits),
        "## How it was made",
        *filter(None, [story]),
        _code(_command(specs, options)),
        f"Words in capitals stand for files. Versions: Python {platform.python_version()}, "
        f"{versions}. It needs {_plugins(model)}.",
        f"<!-- config_sha256: {checksum} -->\n",
    ]
    write_readme(folder, "\n\n".join(parts))


def _command(specs: Sequence[str], options: RunOptions) -> str:
    """Spell the run as a command, with words in the place of paths."""
    name = type(options).__name__.removesuffix("Options").lower()
    given = [shlex.quote(shareable_spec(spec)) for spec in specs]
    if isinstance(options, FitOptions) and options.classes is not None:
        options = replace(options, classes="CLASSES")  # A list would repeat its flag.
    flags = spell_flags(options, options, hide_paths=True)
    return " ".join(["fgblocks", name, *given, "--data DATA --out OUT", *flags])


def _score(title: str, figures: Mapping[str, Any], task: Task) -> str:
    measure, sign = next(iter(figures)), 1 if task.watched else -1
    ends = " to ".join(shown(end, sign) for end in figures.get("interval") or ())
    line = f"- {title}: {_text(measure_name(measure))} {shown(figures[measure], sign)}"
    if figures.get("without_duplicates", {}).get("photos") == 0:
        line += ", on nothing but copies of training photos"
    return f"{line} (95% interval {ends})" if ends else line


def _classes(names: Sequence[str], splits: Sequence[Examples]) -> Iterable[str]:
    if not names:
        return
    counts = [Counter(one for e in split for one in {e.label, *e.labels}) for split in splits]
    rows = [["Class", *(split[0].split for split in splits)], ["---"] * (1 + len(splits))]
    rows += [[_text(name), *(f"{c[name]:,}" for c in counts)] for name in names[:MAX_CLASSES]]
    yield f"Its {len(names):,} classes, in the order of its outputs:"
    yield "\n".join(f"| {' | '.join(row)} |" for row in rows)
    if len(names) > MAX_CLASSES:
        yield f"The rest are in `{CONFIG}`."


def _plugins(model: Model) -> str:
    """Name the distributions that provide the model's blocks, backbones and task."""
    backbones = {step.term.name for _, step in model.named_steps()}
    needed = {block["distribution"] for block in model.config.blocks.values()}
    needed |= {
        e.distribution for e in registered.own_backbones() if {e.name, e.qualified} & backbones
    }
    providers = {
        entry.distribution
        for entry in registry.installed(tasks.GROUP)
        if model.config.task in (entry.name, entry.qualified)
    }
    needed |= set() if "fgblocks" in providers else providers
    named = [
        "code that was registered in Python"
        if name == registry.LOCAL
        else f"the plugin {_text(name)} {registry.version(name)}"
        for name in sorted(map(str, needed - {"fgblocks"}))
    ]
    return ", and ".join(named) or "no plugin"


def _text(text: str) -> str:
    return _MARKUP.sub(lambda found: f"&#{ord(found[0])};", text)


def _code(text: str) -> str:
    return textwrap.indent(text.encode(errors="backslashreplace").decode(), "    ")
