"""Lets metadata follow its content, once a run has recorded what arrived and what left.

`history` explains the terms. Settling takes three steps, and a later one may undo an earlier:

1. Each presumed edit inherits the metadata of its path's earlier versions.
2. A file that was both moved and edited in place is known by its birth, and gets its metadata.
3. For each content that has arrived or left, the files that have it are paired with its waiting
   departures. A paired file takes that departure's metadata. An unpaired one is a copy, and takes
   the metadata of the most similar departure if it has none. A presumed edit that proves to be a
   newcomer loses what it inherited.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

from reelvec.media.files import is_same_birth
from reelvec.store.history import ENDING_DEPTHS, Departure, DepartureCause, path_ending, similarity
from reelvec.store.records import NO_METADATA, StoredItem
from reelvec.store.writer import StoreWriter

_MAX_DONORS = 100  # of one content's departures, that a copy is compared with
_NEW_PRESUMED_EDITS = """SELECT path FROM arrivals JOIN items ON id = item
    WHERE NOT is_settled AND edited_ns IS NOT NULL"""
_NEW_WITH_DEPARTED_BIRTH = """SELECT path FROM arrivals JOIN items ON id = item WHERE NOT is_settled
    AND EXISTS (SELECT 1 FROM departures WHERE departures.birth = arrivals.birth)"""
_UNSETTLED_CONTENTS = """
    SELECT sha256 FROM arrivals JOIN items ON items.id = item JOIN contents ON contents.id = content
    WHERE NOT arrivals.is_settled AND (
        edited_ns IS NOT NULL OR EXISTS (SELECT 1 FROM departures WHERE sha256 = contents.sha256))
    UNION SELECT sha256 FROM departures WHERE NOT is_settled AND metadata IS NOT NULL"""

_Located = StoredItem | Departure  # a content at a path, now or formerly


def settle_metadata(store: StoreWriter) -> None:
    """Give each file that has arrived the metadata that belongs to it, in one transaction."""
    execute = store.connection.execute
    with store.transaction():
        for (path,) in execute(_NEW_PRESUMED_EDITS).fetchall():
            store.inherit_metadata(os.fsdecode(path))
        for (path,) in execute(_NEW_WITH_DEPARTED_BIRTH).fetchall():
            _follow_moved_and_edited(store, os.fsdecode(path))
        for (digest,) in execute(_UNSETTLED_CONTENTS).fetchall():
            _UnsettledContent(store, digest).settle()
        execute("UPDATE arrivals SET is_settled = 1 WHERE NOT is_settled")
        execute("UPDATE departures SET is_settled = 1 WHERE NOT is_settled")


def join_shard_histories(store: StoreWriter) -> None:
    """Hand metadata on from each departure of a file to its next. A merge does so before settling.

    A file that moves from shard to shard leaves a departure in each, and only the shard where the
    user described it has its metadata.
    """
    table = store.departures
    with store.transaction():
        for departure in table.unsettled():
            earlier_moves = [
                other
                for other in table.of_file(departure.digest, departure.birth)
                if other.arrived_ns < departure.arrived_ns and other.is_waiting
            ]
            earlier_versions = [
                other
                for other in table.from_path(departure.path)
                if other.left_ns == departure.arrived_ns and other.cause.is_edit
            ]
            for earlier in earlier_moves + earlier_versions:
                if earlier.is_waiting and earlier.metadata_ns > departure.metadata_ns:
                    table.add(departure.with_metadata_of(earlier))
            for earlier in earlier_moves:
                table.overwrite(earlier.without_metadata())


def _follow_moved_and_edited(store: StoreWriter, path: str) -> None:
    """Give a file the metadata that it had under another path and with other bytes, if any."""
    item = store.item(path)
    if not item or not item.birth or not item.digest or item.is_gone:
        return
    departure = store.departures.last_of_file(item.birth)
    if not departure or not departure.is_waiting or departure.digest == item.digest:
        return
    may_have_moved = departure.cause in (DepartureCause.REPLACED, DepartureCause.GONE)
    if not may_have_moved or departure.left_ns > item.arrived_ns:
        return
    copies = store.items_with_content(item.digest)
    if _first_arrival_ns([*copies, *store.departures.of_content(item.digest)]) < item.arrived_ns:
        return  # these bytes are no edit: another indexed file was copied over it
    _take_metadata(store, item, departure)
    if departure.cause == DepartureCause.REPLACED:
        _reclassify_as_move(store, departure)


class _UnsettledContent:
    """One content's files and departures, as they were before it was settled."""

    def __init__(self, store: StoreWriter, digest: bytes) -> None:
        self._store = store
        self._items = store.items_with_content(digest)
        self._departures = store.departures.of_content(digest)  # the latest first
        self._waiting = [departure for departure in self._departures if departure.is_waiting]

    def settle(self) -> None:
        """Hand the waiting metadata to the files that have moved, and then to the copies."""
        if not self._items:
            return
        origins = dict(_pair_up(self._possible_movers(), self._waiting))
        for item, departure in origins.items():
            _take_metadata(self._store, item, departure)
            self._store.departures.overwrite(departure.without_metadata())
            if departure.cause == DepartureCause.REPLACED and self._proves_move(item, departure):
                _reclassify_as_move(self._store, departure)
        self._settle_copies(origins)

    def _possible_movers(self) -> list[StoredItem]:
        """Return the files that may have come from a waiting departure.

        A merge's source may have given a file its metadata already. That file is then known not to
        be any other copy that has left.
        """
        followed_births = _births(self._departures) - _births(self._waiting)
        return [
            item
            for item in self._items
            if item.birth not in followed_births or not item.metadata_ns
        ]

    def _proves_move(self, item: StoredItem, departure: Departure) -> bool:
        """Say whether an item shows that a replaced file was moved, rather than saved over.

        A copy of a twin that was there all along says nothing of where the replaced file went.
        """
        if item.path == departure.path or item.arrived_ns < departure.left_ns:
            return False
        if is_same_birth(item.birth, departure.birth):
            return True
        departed_twins = [
            other
            for other in self._departures
            if other != departure and other.left_ns >= departure.left_ns
        ]
        return _first_arrival_ns([*self._items, *departed_twins]) >= departure.left_ns

    def _settle_copies(self, origins: dict[StoredItem, Departure]) -> None:
        """Give the files that still have no metadata that of a copy which has left."""
        claimed = set(origins.values())
        unclaimed = [departure for departure in self._waiting if departure not in claimed]
        donors_to_new_copies = self._donors_to_new_copies(origins)
        first_seen_ns = _first_arrival_ns([*self._items, *self._departures])
        edited_paths = {departure.path for departure in self._departures if departure.cause.is_edit}
        for item in self._items:
            is_new_copy = not item.is_settled and item not in origins
            # An edit makes new bytes, or brings back those that the path once had.
            has_older_bytes = item.edited_ns is not None and first_seen_ns < item.edited_ns
            if is_new_copy and has_older_bytes and item.path not in edited_paths:
                _mark_as_newcomer(self._store, item)  # another indexed file was copied over it
            donor = _most_similar_donor(item, donors_to_new_copies if is_new_copy else unclaimed)
            if donor is None:
                continue
            current = self._store.item(item.path)
            if current and not current.metadata_ns:
                metadata = donor.metadata or NO_METADATA
                self._store.carry_metadata(item.path, metadata, donor.metadata_ns)

    def _donors_to_new_copies(self, origins: dict[StoredItem, Departure]) -> list[Departure]:
        """Return the waiting departures. One whose file was found has what that file has now."""
        new_paths = {departure: item.path for item, departure in origins.items()}
        donors = []
        for departure in self._waiting[:_MAX_DONORS]:
            moved = self._store.item(new_paths[departure]) if departure in new_paths else None
            if moved is None:
                donors.append(departure)
            elif moved.path != departure.path:  # or it was only restored, and has not gone
                donors.append(departure.with_metadata_of(moved))
        return donors


def _pair_up(
    items: list[StoredItem], waiting: list[Departure]
) -> Iterator[tuple[StoredItem, Departure]]:
    """Match files with the departures that they came from, one to one and the surest first.

    Each round pairs what agrees in one clue: the birth, the path, ever shorter endings of the
    path, and at last nothing but the content.
    """
    births = _births(waiting)
    items = [item for item in items if not item.is_settled or item.birth in births]
    clues: list[Callable[[_Located], str | None]] = [
        lambda located: located.birth,
        lambda located: located.path,
        *(partial(_ending_of, depth) for depth in ENDING_DEPTHS),
        lambda located: "",
    ]
    for clue_of in clues:
        if not items or not waiting:
            return
        by_clue = defaultdict(list)  # each list ends with its latest departure
        for departure in reversed(waiting):
            by_clue[clue_of(departure)].append(departure)
        by_clue.pop(None, None)  # two unknown births are no match
        paired = set()
        unpaired_items = []
        for item in items:
            candidates = by_clue.get(clue_of(item))
            if candidates and _could_come_from(item, candidates[-1]):
                origin = candidates.pop()
                paired.add(origin)
                yield item, origin
            else:
                unpaired_items.append(item)
        waiting = [departure for departure in waiting if departure not in paired]
        items = unpaired_items


def _ending_of(depth: int, located: _Located) -> str:
    return path_ending(located.path, depth)


def _could_come_from(item: StoredItem, departure: Departure) -> bool:
    """Say whether an item may be the departed file. One that had the content as early is a copy."""
    is_candidate = not item.is_settled or is_same_birth(item.birth, departure.birth)
    return is_candidate and departure.arrived_ns < item.arrived_ns


def _most_similar_donor(item: StoredItem, departures: list[Departure]) -> Departure | None:
    """Return the departure with metadata that is most like a copy. A removed file gives none."""
    donors = [
        departure
        for departure in departures[:_MAX_DONORS]
        if departure.metadata_ns and departure.cause != DepartureCause.REMOVED
    ]
    return max(
        donors,
        key=lambda donor: similarity(item.path, item.birth, donor.path, donor.birth),
        default=None,
    )


def _take_metadata(store: StoreWriter, item: StoredItem, origin: Departure) -> None:
    """Give a file the metadata of the departure that it came from, unless it has newer."""
    assert origin.metadata is not None
    if item.is_presumed_edit:
        if item.path != origin.path:
            _mark_as_newcomer(store, item)
        elif item.metadata_ns > origin.left_ns:
            return  # an edit was undone, and the user has described the file since the edit
    elif item.metadata_ns:
        is_sure = is_same_birth(item.birth, origin.birth) or item.arrived_ns == origin.left_ns
        if not is_sure or item.metadata_ns >= origin.metadata_ns:
            return
    store.carry_metadata(item.path, origin.metadata, origin.metadata_ns)


def _reclassify_as_move(store: StoreWriter, departure: Departure) -> None:
    """Record that a replaced file has moved away, so the file that took its name is a newcomer."""
    store.departures.overwrite(replace(departure.without_metadata(), cause=DepartureCause.GONE))
    successor = store.item(departure.path)
    if successor and successor.is_presumed_edit:
        _mark_as_newcomer(store, successor)


def _mark_as_newcomer(store: StoreWriter, item: StoredItem) -> None:
    """Take back the metadata that a presumed edit has only through its path.

    The path's last departure is corrected too, which is how a merge learns of this.
    """
    store.clear_metadata(item.path)
    if last := store.departures.last_from_path(item.path):
        store.departures.add(replace(last, cause=DepartureCause.GONE))


def _births(departures: Iterable[Departure]) -> set[str]:
    return {departure.birth for departure in departures if departure.birth is not None}


def _first_arrival_ns(places: Iterable[_Located]) -> int:
    return min(place.arrived_ns for place in places)
