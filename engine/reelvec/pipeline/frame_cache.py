"""The frame cache: frame vectors by content, encoded only where a store lacks them."""

from collections import defaultdict
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing

import numpy as np
from numpy.typing import NDArray

from reelvec.errors import MediaError
from reelvec.media.decoder import Decoder
from reelvec.media.pool import DecoderPool
from reelvec.media.sampling import Sampling
from reelvec.pipeline import EncodedFrames, FileRequest, FileResult, Pipeline, Update
from reelvec.pipeline.run import MAX_DECODERS
from reelvec.progress import Progress
from reelvec.store.frames import FrameLookup, StoredFrames
from reelvec.store.records import FrameGroup
from reelvec.system import usable_cores

_FILES_PER_COMMIT = 64  # where no frame is encoded, so that the pipeline sets no pace


class FrameCache:
    """A pipeline behind the stores that may have its results already.

    `stores` are by encoder's name. With `saves_frames`, new vectors are committed to them.
    Otherwise no file is hashed, and new vectors wait in memory for `vectors`.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        stores: Mapping[str, StoredFrames],
        progress: Progress,
        *,
        saves_frames: bool,
    ) -> None:
        self._pipeline = pipeline
        self._stores = stores
        self._progress = progress
        self._saves_frames = saves_frames
        self._postponed: set[str] = set()  # the paths that have once waited for a copy
        self._unsaved: dict[FileResult, list[EncodedFrames]] = defaultdict(list)

    def ensure(self, requests: Sequence[FileRequest]) -> Generator[Update, None, None]:
        """Encode the missing frames, and yield updates. A file is finished once it has them all.

        A cache that saves frames leaves two kinds of file undecoded, since they may need no work:
        one whose new hash finds earlier work in a store, and a copy of another file in this call.
        Such a file comes back with its digest. If it still lacks frames, ask again with that.
        """
        unreadable = self._check_revisions(requests) if self._saves_frames else {}
        to_read = []
        finished_unread = []
        for request in requests:
            if request.digest in unreadable:
                finished_unread.append(FileResult.of(request, unreadable[request.digest]))
            elif request.digest and not request.frames:
                finished_unread.append(FileResult.of(request))
            else:
                to_read.append(request)
        for start in range(0, len(finished_unread), _FILES_PER_COMMIT):
            files = finished_unread[start : start + _FILES_PER_COMMIT]
            yield Update(finished=files, files_done=len(files))

        lookup = FrameLookup(self._stores, self._saves_frames, self._postponed)
        with closing(self._pipeline.run(to_read, lookup)) as updates:
            for update in updates:
                if self._saves_frames:
                    self._save(update.frames)
                else:
                    for frames in update.frames:
                        self._unsaved[frames.file].append(frames)
                yield update
                for file in update.finished:
                    self._unsaved.pop(file, None)

    def vectors(self, file: FileResult, encoder: str, sampling: Sampling) -> NDArray[np.float32]:
        """Return the raw vectors [frames, D] of a file in the update that was last yielded."""
        times_us = file.sampled_times(encoder, sampling)
        vectors: dict[int, NDArray[np.float32]] = {}
        for frames in self._unsaved.get(file, ()):
            if frames.encoder == encoder:
                vectors.update(zip(frames.times_us, frames.vectors, strict=True))
        if stored_times := [time_us for time_us in times_us if time_us not in vectors]:
            assert file.digest
            stored = self._stores[encoder].vectors(file.digest, stored_times)
            vectors.update(zip(stored_times, stored.astype(np.float32), strict=True))
        return np.stack([vectors[time_us] for time_us in times_us])

    def _save(self, frames: list[EncodedFrames]) -> None:
        parts: dict[tuple[str, bytes, str], list[EncodedFrames]] = defaultdict(list)
        for part in frames:
            assert part.file.digest
            parts[part.encoder, part.file.digest, part.backend].append(part)
        groups: dict[str, list[FrameGroup]] = defaultdict(list)
        for (encoder, digest, backend), its_parts in parts.items():
            times_us = [time_us for part in its_parts for time_us in part.times_us]
            vectors = np.concatenate([part.vectors for part in its_parts])
            groups[encoder].append(FrameGroup(digest, backend, times_us, vectors))
        for encoder, its_groups in groups.items():
            self._stores[encoder].add(its_groups)

    def _check_revisions(self, requests: Sequence[FileRequest]) -> dict[bytes | None, MediaError]:
        """Set aside the stored frames of the files that today's readers show otherwise.

        Return why a content could not be checked, by its digest.
        """
        stores = self._stores.values()
        unchecked = {
            request.digest: request
            for request in requests
            if request.digest and any(s.needs_revision_check(request.digest) for s in stores)
        }
        unreadable: dict[bytes | None, MediaError] = {}
        if not unchecked:
            return unreadable
        with (
            self._progress.stage("Checking stored files", len(unchecked), "files") as advance,
            closing(DecoderPool(min(usable_cores(), MAX_DECODERS))) as pool,
        ):
            digests = list(unchecked)
            for start in range(0, len(digests), _FILES_PER_COMMIT):
                block = digests[start : start + _FILES_PER_COMMIT]
                named = [(unchecked[digest].path, unchecked[digest].stamp) for digest in block]
                answers = pool.ask(Decoder.revision, named)
                revisions = {}
                for digest, answer in zip(block, answers, strict=True):
                    if isinstance(answer, MediaError):
                        unreadable[digest] = answer
                    else:
                        revisions[digest] = answer
                for store in stores:
                    store.revise(revisions)
                advance(len(answers))
        return unreadable
