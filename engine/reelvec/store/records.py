"""What a store holds, as Python values: settings, items, windows and the search index's record."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_digest, xxh3_64_hexdigest

from reelvec.errors import StoreError
from reelvec.io.writing import file_sha256
from reelvec.media.files import Stamp, touched_since
from reelvec.models.card import ModelCard

FRAME_DTYPE = np.dtype("<f2")
WINDOW_DTYPE = np.dtype("<f4")
NO_METADATA = "{}"
NO_FRAME_TIMES = "[]"
INDEX_SETTING = "search_index"
COMPACTIONS_SETTING = "compactions"  # a searcher starts afresh when this count changes
_MAX_METADATA_KIB = 64  # of one item
_MAX_FRAME_VALUE = float(np.finfo(FRAME_DTYPE).max)

checksum = xxh3_64_digest  # of a vector's bytes


@dataclass(frozen=True)
class StoreSettings:
    """The model, frame count and preset of the latest indexing run: the defaults for the next."""

    store_id: str
    card: ModelCard
    frames: int
    preset: str

    def check_space(self, card: ModelCard, folder: Path) -> None:
        """Raise `StoreError` unless a model's vectors can be compared with the stored ones."""
        # Other preprocessing gives other vectors too. Comparing the cards first is faster.
        if card == self.card or card.recipe == self.card.recipe:
            return
        stored_model = self.card.name
        if card.name == stored_model:
            stored_model = f"an earlier version of {stored_model}"
        raise StoreError(
            f"the store {folder} was built with {stored_model}, whose vectors cannot "
            f"be compared with those of {card.name}: use that model, or another store"
        )


@dataclass(frozen=True)
class StoredItem:
    """All that a store remembers of one path, URL or imported id. A time of 0 is unknown.

    `reelvec.store.history` explains births, arrivals, presumed edits and settling.

    Attributes:
        path: The path, URL or id.
        stamp: The file's size and modification time. Both are None for an imported id.
        digest: The SHA-256 of its content, if that is known.
        sampling: The id of its sampling, or None if it is not in the results.
        recipe: That sampling's recipe.
        frames: That sampling's count of frames for each window.
        failure: Why the file gave no frames.
        failed_with: The versions and settings that it failed with.
        metadata: The user's facts about it, as JSON.
        state_ns: When the fields above, except the metadata, were last written.
        metadata_ns: When the user gave the metadata, under whatever path. 0 means that it has none.
        birth: The file's inode and time of creation.
        arrived_ns: When the content arrived at this path.
        edited_ns: When the file changed, for as long as that is presumed to be an edit.
        is_settled: Whether its arrival has been compared with the departures.
        revision: The latest revision of the media readers for which its content's frames hold.
        is_upload: Whether it was added under an id. It then has no stamp, digest or revision.
    """

    path: str
    stamp: Stamp
    digest: bytes | None
    sampling: int | None
    recipe: str | None
    frames: int | None
    failure: str | None
    failed_with: str | None
    metadata: str
    state_ns: int
    metadata_ns: int
    birth: str | None
    arrived_ns: int
    edited_ns: int | None
    is_settled: bool
    revision: int | None
    is_upload: bool = False

    @property
    def is_file(self) -> bool:
        """Whether it was indexed from a path or a URL."""
        return self.stamp.size is not None

    @property
    def is_gone(self) -> bool:
        """Whether it was deleted or removed. One that awaits its vectors after a repair was not."""
        return self.sampling is None and self.failure is None and self.state_ns > 0

    @property
    def is_imported(self) -> bool:
        """Whether its vectors came from an import, so that it has no file and no frames."""
        return not self.is_file and not self.is_upload

    @property
    def is_presumed_edit(self) -> bool:
        """Whether it passes for an edit of the path's earlier file, and inherits its metadata."""
        return self.edited_ns is not None

    def is_as_indexed(self, stamp: Stamp) -> bool:
        """Say, from sizes and times alone, whether the file at its path is unchanged."""
        return self.stamp == stamp and not touched_since(self.path, self.state_ns)


class ItemFailure(NamedTuple):
    """Why a file gave no frames. It is not read again while `failed_with` stays the same."""

    reason: str
    failed_with: str = ""  # the versions and settings; empty if any run should try again


class FrameGroup(NamedTuple):
    """Raw vectors [N, D] of one content that one backend made, a row for each time."""

    digest: bytes
    backend: str
    times_us: Sequence[int]
    vectors: NDArray[np.floating[Any]]


class WindowRow(NamedTuple):
    """One window of a sampling, as its row in the database has it."""

    start_us: int
    end_us: int
    vector: bytes  # of unit length, in `WINDOW_DTYPE`
    times_us: str = NO_FRAME_TIMES  # a JSON list of the frames that were pooled, with repeats

    @property
    def span(self) -> tuple[int, int]:
        return self.start_us, self.end_us


class StoredWindow(NamedTuple):
    """A window together with one item in the results that has it. Copies share their windows."""

    id: int
    item: int  # the item's id
    path: str
    start_us: int
    end_us: int
    metadata: str  # JSON
    is_imported: bool
    vector: NDArray[np.float32]  # of unit length


class WindowBlock(NamedTuple):
    """Consecutive windows, whether or not an item has them."""

    ids: list[int]
    samplings: list[int]
    vectors: NDArray[np.float32]  # [N, D]


@dataclass(frozen=True)
class IndexRecord:
    """What a store says of its approximate search index, which is a file beside the database.

    Attributes:
        file: The file's name.
        size: Its size in bytes.
        sha256: Its hash.
        kind: The index's type, in words.
        covers: The id of the newest window in it.
        rows: How many windows it holds.
        trained_on: How many windows the store had when the index was trained.
        probes: How many lists a search visits, by the kind of query: "example" or "text".
        recall: The recall@10 that was measured with those probes, by the kind of query.
        mtime_ns: The file's modification time.
        head_size: The size of the file's first part, which every search reads.
        head_hash: That part's `hash_head`.
    """

    file: str
    size: int
    sha256: str
    kind: str
    covers: int
    rows: int
    trained_on: int
    probes: dict[str, int]
    recall: dict[str, float]
    mtime_ns: int = 0
    head_size: int = 0
    head_hash: str = ""

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "IndexRecord | None":
        """Read a record. The index can be made again, so an unreadable one is as good as none."""
        try:
            fields = dict(json.loads(text))
            fields.pop("near_score", None)  # which only the earlier kind has
            return cls(**fields)
        except (ValueError, TypeError):
            return None

    @property
    def is_of_earlier_kind(self) -> bool:
        """Whether the file is one of FAISS's inverted lists, as in a store before format 5."""
        return self.kind.startswith("IVF")

    def path(self, folder: Path) -> Path:
        return folder / Path(self.file).name

    def is_whole(self, folder: Path, by_hash: bool = False) -> bool:
        """Say whether the index's file is there and undamaged.

        Unless `by_hash`, a file that still has its recorded time is read only as far as its head.
        """
        path = self.path(folder)
        try:
            status = path.stat()
            if by_hash or status.st_mtime_ns != self.mtime_ns:
                return file_sha256(path) == self.sha256
            return status.st_size == self.size and hash_head(path, self.head_size) == self.head_hash
        except OSError:
            return False

    def damage_message(self, folder: Path) -> str:
        return (
            f"the search index {self.path(folder)} is missing or damaged, so searches are slower; "
            "`reelvec store repair` rebuilds it"
        )

    def describe(self) -> str:
        """Return the line that `store info` shows."""
        recalls = ", ".join(
            f"{recall:.3f} for {kind}s at {self.probes[kind]} lists"
            for kind, recall in self.recall.items()
        )
        summary = f"{self.kind} over {self.rows} windows"
        return f"{summary}; recall@10 {recalls}" if recalls else summary


def hash_head(path: Path, size: int) -> str:
    """Return a quick hash of a file's first bytes."""
    with path.open("rb") as file:
        return xxh3_64_hexdigest(file.read(size))


def is_storable(vectors: NDArray[np.floating[Any]]) -> bool:
    """Say whether frame vectors stay finite in a store's 16 bits."""
    return float(np.abs(vectors).max()) <= _MAX_FRAME_VALUE  # false for NaN too


def is_intact(blob: object, stored_checksum: bytes | None) -> bool:
    """Say whether a vector matches its checksum. One from before format 3 has none to fail."""
    return isinstance(blob, bytes) and stored_checksum in (None, checksum(blob))


def preset_of(recipe: str | None) -> str | None:
    return json.loads(recipe).get("preset") if recipe else None


def checked_metadata(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return one item's metadata as JSON values, without those that are missing or not finite.

    Raises `ValueError` if it is too large.
    """
    present = {str(key): value for key, value in values.items() if not _is_missing(value)}
    text = json.dumps(present, default=str, allow_nan=False, ensure_ascii=False)
    encoded = text.encode(errors="replace")
    if len(encoded) > _MAX_METADATA_KIB * 1024:
        raise ValueError(f"an item's metadata is past the limit of {_MAX_METADATA_KIB} KiB")
    return dict(json.loads(encoded))


def _is_missing(value: object) -> bool:
    return value is None or (isinstance(value, float) and not math.isfinite(value))
