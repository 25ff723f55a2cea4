"""Give files their metadata during a run of `index`, and keep it with them when they move."""

import json
from collections.abc import Iterator
from typing import Any

from reelvec.errors import MediaError
from reelvec.media.files import Listing, Stamp, check_unchanged, is_url
from reelvec.media.shards import Shard
from reelvec.metadata import Metadata
from reelvec.results import Failure
from reelvec.store.reader import Item
from reelvec.store.writer import Writer

_COPIES = 100  # of one content, that are looked at


class Describer:
    def __init__(self, store: Writer, listing: Listing) -> None:
        self._store, self._listing = store, listing
        self._given: set[str] = set()
        self._displaced: dict[bytes, tuple[str, str]] = {}  # by the content that a path had

    def attach(self, metadata: Metadata, shard: Shard | None) -> Iterator[Failure]:
        """Call it before the encoding, so that no file is ever found without its metadata."""
        for name, values in metadata.rows.items():
            places = metadata.places(name, self._listing.roots)
            found = next(filter(None, ([*filter(self._is_known, own)] for own in places)), [])
            if len(found) != 1:
                what = f"could mean {found[0]} or {found[1]}" if found else "names no indexed file"
                yield Failure(metadata.source, f"its row for {name!r} {what}")
            elif not shard or found[0] in shard:
                self._store.put_metadata(found[0], values)
                self._given.add(found[0])

    def follow(self, path: str, digest: bytes, before: Item | None) -> None:
        """A moved file brings its metadata, and an edited one keeps it. A newcomer gets none."""
        if path in self._given or (before and before.digest == digest):
            return
        has_own = bool(before and before.metadata != "{}")
        if before and has_own:
            if before.digest is None:  # it was given before the file could be read
                return
            self._displaced[before.digest] = path, before.metadata
        if (moved := self._metadata_left_by(digest, path)) is not None:
            self._store.put_metadata(path, moved)
        elif before and has_own and not (before.sampling or before.failure):
            self._store.put_metadata(path, {})

    def _metadata_left_by(self, digest: bytes, path: str) -> Any:
        """Of several copies that have gone, take that whose path ends most like this one."""
        copies = self._store.described_copies(digest, _COPIES)
        left = [
            (old, text) for old, stamp, text in copies if old != path and self._has_left(old, stamp)
        ]
        left += [self._displaced[digest]] if digest in self._displaced else []
        if not left:
            return None
        from rapidfuzz.distance import Postfix

        best = max(left, key=lambda own: Postfix.similarity(own[0], path))
        return json.loads(best[1])

    def _has_left(self, path: str, stamp: Stamp) -> bool:
        if path in self._listing.files:
            return self._listing.files[path] != stamp
        if self._listing.is_alias(path):
            return True
        if is_url(path):
            return not self._is_known(path)
        try:
            check_unchanged(path, stamp)
        except MediaError:
            return True
        return False

    def _is_known(self, path: str) -> bool:
        if path in self._listing.files:
            return True
        return bool((item := self._store.item(path)) and item.sampling)
