"""Opens a store's database, upgrades its format, and words SQLite's errors for users."""

import os
import shutil
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

from reelvec.errors import StoreError
from reelvec.store.quantities import quantity_code

FILE_NAME = "reelvec.sqlite"
FORMAT_VERSION = 5
FIRST_FORMAT_WITH_HISTORY = 4
_APPLICATION_ID = int.from_bytes(b"rvec")
_BUSY_SECONDS = 30
_MAX_PATH_BYTES = 4096
_NO_ROOM_FOR_LOG = (
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR_SHMOPEN,
    sqlite3.SQLITE_IOERR_SHMSIZE,
)
_DEPARTURE_SCRIPTS = ["earlier-departures.sql", "schema-4-departures.sql"]
# The scripts that lead to each format from the one before.
_UPGRADE_SCRIPTS = {
    1: ["schema.sql"],
    2: ["schema-2.sql"],
    3: ["schema-3.sql"],
    4: ["schema-4.sql", *_DEPARTURE_SCRIPTS],
    5: ["schema-5.sql"],
}
# A reader may not upgrade a store, so temporary tables and views show it what each format adds.
_TEMPORARY_UPGRADES = {
    2: """CREATE TEMP TABLE tags (key, value, item);
    CREATE TEMP TABLE changes (item, state_ns, metadata_ns);""",
    3: """CREATE TEMP VIEW frames AS SELECT *, NULL AS checksum FROM main.frames;
    CREATE TEMP VIEW windows AS SELECT *, NULL AS checksum FROM main.windows;""",
    4: """CREATE TEMP VIEW contents AS SELECT *, 1 AS revision FROM main.contents;
    CREATE TEMP TABLE arrivals (item INTEGER PRIMARY KEY, birth, arrived_ns, edited_ns, is_settled);
    CREATE TEMP TABLE removals (path, sha256, size, mtime_ns, birth, removed_ns, seen_ns, state);
    CREATE TEMP VIEW departures AS SELECT * FROM earlier_departures;""",
    5: """CREATE TEMP VIEW samplings AS SELECT *, 0 AS has_scenes FROM main.samplings;
    CREATE TEMP TABLE facts (content, kind, taken_us, duration_us, width, height);
    CREATE TEMP TABLE uploads (item INTEGER PRIMARY KEY);
    CREATE TEMP TABLE thumbnails (content, time_us, jpeg);""",
}


class DamagedStore(StoreError):
    """The error for a store whose database is damaged. Its `args` are the folder and the cause."""

    def __init__(self, folder: Path, cause: object) -> None:
        super().__init__(folder, cause)

    def __str__(self) -> str:
        folder, cause = self.args
        return f"the store {folder} is damaged: {cause}; run `reelvec store repair`"


class SqlFragment(NamedTuple):
    """A part of a statement, with the values for its question marks."""

    text: str
    values: Sequence[object]

    def within(self, outer: str) -> "SqlFragment":
        """Return it in the place of the braces in a larger part, which has no question marks."""
        return SqlFragment(outer.format(self.text), self.values)


class FileState(NamedTuple):
    """Which file a path leads to, and when that was last written."""

    device: int
    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int


@contextmanager
def store_errors(folder: Path) -> Iterator[None]:
    """Turn a failure of the disk or the database into a `StoreError`."""
    try:
        yield
    except sqlite3.Error as error:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF  # the rest is a subcode
        if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            raise DamagedStore(folder, error) from error
        if code == sqlite3.SQLITE_FULL and (temporary := _fuller_temporary_folder(folder)):
            raise StoreError(
                f"there is no room in {temporary} for the temporary files of the store {folder}; "
                "finished work is kept, so free some space or set TMPDIR, and run again"
            ) from error
        if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
            raise StoreError(
                f"cannot write to the store {folder}: the disk is full or failing ({error}); "
                "finished work is kept, so free some space and run again"
            ) from error
        raise StoreError(f"cannot use the store {folder}: {error}") from error


def connect(folder: Path, *, lenient: bool = False) -> sqlite3.Connection | None:
    """Open a store as it is, in autocommit mode. Return None if the folder has no store.

    A database that was killed before its first commit counts as no store. `lenient` opens one
    that was cut short.
    """
    file = folder / FILE_NAME
    if not os.path.isfile(file):
        return None
    log = f"{file}-wal"
    # Reading in WAL mode makes files beside the database, which a read-only disk does not allow.
    if not os.access(folder, os.W_OK) and not os.path.exists(log):
        return _open_as_it_is(file, "immutable=1", lenient)
    try:
        return _open_as_it_is(file, "mode=rw", lenient)
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode not in _NO_ROOM_FOR_LOG:
            raise
        # Nor does a full disk. SQLite can keep the log's index in memory, and still take its locks.
        if os.path.exists(f"{file}-shm"):
            return _open_as_it_is(file, "mode=ro&readonly_shm=1", lenient)
        if os.path.exists(log) and os.path.getsize(log):
            raise  # the database alone would lack the latest work
        return _open_as_it_is(file, "immutable=1", lenient)


def connect_unlocked(folder: Path) -> sqlite3.Connection | None:
    """Open a store's database alone, with no lock and no log. It reads right until it changes."""
    return _open_as_it_is(folder / FILE_NAME, "immutable=1", lenient=False)


def has_open_log(folder: Path) -> bool:
    """Say whether a log or a journal has pages, without which the database's file reads wrong."""
    file = os.path.realpath(folder / FILE_NAME)  # they lie beside a link's target
    states = [file_state(Path(file + suffix)) for suffix in ("-wal", "-journal")]
    return any(state and state.size for state in states)


def file_state(path: Path) -> FileState | None:
    """Return what changes when a file is written or replaced, even if its time is put back."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return FileState(
        status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    )


def connect_upgraded(folder: Path) -> sqlite3.Connection:
    """Open a store in autocommit mode, making it or bringing it to the newest format if need be."""
    connection = _open(folder / FILE_NAME, "mode=rwc")
    with ExitStack() as on_error:
        on_error.callback(connection.close)
        version = _checked_version(connection, folder)
        if version == 0:
            connection.execute("PRAGMA page_size = 16384")  # several vectors to a page
            connection.execute("PRAGMA journal_mode = WAL")
        if version < FORMAT_VERSION:
            names = [name for later in _formats_after(version) for name in _UPGRADE_SCRIPTS[later]]
            connection.executescript(
                f"BEGIN IMMEDIATE; {_read_scripts(*names)}"
                f"PRAGMA application_id = {_APPLICATION_ID};"
                f"PRAGMA user_version = {FORMAT_VERSION}; COMMIT;"
            )
        if not has_filter_indexes(connection):
            script = _read_scripts("filter-indexes.sql")
            connection.executescript(f"BEGIN IMMEDIATE; {script} COMMIT;")
        on_error.pop_all()
    return connection


def has_filter_indexes(connection: sqlite3.Connection) -> bool:
    """Say whether a writer has indexed the store's facts, and filled its table of quantities."""
    query = "SELECT count(*) FROM sqlite_master WHERE name = 'facts_by_kind'"
    return _read_number(connection, query) > 0


def format_of(connection: sqlite3.Connection) -> int:
    """Return the number of the format that a store has on the disk."""
    return _read_number(connection, "PRAGMA user_version")


def derive_departures(connection: sqlite3.Connection) -> None:
    """Fill the table of departures from rows of an earlier format, as an upgrade does."""
    execute_each(connection, _read_scripts(*_DEPARTURE_SCRIPTS))


def execute_each(connection: sqlite3.Connection, script: str) -> None:
    """Run a script inside the open transaction, which `executescript` would commit first."""
    for statement in script.split(";"):
        connection.execute(statement)


def is_table_sound(connection: sqlite3.Connection, table: str) -> bool:
    """Check a table against its indexes. A query passes over a blank sector, with no error."""
    try:
        return bool(connection.execute(f"PRAGMA integrity_check({table})").fetchone() == ("ok",))
    except sqlite3.DatabaseError:
        return False


def path_range(prefix: str) -> tuple[bytes, bytes]:
    """Return the values for `path >= ? AND path < ?` that select the paths with this prefix."""
    first = os.fsencode(prefix)
    stem = first.rstrip(b"\xff")
    if not stem:
        return first, first + b"\xff" * _MAX_PATH_BYTES
    return first, stem[:-1] + bytes([stem[-1] + 1])


def folder_range(folder: str | None) -> tuple[bytes, bytes]:
    """Return the `path_range` of all that lies below a folder or, with none, of every path."""
    return path_range(os.path.join(folder or "", ""))


def _open(file: Path, options: str) -> sqlite3.Connection:
    connection = sqlite3.connect(
        f"{file.as_uri()}?{options}",
        uri=True,
        timeout=_BUSY_SECONDS,
        isolation_level=None,
        check_same_thread=False,
    )
    connection.create_function("quantity_code", 1, quantity_code, deterministic=True)
    return connection


def _open_as_it_is(file: Path, options: str, lenient: bool) -> sqlite3.Connection | None:
    """Open a database so that it looks like one of the newest format, without writing to it."""
    connection = _open(file, options)
    with ExitStack() as unless_returned:
        unless_returned.callback(connection.close)
        if lenient:
            connection.execute("PRAGMA writable_schema = ON")
        version = _checked_version(connection, file.parent)
        if version == 0:
            return None
        if version < FORMAT_VERSION:
            upgrades = "".join(_TEMPORARY_UPGRADES[later] for later in _formats_after(version))
            if version < FIRST_FORMAT_WITH_HISTORY:
                upgrades += _read_scripts("earlier-departures.sql")
            connection.executescript(upgrades)
        unless_returned.pop_all()
    return connection


def _checked_version(connection: sqlite3.Connection, folder: Path) -> int:
    """Return a store's format, or 0 for an empty database. Refuse a foreign or a newer one."""
    # The tables are counted first, since a writer may make the store between these queries.
    table_count = _read_number(connection, "SELECT count(*) FROM sqlite_master")
    application_id = _read_number(connection, "PRAGMA application_id")
    version = format_of(connection)
    if table_count and application_id != _APPLICATION_ID:
        raise StoreError(f"{folder / FILE_NAME} is not a reelvec store")
    if version > FORMAT_VERSION:
        raise StoreError(
            f"the store {folder} has format {version}, and this reelvec reads up to "
            f"{FORMAT_VERSION}: upgrade reelvec"
        )
    return max(version, 0) if table_count else 0


def _formats_after(version: int) -> range:
    return range(version + 1, FORMAT_VERSION + 1)


def _read_number(connection: sqlite3.Connection, query: str) -> int:
    [number] = connection.execute(query).fetchone()
    return int(number)


@cache
def _read_scripts(*names: str) -> str:
    return "".join(Path(__file__).with_name(name).read_text("utf-8") for name in names)


def _fuller_temporary_folder(folder: Path) -> str | None:
    """Return SQLite's temporary folder, if it is on a disk with less room than the store's."""
    temporary = os.environ.get("SQLITE_TMPDIR") or os.environ.get("TMPDIR") or "/var/tmp"
    try:
        is_other_disk = os.stat(temporary).st_dev != folder.stat().st_dev
        is_fuller = shutil.disk_usage(temporary).free < shutil.disk_usage(folder).free
    except OSError:
        return None
    return temporary if is_other_disk and is_fuller else None
