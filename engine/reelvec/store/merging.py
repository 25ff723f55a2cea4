"""Copy one store's items into another, with their frames, so that nothing is encoded again."""

import json
from collections import Counter
from itertools import groupby, islice
from operator import itemgetter
from typing import Any

import numpy as np

from reelvec.media.sampling import Window
from reelvec.progress import Advance
from reelvec.store.departures import Cause, Departure, Departures, departure_of
from reelvec.store.merging_history import (
    KnownRemovals,
    hide_as_of,
    keep_out_if_removed,
    known_removals_of,
)
from reelvec.store.outdated import is_outdated, outdated_recipe, revise
from reelvec.store.reader import FRAME_DTYPE, NO_METADATA, StoreReader, preset_of
from reelvec.store.records import StoredItem
from reelvec.store.writer import Sighting, StoreWriter

_ITEMS_PER_COMMIT = 1000
_FRAMES = """SELECT name, time_us, vector FROM samplings JOIN frames USING (content, recipe)
    JOIN backends ON backends.id = backend WHERE samplings.id = ? ORDER BY frames.id"""
_WINDOWS = "SELECT start_us, end_us, times_us, vector FROM windows WHERE sampling = ? ORDER BY id"


def merge_items(source: StoreReader, store: StoreWriter, advance: Advance) -> Counter[str]:
    """Of two records of a path, that which was written later stays: a deletion's too."""
    counts = Counter[str]()
    items = source.items()
    known = known_removals_of(source)
    while block := list(islice(items, _ITEMS_PER_COMMIT)):
        with store.transaction():
            present = (item for item in block if not item.is_gone)
            counts.update(_merge_item(source, store, item, known) for item in present)
        advance(len(block))
    return counts


def _merge_item(
    source: StoreReader, store: StoreWriter, theirs: StoredItem, known: KnownRemovals
) -> str:
    path = theirs.path
    ours = store.item(path)
    outcome = "unchanged" if ours and ours.sampling and theirs.sampling else "skipped"
    written_ns = [departure.left_ns for departure in store.departures.from_path(path)]
    written_ns += [ours.state_ns] if ours and ours.state_ns else []
    has_state = theirs.sampling or theirs.failure
    if has_state and theirs.state_ns >= max(written_ns, default=0) and not _is_taken(ours, theirs):
        if keep_out_if_removed(store, theirs, known, theirs.stamp, theirs.state_ns):
            was_in = ours and hide_as_of(store, ours, Cause.GONE, theirs.state_ns)
            return "removed" if was_in else "skipped"
        with store.as_of(theirs.arrived_ns or theirs.state_ns):
            outcome = _take_state(source, store, theirs, ours)
        store.mark(path, "state_ns", theirs.state_ns)
        ours = store.item(path)
        if theirs.edited_ns and ours and not (ours.is_settled or ours.metadata_ns):
            store.carry_metadata(path, NO_METADATA, 0, theirs.edited_ns)
    if theirs.metadata_ns:
        _take_metadata(source, store, theirs, ours)
    return outcome


def _is_taken(ours: StoredItem | None, theirs: StoredItem) -> bool:
    return bool(ours and ours.state_ns == theirs.state_ns and (ours.sampling or ours.failure))


def _take_metadata(
    source: StoreReader, store: StoreWriter, theirs: StoredItem, ours: StoredItem | None
) -> None:
    history = store.departures.from_path(theirs.path)
    is_held = ours and not ours.is_gone
    if ours and is_held and (ours.digest == theirs.digest or not (ours.digest and theirs.digest)):
        if theirs.metadata_ns > ours.metadata_ns and not _was_disowned(source, theirs, history):
            store.carry_metadata(theirs.path, theirs.metadata, theirs.metadata_ns, theirs.edited_ns)
    elif not (is_held or history or theirs.sampling or theirs.failure):  # it awaits its vectors
        store.carry_metadata(theirs.path, theirs.metadata, theirs.metadata_ns)
    else:  # the content has left this path here, so its metadata goes after it
        left = next((each for each in history if each.digest == theirs.digest), None)
        if left and theirs.metadata_ns > left.metadata_ns:
            store.departures.add(departure_of(theirs, left.cause, left.left_ns))
            if ours and is_held and ours.edited_ns is not None:
                store.inherit(ours.path)


def _was_disowned(source: StoreReader, theirs: StoredItem, history: list[Departure]) -> bool:
    """Say whether the source takes for an edit what is known here to be a newcomer."""
    if theirs.edited_ns is None:
        return False
    donors = (each for each in history if each.metadata_ns == theirs.metadata_ns)
    accounts = (Departures(source).account_of(each) for each in donors if each.cause >= Cause.GONE)
    return any(account and account.cause < Cause.GONE for account in accounts)


def _take_state(
    source: StoreReader, store: StoreWriter, theirs: StoredItem, ours: StoredItem | None
) -> str:
    path = theirs.path
    sighting = Sighting(theirs.birth, theirs.edited_ns, theirs.arrived_ns)
    if theirs.sampling is None:
        assert theirs.failure
        if ours and ours.sampling and ours.stamp == theirs.stamp:
            return "unchanged"  # it could be read here
        failure = theirs.failure, theirs.failed_with or ""
        store.put_item(path, theirs.stamp, theirs.digest, None, failure, sighting)
        return "removed" if ours and ours.sampling else "skipped"
    assert theirs.recipe
    windows = _windows(source, theirs.sampling)
    if theirs.is_imported:
        # An imported vector does not take the place of an indexed file's frames.
        if ours and ours.sampling:
            is_same = ours.digest == theirs.digest and _windows(store, ours.sampling) == windows
            if is_same or not ours.is_imported:
                return "unchanged"
        spans = [(start, end, blob) for start, end, _, blob in windows]
        store.put_vectors(path, theirs.recipe, spans, theirs.digest, sighting)
        return "added"
    recipe = _align_revisions(store, theirs, windows)
    ours = store.item(path)  # its vectors may have been set aside just now
    if ours and ours.digest == theirs.digest and _is_better(ours, recipe):
        sampling = ours.sampling
    else:
        sampling = _copy_sampling(source, store, theirs, recipe, windows)
    store.put_item(path, theirs.stamp, theirs.digest, sampling, sighting=sighting)
    return "unchanged" if ours and ours.sampling == sampling else "added"


def _is_better(ours: StoredItem, their_recipe: str) -> bool:
    if not ours.sampling or ours.is_imported or is_outdated(ours.recipe):
        return False
    is_more_exact = preset_of(ours.recipe) == "exact" != preset_of(their_recipe)
    return is_more_exact or is_outdated(their_recipe)


def _align_revisions(store: StoreWriter, theirs: StoredItem, windows: list[Any]) -> str:
    """Keep the frames of two revisions of the readers apart. Return the recipe for the source's."""
    assert theirs.digest and theirs.recipe and theirs.revision
    if not store.has_frames(theirs.digest):
        store.put_revision(theirs.digest, theirs.revision)
        return theirs.recipe
    our_revision = store.revision(theirs.digest)
    sampling = store.find_sampling(theirs.digest, theirs.recipe, theirs.frames)
    if theirs.revision > our_revision:
        has_changed = sampling is None or _windows(store, sampling) != windows
        revise(store, theirs.digest, has_changed, theirs.revision)
    elif theirs.revision < our_revision and sampling is None:
        return outdated_recipe(theirs.recipe, theirs.revision)
    return theirs.recipe


def _copy_sampling(
    source: StoreReader, store: StoreWriter, item: StoredItem, recipe: str, windows: list[Any]
) -> int:
    assert item.digest and item.frames
    if found := store.find_sampling(item.digest, recipe, item.frames):
        return found
    frames = source.connection.execute(_FRAMES, (item.sampling,))
    for backend, rows in groupby(frames, itemgetter(0)):
        _, times_us, blobs = zip(*rows, strict=True)
        vectors = [np.frombuffer(blob, FRAME_DTYPE) for blob in blobs]
        store.add_frames(item.digest, recipe, backend, times_us, vectors)
    spans = [Window(start, end, tuple(json.loads(times))) for start, end, times, _ in windows]
    return store.add_sampling(item.digest, recipe, item.frames, spans)


def _windows(store: StoreReader, sampling: int) -> list[Any]:
    return store.connection.execute(_WINDOWS, (sampling,)).fetchall()
