"""Checks a filter's clauses against what one store has, and turns them into criteria.

So a mistyped key, or a bound of the wrong kind, is an error and not an empty result. A store of
uploads is the exception: a service's search must not fail because no item has a key just now.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from reelvec.errors import InputError
from reelvec.media.facts import KINDS
from reelvec.store.clauses import (
    OPERATOR_LIKE,
    SIGNS,
    Clause,
    Value,
    tag_key,
    tag_text,
    unsupported_operator,
)
from reelvec.store.conditions import FACT_COLUMNS, Criterion, quantities_table
from reelvec.store.quantities import BOOLEAN_SPELLINGS, Kind, Span, span_of
from reelvec.store.reader import StoreReader

_WHOLE_NUMBER = re.compile(r"(-?(?:0|[1-9][0-9]*))(?:\.0+)?")  # 007 is a code, and not 7
_MAX_DECIMALS = 18
_KEYS_SHOWN = 20


def criteria_of(store: StoreReader, clauses: Iterable[Clause]) -> list[Criterion]:
    """Return what an item of this store must meet, or raise `InputError`."""
    criteria = []
    bounds = defaultdict(list)  # by key
    for written in clauses:
        clause = _with_known_key(store, written)
        if clause.operator in ("eq", "ne"):
            criteria.append(_equality(store, clause))
        else:
            bounds[tag_key(clause.key)].append(clause)
    return criteria + [_range(store, key, its_bounds) for key, its_bounds in bounds.items()]


# Keys.


def _with_known_key(store: StoreReader, clause: Clause) -> Clause:
    """Return the clause if the store has its key.

    Only the store can tell an operator from a key: `wow!=yes` may ask for the key "wow!".
    """
    key = tag_key(clause.key)
    if _has_tags(store, key) or _has_facts(store, key):
        return clause
    pairs = [clause.written(value).partition("=") for value in clause.values]
    longer_key, *other_keys = {key if equals_sign else "" for key, equals_sign, _ in pairs}
    if longer_key and not other_keys and _has_tags(store, tag_key(longer_key)):
        return Clause(longer_key, "eq", tuple(value for _, _, value in pairs))
    if is_open_ended(store) and not OPERATOR_LIKE.search(key):
        return clause
    raise _unknown_key(store, clause)


def is_open_ended(store: StoreReader) -> bool:
    """Say whether a store has uploads, whose keys and values come and go, or has nothing yet."""
    return _has_uploads(store) or not store.has_row("SELECT 1 FROM items")


def _has_uploads(store: StoreReader) -> bool:
    return store.has_row("SELECT 1 FROM uploads")


def _is_tagged(store: StoreReader, key: str) -> bool:
    """Say whether to look for a key in the items' metadata, and not only in their facts."""
    return key not in FACT_COLUMNS or _has_tags(store, key)


def _has_tags(store: StoreReader, key: str) -> bool:
    return store.has_row("SELECT 1 FROM tags WHERE key = ?", key)


def _has_facts(store: StoreReader, key: str) -> bool:
    return key in FACT_COLUMNS and store.has_row("SELECT 1 FROM facts")


def _unknown_key(store: StoreReader, clause: Clause) -> InputError:
    key = tag_key(clause.key)
    if OPERATOR_LIKE.search(key):  # `views~=100` was cut at its equals sign
        written = clause.written(clause.values[0])
        return unsupported_operator(OPERATOR_LIKE.findall(written)[0], written)
    keys = _first_keys(store, _KEYS_SHOWN + 1)
    if key in FACT_COLUMNS:
        hint = "run `reelvec index` on the files again to record it"
    elif keys:
        hint = "the keys are " + ", ".join(repr(known[:80]) for known in keys[:_KEYS_SHOWN])
        hint += " and more" if len(keys) > _KEYS_SHOWN else ""
    else:
        hint = "the store has no metadata to filter on"
    if store.has_row("SELECT 1 FROM facts"):
        hint += f"; files also have {', '.join(FACT_COLUMNS)}"
    return InputError(f"no item has the metadata key {key[:80]!r}: {hint}")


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


# `eq` and `ne`.


def _equality(store: StoreReader, clause: Clause) -> Criterion:
    """Only the store can tell an operator from a value: `age=>65` may ask for the text ">65"."""
    key = tag_key(clause.key)
    is_tagged = _is_tagged(store, key)
    verbatim = _has_uploads(store)
    texts = [tag_text(value, verbatim) for value in clause.values]
    stored = _stored_texts(store, key, [each for text in texts for each in _spellings(text)])
    is_checked = not is_open_ended(store)
    spans = []
    for value, text in zip(clause.values, texts, strict=True):
        if is_checked and (operator := OPERATOR_LIKE.match(text)) and text not in stored:
            sign = SIGNS[clause.operator] + operator.group()
            raise unsupported_operator(sign, clause.written(text))
        if is_checked and not is_tagged:
            _check_fact_value(key, text)
        span = span_of(text)
        is_fraction = isinstance(value, float) and not value.is_integer()
        if span and (span.kind == "date" or is_fraction):  # as a text, 1.10 may be a version
            spans.append(span)
    return Criterion(
        key,
        is_tagged,
        texts=stored,
        spans=spans,
        fact_texts=texts,
        fact_spans=list(filter(None, map(span_of, texts))),
        is_negated=clause.operator == "ne",
    )


def _spellings(text: str) -> Iterator[str]:
    """Yield the texts that mean the same as a value.

    A table's cell is stored as its text, and programs write 2024 as 2024.0 and true as TRUE.
    """
    yield text
    if number := _WHOLE_NUMBER.fullmatch(text):
        yield number[1]
        yield from (f"{number[1]}.{'0' * count}" for count in range(1, _MAX_DECIMALS + 1))
    for spellings in BOOLEAN_SPELLINGS.values():
        if text in spellings:
            yield from spellings


def _stored_texts(store: StoreReader, key: str, texts: list[str]) -> list[str]:
    """Return those of the texts that some item has for this key."""
    rows = store.connection.execute(
        """SELECT DISTINCT wanted.value FROM json_each(?) AS wanted
        WHERE EXISTS (SELECT 1 FROM tags WHERE tags.key = ? AND tags.value = wanted.value)""",
        (json.dumps(texts), key),
    )
    return [text for (text,) in rows]


def _check_fact_value(key: str, text: str) -> None:
    """Refuse a value that no file could have for a fact."""
    kind = FACT_COLUMNS[key].kind
    span = span_of(text)
    is_possible = span is not None and span.kind == kind if kind else text in KINDS
    if not is_possible:
        expected = f"a {kind}" if kind else " or ".join(KINDS)
        raise InputError(f"a file's {key!r} is {expected}, and cannot be {text[:80]!r}")


# `gt`, `gte`, `lt` and `lte`.


def _range(store: StoreReader, key: str, clauses: list[Clause]) -> Criterion:
    """Return the criterion that one of a key's values lies within all its bounds."""
    span = None
    for clause in clauses:
        for value in clause.values:
            bound = span_of(tag_text(value))
            if bound is None:
                problem = "needs a number, a boolean or a date such as 2024-03-01T18:30+01:00"
                raise _bad_bound(clause, value, problem)
            if span and span.kind != bound.kind:
                raise _bad_bound(clause, value, f"needs a {span.kind}, as the key's other bound is")
            if not (span or _has_kind(store, key, bound.kind) or is_open_ended(store)):
                raise _bad_bound(clause, value, f"finds no {bound.kind} under that key in any item")
            span = (span or Span(bound.kind)).bounded(clause.operator, bound)
    assert span
    return Criterion(key, _is_tagged(store, key), spans=[span], fact_spans=[span])


def _has_kind(store: StoreReader, key: str, kind: Kind) -> bool:
    if _has_facts(store, key) and FACT_COLUMNS[key].kind == kind:
        return True
    query = f"SELECT 1 FROM {quantities_table(store)} WHERE key = ? AND value >= ? AND value < ?"
    return store.has_row(query, key, *Span(kind).codes())


def _bad_bound(clause: Clause, value: Value, problem: str) -> InputError:
    sign = SIGNS[clause.operator]
    return InputError(
        f"the operator {sign!r} in the filter {clause.written(value)[:80]!r} {problem}"
    )
