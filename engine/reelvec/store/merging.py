"""Copy one store's items into another, with their frames, so that nothing is encoded again."""

import json
import os
from collections import Counter
from typing import Any

import numpy as np

from reelvec.media.sampling import Window
from reelvec.progress import Advance
from reelvec.store.reader import FRAME_DTYPE, Item, Reader, preset_of
from reelvec.store.writer import Writer

_ITEMS_PER_COMMIT = 1000
_FRAMES = """SELECT name, time_us, vector FROM samplings JOIN frames USING (content, recipe)
    JOIN backends ON backends.id = backend WHERE samplings.id = ? ORDER BY frames.id"""
_WINDOWS = "SELECT start_us, end_us, times_us, vector FROM windows WHERE sampling = ? ORDER BY id"


def merge_store(source: Reader, store: Writer, advance: Advance) -> Counter[str]:
    """Of two records of a path, that which was written later stays: a deletion's too."""
    counts = Counter[str]()
    cursor = source.connection.execute("SELECT path FROM items ORDER BY id")
    while rows := cursor.fetchmany(_ITEMS_PER_COMMIT):
        with store.transaction():
            counts.update(_merge_item(source, store, os.fsdecode(path)) for (path,) in rows)
        advance(len(rows))
    return counts


def _merge_item(source: Reader, store: Writer, path: str) -> str:
    theirs, ours = source.item(path), store.item(path)
    assert theirs
    (state_ns, metadata_ns), our_times = source.changed(path), store.changed(path)
    outcome = "unchanged" if ours and ours.sampling and theirs.sampling else "skipped"
    if (
        not ours
        or state_ns > our_times[0]
        or not (ours.stamp.size or ours.sampling or our_times[0])
    ):
        outcome = _take_state(source, store, path, theirs, ours)
        store.mark(path, "state_ns", state_ns)
    if metadata_ns > our_times[1]:
        store.put_metadata(path, json.loads(theirs.metadata))
        store.mark(path, "metadata_ns", metadata_ns)
    return outcome


def _take_state(source: Reader, store: Writer, path: str, theirs: Item, ours: Item | None) -> str:
    was_in = bool(ours and ours.sampling)
    if theirs.sampling is None:
        if ours and was_in and theirs.failure and ours.stamp == theirs.stamp:
            return "unchanged"  # it could be read here
        failure = (theirs.failure, theirs.failed_with or "") if theirs.failure else (None, None)
        store.put_item(path, theirs.stamp, theirs.digest, failure=failure)
        return "removed" if was_in else "skipped"
    assert theirs.recipe
    windows = _windows(source, theirs.sampling)
    if theirs.digest:
        is_same = ours and ours.digest == theirs.digest
        if ours and is_same and preset_of(ours.recipe) == "exact" != preset_of(theirs.recipe):
            store.put_item(path, theirs.stamp, theirs.digest, ours.sampling)
            return "unchanged"
        sampling = _copy_sampling(source, store, theirs, windows)
        store.put_item(path, theirs.stamp, theirs.digest, sampling)
        return "unchanged" if ours and ours.sampling == sampling else "added"
    # An imported vector does not take the place of an indexed file's frames.
    if ours and ours.sampling and (ours.digest or _windows(store, ours.sampling) == windows):
        return "unchanged"
    store.put_vectors(path, theirs.recipe, [(start, end, blob) for start, end, _, blob in windows])
    return "added"


def _copy_sampling(source: Reader, store: Writer, item: Item, windows: list[Any]) -> int:
    assert item.digest and item.recipe and item.frames
    if found := store.find_sampling(item.digest, item.recipe, item.frames):
        return found
    for backend, time_us, blob in source.connection.execute(_FRAMES, (item.sampling,)):
        vector = np.frombuffer(blob, FRAME_DTYPE).astype(np.float32)
        store.add_frame(item.digest, item.recipe, backend, time_us, vector)
    spans = [Window(start, end, tuple(json.loads(times))) for start, end, times, _ in windows]
    return store.add_sampling(item.digest, item.recipe, item.frames, spans)


def _windows(store: Reader, sampling: int) -> list[Any]:
    return store.connection.execute(_WINDOWS, (sampling,)).fetchall()
