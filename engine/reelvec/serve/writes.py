"""The writes that /items takes, and how a batch of them is applied to the store.

One thread applies all writes, so those to one id take effect in the order in which they arrived.
Writes to different ids do not depend on each other. So a batch is split into rounds that hold each
id once, and a round's uploads are encoded together, whatever other writes lay between them.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

from reelvec.engine import Engine
from reelvec.errors import MediaError, ReelvecError
from reelvec.indexing.items import NewItem, Put
from reelvec.results import Item
from reelvec.serve.protocol import ApiError, Upload


@dataclass(frozen=True)
class PutWrite:
    """Insert an item, or replace it whole."""

    id: str
    upload: Upload
    metadata: dict[str, Any]


@dataclass(frozen=True)
class PatchWrite:
    """Change some keys of an item's metadata. A value of None deletes its key."""

    id: str
    changes: dict[str, Any]


@dataclass(frozen=True)
class DeleteWrite:
    """Remove an item, if it is there."""

    id: str


Write = PutWrite | PatchWrite | DeleteWrite


class Written(NamedTuple):
    """The item as a write left it, or None if there is none, and whether the write made it."""

    item: Item | None
    is_new: bool = False


_Outcomes = dict[str, Written | Exception]  # by id


def apply_writes(engine: Engine, writes: list[Write]) -> list[Written | Exception]:
    """Apply a batch, and return what became of each write. One that fails stops no other."""
    rounds: dict[int, dict[int, Write]] = defaultdict(dict)  # each has writes by their positions
    earlier_writes: Counter[str] = Counter()
    for position, write in enumerate(writes):
        rounds[earlier_writes[write.id]][position] = write
        earlier_writes[write.id] += 1

    results: dict[int, Written | Exception] = {}
    for round_writes in rounds.values():
        outcomes = _apply_round(engine, list(round_writes.values()))
        results |= {position: outcomes[write.id] for position, write in round_writes.items()}
    return [results[position] for position in range(len(writes))]


def _apply_round(engine: Engine, writes: list[Write]) -> _Outcomes:
    outcomes: _Outcomes = {}
    puts = []
    for write in writes:
        try:
            item = engine.item(write.id)
            if item and not item.is_upload:
                raise ApiError(409, "this id names an indexed or imported file, and no upload")
            if isinstance(write, PutWrite):
                puts.append(write)
            elif isinstance(write, PatchWrite):
                engine.update(write.id, write.changes)
                outcomes[write.id] = Written(engine.item(write.id))
            else:
                if item:
                    engine.remove(write.id)
                outcomes[write.id] = Written(None)
        except (ApiError, ReelvecError, OSError) as error:
            outcomes[write.id] = error
    try:
        return outcomes | _put_together(engine, puts)
    except (ReelvecError, OSError) as error:
        return outcomes | {put.id: error for put in puts}


def _put_together(engine: Engine, puts: list[PutWrite]) -> _Outcomes:
    if not puts:
        return {}
    results = engine.items.put([NewItem(put.id, put.upload.path, put.metadata) for put in puts])
    outcomes: _Outcomes = {}
    for put, result in zip(puts, results, strict=True):
        if isinstance(result, MediaError):
            outcomes[put.id] = put.upload.relabel(result)
        elif isinstance(result, Exception):
            outcomes[put.id] = result
        else:
            outcomes[put.id] = Written(engine.item(put.id), is_new=result is Put.CREATED)
    return outcomes
