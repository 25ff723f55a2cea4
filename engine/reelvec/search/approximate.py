"""How the writer keeps a large store's approximate index, a `CompressedIndex`, up to date.

A small store has no such index. New windows are searched exactly until there are enough to add,
and the index is trained again only when the store has doubled or halved, or no longer fits it.

A very large store's index also has a shortlister for each kind of query: an "example" is like a
stored vector, and a "text" lies far from all of them. Each update measures their recall on queries
that they were not trained on, and records the fewest probes that reach `TARGET_RECALL`.
"""

import math
import uuid
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from reelvec.errors import ModelError, StoreError
from reelvec.io.writing import file_sha256
from reelvec.progress import Advance, Progress
from reelvec.runtimes.encoder import Encoder
from reelvec.search.compressed import RECALL_AT, ByteCodes, CompressedIndex, Shortlister
from reelvec.search.exact import Integers, Vectors
from reelvec.store.reader import StoreReader
from reelvec.store.records import INDEX_SETTING, IndexRecord, hash_head
from reelvec.store.writer import StoreWriter

MIN_WINDOWS = 5000  # fewer are read into memory in about the time that a text takes to encode
MIN_SHORTLISTED_WINDOWS = 50_000  # the codes of fewer are all scored in a millisecond or two
WINDOWS_PER_UPDATE = 5000
TARGET_RECALL = 0.99  # real texts are more varied than the made-up ones, and get a little less
_TEST_QUERIES = 200  # of each kind
_TRAINING_EXAMPLES = 1000
_TRAINING_TEXTS = 400  # more gain little
_SENTENCE_FORMS = (
    "who does",
    "who does where",
    "who does where",
    "what",
    "view what",
    "what where",
)
_RANGE_MARGIN = 0.1  # on either side, as room for later vectors
_FIRST_PROBES = 8
_PROBES_GROWTH = 1.15
_FILE_NAME = "search-{}.faiss"
_FILE_PATTERN = _FILE_NAME.format("[0-9a-f]" * 32)  # the folder may hold files of the user's too


def is_far_behind(store: StoreWriter) -> bool:
    """Say whether a long run should stop to update the index. That is ever rarer as it grows."""
    record = store.index_record()
    least_new_windows = max(WINDOWS_PER_UPDATE, record.rows // 2) if record else MIN_WINDOWS
    return _has_new_windows(store, record, least_new_windows) and find_spec("faiss") is not None


def update_index(
    store: StoreWriter, encoder: Encoder, progress: Progress, compacted: bool = False
) -> None:
    """Make, extend, retrain or drop the store's index, if its windows call for that.

    `compacted` says that windows may have been dropped, so that the index is always written anew.
    """
    _delete_unrecorded_files(store)  # those of a run that was killed
    record = store.index_record()
    if not _needs_update(store, record, compacted):
        return
    try:
        new_record_json = None
        if store.has_windows(MIN_WINDOWS):
            new_record_json = _write_index(store, record, encoder, progress).to_json()
        with store.transaction():
            store.put_setting(INDEX_SETTING, new_record_json)
    except OSError as error:
        cause = f"{error.strerror}; the vectors are kept, and searches are slower until it is made"
        raise StoreError(f"cannot write the search index of {store.folder}: {cause}") from error
    finally:
        _delete_unrecorded_files(store)


def open_index(store: StoreReader, record: IndexRecord, in_memory: bool) -> CompressedIndex | None:
    """Open the index that a record names. Return None if it is missing or damaged."""
    path = record.path(store.folder)
    with suppress(OSError, ValueError, RuntimeError, MemoryError):
        if not record.is_whole(store.folder):
            return None
        if record.is_of_earlier_kind:
            ids, samplings = store.window_samplings()
            is_covered = ids <= record.covers
            return CompressedIndex.from_inverted_lists(path, ids[is_covered], samplings[is_covered])
        return CompressedIndex.open(path, record.probes, in_memory)
    return None


def _has_new_windows(store: StoreWriter, record: IndexRecord | None, count: int) -> bool:
    """Say whether this many windows are in no index. Ids alone would count dropped ones too."""
    if record:  # none has been dropped since, as compaction writes a new index
        return store.newest_window() - record.covers >= count
    return store.newest_window() >= count and store.has_windows(count)


def _needs_update(store: StoreWriter, record: IndexRecord | None, compacted: bool) -> bool:
    is_due = _has_new_windows(store, record, WINDOWS_PER_UPDATE if record else MIN_WINDOWS)
    if record:
        is_due |= compacted or record.is_of_earlier_kind or not record.is_whole(store.folder)
    return is_due and find_spec("faiss") is not None


def _delete_unrecorded_files(store: StoreWriter) -> None:
    record = store.index_record()
    for path in store.folder.glob(_FILE_PATTERN):
        if not record or path.name != record.file:
            path.unlink(missing_ok=True)  # those who have it mapped go on reading it


def _write_index(
    store: StoreWriter, record: IndexRecord | None, encoder: Encoder, progress: Progress
) -> IndexRecord:
    """Write a new file with all the store's windows, starting from the recorded one if it suits."""
    ids, samplings = store.window_samplings()
    earlier = _open_sound_index(store, record)
    texts = earlier.queries.get("text") if earlier else None
    if texts is None and len(ids) >= MIN_SHORTLISTED_WINDOWS:
        with suppress(ModelError):  # then texts score every row
            texts = encoder.embed_texts(_made_up_texts(_TEST_QUERIES + _TRAINING_TEXTS))
    with progress.stage("Updating the search index", len(ids), "windows") as advance:
        if record and earlier and _can_extend(store, earlier, record.trained_on, ids):
            index = _extended_index(store, earlier, ids, samplings, advance)
            trained_on = record.trained_on
        else:
            codes = _empty_codes(store, len(ids))
            _encode_windows(store, codes, 0, 0, advance)
            index = CompressedIndex(ids, samplings, codes)
            trained_on = len(ids)
        if len(ids) >= MIN_SHORTLISTED_WINDOWS:
            _train_shortlisters(index, texts)
        recall = {}
        for kind, shortlister in index.shortlisters.items():
            shortlister.add_new_rows(index.codes)
            index.probes[kind], recall[kind] = _fewest_probes(index, kind)
    return _save(store, index, trained_on, recall)


def _open_sound_index(store: StoreWriter, record: IndexRecord | None) -> CompressedIndex | None:
    """Open an index to build on, whose every byte must be right."""
    if record and not record.is_of_earlier_kind and record.is_whole(store.folder, by_hash=True):
        return open_index(store, record, in_memory=False)
    return None


def _can_extend(store: StoreWriter, index: CompressedIndex, trained_on: int, ids: Integers) -> bool:
    """Say whether an index still suits the store's size, and its ranges the new windows."""
    last_id = int(index.ids[-1])
    has_similar_size = 0.5 <= len(ids) / trained_on < 2
    lacks_no_earlier_window = np.isin(ids[ids <= last_id], index.ids).all()
    if not has_similar_size or not lacks_no_earlier_window:
        return False
    return all(index.codes.can_hold(block.vectors) for block in store.windows_after(last_id))


def _extended_index(
    store: StoreWriter,
    earlier: CompressedIndex,
    ids: Integers,
    samplings: Integers,
    advance: Advance,
) -> CompressedIndex:
    """Return an index of the windows `ids`, with the codes and the training of an earlier one."""
    kept_rows = np.flatnonzero(np.isin(earlier.ids, ids))
    earlier_codes = earlier.codes.codes
    codes = ByteCodes(earlier.codes.ranges, np.empty((len(ids), earlier_codes.shape[1]), np.uint8))
    # In any other mode, `take` makes a further copy.
    earlier_codes.take(kept_rows, axis=0, out=codes.codes[: len(kept_rows)], mode="clip")
    advance(len(kept_rows))
    _encode_windows(store, codes, len(kept_rows), int(earlier.ids[-1]), advance)
    index = CompressedIndex(ids, samplings, codes)
    for kind, queries in earlier.queries.items():
        if shortlister := earlier.shortlister(kind):
            if len(kept_rows) < len(earlier.ids):  # the rows have moved
                shortlister.lists.reset()
            index.shortlisters[kind] = shortlister
            index.queries[kind] = queries
    return index


def _empty_codes(store: StoreWriter, row_count: int) -> ByteCodes:
    """Return room for the codes of the store's windows, with ranges that hold them all."""
    extremes = np.array(
        [(block.vectors.min(axis=0), block.vectors.max(axis=0)) for block in store.windows_after(0)]
    )
    lowest = extremes.min(axis=(0, 1))
    widths = np.maximum(extremes.max(axis=(0, 1)) - lowest, 1e-6)
    ranges = np.stack([lowest - _RANGE_MARGIN * widths, (1 + 2 * _RANGE_MARGIN) * widths])
    return ByteCodes(ranges, np.empty((row_count, len(lowest)), np.uint8))


def _encode_windows(
    store: StoreWriter, codes: ByteCodes, row: int, after: int, advance: Advance
) -> None:
    """Put the windows whose ids are past `after` into the codes, from this row on."""
    for block in store.windows_after(after):
        codes.put(row, block.vectors)
        row += len(block.ids)
        advance(len(block.ids))


def _train_shortlisters(index: CompressedIndex, texts: Vectors | None) -> None:
    """Give an index the shortlisters that it lacks. A kind's first queries are kept for tests."""
    random = np.random.default_rng(0)
    rows = random.permutation(len(index.ids))[: _TEST_QUERIES + _TRAINING_EXAMPLES]
    for kind, queries in {"example": index.codes.vectors(rows), "text": texts}.items():
        if kind not in index.shortlisters and queries is not None:
            index.queries[kind] = queries
            training = queries[_TEST_QUERIES:]
            index.shortlisters[kind] = Shortlister.trained(index.codes, training, random)


def _made_up_texts(count: int) -> list[str]:
    """Return distinct texts like those that people search for, the same ones on every call."""
    phrases = {}
    for line in Path(__file__).with_name("phrases.txt").read_text("utf-8").splitlines():
        if not line.startswith("#"):
            part, _, choices = line.partition(": ")
            phrases[part] = choices.split(", ")
    random = np.random.default_rng(0)
    texts: dict[str, None] = {}
    while len(texts) < count:
        parts = random.choice(_SENTENCE_FORMS).split()
        texts[" ".join(random.choice(phrases[part]) for part in parts)] = None
    return list(texts)


def _fewest_probes(index: CompressedIndex, kind: str) -> tuple[int, float]:
    """Return the fewest probes that reach the target, and their recall@10.

    The true hits are those of scoring every row, and a tie counts as found. An example finds its
    own file first. That says nothing, and is not counted.
    """
    own_hits = 1 if kind == "example" else 0
    hits = RECALL_AT + own_hits
    queries = index.queries[kind][:_TEST_QUERIES]
    true_scores = [index.file_scores(query, None, hits) for query in queries]
    true_count = max(1, sum(len(scores) - own_hits for scores in true_scores))
    misses = np.full(len(queries), hits)
    probes = _FIRST_PROBES
    while True:
        for number in np.flatnonzero(misses):  # more probes find no less
            rows = index.shortlisters[kind].shortlist(queries[number], probes, RECALL_AT)
            scores = index.file_scores(queries[number], rows, hits)
            found = np.count_nonzero(scores >= true_scores[number][-1] - 1e-6)
            misses[number] = max(0, len(true_scores[number]) - found)
        recall = 1 - int(misses.sum()) / true_count
        if recall >= TARGET_RECALL:
            return probes, round(recall, 4)
        probes = math.ceil(probes * _PROBES_GROWTH)


def _save(
    store: StoreWriter, index: CompressedIndex, trained_on: int, recall: dict[str, float]
) -> IndexRecord:
    path = store.folder / _FILE_NAME.format(uuid.uuid4().hex)
    head_size = index.save(path)
    status = path.stat()
    return IndexRecord(
        file=path.name,
        size=status.st_size,
        sha256=file_sha256(path),
        kind="8-bit codes with shortlists" if index.shortlisters else "8-bit codes",
        covers=store.newest_window(),
        rows=len(index.ids),
        trained_on=trained_on,
        probes=index.probes,
        recall=recall,
        mtime_ns=status.st_mtime_ns,
        head_size=head_size,
        head_hash=hash_head(path, head_size),
    )
