"""A store's frame vectors, as the frame cache and its decoders' threads use them.

A new revision of the media readers may show a file otherwise, as by following its colour profile.
So each content records the latest revision for which its frames are known to hold. If a check
finds that its pictures have changed, its vectors are *outdated*: they move to a recipe that no run
asks for, where searches still find them until the file is encoded again.
"""

import json
import threading
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from reelvec.media import CURRENT_REVISION
from reelvec.media.sampling import Sampling
from reelvec.store.database import connect, store_errors
from reelvec.store.reader import Backends, StoreReader
from reelvec.store.records import FrameGroup
from reelvec.store.writer import StoreWriter

_OUTDATED_KEY = "outdated_readers"  # in a recipe


class SamplingReuse(NamedTuple):
    """Which of a content's stored samplings will do for a run of `index`."""

    recipes: list[str]  # those that are good enough, the best first
    frames: int  # the run's frame count
    is_count_fixed: bool  # otherwise a content keeps the count that it has

    @classmethod
    def of(
        cls, exact_recipe: str, recipe: str, sampling: Sampling, is_count_fixed: bool
    ) -> "SamplingReuse":
        """Exact vectors are good enough for a fast run, and never the other way round."""
        recipes = [exact_recipe, recipe] if sampling.fast else [recipe]
        return cls(recipes, sampling.frames, is_count_fixed)

    def find(self, store: StoreReader, digest: bytes) -> int | None:
        """Return the id of a sampling that will do, if the content has one."""
        counts = [self.frames] if self.is_count_fixed else [self.frames, None]
        for recipe in self.recipes:
            for count in counts:
                if sampling := store.find_sampling(digest, recipe, count):
                    return sampling
        return None

    def frame_count(self, store: StoreReader, digest: bytes | None) -> int:
        """Return the count at which to sample a content that has no sampling that will do."""
        if digest and not self.is_count_fixed:
            return _outdated_frame_count(store, digest) or self.frames
        return self.frames


class StoredFrames:
    """The frame vectors that a store holds under one recipe. Any thread may read them.

    They can be added to if `store` is a `StoreWriter`. With `backends`, only theirs are seen.
    `reuse` is given by a caller that pools frames into the store's samplings.
    """

    def __init__(
        self,
        store: StoreReader,
        recipe: str,
        backends: Backends = None,
        reuse: SamplingReuse | None = None,
    ) -> None:
        self._reuse = reuse
        self._recipe = recipe
        self._backends = backends
        self._folder = store.folder
        self._lock = threading.Lock()
        self._writer = store if isinstance(store, StoreWriter) else None
        self._reader = store
        if self._writer:  # a second connection, so that no lookup waits for a commit
            connection = connect(store.folder)
            assert connection
            self._reader = StoreReader(connection, store.folder)

    def close(self) -> None:
        if self._writer:
            self._reader.connection.close()

    def has_met(self, digest: bytes) -> bool:
        """Say whether the store knows anything of a content. Most that are hashed are new to it."""
        with self._lock, store_errors(self._folder):
            return self._reader.has_met(digest)

    def may_change_request(self, digest: bytes) -> bool:
        """Say whether a caller that knew this content might ask for other frames, or for none."""
        with self._lock, store_errors(self._folder):
            reader = self._reader
            if reader.was_removed(digest) or reader.revision(digest) < CURRENT_REVISION:
                return True
            if self._reuse is None:
                return reader.has_frames(digest)
            has_own_count = self._reuse.frame_count(reader, digest) != self._reuse.frames
            return has_own_count or self._reuse.find(reader, digest) is not None

    def needs_revision_check(self, digest: bytes) -> bool:
        """Say whether its frames are from earlier readers, which may have shown other pictures."""
        with self._lock, store_errors(self._folder):
            return self._reader.revision(digest) < CURRENT_REVISION

    def times(self, digest: bytes) -> set[int]:
        """Return the times of the frames that have a vector which can be trusted."""
        if self.needs_revision_check(digest):
            return set()
        with self._lock, store_errors(self._folder):
            return self._reader.frame_times(digest, self._recipe, self._backends)

    def vectors(self, digest: bytes, times_us: Sequence[int]) -> NDArray[np.float16]:
        """Return raw vectors [N, D], a row for each time."""
        with self._lock, store_errors(self._folder):
            return self._reader.frame_vectors(digest, self._recipe, times_us, self._backends)

    def add(self, groups: Sequence[FrameGroup]) -> None:
        """Commit some new frames."""
        assert self._writer
        with store_errors(self._folder), self._writer.transaction():
            self._writer.add_frame_groups(self._recipe, groups)

    def revise(self, revisions: Mapping[bytes, int]) -> None:
        """Commit each content's `Media.revision`, and set aside the frames that it outdates."""
        assert self._writer
        with store_errors(self._folder), self._writer.transaction():
            for digest, revision in revisions.items():
                stored_revision = self._writer.revision(digest)
                if stored_revision < CURRENT_REVISION:
                    if revision > stored_revision:
                        mark_outdated(self._writer, digest)
                    self._writer.put_revision(digest, CURRENT_REVISION)


class FrameLookup:
    """Tells the decoders of one pipeline run which frames the stores have of a content.

    `stores` are by the name of the request whose frames they hold. With `saves_frames`, files are
    hashed, and no content is decoded twice at once.
    """

    def __init__(
        self, stores: Mapping[str, StoredFrames], saves_frames: bool, postponed: set[str]
    ) -> None:
        """`postponed` has the paths that gave way to a copy in earlier passes, and is added to."""
        self.saves_frames = saves_frames
        self._stores = stores
        self._postponed = postponed
        self._claims: dict[bytes, str] = {}  # the first path of each content
        self._lock = threading.Lock()

    def claim(self, path: str, digest: bytes, is_new_hash: bool) -> dict[str, set[int]] | None:
        """Return the times of a file's stored frames by request, or None to leave it undecoded.

        `is_new_hash` says that the file has only just been hashed, so that its caller does not yet
        know its content.
        """
        stores = {name: store for name, store in self._stores.items() if store.has_met(digest)}
        if is_new_hash and any(store.may_change_request(digest) for store in stores.values()):
            return None
        if self.saves_frames and self._gives_way_to_copy(path, digest):
            return None
        return {name: store.times(digest) for name, store in stores.items()}

    def _gives_way_to_copy(self, path: str, digest: bytes) -> bool:
        """Say whether a file is to wait, because a copy of it is being decoded in this pass.

        A file gives way only once, or each copy of a bad file would take a pass of its own.
        """
        with self._lock:
            if self._claims.setdefault(digest, path) == path or path in self._postponed:
                return False
            self._postponed.add(path)
            return True


def mark_outdated(store: StoreWriter, digest: bytes) -> None:
    """Move a stored content's frames and samplings to the outdated forms of their recipes."""
    execute = store.connection.execute
    query = "SELECT id, revision FROM contents WHERE sha256 = ?"
    [(content, revision)] = execute(query, (digest,))
    query = """SELECT id, description FROM recipes
        WHERE id IN (SELECT recipe FROM frames WHERE content = ?)"""
    for recipe_id, recipe in execute(query, (content,)).fetchall():
        outdated_id = store.recipe_id(outdated_recipe(recipe, revision))
        for table in ("frames", "samplings"):
            update = f"UPDATE {table} SET recipe = ? WHERE content = ? AND recipe = ?"
            execute(update, (outdated_id, content, recipe_id))


def outdated_recipe(recipe: str, revision: int) -> str:
    """Return the recipe under which the outdated vectors of a revision of the readers are kept."""
    return json.dumps({_OUTDATED_KEY: revision} | json.loads(recipe), sort_keys=True)


def is_outdated(recipe: str | None) -> bool:
    return recipe is not None and _OUTDATED_KEY in json.loads(recipe)


def _outdated_frame_count(store: StoreReader, digest: bytes) -> int | None:
    """Return the frame count of a content's latest outdated sampling, if it has one."""
    samplings = store.connection.execute(
        """SELECT frames, description FROM samplings JOIN recipes ON recipes.id = recipe
        JOIN contents ON contents.id = content WHERE sha256 = ? ORDER BY samplings.id DESC""",
        (digest,),
    ).fetchall()
    return next((frames for frames, recipe in samplings if is_outdated(recipe)), None)
