"""Vectors to and from other systems: Parquet with `id` and `vector`, a row for each window."""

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
from pyarrow import parquet

from reelvec.errors import InputError
from reelvec.io.reading import reading
from reelvec.media.sampling import MICROSECONDS
from reelvec.models.card import ModelCard
from reelvec.progress import Advance
from reelvec.results import Failure, IndexReport
from reelvec.store.reader import WINDOW_DTYPE, StoreReader
from reelvec.store.records import StoredWindow, checked_values
from reelvec.store.removals import Removals
from reelvec.store.writer import StoreWriter

MAX_ID_BYTES = 4096
_CARD_KEY, _PRESET_KEY = b"reelvec.card", b"reelvec.preset"
_ROWS = 4096
_HASH = "file_sha256"  # by which metadata finds a file that has moved since the export
_HASH_BYTES = 32
_OWN_COLUMNS = ("id", "vector", "path", "start_seconds", "end_seconds", "metadata", _HASH)
_Window = tuple[int, int, bytes]


class _Record(NamedTuple):
    name: str
    window: _Window
    metadata: dict[str, Any]
    digest: bytes | None


def export_vectors(store: StoreReader, file: BinaryIO) -> int:
    """A window of a long video has the id PATH#t=START,END. Returns the number of rows."""
    settings = store.settings()
    assert settings
    types = [arrow.string(), arrow.list_(arrow.float32(), settings.card.dimension), arrow.string()]
    types += [arrow.float64(), arrow.float64(), arrow.string(), arrow.string()]
    about = {_CARD_KEY: settings.card.to_json()}
    about[_PRESET_KEY] = "fast" if store.count_fast_files() else "exact"
    schema = arrow.schema(zip(_OWN_COLUMNS, types, strict=True), about)
    rows, count = _rows(store), 0
    with parquet.ParquetWriter(file, schema, use_dictionary=False) as writer:
        while block := list(islice(rows, _ROWS)):
            columns: list[Any] = list(zip(*block, strict=True))
            columns[1] = arrow.FixedSizeListArray.from_arrays(
                np.concatenate(columns[1]), type=types[1]
            )
            writer.write_table(arrow.table(columns, schema=schema))
            count += len(block)
    return count


def _rows(store: StoreReader) -> Iterator[tuple[Any, ...]]:
    by_item = groupby(store.item_windows(), attrgetter("item"))
    for (_, group), digest in zip(by_item, store.item_digests(), strict=True):
        windows: list[StoredWindow] = list(group)
        path = os.fsencode(windows[0].path).decode(errors="backslashreplace")  # Parquet is UTF-8
        file_hash = digest.hex() if digest else None
        for window in windows:
            start, end = window.start_us / MICROSECONDS, window.end_us / MICROSECONDS
            name = path if len(windows) == 1 else f"{path}#t={start},{end}"
            yield name, window.vector, path, start, end, window.metadata, file_hash


class VectorFile:
    """Columns beyond those of an export become metadata. `card` is the model's, if it says."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with reading(path), path.open("rb") as file:
            about = parquet.ParquetFile(file)
            self.rows, self._names = about.metadata.num_rows, about.schema_arrow.names
            lowered = [name.lower() for name in self._names]
            if "vector" not in lowered or not {"id", "path"} & {*lowered}:
                raise ValueError(f"it needs the columns `id` and `vector`, and has {self._names}")
            if twice := next((name for name in _OWN_COLUMNS if lowered.count(name) > 1), None):
                raise ValueError(f"two of its columns are named `{twice}`")
            facts = about.schema_arrow.metadata or {}
            text, self._is_fast = facts.get(_CARD_KEY), facts.get(_PRESET_KEY) == b"fast"
            self.card = ModelCard.from_json(text) if text else None
            first = next(self._batches(), None)
            lengths = first["vector"].value_lengths().drop_null().to_pylist() if first else []
            self.width: int | None = Counter(lengths).most_common(1)[0][0] if lengths else None

    def check_model(self, card: ModelCard) -> None:
        if self.card and self.card.recipe != card.recipe:
            cause = f"its vectors are of {self.card.name}, which is not the store's {card.name}"
        elif self.width not in (None, card.dimension):
            cause = f"its vectors are {self.width} wide, and {card.name}'s {card.dimension}"
        else:
            return
        raise InputError(
            f"cannot import {self._path}: {cause}; name their model, and another store"
        )

    def import_into(self, store: StoreWriter, card: ModelCard, advance: Advance) -> IndexReport:
        """An id that is there gets the new vector, unless it is an indexed file's."""
        report, recipe = IndexReport(), card.recipe_for("fast" if self._is_fast else "exact")
        seen: set[str] = set()
        items = groupby(self._records(card.dimension, report, advance), attrgetter("name"))
        while block := [(name, list(own)) for name, own in islice(items, _ROWS)]:
            with store.transaction():
                for name, records in block:
                    by_span = {record.window[:2]: record.window for record in reversed(records)}
                    windows = sorted(by_span.values())
                    if name in seen:
                        windows = _add_further(store, name, windows)
                    else:
                        seen.add(name)
                        self._put(store, recipe, records[0], windows, report)
                    if len(windows) < len(records):
                        self._fail(report, f"the id {name!r} is used twice; the first is taken")
        return report

    def _put(
        self,
        store: StoreWriter,
        recipe: str,
        first: _Record,
        windows: list[_Window],
        report: IndexReport,
    ) -> None:
        name, _, metadata, digest = first
        removals = Removals(store)
        if removal := removals.barring(name, digest, None):
            if removal.stamp.size is not None:
                return self._fail(report, f"{name!r} was removed: to undo that, index the file")
            removals.lift(name, digest, None)
        before = store.item(name)
        is_same = False
        if before and before.sampling:
            query = "SELECT start_us, end_us, vector FROM windows WHERE sampling = ? ORDER BY id"
            is_same = store.connection.execute(query, (before.sampling,)).fetchall() == windows
            if not before.is_imported and not is_same:
                return self._fail(report, f"{name!r} is an indexed file, whose vectors are kept")
        is_other_file = bool(before and before.digest and digest and before.digest != digest)
        if is_same and not (before and before.is_imported and digest not in (None, before.digest)):
            report.unchanged += 1
        else:
            if is_other_file:  # an export has all of a file's metadata, so none goes by name
                store.hide(name)
            store.put_vectors(name, recipe, windows, digest)
            report.added += 1
        return store.put_metadata(name, metadata) if metadata else None

    def _records(self, width: int, report: IndexReport, advance: Advance) -> Iterator[_Record]:
        number = 0
        with reading(self._path):
            for batch in self._batches():
                vectors = iter(_unit_vectors(batch["vector"], width))
                for row in batch.drop_columns("vector").to_pylist() or [{}] * len(batch):
                    number += 1
                    try:
                        yield self._record(row, next(vectors))
                    except (ValueError, TypeError, OverflowError) as error:
                        self._fail(report, f"row {number}: {error}")
                advance(len(batch))

    def _record(self, row: dict[str, Any], blob: bytes | None) -> _Record:
        is_window = "start_seconds" in row and "path" in row
        key = "path" if is_window or "id" not in row else "id"
        name = _name(row[key])
        if not name or len(name.encode()) > MAX_ID_BYTES:
            raise ValueError(f"its id must be 1 to {MAX_ID_BYTES} bytes long")
        if blob is None:
            raise ValueError(
                f"the vector of {name!r} is missing, zero, not finite or of another width"
            )
        spans = (row.get(end) if is_window else 0 for end in ("start_seconds", "end_seconds"))
        start, end = (min(max(round((s or 0) * MICROSECONDS), 0), 2**62) for s in spans)
        own = {key, "metadata", *(_OWN_COLUMNS[1:] if is_window else ())}
        own |= {"id"} if str(row.get("id")).partition("#t=")[0] == name else set()
        extra = {column: value for column, value in row.items() if column not in own}
        given = row.get("metadata") or {}
        if isinstance(given, str):
            given = json.loads(given) if given.startswith("{") else {"metadata": given}
        extra |= given
        digest = bytes.fromhex(row.get(_HASH) or "") if is_window else b""
        if len(digest) not in (0, _HASH_BYTES):
            raise ValueError(f"the {_HASH} of {name!r} is no SHA-256")
        metadata = checked_values(extra) if extra else {}
        return _Record(name, (start, end, blob), metadata, digest or None)

    def _batches(self) -> Iterator[Any]:
        names = [n.lower() if n.lower() in _OWN_COLUMNS else n for n in self._names]
        with self._path.open("rb") as file:
            source = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            for batch in source.iter_batches(_ROWS, use_threads=False):
                batch = batch.rename_columns(names)
                try:
                    vectors = batch["vector"].cast(arrow.list_(arrow.float32()), safe=False)
                except arrow.ArrowException:
                    raise ValueError("its `vector` column is not lists of numbers") from None
                yield batch.set_column(names.index("vector"), "vector", vectors)

    def _fail(self, report: IndexReport, cause: str) -> None:
        report.failed.append(Failure(str(self._path), cause))


def _add_further(store: StoreWriter, name: str, windows: list[_Window]) -> list[_Window]:
    """Another system may return a video's windows in any order. Return those that were new."""
    item = store.item(name)
    if not item or not item.sampling or not item.is_imported:
        return windows
    query = "SELECT start_us, end_us FROM windows WHERE sampling = ?"
    spans = set(store.connection.execute(query, (item.sampling,)))
    store.add_windows(item.sampling, new := [own for own in windows if own[:2] not in spans])
    return new


def _name(given: object) -> str:
    if isinstance(given, float):
        return str(int(given)) if given.is_integer() else ""
    return given.decode() if isinstance(given, bytes) else "" if given is None else str(given)


def _unit_vectors(column: Any, width: int) -> list[bytes | None]:
    """A vector that has unit length already keeps its bytes, so a round trip changes nothing."""
    fits = column.value_lengths().fill_null(0).to_numpy() == width
    matrix = np.zeros((len(column), width), np.float64)
    matrix[fits] = column.filter(fits).flatten().to_numpy(zero_copy_only=False).reshape(-1, width)
    with np.errstate(all="ignore"):
        lengths = np.linalg.norm(matrix, axis=1, keepdims=True)
        units = (matrix / np.where(abs(lengths - 1) < 1e-6, 1, lengths)).astype(WINDOW_DTYPE)
    sound: Any = np.isfinite(units).all(axis=1)
    return [row.tobytes() if is_sound else None for row, is_sound in zip(units, sound, strict=True)]
