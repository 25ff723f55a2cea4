"""The contents that have left a path, each with the metadata that it had there."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum

from reelvec.store.likeness import nearest_first
from reelvec.store.reader import StoreReader
from reelvec.store.records import StoredItem

UNKNOWN_CONTENT = b""


class Cause(IntEnum):
    """Why a content left. Of two accounts of one departure, the higher is the better informed."""

    WRITTEN_OVER = 0  # the very same file has other bytes
    REPLACED = 1  # another file has the name: as editors save, or as a camera uses a name again
    GONE = 2
    REMOVED = 3


@dataclass(frozen=True)
class Departure:
    """`metadata` is JSON, or None once it has followed the content, or was dropped or sealed."""

    path: str
    digest: bytes
    arrived_ns: int
    left_ns: int
    cause: Cause
    birth: str | None
    metadata: str | None
    metadata_ns: int
    sealed: bytes | None = None

    @property
    def is_open(self) -> bool:
        return self.metadata is not None

    def closed(self) -> "Departure":
        return replace(self, metadata=None)


def departure_of(item: StoredItem, cause: Cause, left_ns: int) -> Departure:
    return Departure(
        item.path,
        item.digest or UNKNOWN_CONTENT,
        item.arrived_ns,
        left_ns,
        cause,
        item.birth,
        item.metadata if item.digest else None,  # it has no content to follow
        item.metadata_ns,
    )


class Departures:
    def __init__(self, store: StoreReader) -> None:
        self._run = store.connection.execute

    def __iter__(self) -> Iterator[Departure]:
        return self._select("1 ORDER BY left_ns, arrived_ns")

    def from_path(self, path: str) -> list[Departure]:
        """Return them with the latest first."""
        return list(self._select("path = ? ORDER BY left_ns DESC", os.fsencode(path)))

    def of_content(self, digest: bytes) -> list[Departure]:
        """Return them with the latest first."""
        return list(self._select("sha256 = ? ORDER BY left_ns DESC, path", digest))

    def of_file(self, digest: bytes, birth: str | None) -> list[Departure]:
        return list(self._select("sha256 = ? AND birth = ?", digest, birth))

    def last_of_file(self, birth: str) -> Departure | None:
        return next(self._select("birth = ? ORDER BY left_ns DESC", birth), None)

    def nearest_kept(
        self, path: str, digest: bytes, birth: str | None, after_ns: int
    ) -> Departure | None:
        """Return a file's likeliest origin among the later departures, removals apart."""
        order, values = nearest_first(path, birth)
        condition = f"sha256 = ? AND cause != ? AND left_ns > ? ORDER BY {order} LIMIT 1"
        return next(self._select(condition, digest, Cause.REMOVED, after_ns, *values), None)

    def unsettled(self) -> list[Departure]:
        """Return those that have not been compared with the arrivals, the earliest first."""
        return list(self._select("NOT is_settled ORDER BY arrived_ns"))

    def account_of(self, departure: Departure) -> Departure | None:
        """Return this store's record of another store's departure."""
        key = os.fsencode(departure.path), departure.digest, departure.arrived_ns
        return next(self._select("path = ? AND sha256 = ? AND arrived_ns = ?", *key), None)

    def put(self, departure: Departure, is_settled: bool = True) -> None:
        self._run(
            "REPLACE INTO departures VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (
                os.fsencode(departure.path),
                departure.digest,
                departure.arrived_ns,
                departure.left_ns,
                departure.cause,
                departure.birth,
                departure.metadata,
                departure.metadata_ns,
                is_settled,
                departure.sealed,
            ),
        )

    def add(self, departure: Departure, reopen: bool = False) -> None:
        """Record a departure, or join it with another store's account of the same one.

        Metadata that has followed its content already comes back only with `reopen`.
        """
        known = self.account_of(departure)
        if known is None:
            self.put(departure, is_settled=False)
            return
        joined = replace(known, cause=max(known.cause, departure.cause))
        if known.cause == Cause.REMOVED:  # a merge hides a removed file before it learns when
            joined = replace(joined, left_ns=max(known.left_ns, departure.left_ns))
        if departure.metadata_ns > known.metadata_ns or (reopen and not known.is_open):
            joined = replace(joined, metadata=departure.metadata, metadata_ns=departure.metadata_ns)
            joined = replace(joined, sealed=departure.sealed)
        if joined != known:
            self.put(joined, is_settled=False)

    def supersede(self, digest: bytes, metadata_ns: int) -> None:
        """Drop the metadata that was given to this content at that time, now that it has newer."""
        query = "UPDATE departures SET metadata = NULL WHERE sha256 = ? AND metadata_ns = ?"
        self._run(query, (digest, metadata_ns))

    def _select(self, condition: str, *values: object) -> Iterator[Departure]:
        rows = self._run(f"SELECT * FROM departures WHERE {condition}", values)
        for path, digest, arrived_ns, left_ns, cause, birth, metadata, given_ns, _, sealed in rows:
            sighting = os.fsdecode(path), digest, arrived_ns, left_ns
            yield Departure(*sighting, Cause(cause), birth, metadata, given_ns, sealed)
