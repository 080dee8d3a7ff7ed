"""Decides from the cells of all sites what each column is, or why it is left out."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from tierfed.data.schema import CYCLE_SECONDS, Column, ColumnType
from tierfed.data.tables.cells import Cells, encode
from tierfed.data.tables.dates import are_serials, is_date
from tierfed.data.tables.notation import is_number, split_units
from tierfed.data.words import TRUTH, fold, name_key, natural

MAX_VALUES = 128  # Categories that get an input of their own. Rarer ones share the buckets.
BUCKETS = 64
_FEW = 20
_MAX_GROUPS = 50  # An identifier with more values than this names things, not groups of them.
_FLAGGED_SHARE = 0.005
_SAMPLED_ROWS = 50_000
CATEGORY_ADVICE = ". If the column holds categories, name it in --categories"
_ID_WORDS = {"id", "uid", "udi", "uuid", "guid", "identifier", "mrn", "ssn"}
_ID_NAMES = re.compile(r"index|idx|#|unnamed: ?\d+|serial( n[a-z.]+)?|(row|user|patient|customer|record)id")
_COUNTER_NAMES = re.compile(r"column1|n|row|record|seq|sample|case|(.* )?(no|nr|num|number)\.?")


@dataclass(frozen=True)
class LeftOut:
    why: str
    identifies: bool = False


IDENTIFIER = LeftOut("an identifier", identifies=True)
UNIQUE_TEXT = LeftOut("text that differs in most rows", identifies=True)


def named_like_identifier(name: str) -> bool:
    words = re.findall(r"[^\W_]+", re.sub(r"([a-z])([A-Z])", r"\1 \2", name).casefold())
    return bool(_ID_WORDS & {*words[:1], *words[-1:]} or _ID_NAMES.fullmatch(name_key(name)))


def infer_type(sites: Sequence[Cells]) -> tuple[ColumnType, str]:
    """The type and unit of a column. If any site has mostly numbers, all must, or one is told its cell."""
    written = [cells for cells in sites if cells.texts is not None and not cells.gaps.all()]
    if not written:
        numbers = [cells.values for cells in sites if cells.texts is None]
        return "date" if numbers and are_serials(sites[0].name, numbers) else "number", ""
    plain = [cells.values for cells in sites if cells.texts is None and not np.isnan(cells.values).all()]
    texts = pl.concat([cells.clean.filter(~cells.gaps) for cells in written]).unique()
    numeric = is_number(texts)
    if numeric.all():
        some = [cells.table.notation.numbers(cells.clean.head(1000)).to_numpy() for cells in written]
        return "date" if are_serials(sites[0].name, [*plain, *some]) else "number", ""
    truths = len(texts) <= _FEW and all(fold(text) in TRUTH for text in texts)
    if truths and all((np.isin(values, (0, 1)) | np.isnan(values)).all() for values in plain):
        return "flag", ""
    if any(cells.share(is_date(cells.clean)) > 0.5 for cells in written):
        return "date", ""
    bare, units = split_units(texts)
    measured = is_number(bare)
    unit = units.filter(measured & (units != "")).value_counts(name="rows").sort("rows", units.name).tail(1)
    # One stray "12 kg" among bare numbers is not the column's unit.
    usual = str(unit.item(0, 0)) if unit.height and unit.item(0, 1) > max(1, numeric.sum() / 2) else ""
    many = measured.sum() > max(_FEW, len(texts) / 2)
    one_unit = measured.all() and (units == usual).all()
    if plain or many or one_unit or any(cells.share(is_number(cells.clean)) > 0.5 for cells in written):
        return "number", usual
    return "category", ""


def identifier(name: str, sites: Sequence[Cells], kind: ColumnType, *, private: bool) -> LeftOut | None:
    """Whether the column names rows. A number does only if its name says so: measurements can be unique too."""
    written = [cells for cells in sites if cells.texts is not None]
    if kind not in ("number", "category"):
        return None
    if written and (kind == "category" or named_like_identifier(name)):
        texts = pl.concat([cells.clean.filter(~cells.gaps) for cells in written]).unique()
        rows = sum(int(cells.counts[~cells.gaps.to_numpy()].sum()) for cells in written)
        mostly_unique = 2 * len(texts) > rows and (len(texts) > _FEW or len(texts) == rows >= _FEW / 2)
        if named_like_identifier(name) and not has_fractions(sites):
            return IDENTIFIER if private or len(texts) > _MAX_GROUPS or 2 * len(texts) > rows else None
        return UNIQUE_TEXT if kind == "category" and mostly_unique and not private else None
    if not private and not written and _COUNTER_NAMES.fullmatch(name_key(name)):
        counts = [np.sort(cells.values) for cells in sites if len(cells.values)]
        if sum(map(len, counts)) >= _FEW and all((np.diff(values) == 1).all() for values in counts):
            return LeftOut("a row counter", identifies=True)
    return None


def has_fractions(sites: Sequence[Cells]) -> bool:
    """Whether many cells have decimals, as an inner diameter called ID would."""
    pattern = r"^[+-]?[0-9]*[.,][0-9]*[1-9][0-9]*$"
    return any(c.texts is not None and c.share(c.clean.str.contains(pattern)) > 0.25 for c in sites)


def category_column(name: str, sites: Sequence[Cells], *, private: bool, watched: bool) -> Column | LeftOut:
    if private:
        return Column(name=name, type="category", buckets=BUCKETS)
    counts: Counter[str] = Counter()
    for cells in sites:
        counts.update(cells.categories())
    if len(counts) < 2 and not (watched and any(counts)):
        return LeftOut("the same in every row" if any(counts) else "empty")
    common = sorted(counts, key=lambda value: (-counts[value], value))[:MAX_VALUES]
    buckets = BUCKETS if len(counts) > MAX_VALUES else int(watched)
    return Column(name=name, type="category", values=tuple(sorted(common, key=natural)), buckets=buckets)


def numeric_column(
    column: Column, sites: Sequence[Cells], *, private: bool, watched: bool
) -> Column | LeftOut:
    """`column` with what its encoded values show."""
    dated = column.type == "date"
    if private:
        return column.model_copy(update={"flagged": True, "cycles": tuple(CYCLE_SECONDS) if dated else ()})
    # Only a column that looks empty or constant in a sample is read through.
    step = sum(len(cells.values) for cells in sites) // _SAMPLED_ROWS | 1
    sample = np.concatenate([cells.values[::step] for cells in sites])
    missing = np.isnan(sample).mean()
    if missing == 1 and all(np.isnan(cells.values).all() for cells in sites):
        return LeftOut("empty")
    if (
        not watched
        and (sample == sample[0]).all()
        and all((cells.values == sample[0]).all() for cells in sites)
    ):
        return LeftOut("the same in every row")
    cycles = []
    if dated:
        times = np.concatenate([cells.values for cells in sites])
        span, clocked = np.nanmax(times) - np.nanmin(times), np.nanmax(times % CYCLE_SECONDS["day"]) > 0
        cycles = ["day"] * bool(clocked) + [c for c in ("week", "year") if span > CYCLE_SECONDS[c] / 2]
    return column.model_copy(update={"flagged": bool(missing >= _FLAGGED_SHARE), "cycles": tuple(cycles)})


def draft_column(
    name: str, sites: Sequence[Cells], *, category: bool, private: bool, watched: bool = False
) -> Column | LeftOut:
    """Decides what a column is, and encodes the sites' cells accordingly. `category` is the user's word.

    A column that is `watched` for anomalies stays even if it never changes, and has a bucket for new values.
    """
    kind: ColumnType = "category"
    unit = ""
    if not category:
        kind, unit = infer_type(sites)
        if verdict := identifier(name, sites, kind, private=private):
            return verdict
        if watched and kind == "date":
            return LeftOut("a date, by which every later row would be an anomaly", identifies=True)
        if kind == "number" and named_like_identifier(name) and not has_fractions(sites):
            kind = "category"
    if kind == "category":
        column = category_column(name, sites, private=private, watched=watched)
        if isinstance(column, Column):
            encode(sites, column)
        return column
    column = Column(name=name, type=kind, unit=unit)
    encode(sites, column, CATEGORY_ADVICE)
    return numeric_column(column, sites, private=private, watched=watched)
