"""One run of `index`: list the files, ask the frame cache for the new ones, and record them.

A file is judged as cheaply as possible: by its size and time, then by its hash, and only then is
it decoded. So the run works in passes. A file whose hash shows that it may need no frames comes
back from the cache undecoded, and goes into the next pass only if it does need some.
"""

import json
import logging
import os
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from enum import Enum, auto

from xxhash import xxh3_128_hexdigest

from reelvec import __version__
from reelvec.indexing.absent import MissingFiles, RemovedFiles
from reelvec.indexing.metadata import Metadata, MetadataAttacher
from reelvec.media import CURRENT_REVISION
from reelvec.media.decoder import Decoder
from reelvec.media.discovery import Listing, Shard, list_media
from reelvec.media.facts import MediaFacts
from reelvec.media.files import Stamp, birth_of, stored_path
from reelvec.media.pool import DecoderPool
from reelvec.media.requests import FrameRequest
from reelvec.media.sampling import WINDOW_US, Sampling
from reelvec.pipeline import FileRequest, FileResult, Pipeline, Update
from reelvec.pipeline.frame_cache import FrameCache
from reelvec.pipeline.run import MAX_DECODERS
from reelvec.progress import Progress
from reelvec.results import Failure, IndexReport, Interrupted
from reelvec.runtimes.encoder import Encoder
from reelvec.search.approximate import is_far_behind, update_index
from reelvec.store.facts import paths_without_facts
from reelvec.store.following import settle_metadata
from reelvec.store.frames import SamplingReuse, StoredFrames
from reelvec.store.records import ItemFailure, StoredItem
from reelvec.store.writer import ArrivalFacts, StoreWriter
from reelvec.system import installed_version, usable_cores

_REMOVED_FILES = "removed files"  # their kind, in a report's `passed_over`
_NO_FRAMES: dict[str, FrameRequest] = {}
_READER_LIBRARIES = ("av", "pillow", "pillow-heif")
_LAST_RUN_SETTING = "last_run"
_FACTS_PER_COMMIT = 64


class _Outcome(Enum):
    """What became of a file that the frame cache has finished."""

    ADDED = auto()
    UNCHANGED = auto()
    FAILED = auto()
    KEPT_OUT = auto()  # the user has removed it
    POSTPONED = auto()  # it came back undecoded, and goes into the next pass


class IndexRun:
    """Brings a store up to date with some files and folders, doing no work twice.

    With `resample`, files that were sampled at another frame count are sampled again.
    """

    def __init__(
        self,
        store: StoreWriter,
        encoder: Encoder,
        pipeline: Pipeline,
        sampling: Sampling,
        progress: Progress,
        *,
        resample: bool,
    ) -> None:
        self._store = store
        self._encoder = encoder
        self._pipeline = pipeline
        self._sampling = replace(sampling, window_us=WINDOW_US)
        self._progress = progress
        self._recipe = encoder.recipe
        self._reuse = SamplingReuse.of(encoder.card.recipe, self._recipe, sampling, resample)
        self._attempt = _describe_attempt(sampling.frames, encoder.request.preset)
        self._report = IndexReport()
        self._next_pass: list[FileRequest] = []

    def run(
        self, paths: Sequence[str], prune: bool, shard: Shard | None, metadata: Metadata | None
    ) -> IndexReport:
        """Do the whole run. The arguments are those of `Engine.index`."""
        try:
            listing = list_media(paths, as_stored=True)
            self._begin(paths, listing, shard)
            self._missing.hide_gone(self._report, prune)
            share = shard.of(listing) if shard else listing
            files = self._files_to_read(share)
            if shard:
                self._look_past_shard(listing.files.keys() - share.files.keys(), files)
            if metadata:
                self._attach(metadata, shard, files)
            self._report.failed += share.failed
            self._report.passed_over = share.count_passed_over()
            if files:
                self._encode(files)
            self._add_missing_facts(share)
            self._conclude()
        except KeyboardInterrupt:
            with suppress(KeyboardInterrupt):  # after a second Ctrl-C, the next run settles it
                settle_metadata(self._store)
            raise Interrupted(self._report) from None
        return self._report

    def _begin(self, paths: Sequence[str], listing: Listing, shard: Shard | None) -> None:
        """Make the run's settings the store's, unless it found nothing, and set up its helpers."""
        if listing.files or self._store.settings() is None:
            with self._store.transaction():
                preset = self._encoder.request.preset
                self._store.adopt(self._encoder.card, self._sampling.frames, preset)
        named = set(map(stored_path, paths))
        self._missing = MissingFiles(self._store, listing)
        self._attacher = MetadataAttacher(self._store, listing, self._missing)
        self._removed = RemovedFiles(self._store, named)
        self._last_run = _LastRun(self._store, named, shard)
        if self._encoder.request.precision != "auto":
            self._warn_of_other_backends()

    def _warn_of_other_backends(self) -> None:
        """Say so if the store has frames of another precision than the one that was named."""
        planned = {name.rpartition("/")[2] for name in self._encoder.plan.image_backends}
        others = [name for name in self._store.backends() if name.rpartition("/")[2] not in planned]
        if others:
            logging.getLogger(__name__).warning(
                "the store keeps its vectors from %s; for %s alone, index into a new store",
                ", ".join(others),
                self._encoder.request.precision,
            )

    def _files_to_read(self, listing: Listing) -> list[FileRequest]:
        """Count the files that are up to date, from sizes and times alone, and return the rest.

        Their requests ask for no frames yet: `_with_frames` adds those in each pass.
        """
        files = []
        for path, stamp in listing.files.items():
            item = self._store.item(path)
            digest = None
            if not item or item.is_gone:
                if self._removed.keep_out_unread(path, stamp):
                    continue
            elif item.is_upload:
                self._report.failed.append(Failure(path, "an item was added under this id"))
                continue
            elif item.is_as_indexed(stamp):
                if item.failure and item.failed_with == self._attempt:
                    self._report.failed.append(Failure(path, item.failure))
                    continue
                if not item.failure and self._is_encoded(item):
                    self._report.unchanged += 1
                    continue
                digest = None if item.failure else item.digest
            files.append(FileRequest(path, stamp, digest, _NO_FRAMES))
        return files

    def _is_encoded(self, item: StoredItem) -> bool:
        """Say whether an item's vectors are all that this run asks for."""
        is_sampled = item.frames == self._sampling.frames or not self._reuse.is_count_fixed
        is_checked = item.revision == CURRENT_REVISION
        return item.recipe in self._reuse.recipes and is_sampled and is_checked

    def _look_past_shard(self, other_shards_files: set[str], files: list[FileRequest]) -> None:
        """Notice files that have moved from this shard to another, without reading any."""
        with self._store.transaction():
            changed_paths = (file.path for file in files)
            self._missing.hide_moved_to_other_shards(changed_paths, other_shards_files)
            self._removed.let_in_unread(other_shards_files)

    def _attach(self, metadata: Metadata, shard: Shard | None, files: list[FileRequest]) -> None:
        unread = {file.path for file in files if file.digest is None}
        unread.update(self._removed.kept_out)
        with self._store.transaction():
            self._report.failed += self._attacher.attach(metadata, shard, unread)

    def _encode(self, files: list[FileRequest]) -> None:
        """Take the files through the frame cache. Those left undecoded go in a further pass."""
        with (
            closing(StoredFrames(self._store, self._recipe, reuse=self._reuse)) as stored,
            self._progress.stage("Indexing", len(files), "files") as advance,
        ):
            stores = {self._encoder.name: stored}
            cache = FrameCache(self._pipeline, stores, self._progress, saves_frames=True)
            while files:
                self._next_pass = []
                for group in self._removed.suspects_first(files):
                    with closing(cache.ensure(self._with_frames(group))) as updates:
                        for update in updates:
                            advance(self._commit(update))
                            if is_far_behind(self._store):
                                update_index(self._store, self._encoder, self._progress)
                files = self._next_pass + self._removed.pop_mistaken()

    def _with_frames(self, files: list[FileRequest]) -> list[FileRequest]:
        """Return the requests with their frames. A file with none is only hashed or checked."""
        by_count: dict[int, dict[str, FrameRequest]] = {}  # shared, as a run may have millions
        requests = []
        for file in files:
            frames = _NO_FRAMES
            if self._needs_frames(file):
                count = self._reuse.frame_count(self._store, file.digest)
                if count not in by_count:
                    sampling = replace(self._sampling, frames=count)
                    by_count[count] = {self._encoder.name: self._encoder.frame_request(sampling)}
                frames = by_count[count]
            requests.append(file._replace(frames=frames))
        return requests

    def _needs_frames(self, file: FileRequest) -> bool:
        """Say whether to decode a file in this pass. What may be a removed file is hashed first."""
        if file.digest is None:
            return not self._removed.removal_of(file.path, None)
        if self._store.revision(file.digest) < CURRENT_REVISION:
            return False  # not known until the cache has checked its stored frames
        is_removed = self._removed.removal_of(file.path, file.digest)
        return not is_removed and not self._reuse.find(self._store, file.digest)

    def _commit(self, update: Update) -> float:
        """Commit an update's finished files, then count them. Return the progress, in files."""
        self._report.frames_encoded += update.frame_count
        with self._store.transaction():
            samplings = [self._cut_scenes(file) for file in update.finished]
            outcomes = list(map(self._record, update.finished, samplings))
        self._report.added += outcomes.count(_Outcome.ADDED)
        self._report.unchanged += outcomes.count(_Outcome.UNCHANGED)
        for file, outcome in zip(update.finished, outcomes, strict=True):
            if file.error and outcome is _Outcome.FAILED:
                self._report.failed.append(Failure(file.path, file.error.reason))
        return update.files_done - outcomes.count(_Outcome.POSTPONED)

    def _record(self, file: FileResult, sampling: int | None) -> _Outcome:
        """Write a finished file's item, or else keep the file out or put it in the next pass.

        `sampling` is that of its scenes, if it was decoded.
        """
        if file.digest:
            self._store.departures.unseal_content(file.digest)
        before = self._store.item(file.path)
        facts = self._arrival_facts(file.path, before)
        has_same_content = before is not None and before.digest == file.digest
        if file.digest and not (before and before.sampling and has_same_content):
            hidden = self._missing.hide_old_paths(file.path, file.digest, facts.birth)
            self._report.removed += hidden
        if removal := self._removed.removal_of(file.path, file.digest):
            self._removed.keep_out(file, removal)
            self._report.removed += self._store.hide(file.path)
            return _Outcome.KEPT_OUT
        if file.error:
            self._record_failure(file, before, facts)
            return _Outcome.FAILED

        if file.digest and file.facts:
            self._store.put_facts(file.digest, file.facts)
        sampling = sampling or self._stored_sampling(file)
        if sampling is None:
            self._next_pass.append(FileRequest(file.path, file.stamp, file.digest, _NO_FRAMES))
            return _Outcome.POSTPONED
        if before and has_same_content and self._is_encoded(before):
            sampling = before.sampling
        self._removed.let_in(file)
        self._store.put_item(file.path, file.stamp, file.digest, sampling, facts=facts)
        self._attacher.release(file.path)
        is_unchanged = before and has_same_content and before.sampling == sampling
        return _Outcome.UNCHANGED if is_unchanged else _Outcome.ADDED

    def _record_failure(
        self, file: FileResult, before: StoredItem | None, facts: ArrivalFacts
    ) -> None:
        """Record a file that could not be read. It keeps its vectors only if it is unchanged."""
        assert file.error
        is_same = before and before.stamp == file.stamp and file.digest in (None, before.digest)
        if not (before and before.sampling and is_same):
            # With no failure on record, the file would pass for deleted and lose its metadata.
            failed_with = self._attempt if file.error.lasting else ""
            failure = ItemFailure(file.error.reason, failed_with)
            self._removed.let_in(file)
            self._store.put_item(file.path, file.stamp, file.digest, None, failure, facts)
        self._attacher.release(file.path)

    def _cut_scenes(self, file: FileResult) -> int | None:
        """Cut a decoded file's frames into scenes, and return their sampling."""
        if file.error or not file.windows:
            return None
        assert file.digest
        [(sampling, windows)] = file.windows[self._encoder.name].items()
        return self._store.add_scenes(file.digest, self._recipe, sampling.frames, windows)

    def _stored_sampling(self, file: FileResult) -> int | None:
        """Return a sampling that will do for an undecoded file, if the store has one."""
        assert file.digest
        if self._store.revision(file.digest) < CURRENT_REVISION:
            return None
        return self._reuse.find(self._store, file.digest)

    def _arrival_facts(self, path: str, before: StoredItem | None) -> ArrivalFacts:
        checked_ns = self._last_run.started_ns if before and before.sampling else 0
        try:
            return ArrivalFacts(birth_of(path), os.stat(path).st_ctime_ns, checked_ns=checked_ns)
        except OSError:  # as for a URL
            return ArrivalFacts()

    def _add_missing_facts(self, listing: Listing) -> None:
        """Read the facts of the listed files that were stored without any, encoding nothing.

        A file that cannot be read now keeps its vectors, and is tried again in the next run.
        """
        files: dict[bytes, tuple[str, Stamp]] = {}  # one for each content
        for path in filter(listing.files.__contains__, paths_without_facts(self._store)):
            item = self._store.item(path)
            if item and item.digest and item.is_as_indexed(listing.files[path]):
                files[item.digest] = path, item.stamp
        if not files:
            return
        digests = list(files)
        with (
            self._progress.stage("Reading dates and sizes", len(files), "files") as advance,
            closing(DecoderPool(min(usable_cores(), MAX_DECODERS))) as pool,
        ):
            for start in range(0, len(digests), _FACTS_PER_COMMIT):
                block = digests[start : start + _FACTS_PER_COMMIT]
                answers = pool.ask(Decoder.facts, [files[digest] for digest in block])
                with self._store.transaction():
                    for digest, facts in zip(block, answers, strict=True):
                        if isinstance(facts, MediaFacts):
                            self._store.put_facts(digest, facts)
                advance(len(block))

    def _conclude(self) -> None:
        """Let metadata follow the files that have moved, and complete the report and the index."""
        settle_metadata(self._store)
        with self._store.transaction():
            self._last_run.record_this_run()
            self._removed.confirm_kept_out()
        if self._removed.kept_out:
            self._report.passed_over[_REMOVED_FILES] = len(self._removed.kept_out)
        self._report.failed.sort()
        update_index(self._store, self._encoder, self._progress)


class _LastRun:
    """When `index` last went over the same paths, which an unchanged file's own row does not say.

    A file that was created before that time is no later save of one that the run found unchanged.
    `started_ns` is 0 if the latest finished run was over other paths, or another shard.
    """

    def __init__(self, store: StoreWriter, paths: Iterable[str], shard: Shard | None) -> None:
        self._store = store
        share = [shard.number, shard.count] if shard else None
        self._scope = xxh3_128_hexdigest(json.dumps([sorted(paths), share]).encode())
        setting = store.setting(_LAST_RUN_SETTING) or ""
        last_scope, _, started_ns = setting.partition(" ")
        self.started_ns = int(started_ns) if last_scope == self._scope else 0

    def record_this_run(self) -> None:
        self._store.put_setting(_LAST_RUN_SETTING, f"{self._scope} {self._store.started_ns}")


def _describe_attempt(frames: int, preset: str) -> str:
    """Return all that could mend a failure. A failed file is tried again only when this changes."""
    libraries = ", ".join(f"{name} {installed_version(name)}" for name in _READER_LIBRARIES)
    readers = f"readers {CURRENT_REVISION}, {libraries}"
    return f"reelvec {__version__}, {readers}, {frames} frames, {preset}"
