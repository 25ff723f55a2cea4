"""Give files the metadata that a run of `index` was handed."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

from reelvec.indexing.missing import MissingFiles
from reelvec.media.files import Listing
from reelvec.media.shards import Shard
from reelvec.results import Failure
from reelvec.store.metadata import Metadata
from reelvec.store.removals import Removals
from reelvec.store.writer import Writer


class MetadataAttacher:
    """Matches rows of metadata to a run's files, and writes each when that is safe."""

    def __init__(self, store: Writer, listing: Listing, missing: MissingFiles) -> None:
        self._store = store
        self._listing = listing
        self._missing = missing
        self._held_back: dict[str, dict[str, Any]] = {}

    def attach(
        self, metadata: Metadata, shard: Shard | None, unread: set[str]
    ) -> Iterator[Failure]:
        """Write the rows, and yield those that cannot be used. `unread` files are not yet hashed.

        Call it before the encoding, so that no file is ever found without its metadata. The content
        that the store has at an unread file's path may have moved, and is to take its own metadata
        along. So that row is held back until `release`.
        """
        roots = _Roots(self._listing)
        for name, values in metadata.rows.items():
            places = metadata.places(name, roots.that_may_hold(name))
            found = next(filter(None, ([*filter(self._is_known, paths)] for paths in places)), [])
            if len(found) != 1:
                what = f"could mean {found[0]} or {found[1]}" if found else "names no indexed file"
                yield Failure(metadata.source, f"its row for {name!r} {what}")
            elif shard and found[0] not in shard:
                continue
            elif self._was_replaced(found[0]):
                what = "names a file that was replaced since it was indexed: index its folder too"
                yield Failure(metadata.source, f"its row for {name!r} {what}")
            elif found[0] in unread and self._has_content(found[0]):
                self._held_back[found[0]] = values
            else:
                self._store.put_metadata(found[0], values)

    def release(self, path: str) -> None:
        """Call it in the transaction that records the file."""
        if path in self._held_back:
            self._store.put_metadata(path, self._held_back.pop(path))

    def _has_content(self, path: str) -> bool:
        item = self._store.item(path)
        is_in_store = item and item.digest and not item.is_gone
        return bool(is_in_store or Removals(self._store).at(path))

    def _was_replaced(self, path: str) -> bool:
        """Say whether another file has taken a stored one's name, where this run does not look."""
        item = None if path in self._listing.files else self._store.item(path)
        return bool(item and item.digest and self._missing.is_name_reused(item))

    def _is_known(self, path: str) -> bool:
        if path in self._listing.files:
            return True
        return bool((item := self._store.item(path)) and item.sampling)


class _Roots:
    """The named folders, looked up by what they hold, so that no row is tried against them all."""

    def __init__(self, listing: Listing) -> None:
        self._listing = listing
        self._roots = dict.fromkeys(listing.roots)

    def that_may_hold(self, name: str) -> list[str]:
        if len(self._roots) == 1:
            return list(self._roots)
        found = []
        for spelt in dict.fromkeys((name, name.replace("\\", "/"))):
            relative = os.path.normpath(spelt)
            first, _, rest = relative.partition(os.sep)
            if relative in self._by_file:
                found += self._by_file[relative]
            elif rest and os.path.basename(rest) in self._file_names:  # perhaps through a link
                found += self._by_entry.get(first, [])
        return found

    @cached_property
    def _by_file(self) -> dict[str, list[str]]:
        """By each listed file's path from the root."""
        roots = defaultdict(list)
        for path in self._listing.files:
            folder = path
            while (parent := os.path.dirname(folder)) != folder:
                folder = parent
                if folder in self._roots:
                    roots[path.removeprefix(folder).lstrip(os.sep)].append(folder)
        return roots

    @cached_property
    def _by_entry(self) -> dict[str, list[str]]:
        """By the names in the root itself. One root stands for all that share a parent."""
        roots = defaultdict(list)
        roots[os.pardir] = list({os.path.dirname(root): root for root in self._roots}.values())
        for root in self._roots:
            with suppress(OSError):
                for entry in os.listdir(root):
                    roots[entry].append(root)
        return roots

    @cached_property
    def _file_names(self) -> set[str]:
        return set(map(os.path.basename, self._listing.files))
