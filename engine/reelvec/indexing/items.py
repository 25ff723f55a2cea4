"""Items by id: adding, describing and removing them. `store.uploads` says how they are kept."""

import json
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import closing, contextmanager
from dataclasses import replace
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from reelvec.errors import InputError, MediaError, ReelvecError, UnknownItem
from reelvec.media import CURRENT_REVISION
from reelvec.media.decoder import Decoder
from reelvec.media.discovery import list_media
from reelvec.media.facts import MediaFacts
from reelvec.media.memory import MediaInput, Spool
from reelvec.media.remote import local_copy
from reelvec.media.requests import View
from reelvec.media.sampling import MICROSECONDS, WINDOW_US
from reelvec.pipeline import FileRequest, FileResult
from reelvec.pipeline.files import FileRunner
from reelvec.pipeline.frame_cache import FrameCache
from reelvec.pipeline.loader import EncoderLoader
from reelvec.progress import Progress
from reelvec.results import Failure, IndexReport, Item
from reelvec.runtimes.encoder import Encoder
from reelvec.search.approximate import update_index
from reelvec.store.clauses import tag_key
from reelvec.store.facts import facts_of
from reelvec.store.frames import SamplingReuse, StoredFrames
from reelvec.store.reader import snapshot, snapshot_if_any
from reelvec.store.records import checked_metadata
from reelvec.store.removals import remove_item
from reelvec.store.uploads import add_thumbnails, put_upload, thumbnails_of
from reelvec.store.writer import StoreWriter, open_writer, writing_turn

MAX_ID_BYTES = 1024
_MAX_METADATA_DEPTH = 32
_THUMBNAIL_SIDE = 320
_NO_SUCH_ITEM = "it is not in the store"


class NewItem(NamedTuple):
    """An item to insert, or to replace whole."""

    id: str
    media: MediaInput
    metadata: Mapping[str, Any] | None = None


class Put(Enum):
    """What adding an item has done."""

    CREATED = auto()
    REPLACED = auto()
    UNCHANGED = auto()


class _Checked(NamedTuple):
    """A new item whose id and metadata can be stored, and whose media is in a file."""

    id: str
    file: FileRequest
    metadata: dict[str, Any]


def checked_id(item_id: object) -> str:
    """Return an item's id, or raise `InputError` if it cannot be one."""
    if not isinstance(item_id, str):
        raise InputError(f"an id must be text, not {item_id!r:.80}")
    size = len(item_id.encode(errors="replace"))
    is_text = "\0" not in item_id and item_id.encode(errors="replace").decode() == item_id
    if not is_text or not 0 < size <= MAX_ID_BYTES:
        limit = f"1 to {MAX_ID_BYTES:,} bytes of valid Unicode with no null character"
        raise InputError(f"the id {item_id[:80]!a} must be {limit}")
    return item_id


def _checked_metadata(item_id: str, metadata: object) -> dict[str, Any]:
    if not isinstance(metadata, Mapping):
        raise InputError(f"the metadata of {item_id!r:.80} must map keys to values")
    try:
        return checked_metadata(_plain(metadata))
    except (ValueError, TypeError) as error:
        raise InputError(f"cannot store the metadata of {item_id!r:.80}: {error}") from None


def _plain(value: Any, depth: int = 0) -> Any:
    """Return a value with NumPy's numbers as Python's, and with its arrays and sets as lists."""
    if depth > _MAX_METADATA_DEPTH:
        raise ValueError(f"it is nested past the limit of {_MAX_METADATA_DEPTH} levels")
    if isinstance(value, Mapping):
        return {key: _plain(each, depth + 1) for key, each in value.items()}
    if isinstance(value, Set):
        value = sorted(value, key=repr)
    if isinstance(value, list | tuple | np.ndarray):
        return [_plain(each, depth + 1) for each in value]
    return value.item() if isinstance(value, np.number | np.bool_) else value


class ItemWriter:
    """Writes one store's items by id. Each call is on the disk when it returns."""

    def __init__(self, folder: Path, loader: EncoderLoader, files: FileRunner) -> None:
        self._folder = folder
        self._loader = loader
        self._files = files
        self._decoder = Decoder()  # for thumbnails; its process starts on first use

    def close(self) -> None:
        with writing_turn(self._folder):
            self._decoder.close()

    def create_store(self) -> None:
        """Make an empty store, unless there is one."""
        with snapshot_if_any(self._folder) as reader:
            if reader:
                return
        with self._encoding_writer():
            pass

    def get(self, item_id: str) -> Item | None:
        with snapshot_if_any(self._folder) as reader:
            stored = reader.item(checked_id(item_id)) if reader else None
            if not reader or not stored or not stored.sampling:
                return None
            return Item(
                id=item_id,
                metadata=reader.parse_json(stored.metadata),
                scenes=len(reader.sampling_windows(stored.sampling)),
                number=reader.number_of(item_id),
                is_upload=bool(stored.is_upload),
            )

    def put(
        self, items: Sequence[NewItem], report: IndexReport | None = None
    ) -> list[Put | ReelvecError]:
        """Encode items together, and write them in order. A bad one's result is its error.

        The frames that go through the model are counted in `report`.
        """
        with Spool() as spool:
            checked = [_check(item, spool) for item in items]
            files = {item.file.path: item.file for item in checked if isinstance(item, _Checked)}
            if not files:
                return [error for error in checked if isinstance(error, ReelvecError)]
            with self._encoding_writer() as (store, encoder):
                samplings = self._encode(
                    store, encoder, list(files.values()), report or IndexReport()
                )
                with store.transaction():
                    results = [
                        _record(store, item, samplings[item.file.path], spool)
                        if isinstance(item, _Checked)
                        else item
                        for item in checked
                    ]
                update_index(store, encoder, self._loader.progress)
        return results

    def update(self, item_id: str, changes: Mapping[str, Any]) -> dict[str, Any]:
        """Change some keys of an item's metadata, and return all of it."""
        new_values = _checked_metadata(checked_id(item_id), changes)
        changed_keys = {tag_key(str(key)) for key in changes}  # as a filter compares them
        with self._writer() as store, store.transaction():
            stored = store.item(item_id)
            if not stored or not stored.sampling:
                raise UnknownItem(f"there is no item {item_id!r:.80}")
            earlier = store.parse_json(stored.metadata)
            kept = {key: earlier[key] for key in earlier if tag_key(key) not in changed_keys}
            metadata = _checked_metadata(item_id, kept | new_values)
            store.put_metadata(item_id, metadata)
        return metadata

    def remove(self, item_ids: Iterable[str]) -> IndexReport:
        distinct_ids = dict.fromkeys(map(checked_id, item_ids))
        report = IndexReport()
        with self._writer() as store, store.transaction():
            for item_id in distinct_ids:
                if remove_item(store, item_id):
                    report.removed += 1
                else:
                    report.failed.append(Failure(item_id, _NO_SUCH_ITEM))
        return report

    @contextmanager
    def _writer(self) -> Iterator[StoreWriter]:
        """Wait for this thread's turn, and yield the writer of a store that must exist."""
        with writing_turn(self._folder):
            with snapshot(self._folder):  # `open_writer` would make one
                pass
            with open_writer(self._folder, self._loader.progress) as store:
                yield store

    @contextmanager
    def _encoding_writer(self) -> Iterator[tuple[StoreWriter, Encoder]]:
        """Wait for the store and the pipeline, and yield the writer with the store's encoder."""
        with writing_turn(self._folder), self._files.lock:
            card = self._loader.current().card  # an unknown model raises before a store is made
            with open_writer(self._folder, self._loader.progress) as store:
                settings = store.settings()
                encoder = self._loader.for_settings(settings)
                with store.transaction():
                    frames = self._loader.sampling(settings).frames
                    store.adopt(card, frames, encoder.request.preset)
                yield store, encoder

    def _encode(
        self, store: StoreWriter, encoder: Encoder, files: list[FileRequest], report: IndexReport
    ) -> dict[str, int | MediaError]:
        """Return each file's sampling, by its path. Bytes that the store has are not encoded."""
        sampling = replace(self._loader.sampling(store.settings()), window_us=WINDOW_US)
        reuse = SamplingReuse.of(encoder.card.recipe, encoder.recipe, sampling, is_count_fixed=True)
        frames = {encoder.name: encoder.frame_request(sampling)}
        done: dict[str, int | MediaError] = {}
        with closing(StoredFrames(store, encoder.recipe, reuse=reuse)) as stored:
            pipeline = self._files.pipeline(encoder)
            cache = FrameCache(pipeline, {encoder.name: stored}, Progress(), saves_frames=True)
            while files:
                requests = [file._replace(frames=frames) for file in files]
                finished: list[FileResult] = []
                with closing(cache.ensure(requests)) as updates:
                    for update in updates:
                        finished += update.finished
                        report.frames_encoded += update.frame_count
                files = []
                # The decoded files go first, since the others may be their copies.
                for file in sorted(finished, key=lambda file: not file.windows):
                    try:
                        result = file.error or self._sampling_of(store, encoder, reuse, file)
                    except MediaError as error:
                        result = error
                    if result:
                        done[file.path] = result
                    else:
                        files.append(FileRequest(file.path, file.stamp, file.digest, {}))
        return done

    def _sampling_of(
        self, store: StoreWriter, encoder: Encoder, reuse: SamplingReuse, file: FileResult
    ) -> int | None:
        """Return a finished file's sampling, with thumbnails, or None if it must be decoded."""
        assert file.digest
        sampling = None
        if file.windows:
            [windows] = file.windows[encoder.name].values()
            with store.transaction():
                sampling = store.add_scenes(file.digest, encoder.recipe, reuse.frames, windows)
        elif store.revision(file.digest) == CURRENT_REVISION:
            sampling = reuse.find(store, file.digest)
        if sampling is None:
            return None
        facts = self._missing_facts(store, file)
        jpegs = self._missing_thumbnails(store, file, sampling)
        if facts or jpegs:
            with store.transaction():
                add_thumbnails(store, file.digest, jpegs)
                if facts:
                    store.put_facts(file.digest, facts)
        return sampling

    def _missing_facts(self, store: StoreWriter, file: FileResult) -> MediaFacts | None:
        """Return a file's facts, unless the store has them or they cannot be read."""
        assert file.digest
        if facts_of(store, file.digest):
            return None
        if file.facts:
            return file.facts
        with _despite_odd_content(), local_copy(file.path, file.stamp) as copy:
            return self._decoder.facts(*(copy or (file.path, file.stamp)))
        return None

    def _missing_thumbnails(
        self, store: StoreWriter, file: FileResult, sampling: int
    ) -> dict[int, bytes]:
        """Render the middle sample of each scene that has no thumbnail yet."""
        assert file.digest
        stored = thumbnails_of(store, file.digest)
        scenes = [row for row in store.sampling_windows(sampling) if row.start_us not in stored]
        jpegs: dict[int, bytes] = {}
        if not scenes:
            return jpegs
        with _despite_odd_content(), local_copy(file.path, file.stamp) as copy:
            path, stamp = copy or (file.path, file.stamp)
            for scene in scenes:
                times_us = json.loads(scene.times_us)
                view = View(times_us[len(times_us) // 2] / MICROSECONDS, _THUMBNAIL_SIDE)
                jpegs[scene.start_us] = self._decoder.render(path, stamp, view)
        return jpegs


@contextmanager
def _despite_odd_content() -> Iterator[None]:
    """Go on without what a file cannot give. If another try could succeed, its item fails."""
    try:
        yield
    except MediaError as error:
        if not error.lasting:
            raise


def _check(item: NewItem, spool: Spool) -> _Checked | ReelvecError:
    """Return an item with its media in a file, or else what is wrong with it."""
    try:
        item_id = checked_id(item.id)
        metadata = _checked_metadata(item_id, {} if item.metadata is None else item.metadata)
        path = spool.path_of(item.media, repr(item_id))
    except InputError as error:
        return error
    listing = None if os.path.isdir(path) else list_media([path])
    if listing and listing.failed:
        reason = spool.reworded(path, listing.failed[0].reason)
        return MediaError(item_id, reason, lasting=bool(listing.empty))
    if not listing or len(listing.files) != 1 or listing.roots:
        return MediaError(item_id, "its media must be one file, not a folder")
    [(path, stamp)] = listing.files.items()
    return _Checked(item_id, FileRequest(path, stamp, None, {}), metadata)


def _record(
    store: StoreWriter, item: _Checked, sampling: int | MediaError, spool: Spool
) -> Put | ReelvecError:
    """Write one item. After an error, the id keeps what it had."""
    if isinstance(sampling, MediaError):
        reason = spool.reworded(item.file.path, sampling.reason)
        return MediaError(item.id, reason, sampling.lasting)
    before = store.item(item.id)
    is_known = before is not None and bool(before.sampling or before.failure)
    if before and is_known and before.is_file:
        return InputError(f"the id {item.id!r:.80} is the path of an indexed file")
    metadata = json.dumps(item.metadata, sort_keys=True)
    if before and before.is_upload and (before.sampling, before.metadata) == (sampling, metadata):
        return Put.UNCHANGED
    put_upload(store, item.id, sampling)
    store.carry_metadata(item.id, metadata, time.time_ns())
    return Put.REPLACED if is_known else Put.CREATED
