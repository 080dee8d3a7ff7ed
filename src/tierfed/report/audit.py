"""An audit as a person reads it: rows in the data's own units, words for the terminal, and the page."""

import base64
import io
from datetime import UTC, datetime
from typing import Any

import numpy as np
from PIL import Image

from tierfed.core.arrays import Array, Floats
from tierfed.core.job import Job
from tierfed.core.split_options import SPLIT_METHODS
from tierfed.data.fleet import Inputs
from tierfed.data.schema import Column, Scale, Schema
from tierfed.data.words import counted
from tierfed.learn.audit.likeness import is_picture
from tierfed.report import terminal, wording
from tierfed.report.charts import Line, chart
from tierfed.report.html import page

CAUTION = (
    "A failed attempt proves nothing: a stronger method, more rounds or outside knowledge may succeed. "
    "Only differential privacy sets a limit."
)
TRIALS = (
    "Each defence had one short training, so compare its scores with 'none'. Error is 0 for an exact copy and 1 "
    "for a blind guess. Decorrelation hides nothing until training has had time to act on it."
)
SCENES = {"one row": "One row, one step", "few rows": "A few rows, one step", "real": "The job's real turn"}
VIEWS = {
    "original": "Original",
    "unprotected": "Unprotected",
    "protected": "As protected",
    "rebuilt": "Rebuilt",
    "guess": "Blind guess",
}
_PNG = "data:image/png;base64,"
_MOST_CELLS, _TERMINAL_CELLS, _MOST_SIDE = 40, 8, 256
_SHADES = " .:-=+*#%@"


class Examples:
    """Sets a row beside likenesses of it, as cells or as pictures. `x` and `y` are as read, before scaling."""

    def __init__(self, schema: Schema, x: Inputs, y: Array) -> None:
        self._schema, self._x, self._y = schema, x, y
        self.kind = "pictures" if schema.pixels or is_picture(x.shape[1:]) else "cells"

    def __call__(self, row: int, likenesses: dict[str, Floats]) -> dict[str, Any]:
        original, schema = self._x[np.array([row])][0], self._schema
        rows = {"original": original} | {view: self._unscaled(x) for view, x in likenesses.items()}
        if self.kind == "pictures":
            low, high = (0, 255) if schema.pixels else (np.nanmin(original), np.nanmax(original))
            shown: dict[str, Any] = {view: _picture(x, float(low), float(high)) for view, x in rows.items()}
        else:
            shown = {view: self._cells(x.ravel()) for view, x in rows.items()}
        label = self._y[row]
        named = schema.task == "classify" and schema.classes and label.ndim == 0
        return {"label": schema.classes[int(label)] if named else f"{label.ravel()[0]:.6g}"} | shown

    def _unscaled(self, inputs: Floats) -> Floats:
        """The encoded row that gives these model inputs."""
        schema, scales = self._schema, self._schema.scales or ()
        if schema.kind == "tensor":
            return inputs.reshape(self._x.shape[1:])
        if schema.kind != "table":
            channels = zip(inputs.reshape(schema.shape), scales, strict=True)
            return np.array([x * s.unit + s.pivot if schema.pixels else _unscale(x, s) for x, s in channels])
        row, at = np.empty(len(schema.columns)), len(scales)
        row[schema.numeric] = [_unscale(x, scale) for x, scale in zip(inputs, scales, strict=False)]
        for place in [place for place, column in enumerate(schema.columns) if column.flagged]:
            row[place], at = np.nan if inputs[at] > 0.5 else row[place], at + 1
        at += sum(2 * len(column.cycles) for column in schema.columns)
        for place, column in enumerate(schema.columns):
            if slots := len(column.values) + column.buckets:
                row[place], at = inputs[at : at + slots].argmax(), at + slots
        return row

    def _cells(self, values: Array) -> dict[str, str]:
        columns = self._schema.columns or [Column(name=f"x[{i}]", type="number") for i in range(_MOST_CELLS)]
        return {
            c.name: _cell(c, float(value)) for c, value in zip(columns[:_MOST_CELLS], values, strict=False)
        }


def _unscale(values: Any, scale: Scale) -> Any:
    squashed = values * scale.spread + scale.mean
    inner = np.minimum(np.abs(squashed), scale.knee)
    size = inner + np.expm1(np.minimum(np.abs(squashed) - inner, 100))
    return scale.pivot + scale.unit * np.sign(squashed) * size


def _cell(column: Column, value: float) -> str:
    if np.isnan(value):
        return "(missing)"
    if column.type == "category":
        code = int(value)
        if code >= len(column.values):
            return f"bucket {code - len(column.values)}"
        return "(other)" if code < 0 else column.values[code] or "(missing)"
    if column.type == "date":
        return datetime.fromtimestamp(round(min(max(value, -6e10), 2e11)), UTC).strftime("%Y-%m-%d %H:%M")
    if column.type == "flag":
        return "yes" if value > 0.5 else "no"
    return f"{value:{'.0f' if 1e5 <= abs(value) < 1e15 else '.5g'}} {column.unit}".strip()


def _picture(values: Array, low: float, high: float) -> str:
    shades = (np.nan_to_num(values.astype(np.float64)) - low) / (high - low or 1)
    planes = (255 * shades.clip(0, 1)).round().astype(np.uint8).reshape(-1, *values.shape[-2:])
    image = Image.fromarray(planes.transpose(1, 2, 0) if len(planes) == 3 else planes[0])
    image.thumbnail((_MOST_SIDE, _MOST_SIDE))
    image.save(file := io.BytesIO(), "PNG")
    return _PNG + base64.b64encode(file.getvalue()).decode()


def protection(job: Job) -> list[str]:
    """What stands between a device's update and the server."""
    sums = {"plain": [], "masked": ["masked sums"], "paillier": ["Paillier sums"]}[job.protection]
    sums = [f"{own}, which do not hide activations" for own in sums] if job.method in SPLIT_METHODS else sums
    noise = [f"clipping and noise for each {job.unit} (epsilon {job.epsilon:g})"] if job.unit else []
    noise += [f"decorrelation {job.decorrelation:g}"] if job.decorrelation else []
    return sums + noise + ["int8 rounding"] * (job.compress == "int8")


def _protection_text(result: dict[str, Any]) -> str:
    if result["protection"]:
        return f"The job's protection: {'; '.join(result['protection'])}."
    return "The job has no protection."


def _behind(view: dict[str, Any]) -> str:
    return counted(view["rows"], "row") + (f" on {view['devices']} devices" if view["devices"] > 1 else "")


def _interval(value: float, bounds: list[float], style: str) -> str:
    return f"{value:{style}} ({bounds[0]:{style}} to {bounds[1]:{style}})"


def _membership_rows(test: dict[str, Any]) -> list[list[str]]:
    rate, limit = test["false_positive_rate"], test["ceiling"]
    return [
        [
            "AUC",
            _interval(test["auc"], test["auc_interval"], ".3f"),
            "0.500",
            f"{limit['auc']:.3f}" if limit else "none",
        ],
        [
            f"Caught at {rate:.0%} false alarms",
            _interval(test["true_positive_rate"], test["true_positive_interval"], ".1%"),
            f"{rate:.1%}",
            f"{limit['true_positive_rate']:.1%}" if limit else "none",
        ],
    ]


def _membership_headings(test: dict[str, Any]) -> list[str]:
    return ["", f"Found ({test['confidence']:.0%} interval)", "Chance", "Epsilon's ceiling"]


def _membership_text(test: dict[str, Any]) -> str:
    if test["skipped"]:
        return f"Membership was not tested: {test['skipped']}."
    rows = f"{test['rows']:,} training rows from as many {'test' if test['against'] == 'test' else 'held-out'} rows"
    if test["verdict"] != "leaks":
        return f"The final model's fit did not tell {rows}."
    shift = " Test rows from another source would also cause this." if test["against"] == "test" else ""
    return f"The final model leaks membership: its fit tells {rows} better than chance.{shift}"


def _sketches(example: dict[str, Any], views: list[str]) -> str:
    """Pictures side by side in characters, which are twice as tall as wide."""
    columns = []
    for view in views:
        image = Image.open(io.BytesIO(base64.b64decode(example[view].removeprefix(_PNG))))
        levels = (
            np.asarray(image.convert("L").resize((18, 9), Image.Resampling.BOX), int) * len(_SHADES) // 256
        )
        columns.append([VIEWS[view].ljust(18), *("".join(_SHADES[n] for n in line) for line in levels)])
    return "\n".join(" " + " ".join(line) for line in zip(*columns, strict=True)) + "\n"


def _show_example(example: dict[str, Any], kind: str) -> None:
    views = [view for view in VIEWS if view in example]
    if kind == "pictures":
        terminal.say(_sketches(example, views))
    else:
        names = list(example["original"])[:_TERMINAL_CELLS]
        cells = ([name, *(example[view][name] for view in views)] for name in names)
        terminal.table(["", *(VIEWS[view] for view in views)], cells, numeric=True)


def _cut_text(cut: dict[str, Any]) -> str:
    if cut["skipped"]:
        return f"The cut was not tested: {cut['skipped']}."
    inputs, labels = cut["inputs"], cut["labels"]
    return (
        f"From the activations at {cut['cut']!r}, the edge rebuilt {inputs['recovered']} of {inputs['scored']} "
        f"rows. It got {labels['recovered']:.0%} of the labels ({labels['how']}), where chance gets "
        f"{labels['chance']:.0%}."
    )


def _cut_table(cut: dict[str, Any]) -> tuple[list[str], list[list[str]]]:
    metrics = [name for name in ("accuracy", "pr_auc", "r2") if name in cut["trials"][0]["metrics"]]
    rows = [
        [
            trial.get("defence", "this run") + f" at {trial['cut']!r}" * (trial["cut"] != cut["cut"]),
            trial["inputs"]["verdict"],
            f"{trial['inputs']['recovered']}/{trial['inputs']['scored']}",
            f"{trial['inputs']['error']:.2f}",
            f"{trial['labels']['recovered']:.0%}",
            *(wording.score(name, trial["metrics"].get(name)) for name in metrics),
        ]
        for trial in (cut, *cut["trials"])
    ]
    return [
        "Defence",
        "Inputs",
        "Rows",
        "Error",
        "Labels",
        *map(wording.METRICS.__getitem__, metrics),
    ], rows


def show(result: dict[str, Any]) -> None:
    rebuilt, test = result["reconstruction"], result["membership"]
    terminal.say(f"Audit of {result['description']}. {_protection_text(result)}")
    if cut := result["cut"]:
        terminal.say(_cut_text(cut))
        if not cut["skipped"]:
            _show_example(cut["examples"][0], cut["shown_as"])
            terminal.table(*_cut_table(cut))
            terminal.say(TRIALS)
    if rebuilt["skipped"] and not cut:
        terminal.say(f"No rows were rebuilt: {rebuilt['skipped']}.")
    elif not rebuilt["skipped"]:
        terminal.table(
            ["Rebuilding rows from", "Update", "Result", "Rows", "Decoys"],
            (
                [
                    SCENES[scene["name"]] if name == "unprotected" else "",
                    VIEWS[name].lower(),
                    view["verdict"],
                    f"{view['recovered']:,}/{view['scored']:,}",
                    f"{view['decoys_recovered']:,}/{view['decoys']:,}",
                ]
                for scene in rebuilt["scenes"]
                for name, view in scene["views"].items()
            ),
        )
        terminal.say(
            "Decoys were in no update, so they show what luck alone recovers. From one row, one step:"
        )
        _show_example(rebuilt["scenes"][0]["examples"][0], rebuilt["shown_as"])
    terminal.say(_membership_text(test))
    if not test["skipped"]:
        terminal.table(_membership_headings(test), _membership_rows(test), numeric=True)
    for text in (*result["notes"], result["caution"]):
        terminal.say(text)
    if result["page"]:
        terminal.say(f"Open {result['page']}. It holds real rows, so only you can read it; do not share it.")


def render(result: dict[str, Any]) -> str:
    test, membership = result["membership"], {}
    if not test["skipped"]:
        limit = [Line("epsilon's ceiling", test["ceiling"]["curve"], "second")] if test["ceiling"] else []
        lines = [Line("this test", test["curve"]), *limit, Line("chance", [(0, 0), (1, 1)], "guess")]
        membership = {
            "headings": _membership_headings(test),
            "rows": _membership_rows(test),
            "chart": chart("Training rows caught", "share of other rows falsely accused", lines),
        }
    return page(
        "audit.html",
        audit=result,
        protection=_protection_text(result),
        membership=membership,
        membership_text=_membership_text(test),
        cut_text=_cut_text,
        cut_table=_cut_table,
        trials=TRIALS,
        scenes=SCENES,
        views=VIEWS,
        behind=_behind,
    )
