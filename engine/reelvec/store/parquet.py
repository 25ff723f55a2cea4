"""Exports vectors to other systems and imports theirs, as Parquet with a row for each window.

An import needs only the columns `id` and `vector`. This module loads pyarrow, so import it lazily.
"""

import json
import os
from collections import Counter
from collections.abc import Iterator
from itertools import groupby, islice
from operator import attrgetter
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as arrow
from numpy.typing import NDArray
from pyarrow import parquet

from reelvec.errors import InputError
from reelvec.io.reading import reading
from reelvec.media.sampling import MICROSECONDS
from reelvec.models.card import ModelCard
from reelvec.progress import Advance
from reelvec.results import Failure, IndexReport
from reelvec.store.reader import StoreReader
from reelvec.store.records import (
    NO_FRAME_TIMES,
    WINDOW_DTYPE,
    StoredItem,
    WindowRow,
    checked_metadata,
)
from reelvec.store.removals import RemovalTable
from reelvec.store.writer import StoreWriter

_CARD_KEY = b"reelvec.card"  # these two are in the schema's own metadata
_PRESET_KEY = b"reelvec.preset"
_ROWS_PER_BLOCK = 4096
_MAX_ID_BYTES = 4096
_MAX_TIME_US = 2**62
_SHA256_BYTES = 32


class _ExportRow(NamedTuple):
    """One window, as an export has it. The fields are the columns."""

    id: str  # the path or, for a window of a long video, PATH#t=START,END
    vector: NDArray[np.float32]
    path: str
    start_seconds: float
    end_seconds: float
    metadata: str  # JSON
    file_sha256: str | None  # by which metadata finds a file that has moved since the export


class _ImportRow(NamedTuple):
    """One sound row of an imported file."""

    name: str  # of its item
    window: WindowRow
    metadata: dict[str, Any]
    digest: bytes | None


_EXPORT_COLUMNS = _ExportRow._fields


def export_vectors(store: StoreReader, file: BinaryIO) -> int:
    """Write every window that is in the results. Return the number of rows."""
    schema = _export_schema(store)
    rows = _export_rows(store)
    count = 0
    with parquet.ParquetWriter(file, schema, use_dictionary=False) as writer:
        while block := list(islice(rows, _ROWS_PER_BLOCK)):
            columns: dict[str, Any] = dict(zip(schema.names, zip(*block, strict=True), strict=True))
            columns["vector"] = arrow.FixedSizeListArray.from_arrays(
                np.concatenate(columns["vector"]), type=schema.field("vector").type
            )
            writer.write_table(arrow.table(columns, schema=schema))
            count += len(block)
    return count


def _export_schema(store: StoreReader) -> Any:
    card = store.known_settings().card
    types = {
        "vector": arrow.list_(arrow.float32(), card.dimension),
        "start_seconds": arrow.float64(),
        "end_seconds": arrow.float64(),
    }
    columns = [(name, types.get(name, arrow.string())) for name in _EXPORT_COLUMNS]
    preset = "fast" if store.count_fast_files() else "exact"
    return arrow.schema(columns, {_CARD_KEY: card.to_json(), _PRESET_KEY: preset})


def _export_rows(store: StoreReader) -> Iterator[_ExportRow]:
    windows_by_item = groupby(store.item_windows(), attrgetter("item"))
    digests = store.connection.execute(  # of the same items, in the same order
        """SELECT sha256 FROM items LEFT JOIN contents ON contents.id = content
        WHERE EXISTS (SELECT 1 FROM windows WHERE windows.sampling = items.sampling)
        ORDER BY items.id"""
    )
    for (_, group), (digest,) in zip(windows_by_item, digests, strict=True):
        windows = list(group)
        path = os.fsencode(windows[0].path).decode(errors="backslashreplace")  # Parquet is UTF-8
        file_hash = digest.hex() if digest else None
        for window in windows:
            start = window.start_us / MICROSECONDS
            end = window.end_us / MICROSECONDS
            row_id = path if len(windows) == 1 else f"{path}#t={start},{end}"
            yield _ExportRow(row_id, window.vector, path, start, end, window.metadata, file_hash)


class VectorFile:
    """A Parquet file to import. Columns beyond those of an export become metadata.

    Attributes:
        rows: How many rows it has.
        card: Its vectors' model, if it is an export.
    """

    def __init__(self, path: Path) -> None:
        """Read the schema and the first rows, or raise `InputError`."""
        self._path = path
        with reading(path), path.open("rb") as file:
            source = parquet.ParquetFile(file)
            self.rows: int = source.metadata.num_rows
            self._columns = _checked_columns(source.schema_arrow.names)
            schema_metadata = source.schema_arrow.metadata or {}
            card_json = schema_metadata.get(_CARD_KEY)
            self.card = ModelCard.from_json(card_json) if card_json else None
            self._preset = "fast" if schema_metadata.get(_PRESET_KEY) == b"fast" else "exact"
            self._width = self._usual_width()

    def check_model(self, card: ModelCard) -> None:
        """Raise `InputError` if the vectors are evidently not this model's."""
        if self.card and self.card.recipe != card.recipe:
            cause = f"its vectors are of {self.card.name}, which is not the store's {card.name}"
        elif self._width not in (None, card.dimension):
            cause = f"its vectors are {self._width} wide, and {card.name}'s {card.dimension}"
        else:
            return
        raise InputError(
            f"cannot import {self._path}: {cause}; name their model, and another store"
        )

    def import_into(self, store: StoreWriter, card: ModelCard, advance: Advance) -> IndexReport:
        """Add the vectors to a store. A bad row is reported and skipped."""
        importer = _VectorImporter(store, card.recipe_for(self._preset), self._path)
        rows = self._sound_rows(card.dimension, importer, advance)
        items = ((name, list(group)) for name, group in groupby(rows, attrgetter("name")))
        while block := list(islice(items, _ROWS_PER_BLOCK)):
            with store.transaction():
                for name, item_rows in block:
                    importer.add(name, item_rows)
        return importer.report

    def _usual_width(self) -> int | None:
        """Return the commonest length among the first vectors, if there are any."""
        first_batch = next(self._batches(), None)
        if not first_batch:
            return None
        widths = Counter(first_batch["vector"].value_lengths().drop_null().to_pylist())
        return max(widths, key=widths.__getitem__, default=None)

    def _sound_rows(
        self, width: int, importer: "_VectorImporter", advance: Advance
    ) -> Iterator[_ImportRow]:
        """Yield the rows that can be used, and report the others to the importer."""
        row_number = 0
        with reading(self._path):
            for batch in self._batches():
                vectors = _unit_vectors(batch["vector"], width)
                rows = batch.drop_columns("vector").to_pylist()
                for cells, vector in zip(rows, vectors, strict=True):
                    row_number += 1
                    try:
                        yield _parse_row(cells, vector)
                    except (ValueError, TypeError, OverflowError) as error:
                        importer.fail(f"row {row_number}: {error}")
                advance(len(batch))

    def _batches(self) -> Iterator[Any]:
        """Yield the file's record batches, with `vector` as lists of float32."""
        with self._path.open("rb") as file:
            source = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            for batch in source.iter_batches(_ROWS_PER_BLOCK, use_threads=False):
                batch = batch.rename_columns(self._columns)
                try:
                    vectors = batch["vector"].cast(arrow.list_(arrow.float32()), safe=False)
                except arrow.ArrowException:
                    raise ValueError("its `vector` column is not lists of numbers") from None
                yield batch.set_column(self._columns.index("vector"), "vector", vectors)


class _VectorImporter:
    """Writes one file's rows to a store, and counts them in `report`.

    An id that the store has gets the new vectors, unless it is an indexed or a removed file's.
    """

    def __init__(self, store: StoreWriter, recipe: str, path: Path) -> None:
        self.report = IndexReport()
        self._store = store
        self._recipe = recipe
        self._path = path
        self._removals = RemovalTable(store)
        self._seen_names: set[str] = set()

    def fail(self, cause: str) -> None:
        self.report.failed.append(Failure(str(self._path), cause))

    def add(self, name: str, rows: list[_ImportRow]) -> None:
        """Write some consecutive rows of one item. Its first row gives the metadata."""
        by_span: dict[tuple[int, int], WindowRow] = {}
        for row in rows:
            by_span.setdefault(row.window.span, row.window)
        windows = sorted(by_span.values())
        if name in self._seen_names:
            windows = self._add_further_windows(name, windows)
        else:
            self._seen_names.add(name)
            self._put_item(rows[0], windows)
        if len(windows) < len(rows):
            self.fail(f"the id {name!r} is used twice; the first is taken")

    def _put_item(self, first_row: _ImportRow, windows: list[WindowRow]) -> None:
        name, _, metadata, digest = first_row
        if removal := self._removals.keeping_out(name, digest, None):
            is_file = removal.stamp.size is not None
            if is_file:
                self.fail(f"{name!r} was removed: to undo that, index the file")
                return
            self._removals.lift(name, digest, None)
        before = self._store.item(name)
        has_same_vectors = self._has_windows(before, windows)
        if before and before.sampling and not before.is_imported and not has_same_vectors:
            kind = "an added item" if before.is_upload else "an indexed file"
            self.fail(f"{name!r} is {kind}, whose vectors are kept")
            return
        has_new_digest = before and before.is_imported and digest not in (None, before.digest)
        if has_same_vectors and not has_new_digest:
            self.report.unchanged += 1
        else:
            is_other_file = before and before.digest and digest and before.digest != digest
            if is_other_file:  # an export has all of a file's metadata, so none is inherited
                self._store.hide(name)
            self._store.put_imported_item(name, self._recipe, windows, digest)
            self.report.added += 1
        if metadata:
            self._store.put_metadata(name, metadata)

    def _has_windows(self, item: StoredItem | None, windows: list[WindowRow]) -> bool:
        """Say whether an item has just these spans and vectors, whatever frames they are of."""
        if not item or not item.sampling:
            return False
        stored = self._store.sampling_windows(item.sampling)
        return [window._replace(times_us=NO_FRAME_TIMES) for window in stored] == windows

    def _add_further_windows(self, name: str, windows: list[WindowRow]) -> list[WindowRow]:
        """Add to an item that earlier rows began. Return the windows that repeat no span.

        Another system may return a video's windows in any order.
        """
        item = self._store.item(name)
        if not item or not item.sampling or not item.is_imported:
            return windows
        query = "SELECT start_us, end_us FROM windows WHERE sampling = ?"
        stored_spans = set(self._store.connection.execute(query, (item.sampling,)))
        new_windows = [window for window in windows if window.span not in stored_spans]
        self._store.add_windows(item.sampling, new_windows)
        return new_windows


def _checked_columns(names: list[str]) -> list[str]:
    """Return a file's column names, with those of an export in lower case. Raises `ValueError`."""
    lowered = [name.lower() for name in names]
    if "vector" not in lowered or ("id" not in lowered and "path" not in lowered):
        raise ValueError(f"it needs the columns `id` and `vector`, and has {names}")
    for name in _EXPORT_COLUMNS:
        if lowered.count(name) > 1:
            raise ValueError(f"two of its columns are named `{name}`")
    return [name.lower() if name.lower() in _EXPORT_COLUMNS else name for name in names]


def _parse_row(cells: dict[str, Any], vector: bytes | None) -> _ImportRow:
    """Check one row. If it has a path and a start, as an export's has, it is a file's window."""
    is_window = "start_seconds" in cells and "path" in cells
    name_column = "path" if is_window or "id" not in cells else "id"
    name = _name_text(cells[name_column])
    if not name or len(name.encode()) > _MAX_ID_BYTES:
        raise ValueError(f"its id must be 1 to {_MAX_ID_BYTES} bytes long")
    if vector is None:
        raise ValueError(f"the vector of {name!r} is missing, zero, not finite or of another width")
    window = WindowRow(0, 0, vector)
    used_columns = {name_column, "metadata"}
    if is_window:
        start_us = _microseconds(cells["start_seconds"])
        end_us = _microseconds(cells.get("end_seconds"))
        window = WindowRow(start_us, end_us, vector)
        used_columns.update(column for column in _EXPORT_COLUMNS if column != "id")
    id_without_span, _, _ = str(cells.get("id")).partition("#t=")
    if id_without_span == name:  # any other id is another system's, and is kept as metadata
        used_columns.add("id")
    facts = {column: value for column, value in cells.items() if column not in used_columns}
    facts |= _parse_metadata_cell(cells.get("metadata"))
    digest = bytes.fromhex(cells.get("file_sha256") or "") if is_window else b""
    if len(digest) not in (0, _SHA256_BYTES):
        raise ValueError(f"the file_sha256 of {name!r} is no SHA-256")
    return _ImportRow(name, window, checked_metadata(facts) if facts else {}, digest or None)


def _name_text(cell: object) -> str:
    """Return an id as text. It is empty if the id is missing, or is a number with a fraction."""
    if cell is None:
        return ""
    if isinstance(cell, float):
        return str(int(cell)) if cell.is_integer() else ""
    return cell.decode() if isinstance(cell, bytes) else str(cell)


def _microseconds(seconds: float | None) -> int:
    time_us = round((seconds or 0) * MICROSECONDS)
    return min(max(time_us, 0), _MAX_TIME_US)


def _parse_metadata_cell(cell: Any) -> Any:
    """Return the keys and values in a cell: a struct, a JSON object, or any other text."""
    if not cell:
        return {}
    if isinstance(cell, str):
        return json.loads(cell) if cell.startswith("{") else {"metadata": cell}
    return cell


def _unit_vectors(column: Any, width: int) -> list[bytes | None]:
    """Return each vector at unit length, or None for one that cannot be used.

    A vector that has unit length already keeps its bytes, so a round trip changes nothing.
    """
    has_width = column.value_lengths().fill_null(0).to_numpy() == width
    values = column.filter(has_width).flatten().to_numpy(zero_copy_only=False)
    matrix = np.zeros((len(column), width), np.float64)
    matrix[has_width] = values.reshape(-1, width)
    with np.errstate(all="ignore"):
        lengths = np.linalg.norm(matrix, axis=1, keepdims=True)
        divisors = np.where(abs(lengths - 1) < 1e-6, 1, lengths)
        units = (matrix / divisors).astype(WINDOW_DTYPE)
    are_finite: Any = np.isfinite(units).all(axis=1)
    return [
        unit.tobytes() if is_finite else None
        for unit, is_finite in zip(units, are_finite, strict=True)
    ]
