"""Let metadata follow its content, once a run has recorded what arrived and what left.

A file with other bytes under a known name passes for an edit, and keeps the name's metadata, until
there is evidence of a move: its bytes came from another path, or the old ones turn up at one. That
evidence may come in a later run or from another shard, and is then acted on all the same.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from reelvec.media.files import is_same_birth
from reelvec.store.departures import Cause, Departure
from reelvec.store.likeness import COMPARED_NAMES, ending, likeness
from reelvec.store.reader import NO_METADATA
from reelvec.store.records import StoredItem
from reelvec.store.writer import StoreWriter

_CANDIDATES = 100  # of one content's departures, that a further copy is compared with
_EDITS = """SELECT path FROM arrivals JOIN items ON id = item
    WHERE NOT is_settled AND edited_ns IS NOT NULL"""
_RENAMED_EDITS = """SELECT path FROM arrivals JOIN items ON id = item WHERE NOT is_settled
    AND EXISTS (SELECT 1 FROM departures WHERE departures.birth = arrivals.birth)"""
_UNSETTLED_CONTENTS = """
    SELECT sha256 FROM arrivals JOIN items ON items.id = item JOIN contents ON contents.id = content
    WHERE NOT arrivals.is_settled AND (
        edited_ns IS NOT NULL OR EXISTS (SELECT 1 FROM departures WHERE sha256 = contents.sha256))
    UNION SELECT sha256 FROM departures WHERE NOT is_settled AND metadata IS NOT NULL"""


def settle(store: StoreWriter) -> None:
    """Give each file that has arrived the metadata that is its due, in one transaction."""
    run = store.connection.execute
    with store.transaction():
        for (path,) in run(_EDITS).fetchall():
            store.inherit(os.fsdecode(path))
        for (path,) in run(_RENAMED_EDITS).fetchall():
            _follow_edited(store, os.fsdecode(path))
        for (digest,) in run(_UNSETTLED_CONTENTS).fetchall():
            _settle_content(store, digest)
        run("UPDATE arrivals SET is_settled = 1 WHERE NOT is_settled")
        run("UPDATE departures SET is_settled = 1 WHERE NOT is_settled")


def join_histories(store: StoreWriter) -> None:
    """Hand metadata along a file's departures, after a merge of shards that each saw only some."""
    with store.transaction():
        for departure in store.departures.unsettled():
            earlier = [
                each
                for each in store.departures.of_file(departure.digest, departure.birth)
                if each.arrived_ns < departure.arrived_ns and each.is_open
            ]
            versions = [
                each
                for each in store.departures.from_path(departure.path)
                if each.left_ns == departure.arrived_ns and each.cause < Cause.GONE
            ]
            for each in (*earlier, *versions):
                if each.is_open and each.metadata_ns > departure.metadata_ns:
                    store.departures.add(
                        replace(departure, metadata=each.metadata, metadata_ns=each.metadata_ns)
                    )
            for each in earlier:
                store.departures.put(each.closed())


def _follow_edited(store: StoreWriter, path: str) -> None:
    """Know a file that was both moved and edited in place by its birth."""
    item = store.item(path)
    if not (item and item.birth and item.digest) or item.is_gone:
        return
    departure = store.departures.last_of_file(item.birth)
    if not departure or departure.metadata is None or departure.digest == item.digest:
        return
    if departure.cause not in (Cause.REPLACED, Cause.GONE) or departure.left_ns > item.arrived_ns:
        return
    history = store.departures.of_content(item.digest)
    if _first_arrival_ns([*store.holders(item.digest), *history]) < item.arrived_ns:
        return  # another indexed file was copied over it
    _follow(store, item, departure)
    if departure.cause == Cause.REPLACED:
        _undo_edit(store, departure)


def _settle_content(store: StoreWriter, digest: bytes) -> None:
    holders = store.holders(digest)
    history = store.departures.of_content(digest)
    waiting = [departure for departure in history if departure.is_open]
    if not holders:
        return
    first_seen_ns = _first_arrival_ns([*holders, *history])
    # A merge's source may have followed a file already, which then is not any other copy.
    followed = {each.birth for each in history} - {each.birth for each in waiting} - {None}
    seekers = [item for item in holders if item.birth not in followed or not item.metadata_ns]
    moves = dict(_pair_up(seekers, waiting))
    for item, departure in moves.items():
        _follow(store, item, departure)
        store.departures.put(departure.closed())
        if departure.cause == Cause.REPLACED and _has_moved(departure, item, holders, history):
            _undo_edit(store, departure)
    taken = set(moves.values())
    unclaimed = [departure for departure in waiting if departure not in taken]
    donors = _donors(store, waiting, moves)
    earlier_paths = {departure.path for departure in history if departure.cause < Cause.GONE}
    for item in holders:
        is_further_copy = not item.is_settled and item not in moves
        is_overwritten = item.edited_ns is not None and first_seen_ns < item.edited_ns
        if is_further_copy and is_overwritten and item.path not in earlier_paths:
            _disown(store, item)  # another indexed file was copied over it
        source = _nearest_described(item, donors if is_further_copy else unclaimed)
        if source and (now := store.item(item.path)) and not now.metadata_ns:
            store.carry_metadata(item.path, source.metadata or NO_METADATA, source.metadata_ns)


def _donors(
    store: StoreWriter, waiting: list[Departure], moves: dict[StoredItem, Departure]
) -> list[Departure]:
    """Return what a further copy may take: of a file that has been followed, what it has now."""
    followers = {departure: item.path for item, departure in moves.items()}
    donors = []
    for departure in waiting[:_CANDIDATES]:
        follower = store.item(followers[departure]) if departure in followers else None
        if follower is None:
            donors.append(departure)
        elif follower.path != departure.path:  # or it was only restored, and has not gone
            now = replace(departure, metadata=follower.metadata, metadata_ns=follower.metadata_ns)
            donors.append(now)
    return donors


def _pair_up(
    holders: list[StoredItem], waiting: list[Departure]
) -> Iterator[tuple[StoredItem, Departure]]:
    """Match files with the departures that they came from, one to one and the surest first."""
    births = {departure.birth for departure in waiting} - {None}
    items = [item for item in holders if not item.is_settled or item.birth in births]
    keys: list[Callable[[StoredItem | Departure], object]] = [
        lambda sighting: sighting.birth,
        lambda sighting: sighting.path,
        *(partial(_ending, depth) for depth in range(COMPARED_NAMES, -1, -1)),
    ]
    for key in keys:
        if not (items and waiting):
            return
        alike = defaultdict(list)
        for departure in reversed(waiting):
            alike[key(departure)].append(departure)
        alike.pop(None, None)
        unmatched = []
        for item in items:
            candidates = alike.get(key(item))
            if candidates and _could_be(item, candidates[-1]):
                yield item, candidates.pop()
            else:
                unmatched.append(item)
        left = {departure for candidates in alike.values() for departure in candidates}
        waiting = [each for each in waiting if each in left or key(each) is None]
        items = unmatched


def _ending(depth: int, sighting: StoredItem | Departure) -> str:
    return ending(sighting.path, depth)


def _could_be(item: StoredItem, departure: Departure) -> bool:
    """A file that had the content as early is a copy or a hard link, and has not moved."""
    is_new = not item.is_settled or is_same_birth(item.birth, departure.birth)
    return is_new and departure.arrived_ns < item.arrived_ns


def _follow(store: StoreWriter, item: StoredItem, departure: Departure) -> None:
    """Metadata that was given later than the departure's stays."""
    assert departure.metadata is not None
    if item.edited_ns is not None:
        if item.path == departure.path and item.metadata_ns > departure.left_ns:
            return  # an edit was undone
        if item.path != departure.path:
            _disown(store, item)
    elif item.metadata_ns:
        is_sure = is_same_birth(item.birth, departure.birth) or item.arrived_ns == departure.left_ns
        if not is_sure or item.metadata_ns >= departure.metadata_ns:
            return
    store.carry_metadata(item.path, departure.metadata, departure.metadata_ns)


def _has_moved(
    departure: Departure, item: StoredItem, holders: list[StoredItem], history: list[Departure]
) -> bool:
    """A copy of a twin that was there all along says nothing of where a replaced file went."""
    if item.path == departure.path or item.arrived_ns < departure.left_ns:
        return False
    if is_same_birth(item.birth, departure.birth):
        return True
    twins = [each for each in history if each != departure and each.left_ns >= departure.left_ns]
    return _first_arrival_ns([*holders, *twins]) >= departure.left_ns


def _first_arrival_ns(sightings: list[StoredItem | Departure]) -> int:
    return min(sighting.arrived_ns for sighting in sightings)


def _undo_edit(store: StoreWriter, departure: Departure) -> None:
    """The content has moved away, so the file that took its name was a newcomer."""
    store.departures.put(replace(departure.closed(), cause=Cause.GONE))
    successor = store.item(departure.path)
    if successor and successor.edited_ns is not None:
        _disown(store, successor)


def _disown(store: StoreWriter, item: StoredItem) -> None:
    """Take back what a file has only through its name, and leave word of that for merges."""
    store.carry_metadata(item.path, NO_METADATA, 0)
    for departure in store.departures.from_path(item.path)[:1]:
        store.departures.add(replace(departure, cause=Cause.GONE))


def _nearest_described(item: StoredItem, departures: list[Departure]) -> Departure | None:
    candidates = [
        departure
        for departure in departures[:_CANDIDATES]
        if departure.metadata_ns and departure.cause != Cause.REMOVED
    ]
    return max(
        candidates,
        key=lambda departure: likeness(item.path, item.birth, departure.path, departure.birth),
        default=None,
    )
