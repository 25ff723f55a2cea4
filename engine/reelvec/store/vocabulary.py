"""A filter against the keys and values that a store has."""

import json
import re
from dataclasses import replace

from reelvec.errors import InputError
from reelvec.store.filters import OPERATOR, Filter, unsupported_operator
from reelvec.store.reader import Reader

_WHOLE_NUMBER = re.compile(r"(-?(?:0|[1-9][0-9]*))(?:\.0+)?")  # 007 is a code, and no number
_MAX_DECIMALS = 18
_KEYS_SHOWN = 20


def fit_filter(store: Reader, only: Filter) -> Filter:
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


def _check_key(store: Reader, key: str, value: str) -> None:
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


def _stored_values(store: Reader, key: str, values: list[str]) -> tuple[str, ...]:
    rows = store.connection.execute(
        """SELECT DISTINCT wanted.value FROM json_each(?) AS wanted
        WHERE EXISTS (SELECT 1 FROM tags WHERE tags.key = ? AND tags.value = wanted.value)""",
        (json.dumps(values), key),
    )
    return tuple(value for (value,) in rows)


def _first_keys(store: Reader, limit: int) -> list[str]:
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
