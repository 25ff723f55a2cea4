"""Quantities: the numbers, dates and booleans that a text may stand for, and spans of them.

A store indexes a quantity by its *code*, a text that sorts as the quantity does. SQLite's own
numbers would not do, as they round an integer of more than 64 bits.
"""

import re
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import lru_cache
from typing import Literal, NamedTuple

Kind = Literal["number", "date", "boolean"]

BOOLEAN_SPELLINGS = {True: ("true", "True", "TRUE"), False: ("false", "False", "FALSE")}
_BOOLEANS = {text: truth for truth, texts in BOOLEAN_SPELLINGS.items() for text in texts}
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?", re.ASCII)
_DATE = re.compile(
    r"\d{4}-\d\d-\d\d(?P<time>[T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[-+]\d\d(:?\d\d)?)?)?", re.ASCII
)
_MAX_CHARACTERS = 400  # enough for any float, written out
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_DAY_US = timedelta(days=1) // _MICROSECOND
_EXPONENT_BIAS = 5000  # so that every exponent has four digits and no sign
_REVERSED_DIGITS = str.maketrans("0123456789", "9876543210")


class Edge(NamedTuple):
    """A cut through the line of numbers, just before one of them or just after it."""

    number: Decimal
    is_after: bool = False


class Span(NamedTuple):
    """The quantities of one kind between two edges. A date counts microseconds since 1970."""

    kind: Kind
    low: Edge = Edge(Decimal("-Infinity"))
    high: Edge = Edge(Decimal("Infinity"))

    def bounded(self, operator: str, bound: "Span") -> "Span":
        """Return the part of it that is `gt`, `gte`, `lt` or `lte` all of another span."""
        if operator in ("gt", "gte"):
            return self._replace(low=max(self.low, bound.high if operator == "gt" else bound.low))
        return self._replace(high=min(self.high, bound.low if operator == "lt" else bound.high))

    def codes(self) -> tuple[str, str]:
        """Return the values for `code >= ? AND code < ?` that select its quantities."""
        return _edge_code(self.kind, self.low), _edge_code(self.kind, self.high)


def span_of(text: str) -> Span | None:
    """Return what a text stands for, if it is a quantity.

    A date with no time spans its whole day. One with no zone is in UTC.
    """
    if len(text) > _MAX_CHARACTERS:
        return None
    if text in _BOOLEANS:
        return _point("boolean", Decimal(_BOOLEANS[text]))
    if _NUMBER.fullmatch(text):
        return _point("number", Decimal(text))
    if not (date := _DATE.fullmatch(text)):
        return None
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:  # such as the 30th of February
        return None
    start_us = (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // _MICROSECOND
    if date["time"]:
        return _point("date", Decimal(start_us))
    return Span("date", Edge(Decimal(start_us)), Edge(Decimal(start_us + _DAY_US)))


@lru_cache(1024)  # a query asks once for each of its bounds, and many items share a value
def quantity_code(text: str) -> str | None:
    """Return the code of a stored text, if it is a quantity. A day counts as its first moment."""
    span = span_of(text)
    return _edge_code(span.kind, span.low) if span else None


def _point(kind: Kind, number: Decimal) -> Span:
    return Span(kind, Edge(number), Edge(number, is_after=True))


def _edge_code(kind: Kind, edge: Edge) -> str:
    """Return the kind's initial and the sortable number. A space sorts before any further digit."""
    return kind[0] + _sortable(edge.number) + (" " if edge.is_after else "")


def _sortable(number: Decimal) -> str:
    """Return a text that sorts as the number does: its sign, its exponent and its digits."""
    if number.is_infinite():
        return "" if number < 0 else "~"
    if number == 0:
        return "1"
    digits = "".join(map(str, number.as_tuple().digits)).rstrip("0")
    magnitude = f"{number.adjusted() + _EXPONENT_BIAS}{digits}"
    if number > 0:
        return f"2{magnitude}"
    return f"0{magnitude.translate(_REVERSED_DIGITS)}~"  # the tilde puts -1 after -1.5
