"""Users' own facts about their files: read from a file or a mapping, and attached in a run.

Searches filter on this metadata and return it. A row names its file in whatever way the user's
table does, so the hard part is to find which file it means.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from reelvec.errors import InputError
from reelvec.indexing.absent import MissingFiles
from reelvec.io.cells import is_formula_error, is_gap, is_not_a_number, json_name
from reelvec.io.reading import JSON_SUFFIXES, json_lines, reading
from reelvec.io.tables import find_table, plain_name, read_sheets
from reelvec.media.discovery import Listing, Shard
from reelvec.media.files import stored_path
from reelvec.results import Failure
from reelvec.store.records import checked_metadata
from reelvec.store.removals import RemovalTable
from reelvec.store.writer import StoreWriter

_PATH_HEADINGS = "path filepath videopath imagepath file filename video url name id"
_Rows = Iterator[tuple[str, dict[str, Any]]]  # each file's name, with its keys and values


@dataclass(frozen=True)
class Metadata:
    """Rows of metadata that are not yet matched to files.

    Attributes:
        source: What to call them in a message: their file's path, or "metadata".
        rows: Each file's keys and values, by its name as the user wrote it.
        folder: The folder of the file that they were read from, if there was one.
    """

    source: str
    rows: Mapping[str, dict[str, Any]]
    folder: str = ""

    @classmethod
    def of(cls, rows: Mapping[str, Mapping[str, Any]]) -> "Metadata":
        """Check a user's mapping from paths to keys and values, or raise `InputError`."""
        checked = {}
        try:
            for name, values in rows.items():
                path = _checked_path(os.fsdecode(name))
                checked[path] = checked_metadata(values)
        except (ValueError, AttributeError) as error:
            raise InputError(f"cannot use the metadata: {error}") from error
        return cls("metadata", checked)

    def possible_paths(self, name: str, roots: Sequence[str]) -> Iterator[list[str]]:
        """Yield groups of paths that a row's name may mean, the likeliest group first.

        It may be an id or a URL, or start at the rows' file, at a root, or at the working folder.
        """
        yield [name]
        for spelling in _spellings(name):
            yield [stored_path(os.path.join(self.folder, spelling))]
            relative = spelling.removeprefix("./")
            under_roots = (stored_path(os.path.join(root, relative)) for root in roots)
            yield list(dict.fromkeys(under_roots))
            yield [stored_path(spelling)]


# Reading a file of rows.


def read_metadata(path: Path, encoding: str = "utf-8-sig") -> Metadata:
    """Read a table or JSON Lines. One column or key is `path`; the others are its metadata."""
    read_rows = _read_json_lines if path.suffix.lower() in JSON_SUFFIXES else _read_table
    rows: dict[str, dict[str, Any]] = {}
    with reading(path):
        for name, values in read_rows(path, encoding):
            if not name:
                raise ValueError(f"the row with {values} has no path")
            name = _checked_path(name)
            values = checked_metadata(values)
            if name in rows and rows[name] != values:
                raise ValueError(f"it has two different rows for {name!r}")
            rows.setdefault(name, values)
        if not rows:
            raise ValueError("it has no rows")
    return Metadata(str(path), rows, os.path.dirname(os.path.abspath(path)))


def _read_json_lines(path: Path, encoding: str) -> _Rows:
    """Yield each line's keys. Those inside an object called `metadata` count as the line's."""
    for line_number, row in json_lines(path, encoding):
        keys = {plain_name(key): key for key in row}
        path_keys = [keys[heading] for heading in _PATH_HEADINGS.split() if heading in keys]
        if not path_keys:
            raise ValueError(f"line {line_number} has no `path`")
        name = row.pop(path_keys[0])
        nested = row.pop("metadata") if isinstance(row.get("metadata"), dict) else {}
        if not isinstance(name, str):
            name = "" if name is None else json_name(name)
        yield name, row | nested


def _read_table(path: Path, encoding: str) -> _Rows:
    table = find_table(read_sheets(path, encoding), {"path": _PATH_HEADINGS})
    if not table:
        raise ValueError("it has no header with `path`")
    for heading, count in Counter(table.header).items():
        if heading and count > 1:
            raise ValueError(f"two of its columns are headed `{heading}`")
    table = table.only_item_rows("path", _PATH_HEADINGS)
    table = table.with_whole_numbers(*range(len(table.header)))
    path_heading = table.header[table.places["path"]]
    for row in table.rows:
        cells = {heading: cell for heading, cell in zip(table.header, row, strict=True) if heading}
        name = cells.pop(path_heading)
        values = {heading: cell for heading, cell in cells.items() if _has_value(cell)}
        yield ("" if is_gap(name) else name), values


def _has_value(cell: str) -> bool:
    return bool(cell) and not is_not_a_number(cell) and not is_formula_error(cell)


def _checked_path(name: str) -> str:
    with suppress(UnicodeError):
        if b"\0" not in os.fsencode(name):
            return name
    raise ValueError(f"{name[:200]!a} cannot be a path")


# Giving the rows to a run's files.


class MetadataAttacher:
    """Matches rows of metadata to a run's files, and writes each when that is safe."""

    def __init__(self, store: StoreWriter, listing: Listing, missing: MissingFiles) -> None:
        self._store = store
        self._listing = listing
        self._missing = missing
        self._held_back: dict[str, dict[str, Any]] = {}  # by path

    def attach(self, metadata: Metadata, shard: Shard | None, unread: set[str]) -> list[Failure]:
        """Write the rows, and return those that cannot be used. `unread` files are not yet hashed.

        Call it before the encoding, so that no file is ever found without its metadata. The content
        that the store has at an unread file's path may have moved, and is to take its own metadata
        along. So that row is held back until `release`.
        """
        root_finder = _RootFinder(self._listing)
        failures = []
        for name, values in metadata.rows.items():
            paths = self._find_files(metadata, name, root_finder)
            problem = None
            if not paths:
                problem = "names no indexed file"
            elif len(paths) > 1:
                problem = f"could mean {paths[0]} or {paths[1]}"
            elif not shard or paths[0] in shard:
                problem = self._write_row(paths[0], values, is_unread=paths[0] in unread)
            if problem:
                failures.append(Failure(metadata.source, f"its row for {name!r} {problem}"))
        return failures

    def release(self, path: str) -> None:
        """Write a file's row, if it was held back. Call it in the file's own transaction."""
        if path in self._held_back:
            self._store.put_metadata(path, self._held_back.pop(path))

    def _find_files(self, metadata: Metadata, name: str, root_finder: "_RootFinder") -> list[str]:
        """Return the known files in the likeliest group of paths that has any."""
        for paths in metadata.possible_paths(name, root_finder.roots_for(name)):
            if known := [path for path in paths if self._is_known(path)]:
                return known
        return []

    def _is_known(self, path: str) -> bool:
        """Say whether a path is in this run, or in the results. An upload is no run's to change."""
        item = self._store.item(path)
        if item and item.is_upload and not item.is_gone:
            return False
        return path in self._listing.files or bool(item and item.sampling)

    def _write_row(self, path: str, values: dict[str, Any], is_unread: bool) -> str | None:
        """Write one row, or hold it back. If it cannot be used, return why."""
        if self._was_replaced(path):
            return "names a file that was replaced since it was indexed: index its folder too"
        if is_unread and self._has_earlier_content(path):
            self._held_back[path] = values
        else:
            self._store.put_metadata(path, values)
        return None

    def _was_replaced(self, path: str) -> bool:
        """Say whether another file has taken a stored one's name, where this run does not look."""
        item = None if path in self._listing.files else self._store.item(path)
        return bool(item and item.digest and self._missing.is_name_reused(item))

    def _has_earlier_content(self, path: str) -> bool:
        """Say whether the store has a content at this path, as an item or as a removed file."""
        item = self._store.item(path)
        if item and item.digest and not item.is_gone:
            return True
        return RemovalTable(self._store).at(path) is not None


class _RootFinder:
    """Finds the roots, the folders that a run names, at which a row's relative path may start.

    A run may name thousands, so they are looked up by what they hold. No row is tried against all.
    """

    def __init__(self, listing: Listing) -> None:
        self._listing = listing
        self._roots = dict.fromkeys(listing.roots)

    def roots_for(self, name: str) -> list[str]:
        if len(self._roots) == 1:
            return list(self._roots)
        roots = []
        for spelling in _spellings(name):
            relative = os.path.normpath(spelling)
            first_name, _, rest = relative.partition(os.sep)
            if relative in self._roots_by_relative_path:
                roots += self._roots_by_relative_path[relative]
            elif rest and os.path.basename(rest) in self._file_names:  # perhaps through a link
                roots += self._roots_by_entry.get(first_name, [])
        return roots

    @cached_property
    def _roots_by_relative_path(self) -> dict[str, list[str]]:
        """The roots above each listed file, by the file's path from there."""
        roots = defaultdict(list)
        for path in self._listing.files:
            for folder in _folders_above(path):
                if folder in self._roots:
                    roots[path.removeprefix(folder).lstrip(os.sep)].append(folder)
        return roots

    @cached_property
    def _roots_by_entry(self) -> dict[str, list[str]]:
        """The roots by each name directly in them. For "..", one root stands for its siblings."""
        roots = defaultdict(list)
        by_parent = {os.path.dirname(root): root for root in self._roots}
        roots[os.pardir] = list(by_parent.values())
        for root in self._roots:
            with suppress(OSError):
                for entry in os.listdir(root):
                    roots[entry].append(root)
        return roots

    @cached_property
    def _file_names(self) -> set[str]:
        return {os.path.basename(path) for path in self._listing.files}


def _spellings(name: str) -> list[str]:
    """Return a name as it is and, if it has Windows' separators, with those turned into slashes."""
    return [name, name.replace("\\", "/")] if "\\" in name else [name]


def _folders_above(path: str) -> Iterator[str]:
    parent = os.path.dirname(path)
    while parent != path:
        yield parent
        path = parent
        parent = os.path.dirname(path)
