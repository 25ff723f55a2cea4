"""Carry over what has left a merge's source or was removed from it."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from reelvec.media.files import Stamp, is_same_birth
from reelvec.store.departures import Cause, Departure, Departures, departure_of
from reelvec.store.reader import StoreReader
from reelvec.store.records import StoredItem
from reelvec.store.removals import Removal, Removals
from reelvec.store.sealing import is_tag
from reelvec.store.writer import StoreWriter

# The removed contents that a source knows of, each with the time of its removal. The source has
# judged its own files by those.
KnownRemovals = frozenset[tuple[bytes, int]]


class Account(NamedTuple):
    """A source's departure, and the item that the source has at that path now."""

    departure: Departure
    successor: StoredItem | None
    known_removals: KnownRemovals


def known_removals_of(source: StoreReader) -> KnownRemovals:
    return frozenset((removal.digest, removal.removed_ns) for removal in Removals(source))


def accounts_of(source: StoreReader) -> list[Account]:
    known = known_removals_of(source)
    return [Account(each, source.item(each.path), known) for each in Departures(source)]


def merge_removals(source: StoreReader, store: StoreWriter) -> int:
    """Return how many items leave the results."""
    with store.transaction():
        return sum(_merge_removal(store, removal) for removal in Removals(source))


def merge_departures(accounts: Iterable[Account], store: StoreWriter) -> int:
    """Take those of all sources in the order of time. Return how many items leave the results."""
    in_order = sorted(accounts, key=lambda account: account.departure.arrived_ns)
    with store.transaction():
        return sum(_merge_departure(store, account) for account in in_order)


def keep_out_if_removed(
    store: StoreWriter,
    theirs: StoredItem | Departure,
    known: KnownRemovals,
    stamp: Stamp,
    seen_ns: int,
) -> bool:
    """Say whether a source's file was removed elsewhere, and if so note where it was seen."""
    removals = Removals(store)
    removal = removals.barring(theirs.path, theirs.digest, theirs.birth)
    if removal is None or (removal.digest, removal.removed_ns) in known:
        return False
    is_same_file = theirs.path == removal.path or is_same_birth(theirs.birth, removal.birth)
    if theirs.arrived_ns < removal.removed_ns and not is_same_file:
        return False  # a copy that was left in
    if isinstance(theirs, Departure) and theirs.left_ns < removal.removed_ns:
        return False
    if theirs.digest and seen_ns >= removal.removed_ns:
        removals.note_sighting(removal, theirs.path, theirs.digest, stamp, theirs.birth, seen_ns)
    return True


def hide_as_of(store: StoreWriter, item: StoredItem, cause: Cause, left_ns: int) -> bool:
    with store.as_of(left_ns):
        was_in = store.hide(item.path, cause)
    store.mark(item.path, "state_ns", left_ns)
    return was_in


def _merge_removal(store: StoreWriter, theirs: Removal) -> int:
    removals = Removals(store)
    ours = removals.get(theirs.path, theirs.digest)
    if ours and _precedence(ours) >= _precedence(theirs):
        return 0
    removals.put(theirs)
    if theirs.state == "lifted":
        removals.lift_related(theirs, theirs.digest, theirs.birth)
        return 0
    is_news = not ours or ours.removed_ns < theirs.removed_ns
    copies = [
        item
        for item in store.holders(theirs.digest)
        if is_same_birth(item.birth, theirs.birth) or (is_news and item.path == theirs.path)
    ]
    return sum(hide_as_of(store, item, Cause.REMOVED, item.state_ns) for item in copies)


def _precedence(removal: Removal) -> tuple[int, bool, int]:
    return removal.removed_ns, removal.state == "lifted", removal.seen_ns


def _merge_departure(store: StoreWriter, account: Account) -> bool:
    departure, theirs, known = account
    _record(store, departure, known)
    ours = store.item(departure.path)
    if not ours or ours.is_gone or departure.cause < Cause.GONE:
        return False
    is_taken_again = theirs is not None and not theirs.is_gone
    if ours.state_ns < departure.left_ns:
        # What is here may be an earlier version, of whose end the source has told already.
        ending = store.departures.account_of(departure_of(ours, departure.cause, 0)) or departure
        return hide_as_of(store, ours, ending.cause, departure.left_ns) and not is_taken_again
    passes_for_edit = ours.edited_ns is not None and ours.arrived_ns == departure.left_ns
    if passes_for_edit and theirs and theirs.edited_ns is None:  # the source now knows better
        store.carry_metadata(ours.path, theirs.metadata, theirs.metadata_ns)
    return False


def _record(store: StoreWriter, departure: Departure, known: KnownRemovals) -> None:
    """Follow a removed file through the moves and edits that the source saw between two merges."""
    is_news = store.departures.account_of(departure) is None
    seen_ns = departure.arrived_ns
    is_readable = not departure.sealed and not is_tag(departure.path)
    if (
        is_news
        and is_readable
        and keep_out_if_removed(store, departure, known, Stamp(0, 0), seen_ns)
    ):
        store.departures.add(replace(departure.closed(), cause=Cause.REMOVED))
    else:
        store.departures.add(departure)
    removals = Removals(store)
    removal = removals.at(departure.path)
    if removal and departure.cause == Cause.GONE and removal.seen_ns < departure.left_ns:
        removals.vacate(departure.path)
