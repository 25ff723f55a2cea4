"""Copy one store's items into another, with their frames, so that nothing is encoded again."""

import json
import os
from collections import Counter
from typing import Any

import numpy as np

from reelvec.media.sampling import Window
from reelvec.progress import Advance
from reelvec.store.reader import FRAME_DTYPE, Item, Reader
from reelvec.store.writer import Writer

_ITEMS_PER_COMMIT = 1000
_FRAMES = """SELECT name, time_us, vector FROM samplings JOIN frames USING (content, recipe)
    JOIN backends ON backends.id = backend WHERE samplings.id = ? ORDER BY frames.id"""
_WINDOWS = "SELECT start_us, end_us, times_us, vector FROM windows WHERE sampling = ? ORDER BY id"


def merge_store(source: Reader, store: Writer, advance: Advance) -> Counter[str]:
    """Of two versions of a file the later stays. One that the source saw go, goes here too."""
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
    times = [item.stamp.mtime_ns for item in (ours, theirs) if item and item.stamp.size]
    if len(times) == 2 and times[0] > times[1]:
        return "unchanged"
    if theirs.metadata != "{}":
        store.put_metadata(path, json.loads(theirs.metadata))
    if theirs.sampling is None:
        is_same_file = bool(ours and ours.stamp == theirs.stamp)
        if theirs.failure and theirs.failed_with and not (ours and ours.sampling and is_same_file):
            failure = theirs.failure, theirs.failed_with
            store.put_item(path, theirs.stamp, theirs.digest, failure=failure)
            return "removed" if ours and ours.sampling else "skipped"
        was_seen_to_go = theirs.digest and not theirs.failure and is_same_file
        return "removed" if was_seen_to_go and store.hide(path) else "skipped"
    assert theirs.recipe
    windows = _windows(source, theirs.sampling)
    if theirs.digest is None:
        if ours and ours.sampling and _windows(store, ours.sampling) == windows:
            return "unchanged"
        store.put_vectors(
            path, theirs.recipe, [(start, end, blob) for start, end, _, blob in windows]
        )
        return "added"
    sampling = _copy_sampling(source, store, theirs, windows)
    store.put_item(path, theirs.stamp, theirs.digest, sampling)
    return "unchanged" if ours and ours.sampling == sampling else "added"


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
