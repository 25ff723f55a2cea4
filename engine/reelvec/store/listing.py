"""The items that a search can find, without a query."""

import os
from typing import Any, NamedTuple

from reelvec.errors import InputError
from reelvec.store.filters import Filter
from reelvec.store.reader import Reader
from reelvec.store.vocabulary import fit_filter


class ListedItem(NamedTuple):
    id: int
    path: str
    metadata: dict[str, Any]


def list_items(store: Reader, only: Filter, after: int, limit: int) -> list[ListedItem]:
    """Return those that pass, in the order of their ids, from the one past `after`."""
    condition, values = fit_filter(store, only).test()
    rows = store.connection.execute(
        f"""SELECT id, path, metadata FROM items
        WHERE id > ? AND sampling AND {condition} ORDER BY id LIMIT ?""",
        (after, *values, limit),
    )
    return [ListedItem(item, os.fsdecode(path), store.parsed(text)) for item, path, text in rows]


def check_prefix(store: Reader, prefix: str) -> None:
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
