"""Seal what is known of a file that has gone, so that only the file itself can open it again.

A deleted file cannot be told from one that has moved out of sight. The first's name and metadata
must be erased, and the second's must wait for it. So both are encrypted with the file's SHA-256
as the key, and of that key and of the name the store keeps only a tag, which is a further hash.
"""

import hashlib
import json
import os
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from reelvec.store.departures import Cause, Departure, Departures
from reelvec.store.reader import StoreReader

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESSIV

_TAG_MARK = "\0"  # which no path has
_TAG_BYTES = 16
# An earlier version whose metadata the file still has is left as it is.
_TO_SEAL = f"""SELECT rowid, path, sha256, metadata FROM departures
    WHERE sealed IS NULL AND length(sha256)
    AND sha256 NOT IN (SELECT sha256 FROM contents) AND sha256 NOT IN (SELECT sha256 FROM removals)
    AND NOT (cause < {Cause.GONE:d} AND EXISTS (SELECT 1 FROM items JOIN changes ON item = id
        WHERE items.path = departures.path AND changes.metadata_ns = departures.metadata_ns))"""
_UNUSED_NAMES = """SELECT path FROM departures
    WHERE path NOT IN (SELECT path FROM items) AND path NOT IN (SELECT path FROM removals)
    GROUP BY path HAVING min(sealed IS NOT NULL OR NOT length(sha256))"""
_NAMES_AND_DIGESTS = """SELECT path FROM items UNION ALL SELECT sha256 FROM contents
    UNION ALL SELECT path FROM departures UNION ALL SELECT sha256 FROM departures
    UNION ALL SELECT path FROM removals UNION ALL SELECT sha256 FROM removals"""
_RENAME = "UPDATE OR REPLACE departures SET path = ? WHERE path = ?"
_REWRITE = "UPDATE OR REPLACE departures SET sha256 = ?, metadata = ?, sealed = ? WHERE rowid = ?"


def seal(store: StoreReader) -> None:
    """Seal the departures of contents that the store no longer has."""
    run = store.connection.execute
    for row, path, digest, metadata in run(_TO_SEAL).fetchall():
        facts = json.dumps([os.fsdecode(path), metadata])
        sealed = _cipher(digest).encrypt(facts.encode(), None)
        run(_REWRITE, (_tag(digest), None, sealed, row))
    for (path,) in run(_UNUSED_NAMES).fetchall():
        if not is_tag(os.fsdecode(path)):
            run(_RENAME, (_tag(path), path))


def unseal(store: StoreReader, digest: bytes) -> None:
    """Open the departures of a content that has turned up."""
    run = store.connection.execute
    query = "SELECT rowid, sealed FROM departures WHERE sha256 = ?"
    for row, sealed in run(query, (_tag(digest),)).fetchall():
        path, metadata = _decrypt(sealed, digest)
        run(_REWRITE, (digest, metadata, None, row))
        if path:
            restore_name(store, path)


def restore_name(store: StoreReader, path: str) -> None:
    name = os.fsencode(path)
    store.connection.execute(_RENAME, (name, _tag(name)))


def is_tag(path: str) -> bool:
    return path.startswith(_TAG_MARK)


class Keyring:
    """Finds the names and hashes that a merge's stores have of each other's sealed departures."""

    def __init__(self, departures: Iterable[Departure]) -> None:
        self._sealed = [each for each in departures if each.sealed or is_tag(each.path)]
        self._tags = {each.digest for each in self._sealed}
        self._tags |= {os.fsencode(each.path) for each in self._sealed}
        self._by_tag: dict[bytes, bytes] = {}

    def search(self, store: StoreReader) -> None:
        if not self._tags:
            return
        for (value,) in store.connection.execute(_NAMES_AND_DIGESTS):
            if (tag := _tag(value)) in self._tags:
                self._by_tag[tag] = value

    def unseal_in(self, store: StoreReader) -> None:
        """Call it after the last `search`, and before `opened`."""
        for departure in map(self.opened, self._sealed):  # each may name others of its path
            name = os.fsencode(departure.path)
            self._by_tag[_tag(name)] = name
        for departure in list(Departures(store)) if self._tags else []:
            if digest := self._by_tag.get(departure.digest):
                unseal(store, digest)
            if known_name := self._by_tag.get(os.fsencode(departure.path)):
                restore_name(store, os.fsdecode(known_name))

    def opened(self, departure: Departure) -> Departure:
        """Return as much of a departure as the stores can open."""
        if name := self._by_tag.get(os.fsencode(departure.path)):
            departure = replace(departure, path=os.fsdecode(name))
        digest = self._by_tag.get(departure.digest)
        if not (digest and departure.sealed):
            return departure
        path, metadata = _decrypt(departure.sealed, digest)
        path = path or departure.path
        return replace(departure, path=path, digest=digest, metadata=metadata, sealed=None)


def _tag(value: bytes) -> bytes:
    return _TAG_MARK.encode() + hashlib.sha256(value).digest()[:_TAG_BYTES]


def _cipher(digest: bytes) -> "AESSIV":
    from cryptography.hazmat.primitives.ciphers.aead import AESSIV

    return AESSIV(digest)


def _decrypt(sealed: bytes, digest: bytes) -> tuple[str | None, str | None]:
    """Return the name and the metadata. A damaged row has neither, and stops no run."""
    from cryptography.exceptions import InvalidTag

    try:
        path, metadata = json.loads(_cipher(digest).decrypt(sealed, None))
    except InvalidTag:
        return None, None
    return path, metadata
