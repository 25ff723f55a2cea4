"""Give files the metadata that a run of `index` was handed."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

from reelvec.media.files import Listing
from reelvec.media.shards import Shard
from reelvec.metadata import Metadata
from reelvec.results import Failure
from reelvec.store.writer import Writer


class Describer:
    def __init__(self, store: Writer, listing: Listing) -> None:
        self._store = store
        self._listing = listing
        self._held_back: dict[str, dict[str, Any]] = {}

    def attach(
        self,
        metadata: Metadata,
        shard: Shard | None,
        must_wait: Callable[[str], bool],
        is_stale: Callable[[str], bool],
    ) -> Iterator[Failure]:
        """Call it before the encoding, so that no file is ever found without its metadata.

        The row for a path that `must_wait` is held back until `release`: the content that the store
        still has there may have moved, and is to take its own metadata along. That for a path which
        `is_stale`, and which this run does not read, is refused for the same reason.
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
            elif is_stale(found[0]):
                what = "names a file that was replaced since it was indexed: index its folder too"
                yield Failure(metadata.source, f"its row for {name!r} {what}")
            elif must_wait(found[0]):
                self._held_back[found[0]] = values
            else:
                self._store.put_metadata(found[0], values)

    def release(self, path: str) -> None:
        """Call it in the transaction that records the file."""
        if path in self._held_back:
            self._store.put_metadata(path, self._held_back.pop(path))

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
