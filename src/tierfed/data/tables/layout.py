"""Finds the table in the first rows of a file: its title, header and units rows, and where data starts."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise

from tierfed.core.errors import InputError
from tierfed.data.sources import unique
from tierfed.data.words import NO_NUMBER, counted, fold, name_key, tidy

PREVIEW_ROWS = 120
MAX_COLUMNS = 20_000
_TOP_ROWS = 40
_POWERS = ("m2", "m3")
# Numbers in any style, with or without a unit, and dates and times.
_FIGURE = re.compile(r"[-+\u2212$€£¥ ]*([.,]?\d[\d.,:/' +tez-]*(\D{1,8}\d{0,4})?|0x[0-9a-f]+|inf(inity)?)")


@dataclass(frozen=True)
class Layout:
    names: list[str]
    header: int | None  # Rows are counted from 0 here, and from 1 in messages.
    start: int
    notices: list[str]

    def described(self) -> list[str]:
        header = "no header" if self.header is None else f"header in row {self.header + 1}"
        return [header, f"data from row {self.start + 1}"]


def column_names(cells: Sequence[str]) -> list[str]:
    return unique([tidy(cell) or f"column{place}" for place, cell in enumerate(cells, 1)], name_key)


def is_figure(cell: str) -> bool:
    return bool(_FIGURE.fullmatch(cell))


class _Preview:
    """Folded cells, and what the rows near the end say each column holds."""

    def __init__(self, rows: Sequence[Sequence[str]], missing: Collection[str]) -> None:
        self.rows = {at: cells for at, row in enumerate(rows) if any(cells := [fold(cell) for cell in row])}
        self.absent = NO_NUMBER | set(missing)
        body = list(self.rows.values())[len(self.rows) // 2 :]
        self.fields = Counter(map(len, reversed(body))).most_common(1)[0][0]
        columns = [[row[at] for row in body if at < len(row) and row[at]] for at in range(self.fields)]
        self.used = [at for at, cells in enumerate(columns) if cells]
        known = [[cell for cell in cells if cell not in self.absent] for cells in columns]
        self.numeric = {at for at in self.used if 2 * sum(map(is_figure, known[at])) > len(known[at])}

    def tally(self, row: int) -> tuple[int, int]:
        """How many of the row's cells in numeric columns are words, and how many are figures."""
        cells = [c for at, c in enumerate(self.rows[row]) if at in self.numeric and c not in self.absent]
        figures = sum(map(is_figure, cells))
        return len(cells) - figures, figures

    def recurring(self, row: int) -> int:
        """How many of the row's cells in text columns appear again below it."""
        below = [cells for at, cells in self.rows.items() if at > row]
        return sum(
            any(other[at : at + 1] == [cell] for other in below)
            for at, cell in enumerate(self.rows[row])
            if cell and at not in self.numeric
        )

    def is_full(self, row: int) -> bool:
        filled = sum(map(bool, self.rows[row]))
        return filled >= min(2, len(self.used)) and filled >= 0.6 * len(self.used)

    def is_data(self, row: int) -> bool:
        words, figures = self.tally(row)
        if words:
            return figures > words and self.recurring(row) > 0
        return figures > 0 or self.recurring(row) > 0

    def is_numbered_header(self, row: int) -> bool:
        """Whether the cells count up, as with 0, 1, 2 or wavelengths, which no other row's do."""

        def counts_up(cells: list[str]) -> bool:
            values = [float(cell) for cell in cells if re.fullmatch(r"\d+(\.\d+)?", cell)]
            steps = {round(b - a, 6) for a, b in pairwise(values)}
            enough = len(values) >= (3 if values[:1] == [0] else 5)
            return enough and len(values) >= len(cells) - 2 and len(steps) == 1 and min(steps) > 0

        others = (cells for at, cells in self.rows.items() if at != row)
        return len(self.rows) > 3 and counts_up(self.rows[row]) and not any(map(counts_up, others))

    def header(self, expected: Collection[str]) -> int | None:
        top = list(self.rows)[:_TOP_ROWS]
        if expected:
            matches = {row: len(set(map(name_key, self.rows[row])) & set(expected)) for row in top}
            if 2 * max(matches.values()) > len(expected):
                return max(top, key=matches.__getitem__)
        candidates = []
        for row in filter(self.is_full, top):
            if self.is_numbered_header(row):
                return row
            if not self.numeric:
                return row if 4 * self.recurring(row) <= len(self.used) - 1 else None
            if self.is_data(row):
                break
            if self.tally(row)[0]:
                candidates.append(row)
        # Rows of group names and of units repeat themselves or have gaps; names do not.
        return max(candidates, key=lambda row: len(set(self.rows[row]) - {""}), default=None)

    def is_units(self, row: int, header: int) -> bool:
        words, figures = self.tally(row)
        if not words or figures or self.recurring(row) or row == max(self.rows):
            return False
        cells = [cell for cell in self.rows[row] if cell not in self.absent]
        if any(f"{cells[0]}{bracket}" in name for name in self.rows[header] for bracket in "])"):
            return True
        # A failed first reading is words too: it repeats one, such as "error", or has a serial number.
        repeats = len(set(cells)) == 1 and re.fullmatch(r"[a-z ]{3,}", cells[0])
        return not repeats and not any(
            re.fullmatch(r"[a-z _-]*\d+", c) and c[-2:] not in _POWERS for c in cells
        )

    def is_title(self, row: int) -> bool:
        words, figures = self.tally(row)
        short = len(self.rows[row]) < self.fields
        return not self.is_full(row) and not self.is_data(row) and (short or words > figures)


def find_layout(
    source: str,
    rows: Sequence[Sequence[str]],
    header_row: int | None,
    expected: Collection[str],
    missing: Collection[str],
) -> Layout:
    """The layout of a file that starts with `rows`. `expected` has the keys of names known from training."""
    if not any(tidy(cell) for row in rows for cell in row):
        raise InputError(f"{source} is empty. Check that it was exported in full.")
    if (widest := max(map(len, rows))) > MAX_COLUMNS:
        raise InputError(
            f"{source} has {widest:,} columns, and the limit is {MAX_COLUMNS:,}. Save it as .npz."
        )
    preview = _Preview(rows, missing)
    header = preview.header(expected) if header_row is None else header_row - 1 if header_row else None
    if header is not None and header not in preview.rows:
        raise InputError(f"Row {header + 1} of {source} is empty, so it is no header. Change --header-row.")

    width = max(preview.used, default=0) + 1
    if header is None:
        start = 0 if header_row == 0 else next((r for r in preview.rows if not preview.is_title(r)), 0)
        cells = [""] * preview.fields
    else:
        start, cells = header + 1, list(rows[header])
        for row in [row for row in preview.rows if row > header][:2]:
            if not preview.is_units(row, header):
                break
            start = row + 1
        if len(cells) < width:
            raise InputError(
                f"The header of {source} (row {header + 1}) has {counted(len(cells), 'name')}, but its rows have "
                f"{width} fields. Name every column, or set --separator or --header-row."
            )
        cells += [""] * (preview.fields - len(cells))
    skipped = ", ".join(str(row + 1) for row in preview.rows if row < start and row != header)
    notices = [f"Skipped as titles or units in {source}: row {skipped}."] if skipped else []
    return Layout(column_names(cells), header, start, notices)
