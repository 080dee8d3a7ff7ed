"""Says how sources would be read for training."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tierfed.core.data_options import DataOptions
from tierfed.data.corpus import Corpus, Request
from tierfed.data.labels import labelled
from tierfed.data.load import read
from tierfed.data.sources import Source


def describe(sources: Sequence[Source], options: DataOptions) -> dict[str, Any]:
    """A JSON-ready account of rows, columns, the label, and what is left out and why."""
    request = Request(options, needs_label=False)
    return described(read(sources, None, request), request.notices)


def described(corpus: Corpus, notices: list[str]) -> dict[str, Any]:
    return {
        "kind": corpus.schema.kind,
        "rows": sum(corpus.sizes),
        "label": _label(corpus, notices),
        "columns": [],
        "left_out": [],
        "read_as": [],
        **corpus.facts(),
        "notices": notices,
    }


def _label(corpus: Corpus, notices: list[str]) -> dict[str, Any] | None:
    if corpus.y is None:
        return None
    schema, y = corpus.schema, corpus.y[labelled(corpus.y)]
    name = schema.label or {"image": "class", "signal": "beat"}.get(schema.kind, "y")
    label = {"name": name, "task": schema.task, "missing": corpus.y.size - y.size}
    if schema.task != "anomaly" and (not y.size or y.min() == y.max()):
        notices.append("Warning: the label has fewer than two values, so there is nothing to learn.")
    if y.dtype.kind == "f":
        return label | {"range": [float(y.min()), float(y.max())] if y.size else None}
    counts = np.bincount(y[y >= 0], minlength=len(schema.classes)).tolist()
    return label | {"classes": dict(zip(schema.classes, counts, strict=True))}
