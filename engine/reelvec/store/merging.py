"""Copies other stores into one, with their frames, so that nothing is encoded again.

"Ours" is what the target store has, and "theirs" is what a source has. Of two records of a path,
the one that was written later wins, even if it is a deletion. A file may have left one source for
another, so `maintenance.merge` takes all sources through each step before the next:

1. `merge_removals`, so that no removed file gets in;
2. `merge_departures`, which hides what has left its path;
3. `merge_items`, which copies vectors and metadata.

`history` explains departures, presumed edits and newcomers.
"""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from enum import Enum, auto
from itertools import groupby, islice
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from reelvec.media.files import is_same_birth
from reelvec.media.sampling import Window
from reelvec.progress import Advance
from reelvec.store.facts import facts_of
from reelvec.store.frames import is_outdated, mark_outdated, outdated_recipe
from reelvec.store.history import Departure, DepartureCause, DepartureTable
from reelvec.store.reader import StoreReader
from reelvec.store.records import FRAME_DTYPE, ItemFailure, StoredItem, WindowRow, preset_of
from reelvec.store.removals import UNKNOWN_STAMP, Removal, RemovalTable
from reelvec.store.scenes import sampling_scenes
from reelvec.store.uploads import (
    add_thumbnails,
    content_of,
    put_upload,
    remove_upload,
    thumbnails_of,
)
from reelvec.store.writer import ArrivalFacts, StoreWriter

_ITEMS_PER_COMMIT = 1000
# The digest and time of each removal that a source knows of. It has judged its files by those.
_KnownRemovals = frozenset[tuple[bytes, int]]


class MergeOutcome(Enum):
    """What a source's item has done to the target's results."""

    ADDED = auto()
    UNCHANGED = auto()
    REMOVED = auto()
    SKIPPED = auto()


class SourceDeparture(NamedTuple):
    """A departure in a source, with what else the merge needs to know of that source."""

    departure: Departure
    successor: StoredItem | None  # the item that the source has at that path now
    known_removals: _KnownRemovals


# Step 1: removals.


def merge_removals(source: StoreReader, store: StoreWriter) -> int:
    """Copy a source's removals. Return how many items leave the results."""
    with store.transaction():
        return sum(_merge_removal(store, removal) for removal in RemovalTable(source))


def _merge_removal(store: StoreWriter, theirs: Removal) -> int:
    """Copy one removal, unless ours takes precedence. Return how many items it takes out."""
    removals = RemovalTable(store)
    ours = removals.get(theirs.path, theirs.digest)
    if ours and _precedence(ours) >= _precedence(theirs):
        return 0
    removals.put(theirs)
    if theirs.state == "lifted":
        removals.lift_related(theirs, theirs.digest, theirs.birth)
        return 0
    is_new = not ours or ours.removed_ns < theirs.removed_ns
    hidden = 0
    for item in store.items_with_content(theirs.digest):
        if is_same_birth(item.birth, theirs.birth) or (is_new and item.path == theirs.path):
            hidden += _hide_as_of(store, item, DepartureCause.REMOVED, item.state_ns)
    return hidden


def _precedence(removal: Removal) -> tuple[int, bool, int]:
    """Order two records of one path and content: a later removal wins, and then its lifting."""
    return removal.removed_ns, removal.state == "lifted", removal.seen_ns


def _keep_out_if_removed(
    store: StoreWriter, theirs: StoredItem | Departure, known: _KnownRemovals
) -> bool:
    """Say whether a source's file was removed in another store. If so, record where it was seen."""
    removals = RemovalTable(store)
    removal = removals.keeping_out(theirs.path, theirs.digest, theirs.birth)
    if removal is None or (removal.digest, removal.removed_ns) in known:
        return False
    is_same_file = theirs.path == removal.path or is_same_birth(theirs.birth, removal.birth)
    if theirs.arrived_ns < removal.removed_ns and not is_same_file:
        return False  # a copy that was left in
    if isinstance(theirs, Departure):
        if theirs.left_ns < removal.removed_ns:
            return False
        stamp = UNKNOWN_STAMP
        seen_ns = theirs.arrived_ns
    else:
        stamp = theirs.stamp
        seen_ns = theirs.state_ns
    if theirs.digest and seen_ns >= removal.removed_ns:
        removals.note_found(removal, theirs.path, theirs.digest, stamp, theirs.birth, seen_ns)
    return True


def _known_removals(source: StoreReader) -> _KnownRemovals:
    return frozenset((removal.digest, removal.removed_ns) for removal in RemovalTable(source))


def _hide_as_of(store: StoreWriter, item: StoredItem, cause: DepartureCause, left_ns: int) -> bool:
    """Hide an item at the time when a source saw it leave. Say whether it was in the results."""
    with store.as_of(left_ns):
        was_in_results = store.hide(item.path, cause)
    store.put_change_time(item.path, "state_ns", left_ns)
    return was_in_results


# Step 2: departures.


def read_departures(source: StoreReader) -> list[SourceDeparture]:
    known = _known_removals(source)
    return [
        SourceDeparture(departure, source.item(departure.path), known)
        for departure in DepartureTable(source)
    ]


def merge_departures(departures: Iterable[SourceDeparture], store: StoreWriter) -> int:
    """Copy all sources' departures, in the order of time. Return how many items they take out."""
    hidden = 0
    with store.transaction():
        for theirs in sorted(departures, key=lambda theirs: theirs.departure.arrived_ns):
            _record_departure(store, theirs.departure, theirs.known_removals)
            hidden += _apply_departure(store, theirs.departure, theirs.successor)
    return hidden


def _record_departure(store: StoreWriter, departure: Departure, known: _KnownRemovals) -> None:
    """Copy a departure. A removed file is followed through the moves and edits that it shows."""
    is_new = store.departures.find(departure) is None
    if is_new and not departure.is_sealed and _keep_out_if_removed(store, departure, known):
        store.departures.add(replace(departure.without_metadata(), cause=DepartureCause.REMOVED))
    else:
        store.departures.add(departure)
    removals = RemovalTable(store)
    removal = removals.at(departure.path)
    if removal and departure.cause == DepartureCause.GONE and removal.seen_ns < departure.left_ns:
        removals.note_left(departure.path)


def _apply_departure(
    store: StoreWriter, departure: Departure, successor: StoredItem | None
) -> bool:
    """Bring our item up to date with a departure from its path. Say whether the path is now out."""
    ours = store.item(departure.path)
    if not ours or ours.is_gone or ours.is_upload or departure.cause.is_edit:
        return False
    if ours.state_ns < departure.left_ns:
        # Ours may be an earlier version, whose own departure has been copied already.
        recorded = store.departures.find(Departure.of(ours, departure.cause, 0))
        cause = recorded.cause if recorded else departure.cause
        was_in_results = _hide_as_of(store, ours, cause, departure.left_ns)
        is_path_reused = successor is not None and not successor.is_gone
        return was_in_results and not is_path_reused
    passes_for_its_edit = ours.is_presumed_edit and ours.arrived_ns == departure.left_ns
    if passes_for_its_edit and successor and not successor.is_presumed_edit:
        # The source has since found it to be a newcomer.
        store.carry_metadata(ours.path, successor.metadata, successor.metadata_ns)
    return False


# Step 3: items.


def merge_items(source: StoreReader, store: StoreWriter, advance: Advance) -> Counter[MergeOutcome]:
    """Copy a source's items, less the files that are gone, committing a block at a time."""
    merger = _ItemMerger(source, store)
    outcomes = Counter[MergeOutcome]()
    items = source.items()
    while block := list(islice(items, _ITEMS_PER_COMMIT)):
        with store.transaction():
            current = (item for item in block if item.is_upload or not item.is_gone)
            outcomes.update(map(merger.merge, current))
        advance(len(block))
    return outcomes


class _ItemMerger:
    """Copies one source's items. An item's state and its metadata are each taken if newer."""

    def __init__(self, source: StoreReader, store: StoreWriter) -> None:
        self._source = source
        self._store = store
        self._known_removals = _known_removals(source)

    def merge(self, theirs: StoredItem) -> MergeOutcome:
        store = self._store
        ours = store.item(theirs.path)
        if theirs.is_upload:
            return self._merge_upload(theirs, ours)
        if ours and ours.is_upload and not ours.is_gone:
            return MergeOutcome.SKIPPED
        is_in_both = ours and ours.sampling and theirs.sampling
        outcome = MergeOutcome.UNCHANGED if is_in_both else MergeOutcome.SKIPPED
        if self._has_newer_state(theirs, ours):
            if _keep_out_if_removed(store, theirs, self._known_removals):
                if ours and _hide_as_of(store, ours, DepartureCause.GONE, theirs.state_ns):
                    return MergeOutcome.REMOVED
                return MergeOutcome.SKIPPED
            with store.as_of(theirs.arrived_ns or theirs.state_ns):
                outcome = self._copy_state(theirs, ours)
            store.put_change_time(theirs.path, "state_ns", theirs.state_ns)
            ours = store.item(theirs.path)
            if theirs.edited_ns and ours and not ours.is_settled and not ours.metadata_ns:
                store.clear_metadata(theirs.path, theirs.edited_ns)  # a presumed edit here too
        if theirs.metadata_ns:
            self._copy_metadata(theirs, ours)
        return outcome

    def _merge_upload(self, theirs: StoredItem, ours: StoredItem | None) -> MergeOutcome:
        """Take an upload's later state, which may be its removal, and its later metadata."""
        store = self._store
        if ours and ours.is_file and not ours.is_gone:
            return MergeOutcome.SKIPPED
        had_sampling = ours.sampling if ours else None
        outcome = MergeOutcome.UNCHANGED if had_sampling else MergeOutcome.SKIPPED
        is_newer = theirs.state_ns > (ours.state_ns if ours else 0)
        if is_newer and theirs.sampling:
            sampling = self._copy_upload(theirs, theirs.sampling)
            outcome = MergeOutcome.UNCHANGED if sampling == had_sampling else MergeOutcome.ADDED
        elif is_newer:
            remove_upload(store, theirs.path)
            outcome = MergeOutcome.REMOVED if had_sampling else MergeOutcome.SKIPPED
        if is_newer:
            store.put_change_time(theirs.path, "state_ns", theirs.state_ns)
        # Metadata belongs to the media that it was given for, whose owner may since have changed.
        is_same_state = ours and had_sampling and theirs.state_ns == ours.state_ns
        is_patched = ours and is_same_state and theirs.metadata_ns > ours.metadata_ns
        if theirs.sampling and (is_newer or is_patched):
            store.carry_metadata(theirs.path, theirs.metadata, theirs.metadata_ns)
        return outcome

    def _copy_upload(self, theirs: StoredItem, their_sampling: int) -> int:
        """Copy an upload with its frames and thumbnails, and return our sampling of it."""
        digest = content_of(self._source, their_sampling)
        content = replace(theirs, digest=digest, revision=self._source.revision(digest))
        windows = sampling_scenes(self._source, their_sampling)
        sampling = self._copy_sampling(content, self._align_revisions(content, windows), windows)
        add_thumbnails(self._store, digest, thumbnails_of(self._source, digest))
        put_upload(self._store, theirs.path, sampling)
        return sampling

    def _has_newer_state(self, theirs: StoredItem, ours: StoredItem | None) -> bool:
        """Say whether their vectors, or their failure, are later than all we know of the path."""
        if not theirs.sampling and not theirs.failure:
            return False
        if ours and ours.state_ns == theirs.state_ns and (ours.sampling or ours.failure):
            return False  # an earlier merge has taken it
        our_times = [left.left_ns for left in self._store.departures.from_path(theirs.path)]
        if ours and ours.state_ns:
            our_times.append(ours.state_ns)
        return theirs.state_ns >= max(our_times, default=0)

    def _copy_state(self, theirs: StoredItem, ours: StoredItem | None) -> MergeOutcome:
        facts = ArrivalFacts(theirs.birth, theirs.edited_ns, theirs.arrived_ns)
        if theirs.sampling is None:
            return self._copy_failure(theirs, ours, facts)
        windows = sampling_scenes(self._source, theirs.sampling)
        if theirs.is_imported:
            return self._copy_imported(theirs, ours, windows, facts)
        return self._copy_file(theirs, windows, facts)

    def _copy_failure(
        self, theirs: StoredItem, ours: StoredItem | None, facts: ArrivalFacts
    ) -> MergeOutcome:
        assert theirs.failure
        if ours and ours.sampling and ours.stamp == theirs.stamp:
            return MergeOutcome.UNCHANGED  # the same file could be read here
        failure = ItemFailure(theirs.failure, theirs.failed_with or "")
        self._store.put_item(theirs.path, theirs.stamp, theirs.digest, None, failure, facts)
        return MergeOutcome.REMOVED if ours and ours.sampling else MergeOutcome.SKIPPED

    def _copy_imported(
        self,
        theirs: StoredItem,
        ours: StoredItem | None,
        windows: list[WindowRow],
        facts: ArrivalFacts,
    ) -> MergeOutcome:
        assert theirs.recipe
        if ours and ours.sampling:
            if not ours.is_imported:  # an imported vector does not replace an indexed file's frames
                return MergeOutcome.UNCHANGED
            is_same_content = ours.digest == theirs.digest
            if is_same_content and self._store.sampling_windows(ours.sampling) == windows:
                return MergeOutcome.UNCHANGED
        self._store.put_imported_item(theirs.path, theirs.recipe, windows, theirs.digest, facts)
        return MergeOutcome.ADDED

    def _copy_file(
        self, theirs: StoredItem, windows: list[WindowRow], facts: ArrivalFacts
    ) -> MergeOutcome:
        recipe = self._align_revisions(theirs, windows)
        ours = self._store.item(theirs.path)  # its vectors may have been outdated just now
        if ours and ours.digest == theirs.digest and _has_better_vectors(ours, recipe):
            sampling = ours.sampling
        else:
            sampling = self._copy_sampling(theirs, recipe, windows)
        self._store.put_item(theirs.path, theirs.stamp, theirs.digest, sampling, facts=facts)
        return MergeOutcome.UNCHANGED if ours and ours.sampling == sampling else MergeOutcome.ADDED

    def _align_revisions(self, theirs: StoredItem, windows: list[WindowRow]) -> str:
        """Keep the frames of two revisions of the media readers apart, by outdating the older.

        Return the recipe under which the source's frames are to be stored.
        """
        assert theirs.digest and theirs.recipe and theirs.revision
        store = self._store
        if not store.has_frames(theirs.digest):
            store.put_revision(theirs.digest, theirs.revision)
            return theirs.recipe
        our_revision = store.revision(theirs.digest)
        our_sampling = store.find_sampling(theirs.digest, theirs.recipe, theirs.frames)
        if theirs.revision > our_revision:
            if our_sampling is None or store.sampling_windows(our_sampling) != windows:
                mark_outdated(store, theirs.digest)
            store.put_revision(theirs.digest, theirs.revision)
        elif theirs.revision < our_revision and our_sampling is None:
            return outdated_recipe(theirs.recipe, theirs.revision)
        return theirs.recipe

    def _copy_sampling(self, theirs: StoredItem, recipe: str, rows: list[WindowRow]) -> int:
        """Copy a file's frames and pool them anew, unless we have that sampling. Return its id."""
        assert theirs.digest and theirs.frames
        if known := self._store.find_sampling(theirs.digest, recipe, theirs.frames):
            return known
        frames = self._source.connection.execute(
            """SELECT name, time_us, vector FROM samplings JOIN frames USING (content, recipe)
            JOIN backends ON backends.id = backend WHERE samplings.id = ? ORDER BY frames.id""",
            (theirs.sampling,),
        )
        for backend, backends_frames in groupby(frames, itemgetter(0)):
            _, times_us, blobs = zip(*backends_frames, strict=True)
            vectors = [np.frombuffer(blob, FRAME_DTYPE) for blob in blobs]
            self._store.add_frames(theirs.digest, recipe, backend, times_us, vectors)
        windows = [Window(*row.span, tuple(json.loads(row.times_us))) for row in rows]
        if facts := facts_of(self._source, theirs.digest):
            self._store.put_facts(theirs.digest, facts)
        return self._store.add_sampling(theirs.digest, recipe, theirs.frames, windows)

    def _copy_metadata(self, theirs: StoredItem, ours: StoredItem | None) -> None:
        """Take their metadata if it is newer, for wherever its content is in our store."""
        store = self._store
        departures = store.departures.from_path(theirs.path)
        present = ours if ours and not ours.is_gone else None
        if present and _may_have_same_content(present, theirs):
            is_newer = theirs.metadata_ns > present.metadata_ns
            if is_newer and not self._is_known_newcomer(theirs, departures):
                store.carry_metadata(
                    theirs.path, theirs.metadata, theirs.metadata_ns, theirs.edited_ns
                )
            return
        if not (present or departures or theirs.sampling or theirs.failure):  # it awaits vectors
            store.carry_metadata(theirs.path, theirs.metadata, theirs.metadata_ns)
            return
        # Here the content has left this path, so the metadata waits in its departure.
        left = next((each for each in departures if each.digest == theirs.digest), None)
        if left and theirs.metadata_ns > left.metadata_ns:
            store.departures.add(Departure.of(theirs, left.cause, left.left_ns))
            if present and present.is_presumed_edit:
                store.inherit_metadata(present.path)

    def _is_known_newcomer(self, theirs: StoredItem, our_departures: list[Departure]) -> bool:
        """Say whether the source presumes an edit where we know that the earlier file went away."""
        if not theirs.is_presumed_edit:
            return False
        for ours in our_departures:
            if ours.metadata_ns == theirs.metadata_ns and not ours.cause.is_edit:
                their_record = DepartureTable(self._source).find(ours)
                if their_record and their_record.cause.is_edit:
                    return True
        return False


def _may_have_same_content(ours: StoredItem, theirs: StoredItem) -> bool:
    return ours.digest == theirs.digest or not ours.digest or not theirs.digest


def _has_better_vectors(ours: StoredItem, their_recipe: str) -> bool:
    """Say whether our vectors of a file are exact where theirs are not, or theirs are outdated."""
    if not ours.sampling or ours.is_imported or is_outdated(ours.recipe):
        return False
    is_more_exact = preset_of(ours.recipe) == "exact" and preset_of(their_recipe) != "exact"
    return is_more_exact or is_outdated(their_recipe)
