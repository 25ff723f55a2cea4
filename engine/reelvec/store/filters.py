"""Filters: which items a search or a listing may return, by path prefix, metadata and facts.

An item's metadata is kept again as indexed *tags*, and its numbers, dates and booleans once more as
*quantities*. A user's filter is read into `clauses`, which are checked against one store to give
`criteria`, which `conditions` writes as SQL. Whatever is returned has been tested by its own tags.
"""

import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from reelvec.errors import InputError
from reelvec.store.clauses import (
    OPERATOR_LIKE,
    SIGNS,
    Clause,
    clauses_of,
    tag_key,
    unsupported_operator,
)
from reelvec.store.conditions import TAG_QUANTITIES, Criterion, joined, quantities_table
from reelvec.store.criteria import criteria_of, is_open_ended
from reelvec.store.database import SqlFragment, path_range
from reelvec.store.reader import StoreReader
from reelvec.store.records import StoredWindow

MAX_VALUES = 1000  # for each key and operator
_MAX_KEYS = 32
_SIGN = re.compile(r"!=|[<>]=|=|(?<=[^<>])[<>](?![<>])")
_OPERATORS = {sign: operator for operator, sign in SIGNS.items()}
# Where a sample of the items is drawn, as shares of the last id. Even steps could meet a pattern.
_SAMPLE_PLACES = np.sort(np.random.default_rng(0).random(64))


@dataclass(frozen=True)
class Filter:
    """A test that an item must pass.

    Attributes:
        prefix: What its path must start with.
        where: What must all hold of its metadata or its facts.
    """

    prefix: str = ""
    where: tuple[Clause, ...] = ()

    @classmethod
    def make(cls, prefix: str | None, where: Mapping[str, Any] | None) -> "Filter":
        """Make a filter from a user's arguments, or raise `InputError`."""
        made = cls(prefix or "", clauses_of(where or {}))
        keys = {tag_key(clause.key) for clause in made.where}
        if len(keys) > _MAX_KEYS or any(len(clause.values) > MAX_VALUES for clause in made.where):
            raise InputError(f"a filter may have {_MAX_KEYS} keys, with {MAX_VALUES:,} values each")
        try:
            os.fsencode(made.prefix)
            json.dumps(made.where, ensure_ascii=False).encode()
        except UnicodeError:
            raise InputError("a filter is not valid Unicode") from None
        return made


NO_FILTER = Filter()


class ListedItem(NamedTuple):
    """An item in the results, as `list_items` returns it."""

    id: int
    path: str
    metadata: dict[str, Any]


class Breadth(NamedTuple):
    """About how many of the items in the results pass a filter."""

    items: float
    share: float


class FittedFilter:
    """A filter on one snapshot of a store. Raises `InputError` if it makes no sense there."""

    def __init__(self, store: StoreReader, only: Filter) -> None:
        self._store = store
        self._prefix = only.prefix
        self._criteria = criteria_of(store, only.where)
        self._quantities = quantities_table(store) if only.where else TAG_QUANTITIES

    def items(self, after: int, limit: int) -> list[ListedItem]:
        """Return the items in the results that pass, and have the next ids past `after`."""
        # The first test only saves time, as it spares most items the second.
        tests = [self._condition(self._criteria, t) for t in (self._quantities, TAG_QUANTITIES)]
        condition = joined(" AND ", tests)
        rows = self._store.connection.execute(
            f"""SELECT id, path, metadata FROM items
            WHERE id > ? AND sampling AND {condition.text} ORDER BY id LIMIT ?""",
            (after, *condition.values, limit),
        )
        return [
            ListedItem(item, os.fsdecode(path), self._store.parse_json(metadata))
            for item, path, metadata in rows
        ]

    def windows(self, ids: list[int]) -> list[StoredWindow]:
        """Return these windows, once for each item in the results that has them and passes."""
        return self._store.windows_with_items(ids, self._condition(self._criteria, TAG_QUANTITIES))

    def samplings(self, limit: int = -1) -> NDArray[np.int64]:
        """Return the samplings of the items in the results that pass, unordered, with repeats.

        Some that no item has any longer may be among them.
        """
        samplings = self._samplings_query()
        # Python reads one long text several times as fast as a row for each.
        query = f"SELECT group_concat(sampling) FROM ({samplings.text} AND items.sampling LIMIT ?)"
        text = self._store.first_value(query, *samplings.values, limit)
        return np.fromstring(text or "", np.int64, sep=",")

    def breadth(self) -> Breadth:
        """Estimate how many items pass, in a time that does not grow with the store."""
        return self._breadth_of(self._condition(self._criteria, self._quantities))

    def _breadth_of(self, condition: SqlFragment) -> Breadth:
        last_id = self._store.first_value("SELECT max(id) FROM items") or 0
        ids = np.ceil(_SAMPLE_PLACES * last_id).astype(np.int64).tolist()
        [(passing, sampled)] = self._store.connection.execute(
            f"""SELECT count(CASE WHEN {condition.text} THEN 1 END), count(*)
            FROM json_each(?) AS drawn CROSS JOIN items ON items.id = drawn.value WHERE sampling""",
            (*condition.values, json.dumps(ids)),
        )
        return Breadth(passing / len(ids) * last_id, passing / max(sampled, 1))

    def _condition(self, criteria: Iterable[Criterion], quantities: str) -> SqlFragment:
        """Return the prefix and some criteria as a condition on a row of `items`."""
        parts = [criterion.condition(quantities) for criterion in criteria]
        if self._prefix:
            in_range = "items.path >= ? AND items.path < ?"
            parts.insert(0, SqlFragment(in_range, path_range(self._prefix)))
        return joined(" AND ", parts)

    def _samplings_query(self) -> SqlFragment:
        """Return a query for the samplings of all items that pass.

        It starts from the items that meet the narrowest criterion, so as not to visit every item.
        """
        listable = [criterion for criterion in self._criteria if not criterion.is_negated]
        if not listable:
            condition = self._condition(self._criteria, self._quantities)
            return condition.within("SELECT sampling FROM items WHERE {}")
        if len(listable) > 1:
            listable.sort(key=lambda one: self._breadth_of(one.condition(self._quantities)))
        narrowest = listable[0]
        others = [criterion for criterion in self._criteria if criterion is not narrowest]
        if not others and not self._prefix:
            samplings = narrowest.samplings(self._quantities)
            return samplings.within("SELECT sampling FROM ({}) AS items WHERE 1")
        listing = narrowest.listing(self._quantities)
        select = "SELECT items.sampling FROM ({}) AS listed CROSS JOIN items ON id = listed.item"
        return joined(
            " WHERE ", [listing.within(select), self._condition(others, self._quantities)]
        )


def parse_where(texts: Iterable[str]) -> dict[str, dict[str, list[str]]]:
    """Read texts such as KEY=VALUE and KEY>=VALUE into a mapping for `Filter.make`.

    An equality that comes again for a key allows a further value. All else must hold together.
    """
    where: dict[str, dict[str, list[str]]] = {}
    for text in texts:
        sign = _SIGN.search(text)
        if not sign:
            if operator := OPERATOR_LIKE.search(text):
                raise unsupported_operator(operator.group(), text)
            raise InputError(
                f"cannot read the filter {text[:80]!r}: give KEY=VALUE, or such as KEY>=VALUE"
            )
        operators = where.setdefault(text[: sign.start()], {})
        operators.setdefault(_OPERATORS[sign.group()], []).append(text[sign.end() :])
    return where


def list_items(store: StoreReader, only: Filter, after: int, limit: int) -> list[ListedItem]:
    """Return a page of the items in the results that pass: those with the next ids past `after`."""
    return FittedFilter(store, only).items(after, limit)


def passing_windows(store: StoreReader, only: Filter, ids: list[int]) -> list[StoredWindow]:
    """Return these windows, once for each item in the results that has them and passes."""
    return FittedFilter(store, only).windows(ids)


def check_prefix(store: StoreReader, prefix: str) -> None:
    """Refuse a relative path, which no file could match. An imported id may look like one."""
    is_relative = prefix and not os.path.isabs(prefix) and "://" not in prefix
    if not is_relative or is_open_ended(store):
        return
    if not _has_prefix(store, prefix) and _has_prefix(store, os.sep):
        raise InputError(
            f"the prefix {prefix[:80]!r} is relative: give the start of an absolute path, "
            "as a hit spells it"
        )


def _has_prefix(store: StoreReader, prefix: str) -> bool:
    return store.has_row("SELECT 1 FROM items WHERE path >= ? AND path < ?", *path_range(prefix))
