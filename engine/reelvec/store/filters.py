"""Which items a search may return: by the start of the path, and by metadata."""

import json
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from reelvec.errors import InputError

MAX_KEYS, MAX_VALUES = 32, 1000
OPERATOR = re.compile(r"[<>!~^=]+")
_Sql = tuple[str, list[Any]]
_TAGGED = "key = ? AND value IN (SELECT value FROM json_each(?))"


@dataclass(frozen=True)
class Filter:
    """An item passes if it has, for every key in `where`, one of that key's values."""

    prefix: str = ""
    where: tuple[tuple[str, tuple[str, ...]], ...] = ()

    @classmethod
    def make(cls, prefix: str | None, where: Mapping[str, Any] | None) -> "Filter":
        if not isinstance(where or {}, Mapping):
            raise InputError(f"`where` must map keys to values, and cannot be {where!r:.80}")
        wanted: dict[str, list[str]] = {}
        for key, given in (where or {}).items():
            for tag_key, text in tags_of({str(key): _checked_values(str(key), given)}):
                wanted.setdefault(tag_key, []).append(text)
        if len(wanted) > MAX_KEYS or any(len(texts) > MAX_VALUES for texts in wanted.values()):
            raise InputError(f"a filter may have {MAX_KEYS} keys, with {MAX_VALUES:,} values each")
        try:
            os.fsencode(prefix or "")
            json.dumps(wanted, ensure_ascii=False).encode()
        except UnicodeError:
            raise InputError("a filter is not valid Unicode") from None
        return cls(prefix or "", tuple((key, tuple(texts)) for key, texts in wanted.items()))

    def test(self) -> _Sql:
        """Return a condition on a row of `items` that is at hand."""
        conditions, values = ["1"], list[Any]()
        if prefix := os.fsencode(self.prefix):
            conditions.append("items.path >= ? AND items.path < ?")
            values += [prefix, past_prefix(prefix)]
        for key, wanted in self.where:
            conditions.append(f"EXISTS (SELECT 1 FROM tags WHERE item = items.id AND {_TAGGED})")
            values += [key, json.dumps(wanted)]
        return " AND ".join(conditions), values

    def scan(self) -> _Sql:
        """Return a query for the samplings of all items that pass, which starts from an index."""
        condition, values = Filter(self.prefix, self.where[1:]).test()
        if not self.where:
            return f"SELECT sampling FROM items WHERE {condition}", values
        key, wanted = self.where[0]
        source = f"(SELECT item FROM tags WHERE {_TAGGED}) AS own CROSS JOIN items ON id = own.item"
        return f"SELECT sampling FROM {source} WHERE {condition}", [
            key,
            json.dumps(wanted),
            *values,
        ]


ALL = Filter()


def parse_where(pairs: Iterable[str]) -> dict[str, list[str]]:
    """Read KEY=VALUE texts. A key that comes again allows a further value."""
    where: dict[str, list[str]] = {}
    for pair in pairs:
        key, has_value, value = pair.partition("=")
        if not has_value:
            if operator := OPERATOR.search(pair):
                raise unsupported_operator(operator[0], pair)
            raise InputError(f"cannot read the filter {pair[:80]!r}: give KEY=VALUE")
        where.setdefault(key, []).append(value)
    return where


def unsupported_operator(operator: str, filter_text: str) -> InputError:
    return InputError(
        f"the operator {operator[:80]!r} in the filter {filter_text[:80]!r} is not supported: "
        "a filter only tests that a key has a value, or one of several"
    )


def _checked_values(key: str, given: Any) -> list[str | int | float]:
    """Return the values that a filter allows for a key."""
    listed = given if isinstance(given, list | tuple) else [given]
    values = [value.item() if isinstance(value, np.generic) else value for value in listed]
    for value in values:
        if isinstance(value, Mapping) and value:
            operator = key if key.startswith("$") else str(next(iter(value)))  # as in "$or"
            raise unsupported_operator(operator, f"{key}: {given}")
    if not values or not all(isinstance(value, str | int | float) for value in values):
        raise InputError(f"the filter on {key[:80]!r} needs a text, a number or a list of them")
    return values


def tags_of(metadata: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Values compare as text, so 2024 and "2024" are one. A list has each of its values."""
    for key, given in metadata.items():
        for value in given if isinstance(given, list | tuple) else [given]:
            if isinstance(value, float) and value.is_integer():
                value = int(value)
            if isinstance(value, str | int | float):
                text = _plain(value) if isinstance(value, str) else json.dumps(value)
                yield _plain(key).casefold(), text


def _plain(text: str) -> str:
    """Undo what cannot be seen: decomposed accents, and other kinds of space."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def past_prefix(prefix: bytes) -> bytes:
    """Return the first path that sorts after all with this prefix."""
    stem = prefix.rstrip(b"\xff")
    return stem[:-1] + bytes([stem[-1] + 1]) if stem else prefix + b"\xff" * 4096


# MERGED: A filter against the keys and values that a store has.

_WHOLE_NUMBER = re.compile(r"(-?(?:0|[1-9][0-9]*))(?:\.0+)?")  # 007 is a code, and no number
_MAX_DECIMALS = 18
_KEYS_SHOWN = 20


def fit_filter(store: Any, only: Filter) -> Filter:
    """Return the filter with its values as the store spells them.

    Raises `InputError` for a key that no item has, and for an operator. Only the store can tell
    one: `age=>65` is a plain filter where some item's age is the text ">65".
    """
    where = []
    for key, values in only.where:
        _check_key(store, key, values[0])
        stored = _stored_values(store, key, [text for v in values for text in _spellings(v)])
        for value in values:
            if (operator := OPERATOR.match(value)) and value not in stored:
                raise unsupported_operator(f"={operator[0]}", f"{key}={value}")
        where.append((key, stored))
    return replace(only, where=tuple(where))


def _check_key(store: Any, key: str, value: str) -> None:
    if store.connection.execute("SELECT 1 FROM tags WHERE key = ?", (key,)).fetchone():
        return
    if OPERATOR.search(key):  # `views>=100` was cut at its equals sign
        written = f"{key}={value}"
        raise unsupported_operator(OPERATOR.findall(written)[0], written)
    keys = _first_keys(store, _KEYS_SHOWN + 1)
    shown = ", ".join(repr(known[:80]) for known in keys[:_KEYS_SHOWN])
    more = " and more" if len(keys) > _KEYS_SHOWN else ""
    known = f"the keys are {shown}{more}" if keys else "the store has no metadata to filter on"
    raise InputError(f"no item has the metadata key {key[:80]!r}: {known}")


def _spellings(value: str) -> list[str]:
    """A table's cell is stored as its text, and programs write 2024 as 2024.0 or 2024.00 too."""
    number = _WHOLE_NUMBER.fullmatch(value)
    if not number:
        return [value]
    with_decimals = (f"{number[1]}.{'0' * count}" for count in range(1, _MAX_DECIMALS + 1))
    return [value, number[1], *with_decimals]


def _stored_values(store: Any, key: str, values: list[str]) -> tuple[str, ...]:
    rows = store.connection.execute(
        """SELECT DISTINCT wanted.value FROM json_each(?) AS wanted
        WHERE EXISTS (SELECT 1 FROM tags WHERE tags.key = ? AND tags.value = wanted.value)""",
        (json.dumps(values), key),
    )
    return tuple(value for (value,) in rows)


def _first_keys(store: Any, limit: int) -> list[str]:
    """Step from key to key: DISTINCT would read every item's tags."""
    rows = store.connection.execute(
        """WITH RECURSIVE known (name) AS (
            SELECT min(key) FROM tags
            UNION ALL SELECT (SELECT min(key) FROM tags WHERE key > name) FROM known
            WHERE name IS NOT NULL LIMIT ?
        ) SELECT name FROM known WHERE name IS NOT NULL""",
        (limit,),
    )
    return [key for (key,) in rows]


# MERGED: The items that a search can find, without a query.


class ListedItem(NamedTuple):
    id: int
    path: str
    metadata: dict[str, Any]


def list_items(store: Any, only: Filter, after: int, limit: int) -> list[ListedItem]:
    """Return those that pass, in the order of their ids, from the one past `after`."""
    condition, values = fit_filter(store, only).test()
    rows = store.connection.execute(
        f"""SELECT id, path, metadata FROM items
        WHERE id > ? AND sampling AND {condition} ORDER BY id LIMIT ?""",
        (after, *values, limit),
    )
    return [ListedItem(item, os.fsdecode(path), store.parsed(text)) for item, path, text in rows]


def check_prefix(store: Any, prefix: str) -> None:
    """Refuse a relative path, which no file could match. An imported id may look like one."""

    def is_known(start: str) -> bool:
        condition, values = Filter(start).test()
        query = f"SELECT 1 FROM items WHERE {condition}"
        return bool(store.connection.execute(query, values).fetchone())

    is_relative = prefix and not os.path.isabs(prefix) and "://" not in prefix
    if is_relative and not is_known(prefix) and is_known(os.sep):
        raise InputError(
            f"the prefix {prefix[:80]!r} is relative: give the start of an absolute path, "
            "as a hit spells it"
        )
