"""What a label means: its task, its classes, and each row's class number."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tierfed.core.arrays import Array, Floats, Ids
from tierfed.core.data_options import DataOptions
from tierfed.core.errors import InputError, nearest
from tierfed.data.corpus import Request
from tierfed.data.schema import ANOMALY_CLASSES, Schema, Task
from tierfed.data.words import TRUTH, counted, fold, listing, natural, number_text, tidy

NO_LABEL = -1  # The row's label is missing. For a regression that is NaN.
UNSEEN = -2  # The row's class is not one of the model's, so no prediction can be right.
MAX_CLASSES = 10_000
_MAX_AUTO_CLASSES = 20
NORMAL = ("0", "no", "false", "normal", "ok", "benign", "healthy", "good")


def tally(codes: Ids, count: int) -> Ids:
    """How often each of 0 to `count` - 1 occurs, leaving out -1. Blocks spare a copy of a long column."""
    totals = np.zeros(count + 1, np.int64)
    for start in range(0, len(codes), 1 << 18):
        totals += np.bincount(codes[start : start + (1 << 18)] + 1, minlength=count + 1)
    return totals[1:]


@dataclass(frozen=True)
class Labels:
    """One source's class labels: row `i` has `texts[codes[i]]`. A code of -1 or an empty text is missing."""

    source: str
    codes: Ids
    texts: Sequence[str]

    @classmethod
    def of(cls, source: str, values: Array) -> "Labels":
        distinct = np.unique(values)
        if distinct.dtype.kind == "f":
            texts = [number_text(value) if np.isfinite(value) else "" for value in distinct.tolist()]
        else:
            texts = [str(value) for value in distinct.tolist()]
        return cls(source, np.searchsorted(distinct, values), texts)

    @cached_property
    def counts(self) -> Counter[str]:
        """Rows for each spelling."""
        counts: Counter[str] = Counter()
        rows = tally(self.codes, len(self.texts))
        for text, count in zip(self.texts, rows.tolist(), strict=True):
            if count and tidy(text):
                counts[tidy(text)] += count
        return counts


def choose_task(numbers: Sequence[Floats], options: DataOptions, notices: list[str]) -> Task:
    """The task for a label that holds only numbers."""
    if options.task == "regress" and options.negative:
        raise InputError("`negative` makes two classes, so it cannot go with task=regress. Drop one of them.")
    if options.task != "auto":
        return options.task
    if options.negative:
        return "classify"
    for stop in (10_000, None):
        distinct = np.unique(np.concatenate([np.unique(part[:stop]) for part in numbers]))
        distinct = distinct[np.isfinite(distinct)]
        if len(distinct) > _MAX_AUTO_CLASSES:
            break
    whole = bool((distinct == np.round(distinct)).all())
    if len(distinct) <= 2:
        return "classify"
    if whole and len(distinct) <= _MAX_AUTO_CLASSES:
        notices.append("The label's few whole numbers are taken as classes. For amounts, use --task regress.")
        return "classify"
    if whole:
        notices.append(
            "The label's many whole numbers are taken as amounts. For classes, use --task classify."
        )
    return "regress"


def as_anomaly(schema: Schema) -> Schema:
    return schema.model_copy(update={"task": "anomaly", "classes": ANOMALY_CLASSES})


def _draft_classes(schema: Schema, parts: Sequence[Labels], request: Request) -> Schema:
    options, notices, private = request.options, request.notices, request.private
    counts: Counter[str] = Counter()
    for part in parts:
        counts.update(part.counts)
    truths = all(fold(text) in TRUTH for text in counts)
    spellings: dict[str, list[str]] = {}
    for text in sorted(counts, key=lambda text: (0 if private else -counts[text], text)):
        spellings.setdefault(_key(text, truths), []).append(text)
    for texts in spellings.values():
        if len(texts) > 1:
            notices.append(f"The labels {listing(texts)} are read as one class, {texts[0]!r}.")
    classes = tuple(spellings[key][0] for key in sorted(spellings, key=natural))

    for value in options.negative:
        if classes and _key(value, truths) not in spellings:
            raise InputError(
                f"--negative names {value!r}, but no row has that label.{nearest(value, classes)} "
                f"The labels are {listing(classes, 20)}."
            )
    if request.anomaly:
        normal = options.negative or tuple(c for c in classes if fold(c) in NORMAL)
        if not normal:
            raise InputError(
                f"Say which labels mean normal, with --negative. The labels are {listing(classes, 20)}."
            )
        if not options.negative:
            notices.append(f"Rows labelled {listing(normal)} are taken as normal. --negative names others.")
        return as_anomaly(schema).model_copy(update={"negative": normal})
    if options.negative:
        return schema.model_copy(update={"classes": ("no", "yes"), "negative": options.negative})
    if len(classes) > MAX_CLASSES or (len(classes) > 50 and 2 * len(classes) > counts.total()):
        raise InputError(
            f"The label has {len(classes):,} different values in {counts.total():,} rows, too many to learn as "
            f"classes (the limit is {MAX_CLASSES:,}, with two rows a class). Choose another label, merge "
            "classes with --negative, or use --task regress for amounts."
        )
    return schema.model_copy(update={"classes": classes})


def _key(text: str, truths: bool) -> str:
    key = fold(text)
    return str(TRUTH.get(key, key)) if truths else key


def class_numbers(labels: Labels, schema: Schema) -> Ids:
    """Each row's place in `schema.classes`, or NO_LABEL or UNSEEN."""
    known = schema.negative or schema.classes
    truths = all(fold(text) in TRUTH for text in known)
    places = {_key(text, truths): 0 if schema.negative else place for place, text in enumerate(known)}
    places |= {_key(text, truths): NO_LABEL for text in schema.ignored_classes}
    other = 1 if schema.negative else UNSEEN
    numbers = [places.get(_key(text, truths), other) if tidy(text) else NO_LABEL for text in labels.texts]
    return np.array([*numbers, NO_LABEL], np.int64)[labels.codes]


def classify(
    schema: Schema, sites: Sequence[Labels], tests: Sequence[Labels], request: Request
) -> tuple[Schema, list[Ids]]:
    """The schema with its classes, and class numbers for `sites` and then `tests`.

    A class that only the test data has is still a class, so that its rows count as errors and are not lost.
    """
    parts, notices = [*sites, *tests], request.notices
    if request.schema is None:
        schema = _draft_classes(schema, parts, request)
    numbers = [class_numbers(part, schema) for part in parts]
    for part, y in zip(parts, numbers, strict=True):
        if request.needs_label and (y == UNSEEN).any():
            new = [part.texts[code] for code in np.unique(part.codes[y == UNSEEN])]
            raise InputError(
                f"{part.source} has the labels {listing(new)}, which the earlier run's model lacks; it knows "
                f"{listing(schema.classes)}. Remove those rows, or train a new model."
            )
    if request.anomaly or (request.schema and not request.needs_label):
        return schema, numbers
    held = [set(np.flatnonzero(tally(y, len(schema.classes))).tolist()) for y in numbers]
    trained = set().union(*held[: len(sites)])
    if extra := sorted(set().union(*held) - trained):
        notices.append(
            f"Warning: only the test data has {counted(len(extra), 'class')} "
            f"({listing(schema.classes[c] for c in extra)}). The model cannot learn them, so their rows will "
            "count as errors. --negative can merge classes."
        )
    if not request.private:
        lacking = [
            f"{site.source} has no rows of {listing(schema.classes[c] for c in sorted(trained - own))}."
            for site, own in zip(sites, held, strict=False)
            if own and own != trained
        ]
        notices += lacking[:5] + [f"{len(lacking) - 5:,} more sites lack a class."] * (len(lacking) > 5)
    return schema, numbers


def labelled(y: Array) -> Array:
    """Which rows of a file have a label."""
    return np.isfinite(y) if y.dtype.kind == "f" else y != NO_LABEL
