"""When two spellings of a name, category or label mean the same, and how messages list them."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

SHEET_ERRORS = ("#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!")
MISSING = frozenset({"", "?", "n/a", "na", "nan", "null", "<na>", "\\n", *SHEET_ERRORS})
# These can be real categories, so they mean "missing" only among numbers and dates.
NO_NUMBER = MISSING | {"none", "nat", "-", "--", ".", "\N{EN DASH}", "\N{EM DASH}"}
TRUTH = {"0": 0, "no": 0, "false": 0, "1": 1, "yes": 1, "true": 1}

_INVISIBLE = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0e-\x1f\u200b\ufeff]")
_WHOLE = re.compile(r"(-?\d+)[.,]0{1,2}")


def tidy(text: str) -> str:
    """`text` as it is shown: without stray spaces or invisible characters, and 1.0 as 1."""
    if not (text.isascii() and text.isprintable()):
        text = unicodedata.normalize("NFC", _INVISIBLE.sub("", text))
    text = " ".join(text.split())
    return whole[1] if text.endswith("0") and (whole := _WHOLE.fullmatch(text)) else text


def fold(text: str) -> str:
    """What all spellings of one value have in common."""
    return tidy(unicodedata.normalize("NFKC", text)).casefold()


def value_key(text: str, missing: Iterable[str] = ()) -> str:
    """`fold`, with every way to write a missing value as the empty text."""
    key = fold(text)
    return "" if key in MISSING or key in missing else key


@lru_cache(maxsize=2**16)  # Each table of a fleet asks for each of its columns many times.
def name_key(name: str) -> str:
    """What all spellings of one column name have in common."""
    return fold(name.replace("_", " "))


def number_text(value: float) -> str:
    return str(int(value)) if value.is_integer() else repr(value)


def natural(text: str) -> tuple[float, list[str | int]]:
    """A sort key that puts -1 before 0.5, and t2 before t10."""
    number = float(text) if re.fullmatch(r"-?\d+(\.\d+)?", text) else float("inf")
    pieces = re.split(r"([0-9]{1,18})", text)
    return number, [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)]


def quoted(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:57] + "...")


def listing(texts: Iterable[str], limit: int = 8) -> str:
    texts = list(texts)
    shown = ", ".join(map(quoted, texts[:limit]))
    return shown if len(texts) <= limit else f"{shown} and {len(texts) - limit:,} more"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"
