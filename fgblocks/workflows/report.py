"""A comparison as records, and as one self-contained HTML page."""

import base64
import io
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from html import escape
from statistics import fmean
from typing import Any

from .compare import Outcome

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; margin-bottom: 1.5rem }
th, td { padding: .25rem .8rem; border-bottom: 1px solid #ddd; text-align: left }
td.number { text-align: right; font-variant-numeric: tabular-nums }
img { max-width: 100% }
"""
COLUMNS = ("Spec", "Top-1", "Width", "Parameters", "Seconds")


def summarize(outcomes: Iterable[Outcome], class_names: Sequence[str]) -> list[dict[str, Any]]:
    """One record per spec, best first. Figures are means over seeds; curves are one seed's."""
    by_spec = defaultdict(list)
    for outcome in outcomes:
        by_spec[outcome.spec].append(outcome)
    records: list[dict[str, Any]] = []
    for spec, runs in by_spec.items():
        first = runs[0]
        pairs = zip(first.test.labels, first.test.predicted, strict=True)
        mistakes = Counter((class_names[a], class_names[b]) for a, b in pairs if a != b)
        record = {
            "spec": spec,
            "top1": fmean(run.test.top1 for run in runs),
            "top1_by_seed": [run.test.top1 for run in runs],
            "width": first.width,
            "parameters": first.parameters,
            "seconds": fmean(run.seconds for run in runs),
            "loss": first.losses,
            "validation_top1": first.validation,
            "best_epoch": first.best_epoch,
            "confused": [
                {"label": label, "predicted": predicted, "count": count}
                for (label, predicted), count in mistakes.most_common(5)
            ],
        }
        if first.test.overlaps:
            record["box_overlap"] = fmean(fmean(run.test.overlaps) for run in runs)
        records.append(record)
    return sorted(records, key=lambda record: -record["top1"])


def cells(record: dict[str, Any]) -> list[str]:
    """A record's row under `COLUMNS`."""
    scores = record["top1_by_seed"]
    spread = f" ({min(scores):.1f} to {max(scores):.1f})" if len(scores) > 1 else ""
    counts = (f"{record[key]:,.0f}" for key in ("width", "parameters", "seconds"))
    return [record["spec"], f"{record['top1']:.1f}{spread}", *counts]


def html_page(records: Sequence[dict[str, Any]], caption: str) -> str:
    parts = [
        "<!doctype html><html lang=en><meta charset=utf-8><title>Heads compared</title>",
        f"<style>{_STYLE}</style><h1>Heads compared</h1><p>{escape(caption)}</p>",
        _table(COLUMNS, map(cells, records), text_columns=1),
        "<h2>Before the refit</h2>",
        f'<img alt="Loss and validation accuracy by epoch" src="{_curves(records)}">',
        "<h2>Most confused classes</h2>",
    ]
    for record in records:
        rows = [list(map(str, mistake.values())) for mistake in record["confused"]]
        table = _table(("Class", "Taken for", "Photos"), rows, text_columns=2)
        parts += [f"<h3>{escape(record['spec'])}</h3>", table if rows else "<p>No mistakes.</p>"]
    return "\n".join(parts) + "</html>\n"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int) -> str:
    lines = ["<table><tr>" + "".join(f"<th>{name}</th>" for name in header) + "</tr>"]
    for row in rows:
        tags = ["td" if i < text_columns else "td class=number" for i in range(len(row))]
        shown = (f"<{tag}>{escape(cell)}</td>" for tag, cell in zip(tags, row, strict=True))
        lines.append(f"<tr>{''.join(shown)}</tr>")
    return "\n".join(lines) + "</table>"


def _curves(records: Sequence[dict[str, Any]]) -> str:
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    with matplotlib.rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(9, 3.6 + 0.1 * len(records)), layout="constrained")
        titles = {"loss": "Training loss", "validation_top1": "Validation top-1 (%)"}
        for axes, (key, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
            lines = [axes.plot(range(1, len(r[key]) + 1), r[key], ".-")[0] for r in records]
            axes.set(title=title, xlabel="Epoch")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        specs = [record["spec"][:60] for record in records]
        figure.legend(lines, specs, loc="outside lower center", ncols=2, frameon=False)
        figure.savefig(image := io.BytesIO(), format="svg")
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
