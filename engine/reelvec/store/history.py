"""The history of files: which content has left which path, and with what metadata.

Users give metadata by path, but mean it for the picture: it must follow a file that is moved, stay
with one that is edited, and never pass to another file that takes the name. A store does not see
such events. It sees only, from one run of `index` to the next, that a path has other bytes or none.
So it writes down what it sees, and works out afterwards what happened. These are the terms:

- A file's **birth** is its inode and its time of creation. It outlasts a rename and a write in
  place; a copy, or a save that replaces the file, has a new one. Not every disk knows it.
- An **arrival** is a content turning up at a path. The item keeps its latest one.
- A **departure** is a content leaving a path. The item's metadata leaves with it, and **waits** in
  the departure for the content to arrive elsewhere.
- New bytes at a known path are a **presumed edit**, which inherits the path's metadata. It proves
  to be a **newcomer**, and loses that metadata, if its bytes came from another path or the old
  bytes turn up at one. That evidence may come in a later run or from another shard.
- To **settle** is to compare the new arrivals with the departures, and hand the metadata on. It
  is done once, when a run ends, so the order of the files in the run does not matter.
- To **seal** a departure is to encrypt it, when a compaction drops its content. A deleted file
  cannot be told from one that has moved out of sight: the first's name and metadata must be
  erased, and the second's must wait for it. So both are encrypted with the file's SHA-256 as the
  key, and of that key and of the name the store keeps only a further hash, their **alias**.
- A **removal** is the user's `store remove`. It follows the file too, and keeps it out.

Say that a.jpg is renamed to b.jpg, and a new photo is saved as a.jpg. The run records a departure
of the old content from a.jpg, a presumed edit there, and an arrival at b.jpg. Settling pairs that
arrival with the departure, gives b.jpg the metadata, and finds a.jpg to be a newcomer.

`writer` records arrivals and departures, `following` settles them, `removals` tracks removed files,
and `merging` joins two stores' histories. This module holds the departures and their sealing.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import TYPE_CHECKING

from reelvec.media.files import is_same_birth
from reelvec.store.database import SqlFragment
from reelvec.store.reader import StoreReader
from reelvec.store.records import StoredItem

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESSIV

UNKNOWN_CONTENT = b""  # the digest of a file that was never hashed
# How many of two paths' last names are compared: the file's own, and those of the folders above.
ENDING_DEPTHS = range(6, 0, -1)
_ALIAS_MARK = "\0"  # which no path has
_ALIAS_BYTES = 16
_RENAME = "UPDATE OR REPLACE departures SET path = ? WHERE path = ?"
_REWRITE = "UPDATE OR REPLACE departures SET sha256 = ?, metadata = ?, sealed = ? WHERE rowid = ?"


class DepartureCause(IntEnum):
    """Why a content left a path. Where two stores disagree, the higher is the better informed."""

    WRITTEN_OVER = 0  # the very same file has other bytes
    REPLACED = 1  # another file has the name: as editors save, or as a camera uses a name again
    GONE = 2  # it was deleted or moved, and any file that has the name now is a newcomer
    REMOVED = 3  # the user took it out

    @property
    def is_edit(self) -> bool:
        """Whether the path's next content is presumed to be a later version of the same picture."""
        return self < DepartureCause.GONE


@dataclass(frozen=True)
class Departure:
    """A content that has left a path. Its path, digest and time of arrival identify it.

    Attributes:
        path: The path that it left, or that path's alias.
        digest: Its SHA-256, that hash's alias if it is sealed, or `UNKNOWN_CONTENT`.
        arrived_ns: When it had arrived there.
        left_ns: When the run began that found it gone.
        cause: Why it left.
        birth: The birth of the file that held it.
        metadata: JSON, or None once that has followed the content, or was dropped or sealed.
        metadata_ns: When the user gave that metadata, or 0 if it had none.
        sealed: The encrypted path and metadata, if it is sealed.
    """

    path: str
    digest: bytes
    arrived_ns: int
    left_ns: int
    cause: DepartureCause
    birth: str | None
    metadata: str | None
    metadata_ns: int
    sealed: bytes | None = None

    @classmethod
    def of(cls, item: StoredItem, cause: DepartureCause, left_ns: int) -> "Departure":
        """Return the departure of an item's present content from its path."""
        return cls(
            path=item.path,
            digest=item.digest or UNKNOWN_CONTENT,
            arrived_ns=item.arrived_ns,
            left_ns=left_ns,
            cause=cause,
            birth=item.birth,
            metadata=item.metadata if item.digest else None,  # or there is no content to follow
            metadata_ns=item.metadata_ns,
        )

    @property
    def is_waiting(self) -> bool:
        """Whether its metadata, though perhaps empty, still waits for the content to turn up."""
        return self.metadata is not None

    @property
    def is_sealed(self) -> bool:
        """Whether its content or its path is known only by an alias."""
        return bool(self.sealed) or _is_alias(self.path)

    def without_metadata(self) -> "Departure":
        return replace(self, metadata=None)

    def with_metadata_of(self, source: "Departure | StoredItem") -> "Departure":
        return replace(self, metadata=source.metadata, metadata_ns=source.metadata_ns)


class DepartureTable:
    """A store's departures. Iterating gives them all, the earliest first."""

    def __init__(self, store: StoreReader) -> None:
        self._connection = store.connection

    def __iter__(self) -> Iterator[Departure]:
        return self._select("1 ORDER BY left_ns, arrived_ns")

    def from_path(self, path: str) -> list[Departure]:
        """Return the departures from a path, the latest first."""
        return list(self._select("path = ? ORDER BY left_ns DESC", os.fsencode(path)))

    def last_from_path(self, path: str) -> Departure | None:
        return next(iter(self.from_path(path)), None)

    def of_content(self, digest: bytes) -> list[Departure]:
        """Return a content's departures from any path, the latest first."""
        return list(self._select("sha256 = ? ORDER BY left_ns DESC, path", digest))

    def of_file(self, digest: bytes, birth: str | None) -> list[Departure]:
        """Return a content's departures in the very file that has this birth."""
        return list(self._select("sha256 = ? AND birth = ?", digest, birth))

    def last_of_file(self, birth: str) -> Departure | None:
        """Return the latest departure, with any content, of the file that has this birth."""
        return next(self._select("birth = ? ORDER BY left_ns DESC", birth), None)

    def likeliest_origin(
        self, path: str, digest: bytes, birth: str | None, after_ns: int
    ) -> Departure | None:
        """Return the departure after a time that a file most likely came from, removals apart."""
        order = most_similar_first(path, birth)
        condition = f"sha256 = ? AND cause != ? AND left_ns > ? ORDER BY {order.text} LIMIT 1"
        values = [digest, DepartureCause.REMOVED, after_ns, *order.values]
        return next(self._select(condition, *values), None)

    def unsettled(self) -> list[Departure]:
        """Return those that have not been compared with the arrivals, the earliest first."""
        return list(self._select("NOT is_settled ORDER BY arrived_ns"))

    def find(self, departure: Departure) -> Departure | None:
        """Return this store's record of a departure, which may differ from another store's."""
        key = os.fsencode(departure.path), departure.digest, departure.arrived_ns
        return next(self._select("path = ? AND sha256 = ? AND arrived_ns = ?", *key), None)

    def add(self, departure: Departure, wait_again: bool = False) -> None:
        """Record a departure as unsettled, or combine it with an earlier record of the same one.

        Metadata that has followed its content already comes back only with `wait_again`.
        """
        known = self.find(departure)
        if known is None:
            self.overwrite(departure, is_settled=False)
            return
        combined = replace(known, cause=max(known.cause, departure.cause))
        if known.cause == DepartureCause.REMOVED:  # a merge hides it before it learns when it left
            combined = replace(combined, left_ns=max(known.left_ns, departure.left_ns))
        if departure.metadata_ns > known.metadata_ns or (wait_again and not known.is_waiting):
            combined = replace(combined.with_metadata_of(departure), sealed=departure.sealed)
        if combined != known:
            self.overwrite(combined, is_settled=False)

    def overwrite(self, departure: Departure, is_settled: bool = True) -> None:
        """Write a departure as it is, in place of any earlier record of it."""
        self._connection.execute(
            """REPLACE INTO departures VALUES (:path, :digest, :arrived_ns, :left_ns, :cause,
                :birth, :metadata, :metadata_ns, :is_settled, :sealed)""",
            vars(departure) | {"path": os.fsencode(departure.path), "is_settled": is_settled},
        )

    def drop_metadata(self, digest: bytes, metadata_ns: int) -> None:
        """Drop the metadata that was given to this content at that time, now that it has newer."""
        query = "UPDATE departures SET metadata = NULL WHERE sha256 = ? AND metadata_ns = ?"
        self._connection.execute(query, (digest, metadata_ns))

    def seal_dropped_contents(self) -> None:
        """Seal the departures of the contents that the store no longer has, and hide their paths.

        An earlier version whose metadata the path's file still has is left as it is.
        """
        execute = self._connection.execute
        to_seal = f"""SELECT rowid, path, sha256, metadata FROM departures
            WHERE sealed IS NULL AND length(sha256) AND sha256 NOT IN (SELECT sha256 FROM contents)
            AND sha256 NOT IN (SELECT sha256 FROM removals)
            AND NOT (cause < {DepartureCause.GONE:d} AND EXISTS (
                SELECT 1 FROM items JOIN changes ON item = id WHERE items.path = departures.path
                AND changes.metadata_ns = departures.metadata_ns))"""
        for row_id, path, digest, metadata in execute(to_seal).fetchall():
            sealed = _encrypt(os.fsdecode(path), metadata, digest)
            execute(_REWRITE, (_alias(digest), None, sealed, row_id))
        unused_paths = """SELECT path FROM departures
            WHERE path NOT IN (SELECT path FROM items) AND path NOT IN (SELECT path FROM removals)
            GROUP BY path HAVING min(sealed IS NOT NULL OR NOT length(sha256))"""
        for (path,) in execute(unused_paths).fetchall():
            if not _is_alias(os.fsdecode(path)):
                execute(_RENAME, (_alias(path), path))

    def unseal_content(self, digest: bytes) -> None:
        """Decrypt the departures of a content that has turned up."""
        query = "SELECT rowid, sealed FROM departures WHERE sha256 = ?"
        for row_id, sealed in self._connection.execute(query, (_alias(digest),)).fetchall():
            path, metadata = _decrypt(sealed, digest)
            self._connection.execute(_REWRITE, (digest, metadata, None, row_id))
            if path:
                self.unseal_path(path)

    def unseal_path(self, path: str) -> None:
        """Put a path that has turned up back in the place of its alias."""
        encoded = os.fsencode(path)
        self._connection.execute(_RENAME, (encoded, _alias(encoded)))

    def _select(self, condition: str, *values: object) -> Iterator[Departure]:
        query = f"""SELECT path, sha256, arrived_ns, left_ns, cause,
            birth, metadata, metadata_ns, sealed FROM departures WHERE {condition}"""
        rows = self._connection.execute(query, values)
        for path, digest, arrived_ns, left_ns, cause, *other_fields in rows:
            yield Departure(
                os.fsdecode(path), digest, arrived_ns, left_ns, DepartureCause(cause), *other_fields
            )


class Keyring:
    """The keys to some sealed departures: the paths and digests behind their aliases.

    In a merge, one store may still know the file whose departure another has sealed.
    """

    def __init__(self, departures: Iterable[Departure]) -> None:
        self._sealed = [departure for departure in departures if departure.is_sealed]
        self._aliases = {departure.digest for departure in self._sealed}
        self._aliases |= {os.fsencode(departure.path) for departure in self._sealed}
        self._keys: dict[bytes, bytes] = {}  # by alias

    def collect_from(self, store: StoreReader) -> None:
        """Look for keys among all the paths and digests that a store has."""
        if not self._aliases:
            return
        query = """SELECT path FROM items UNION ALL SELECT sha256 FROM contents
            UNION ALL SELECT path FROM departures UNION ALL SELECT sha256 FROM departures
            UNION ALL SELECT path FROM removals UNION ALL SELECT sha256 FROM removals"""
        for (key,) in store.connection.execute(query):
            alias = _alias(key)
            if alias in self._aliases:
                self._keys[alias] = key

    def unseal_table(self, table: DepartureTable) -> None:
        """Unseal a store's departures. Call it after the last `collect_from`, before `unsealed`."""
        if not self._sealed:
            return
        for departure in self._sealed:  # the path inside one is the key to others from that path
            path = os.fsencode(self.unsealed(departure).path)
            self._keys[_alias(path)] = path
        for departure in list(table):
            if digest := self._keys.get(departure.digest):
                table.unseal_content(digest)
            if known_path := self._keys.get(os.fsencode(departure.path)):
                table.unseal_path(os.fsdecode(known_path))

    def unsealed(self, departure: Departure) -> Departure:
        """Return a departure with as much of it unsealed as the keys allow."""
        if known_path := self._keys.get(os.fsencode(departure.path)):
            departure = replace(departure, path=os.fsdecode(known_path))
        digest = self._keys.get(departure.digest)
        if not digest or not departure.sealed:
            return departure
        path, metadata = _decrypt(departure.sealed, digest)
        path = path or departure.path
        return replace(departure, path=path, digest=digest, metadata=metadata, sealed=None)


# Telling the copies of one content apart.


def similarity(path: str, birth: str | None, other: str, other_birth: str | None) -> list[bool]:
    """Rank how surely two records of one content are of one file. Compare the lists with `>`.

    The same birth counts most, then the same path, and then the longest common ending.
    """
    endings = [other.endswith(path_ending(path, depth)) for depth in ENDING_DEPTHS]
    return [is_same_birth(birth, other_birth), path == other, *endings]


def most_similar_first(path: str, birth: str | None) -> SqlFragment:
    """Return `similarity` as the terms of an ORDER BY, for a table with `path` and `birth`."""
    terms = ["coalesce(birth = ?, 0) DESC", "path = ? DESC"]
    values: list[object] = [birth, os.fsencode(path)]
    for depth in ENDING_DEPTHS:
        ending = os.fsencode(path_ending(path, depth))
        terms.append("substr(path, ?) = ? DESC")
        values += [-len(ending), ending]
    return SqlFragment(", ".join(terms), values)


def path_ending(path: str, depth: int) -> str:
    """Return the last `depth` names of a path, each after a separator. `depth` is at least 1."""
    return "".join(os.sep + name for name in path.split(os.sep)[-depth:])


# Sealing. Only a compaction, or a sealed file that turns up, imports the cipher.


def _alias(value: bytes) -> bytes:
    """Return the hash that stands for a path or a digest which the store must not keep."""
    return _ALIAS_MARK.encode() + hashlib.sha256(value).digest()[:_ALIAS_BYTES]


def _is_alias(path: str) -> bool:
    return path.startswith(_ALIAS_MARK)


def _cipher(digest: bytes) -> "AESSIV":
    from cryptography.hazmat.primitives.ciphers.aead import AESSIV

    return AESSIV(digest)


def _encrypt(path: str, metadata: str | None, digest: bytes) -> bytes:
    return _cipher(digest).encrypt(json.dumps([path, metadata]).encode(), None)


def _decrypt(sealed: bytes, digest: bytes) -> tuple[str | None, str | None]:
    """Return the path and the metadata. A damaged row has neither, and stops no run."""
    from cryptography.exceptions import InvalidTag

    try:
        path, metadata = json.loads(_cipher(digest).decrypt(sealed, None))
    except InvalidTag:
        return None, None
    return path, metadata
