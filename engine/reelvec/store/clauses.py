"""Reads a user's `where` into clauses, and an item's metadata into the tags that they test.

A *tag* is a key and one value, both as plain text. Nothing here looks at a store.
"""

import json
import re
import unicodedata
from collections.abc import Iterator, Mapping
from datetime import date
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from reelvec.errors import InputError

SIGNS = {"eq": "=", "ne": "!=", "gt": ">", "gte": ">=", "lt": "<", "lte": "<="}  # by operator
OPERATOR_LIKE = re.compile(r"[<>!~^=]+")
_MAX_INTEGER_BITS = 4096

Value = str | int | float


class Clause(NamedTuple):
    """One operator of a filter. The key and the values are as the user wrote them."""

    key: str
    operator: str  # one of `SIGNS`
    values: tuple[Value, ...]  # `eq` asks for any of them, and the others must hold for each

    def written(self, value: Value) -> str:
        """Return the clause with one of its values, as a command line has it."""
        return f"{self.key}{SIGNS[self.operator]}{value}"


def clauses_of(where: Mapping[str, Any]) -> tuple[Clause, ...]:
    """Return a clause for each key and operator of a user's filter, or raise `InputError`."""
    if not isinstance(where, Mapping):
        raise InputError(f"`where` must map keys to values, and cannot be {where!r:.80}")
    clauses: dict[tuple[str, str], Clause] = {}  # keys that differ only in their case are one
    for name, given in where.items():
        key = str(name)
        operators = given if isinstance(given, Mapping) and given else {"eq": given}
        for operator, operand in operators.items():
            if operator not in SIGNS:
                raise unsupported_operator(str(operator), f"{key}: {given}")
            place = tag_key(key), operator
            earlier = clauses[place].values if place in clauses else ()
            clauses[place] = Clause(key, operator, (*earlier, *_checked_values(key, operand)))
    return tuple(clauses.values())


def unsupported_operator(operator: str, filter_text: str) -> InputError:
    return InputError(
        f"cannot use the operator {operator[:80]!r} in the filter {filter_text[:80]!r}: "
        f"a key may be followed by one of {' '.join(SIGNS.values())} or, in a mapping, "
        f"have the operators {', '.join(SIGNS)}"
    )


def tags_of(metadata: Mapping[str, Any], verbatim: bool = False) -> Iterator[tuple[str, str]]:
    """Yield the tags of some metadata. A list gives a tag for each of its values."""
    for key, given in metadata.items():
        for value in _as_list(given):
            if isinstance(value, Value):
                yield tag_key(key), tag_text(value, verbatim)


def tag_key(key: str) -> str:
    """Return a key as its tags have it. Its letter case does not count."""
    return _normalised(key).casefold()


def tag_text(value: Value, verbatim: bool = False) -> str:
    """Return a value as its tag has it, so that 2024, 2024.0 and "2024" are one.

    An upload's texts are `verbatim`: two tenants' names may differ only by a space.
    """
    if verbatim and isinstance(value, str):
        return value
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return _normalised(value) if isinstance(value, str) else json.dumps(value)


def _checked_values(key: str, given: Any) -> list[Value]:
    """Return the values that a user gave one operator, or raise `InputError`."""
    values = list(map(_plain, _as_list(given)))
    for value in values:
        if isinstance(value, Mapping) and value:  # as in {"$or": [...]}
            operator = key if key.startswith("$") else str(next(iter(value)))
            raise unsupported_operator(operator, f"{key}: {given}")
        if isinstance(value, int) and value.bit_length() > _MAX_INTEGER_BITS:
            raise InputError(f"a number in the filter on {key[:80]!r} is too large")
        if isinstance(value, str) and "\0" in value:  # SQLite's JSON would end the text there
            raise InputError(f"a text in the filter on {key[:80]!r} has a null character")
    if not values or not all(isinstance(value, Value) for value in values):
        raise InputError(
            f"the filter on {key[:80]!r} needs a text, a number, a date, a boolean or a list"
        )
    return values


def _plain(value: Any) -> Any:
    """Return a date or a decimal as the text that is stored for one, and NumPy's values as ours."""
    if isinstance(value, date | np.datetime64 | Decimal):
        return str(value)
    return value.item() if isinstance(value, np.generic) else value


def _as_list(given: Any) -> list[Any] | tuple[Any, ...]:
    return given if isinstance(given, list | tuple) else [given]


def _normalised(text: str) -> str:
    """Undo differences that cannot be seen: decomposed accents, and other kinds of space."""
    return " ".join(unicodedata.normalize("NFC", text).split())
