"""Users' own facts about their files, for searches to filter on and return."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from reelvec.errors import InputError
from reelvec.indexing.missing import MissingFiles
from reelvec.io.cells import is_formula_error, is_gap, is_not_a_number, json_name
from reelvec.io.reading import JSON_SUFFIXES, json_lines, reading
from reelvec.io.tables import find_table, plain_name, read_sheets
from reelvec.media.discovery import Listing, Shard
from reelvec.media.files import stored_path
from reelvec.results import Failure
from reelvec.store.records import checked_values
from reelvec.store.removals import Removals
from reelvec.store.writer import StoreWriter

_PATH_HEADINGS = "path filepath videopath imagepath file filename video url name id"


@dataclass(frozen=True)
class Metadata:
    source: str
    rows: Mapping[str, dict[str, Any]]  # by path, as it was written
    folder: str = ""

    @classmethod
    def of(cls, rows: Mapping[str, Mapping[str, Any]]) -> "Metadata":
        try:
            return cls(
                "metadata",
                {
                    _checked_path(os.fsdecode(name)): checked_values(own)
                    for name, own in rows.items()
                },
            )
        except (ValueError, AttributeError) as error:
            raise InputError(f"cannot use the metadata: {error}") from error

    def places(self, name: str, roots: Sequence[str]) -> Iterator[list[str]]:
        """Yield what a name may mean: an id or URL; a path from the file, a root, or here."""
        yield [name]
        for spelt in dict.fromkeys((name, name.replace("\\", "/"))):
            yield [stored_path(os.path.join(self.folder, spelt))]
            below = (os.path.join(root, spelt.removeprefix("./")) for root in roots)
            yield list(dict.fromkeys(map(stored_path, below)))
            yield [stored_path(spelt)]


def read_metadata(path: Path, encoding: str = "utf-8-sig") -> Metadata:
    """Read a table or JSON Lines. One column or key is `path`; the others are its metadata."""
    rows: dict[str, dict[str, Any]] = {}
    with reading(path):
        is_lines = path.suffix.lower() in JSON_SUFFIXES
        for name, values in (_from_lines if is_lines else _from_table)(path, encoding):
            if not name:
                raise ValueError(f"the row with {values} has no path")
            if rows.setdefault(_checked_path(name), values := checked_values(values)) != values:
                raise ValueError(f"it has two different rows for {name!r}")
        if not rows:
            raise ValueError("it has no rows")
    return Metadata(str(path), rows, os.path.dirname(os.path.abspath(path)))


def _checked_path(name: str) -> str:
    with suppress(UnicodeError):
        if b"\0" not in os.fsencode(name):
            return name
    raise ValueError(f"{name[:200]!a} cannot be a path")


def _from_lines(path: Path, encoding: str) -> Iterator[tuple[str, dict[str, Any]]]:
    for number, row in json_lines(path, encoding):
        keys = {plain_name(key): key for key in row}
        if not (key := next((keys[word] for word in _PATH_HEADINGS.split() if word in keys), None)):
            raise ValueError(f"line {number} has no `path`")
        name = row.pop(key)
        inner = row.pop("metadata") if isinstance(row.get("metadata"), dict) else {}
        if not isinstance(name, str):
            name = "" if name is None else json_name(name)
        yield name, row | inner


def _from_table(path: Path, encoding: str) -> Iterator[tuple[str, dict[str, Any]]]:
    if not (table := find_table(read_sheets(path, encoding), {"path": _PATH_HEADINGS})):
        raise ValueError("it has no header with `path`")
    if twice := next((name for name, n in Counter(table.header).items() if name and n > 1), None):
        raise ValueError(f"two of its columns are headed `{twice}`")
    table = table.only_item_rows("path", _PATH_HEADINGS).with_whole_numbers(
        *range(len(table.header))
    )
    for row in table.rows:
        cells = {key: cell for key, cell in zip(table.header, row, strict=True) if key}
        name = cells.pop(table.header[table.places["path"]])
        values = {key: cell for key, cell in cells.items() if _is_value(cell)}
        yield "" if is_gap(name) else name, values


def _is_value(cell: str) -> bool:
    return bool(cell) and not is_not_a_number(cell) and not is_formula_error(cell)


# MERGED: Give files the metadata that a run of `index` was handed.


class MetadataAttacher:
    """Matches rows of metadata to a run's files, and writes each when that is safe."""

    def __init__(self, store: StoreWriter, listing: Listing, missing: MissingFiles) -> None:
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
