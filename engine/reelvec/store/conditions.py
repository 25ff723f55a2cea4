"""Writes a filter's criteria as SQL.

A criterion may be met in three ways: by a tag's text, by the quantity that a tag stands for, or by
a fact of the item's content. Each way can be tested on an item at hand, or list its own items.
"""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from reelvec.media.sampling import MICROSECONDS
from reelvec.store.database import SqlFragment, has_filter_indexes
from reelvec.store.quantities import Edge, Kind, Span
from reelvec.store.reader import StoreReader

# What the table `quantities` holds, worked out row by row. It is slower, and never out of date.
TAG_QUANTITIES = "(SELECT key, quantity_code(value) AS value, item FROM tags)"
_MAX_INTEGER = 2**63 - 1
_ITS_FACTS = """SELECT 1 FROM samplings CROSS JOIN facts ON facts.content = samplings.content
    WHERE samplings.id = items.sampling"""
_SAMPLINGS_BY_FACTS = "facts CROSS JOIN samplings ON samplings.content = facts.content"
_HAS_KEY = "EXISTS (SELECT 1 FROM tags WHERE item = items.id AND +key = ?)"


class FactColumn(NamedTuple):
    """Where the table `facts` keeps what a filter asks for by some key."""

    name: str
    kind: Kind | None  # None for a text
    scale: int = 1  # how many of the column's units make one of the filter's


FACT_COLUMNS = {
    "taken": FactColumn("taken_us", "date"),
    "duration": FactColumn("duration_us", "number", MICROSECONDS),
    "width": FactColumn("width", "number"),
    "height": FactColumn("height", "number"),
    "kind": FactColumn("kind", None),
}


@dataclass(frozen=True)
class Criterion:
    """What an item must have under one key: one of some texts, or a quantity in one of some spans.

    Attributes:
        key: The key, as tags have it.
        is_tagged: Whether any item's metadata has the key.
        texts: The texts that its metadata may have.
        spans: The spans that its metadata may lie in.
        fact_texts: The texts that its fact may have, which counts if its metadata lacks the key.
        fact_spans: The spans that this fact may lie in.
        is_negated: Whether it must have none of these instead.
    """

    key: str
    is_tagged: bool
    texts: Sequence[str] = ()
    spans: Sequence[Span] = ()
    fact_texts: Sequence[str] = ()
    fact_spans: Sequence[Span] = ()
    is_negated: bool = False

    def condition(self, quantities: str) -> SqlFragment:
        """Return it as a condition on a row of `items`. `quantities` is the table to ask."""
        ways = []
        if self.texts:
            ways.append(self._text_test().within(_exists_in("tags")))
        if self.spans:  # the plus keeps SQLite from going through all the items in the range
            ways.append(self._span_test("+key").within(_exists_in(quantities)))
        if self.key in FACT_COLUMNS:
            ways.append(self._fact_test().within(f"EXISTS ({_ITS_FACTS} AND {{}})"))
        is_met = joined(" OR ", ways, if_none="0").within("({})")
        if not self.is_negated:
            return is_met
        if self.key not in FACT_COLUMNS:
            return is_met.within("NOT {}")
        # An item whose facts are not recorded may well have the value.
        is_known = SqlFragment(f"({_HAS_KEY} OR EXISTS ({_ITS_FACTS}))", [self.key])
        return joined(" AND NOT ", [is_known, is_met])

    def listing(self, quantities: str) -> SqlFragment:
        """Return a query for the `item` and `sampling` of all that meet it, from the indexes."""
        assert not self.is_negated
        ways = []
        if self.texts:
            ways.append(self._text_test().within(_items_in("tags")))
        if self.spans and self.is_tagged:
            ways.append(self._span_test("key").within(_items_in(quantities)))
        if self.key in FACT_COLUMNS:
            query = f"""SELECT items.id AS item, sampling FROM {_SAMPLINGS_BY_FACTS}
                CROSS JOIN items ON sampling = samplings.id WHERE {{}}"""
            ways.append(self._fact_test().within(query))
        return joined(" UNION ALL ", ways, if_none="SELECT 0 AS item, 0 AS sampling")

    def samplings(self, quantities: str) -> SqlFragment:
        """Return a query for the `sampling` alone. For a fact, it takes half as long as `listing`.

        It may then also give samplings that no item has any longer.
        """
        if self.is_tagged:
            return self.listing(quantities)
        query = f"SELECT samplings.id AS sampling FROM {_SAMPLINGS_BY_FACTS} WHERE {{}}"
        return self._fact_test().within(query)

    def _text_test(self) -> SqlFragment:
        test = "key = ? AND found.value IN (SELECT value FROM json_each(?))"
        return SqlFragment(test, [self.key, json.dumps(self.texts)])

    def _span_test(self, key_column: str) -> SqlFragment:
        in_spans = _in_ranges("found.value", [span.codes() for span in self.spans])
        return SqlFragment(f"{key_column} = ? AND {in_spans.text}", [self.key, *in_spans.values])

    def _fact_test(self) -> SqlFragment:
        column = FACT_COLUMNS[self.key]
        if column.kind:
            ranges = [
                (_next_integer(span.low, column.scale), _next_integer(span.high, column.scale))
                for span in self.fact_spans
                if span.kind == column.kind
            ]
            test = _in_ranges(f"facts.{column.name}", ranges)
        else:
            in_texts = f"facts.{column.name} IN (SELECT value FROM json_each(?))"
            test = SqlFragment(in_texts, [json.dumps(self.fact_texts)])
        if self.is_tagged:
            return joined(" AND NOT ", [test, SqlFragment(_HAS_KEY, [self.key])])
        return test


def quantities_table(store: StoreReader) -> str:
    """Return the fastest table of a store's quantities. A writer may yet have to fill its own."""
    return "quantities" if has_filter_indexes(store.connection) else TAG_QUANTITIES


def joined(separator: str, parts: Iterable[SqlFragment], if_none: str = "1") -> SqlFragment:
    parts = list(parts)
    text = separator.join(part.text for part in parts) or if_none
    return SqlFragment(text, [value for part in parts for value in part.values])


def _exists_in(table: str) -> str:
    return f"EXISTS (SELECT 1 FROM {table} AS found WHERE item = items.id AND {{}})"


def _items_in(table: str) -> str:
    return f"SELECT item, sampling FROM {table} AS found CROSS JOIN items ON id = item WHERE {{}}"


def _in_ranges(column: str, ranges: list[tuple[str, str]] | list[tuple[int, int]]) -> SqlFragment:
    """Return the test that a column is in one of some ranges, each without its upper end."""
    if not ranges:
        return SqlFragment("0", [])
    lows, highs = zip(*ranges, strict=True)
    overall = SqlFragment(f"{column} >= ? AND {column} < ?", [min(lows), max(highs)])
    if len(ranges) == 1:
        return overall
    in_any = f"""EXISTS (SELECT 1 FROM json_each(?) AS span
        WHERE {column} >= json_extract(span.value, '$[0]')
        AND {column} < json_extract(span.value, '$[1]'))"""
    return joined(" AND ", [overall, SqlFragment(in_any, [json.dumps(ranges)])])


def _next_integer(edge: Edge, scale: int) -> int:
    """Return the first integer past an edge, in units of which `scale` make one."""
    limit = Decimal(_MAX_INTEGER // scale - 1)
    scaled = Fraction(max(-limit, min(edge.number, limit))) * scale
    return math.floor(scaled) + 1 if edge.is_after else math.ceil(scaled)
