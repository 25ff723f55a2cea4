"""Filters: which items a search or a listing may return, by path prefix and by metadata.

An item's metadata is kept a second time as *tags*: pairs of a key and a value, both as plain text
and indexed. A user's filter is first turned into tags (`Filter.make`), and then checked against
the tags that one store has (`fit_filter`), so that a mistyped key is an error, not an empty result.
"""

import json
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from reelvec.errors import InputError
from reelvec.store.database import SqlFragment, path_range
from reelvec.store.reader import StoreReader
from reelvec.store.records import StoredWindow

_MAX_KEYS = 32
MAX_VALUES = 1000  # for each key
_OPERATOR = re.compile(r"[<>!~^=]+")
_WHOLE_NUMBER = re.compile(r"(-?(?:0|[1-9][0-9]*))(?:\.0+)?")  # 007 is a code, and no number
_MAX_DECIMALS = 18
_KEYS_SHOWN = 20
_TAG_MATCHES = "key = ? AND value IN (SELECT value FROM json_each(?))"


@dataclass(frozen=True)
class Filter:
    """A test that an item must pass.

    Attributes:
        prefix: What its path must start with.
        where: Pairs of a key and some values. It must have, for every key, one of the values.
    """

    prefix: str = ""
    where: tuple[tuple[str, tuple[str, ...]], ...] = ()

    @classmethod
    def make(cls, prefix: str | None, where: Mapping[str, Any] | None) -> "Filter":
        """Make a filter from a user's arguments, or raise `InputError`."""
        prefix = prefix or ""
        where = where or {}
        if not isinstance(where, Mapping):
            raise InputError(f"`where` must map keys to values, and cannot be {where!r:.80}")
        wanted: dict[str, list[str]] = {}
        for key, given in where.items():
            values = _checked_values(str(key), given)
            for tag_key, text in tags_of({str(key): values}):
                wanted.setdefault(tag_key, []).append(text)
        if len(wanted) > _MAX_KEYS or any(len(texts) > MAX_VALUES for texts in wanted.values()):
            raise InputError(f"a filter may have {_MAX_KEYS} keys, with {MAX_VALUES:,} values each")
        try:
            os.fsencode(prefix)
            json.dumps(wanted, ensure_ascii=False).encode()
        except UnicodeError:
            raise InputError("a filter is not valid Unicode") from None
        return cls(prefix, tuple((key, tuple(texts)) for key, texts in wanted.items()))


NO_FILTER = Filter()


class ListedItem(NamedTuple):
    """An item in the results, as `list_items` returns it."""

    id: int
    path: str
    metadata: dict[str, Any]


# From what users write to a filter.


def parse_where(pairs: Iterable[str]) -> dict[str, list[str]]:
    """Read KEY=VALUE texts. A key that comes again allows a further value."""
    where: dict[str, list[str]] = {}
    for pair in pairs:
        key, equals_sign, value = pair.partition("=")
        if not equals_sign:
            if operator := _OPERATOR.search(pair):
                raise _unsupported_operator(operator.group(), pair)
            raise InputError(f"cannot read the filter {pair[:80]!r}: give KEY=VALUE")
        where.setdefault(key, []).append(value)
    return where


def tags_of(metadata: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield the tags of some metadata. A list gives a tag for each of its values.

    Values compare as text, so 2024 and "2024" are one. A key's letter case does not count.
    """
    for key, given in metadata.items():
        for value in _as_list(given):
            if isinstance(value, float) and value.is_integer():
                value = int(value)
            if isinstance(value, str | int | float):
                text = _normalised(value) if isinstance(value, str) else json.dumps(value)
                yield _normalised(key).casefold(), text


def _checked_values(key: str, given: Any) -> list[str | int | float]:
    """Return the values that a user's filter allows for a key, or raise `InputError`."""
    values = [value.item() if isinstance(value, np.generic) else value for value in _as_list(given)]
    for value in values:
        if isinstance(value, Mapping) and value:  # as in {"views": {"gte": 5}} or {"$or": [...]}
            operator = key if key.startswith("$") else str(next(iter(value)))
            raise _unsupported_operator(operator, f"{key}: {given}")
    if not values or not all(isinstance(value, str | int | float) for value in values):
        raise InputError(f"the filter on {key[:80]!r} needs a text, a number or a list of them")
    return values


def _as_list(given: Any) -> list[Any] | tuple[Any, ...]:
    return given if isinstance(given, list | tuple) else [given]


def _normalised(text: str) -> str:
    """Undo differences that cannot be seen: decomposed accents, and other kinds of space."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def _unsupported_operator(operator: str, filter_text: str) -> InputError:
    return InputError(
        f"the operator {operator[:80]!r} in the filter {filter_text[:80]!r} is not supported: "
        "a filter only tests that a key has a value, or one of several"
    )


# A filter against what one store has.


def fit_filter(store: StoreReader, only: Filter) -> Filter:
    """Return the filter with its values as the store spells them.

    Raises `InputError` for a key that no item has, and for an operator. Only the store can tell
    an operator from a value: `age=>65` is a plain filter where some item's age is the text ">65".
    """
    where = []
    for key, values in only.where:
        if not store.has_row("SELECT 1 FROM tags WHERE key = ?", key):
            raise _unknown_key(store, key, values[0])
        spellings = [spelling for value in values for spelling in _spellings(value)]
        stored = _stored_values(store, key, spellings)
        for value in values:
            operator = _OPERATOR.match(value)
            if operator and value not in stored:
                raise _unsupported_operator(f"={operator.group()}", f"{key}={value}")
        where.append((key, stored))
    return replace(only, where=tuple(where))


def check_prefix(store: StoreReader, prefix: str) -> None:
    """Refuse a relative path, which no file could match. An imported id may look like one."""
    is_relative = prefix and not os.path.isabs(prefix) and "://" not in prefix
    if is_relative and not _has_prefix(store, prefix) and _has_prefix(store, os.sep):
        raise InputError(
            f"the prefix {prefix[:80]!r} is relative: give the start of an absolute path, "
            "as a hit spells it"
        )


def _has_prefix(store: StoreReader, prefix: str) -> bool:
    return store.has_row("SELECT 1 FROM items WHERE path >= ? AND path < ?", *path_range(prefix))


def _unknown_key(store: StoreReader, key: str, value: str) -> InputError:
    if _OPERATOR.search(key):  # `views>=100` was cut at its equals sign
        written = f"{key}={value}"
        return _unsupported_operator(_OPERATOR.findall(written)[0], written)
    keys = _first_keys(store, _KEYS_SHOWN + 1)
    if keys:
        hint = "the keys are " + ", ".join(repr(known[:80]) for known in keys[:_KEYS_SHOWN])
    else:
        hint = "the store has no metadata to filter on"
    if len(keys) > _KEYS_SHOWN:
        hint += " and more"
    return InputError(f"no item has the metadata key {key[:80]!r}: {hint}")


def _spellings(value: str) -> list[str]:
    """Return the texts that mean the same as a value.

    A table's cell is stored as its text, and programs write 2024 as 2024.0 or 2024.00 too.
    """
    number = _WHOLE_NUMBER.fullmatch(value)
    if not number:
        return [value]
    digits = number.group(1)
    with_decimals = [f"{digits}.{'0' * count}" for count in range(1, _MAX_DECIMALS + 1)]
    return [value, digits, *with_decimals]


def _stored_values(store: StoreReader, key: str, values: list[str]) -> tuple[str, ...]:
    """Return those of the values that some item has for this key."""
    rows = store.connection.execute(
        """SELECT DISTINCT wanted.value FROM json_each(?) AS wanted
        WHERE EXISTS (SELECT 1 FROM tags WHERE tags.key = ? AND tags.value = wanted.value)""",
        (json.dumps(values), key),
    )
    return tuple(value for (value,) in rows)


def _first_keys(store: StoreReader, limit: int) -> list[str]:
    """Return the store's first keys. It steps from key to key, as DISTINCT would read all tags."""
    rows = store.connection.execute(
        """WITH RECURSIVE known (name) AS (
            SELECT min(key) FROM tags
            UNION ALL SELECT (SELECT min(key) FROM tags WHERE key > name) FROM known
            WHERE name IS NOT NULL LIMIT ?
        ) SELECT name FROM known WHERE name IS NOT NULL""",
        (limit,),
    )
    return [key for (key,) in rows]


# What passes a filter.


def list_items(store: StoreReader, only: Filter, after: int, limit: int) -> list[ListedItem]:
    """Return a page of the items in the results that pass: those with the next ids past `after`."""
    condition = _item_condition(fit_filter(store, only))
    rows = store.connection.execute(
        f"""SELECT id, path, metadata FROM items
        WHERE id > ? AND sampling AND {condition.text} ORDER BY id LIMIT ?""",
        (after, *condition.values, limit),
    )
    return [
        ListedItem(item, os.fsdecode(path), store.parse_json(metadata))
        for item, path, metadata in rows
    ]


def passing_windows(store: StoreReader, only: Filter, ids: list[int]) -> list[StoredWindow]:
    """Return these windows, once for each item in the results that has them and passes."""
    return store.windows_with_items(ids, _item_condition(only))


def passing_samplings(store: StoreReader, only: Filter, limit: int = -1) -> NDArray[np.int64]:
    """Return the samplings of the items in the results that pass, in no order and with repeats."""
    samplings = _passing_samplings(only)
    # Python reads one long text several times as fast as a row for each.
    query = f"SELECT group_concat(sampling) FROM ({samplings.text} AND sampling LIMIT ?)"
    return np.fromstring(
        store.first_value(query, *samplings.values, limit) or "", np.int64, sep=","
    )


def _item_condition(only: Filter) -> SqlFragment:
    """Return the filter as a condition on a row of `items` that is at hand."""
    conditions = ["1"]
    values: list[object] = []
    if only.prefix:
        conditions.append("items.path >= ? AND items.path < ?")
        values += path_range(only.prefix)
    for key, wanted in only.where:
        conditions.append(f"EXISTS (SELECT 1 FROM tags WHERE item = items.id AND {_TAG_MATCHES})")
        values += [key, json.dumps(wanted)]
    return SqlFragment(" AND ".join(conditions), values)


def _passing_samplings(only: Filter) -> SqlFragment:
    """Return a query for the samplings of all items that pass.

    It starts from the tags of the first key, if there is one, so as not to visit every item.
    """
    if not only.where:
        condition = _item_condition(only)
        return SqlFragment(f"SELECT sampling FROM items WHERE {condition.text}", condition.values)
    (key, wanted), *other_keys = only.where
    condition = _item_condition(Filter(only.prefix, tuple(other_keys)))
    query = f"""SELECT sampling FROM (SELECT item FROM tags WHERE {_TAG_MATCHES}) AS tagged
        CROSS JOIN items ON id = tagged.item WHERE {condition.text}"""
    return SqlFragment(query, [key, json.dumps(wanted), *condition.values])
