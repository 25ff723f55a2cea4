"""Connections to a store's database, its version, and SQLite's errors in users' words."""

import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from reelvec.errors import StoreError

FILE_NAME = "reelvec.sqlite"
FORMAT_VERSION = 4
_APPLICATION_ID = int.from_bytes(b"rvec")
_BUSY_SECONDS = 30
_NO_ROOM_FOR_LOG = (
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR_SHMOPEN,
    sqlite3.SQLITE_IOERR_SHMSIZE,
)
_DEPARTURE_SCRIPTS = ["earlier-departures.sql", "schema-4-departures.sql"]
_STEPS = (  # each leads to the next format
    ["schema.sql"],
    ["schema-2.sql"],
    ["schema-3.sql"],
    ["schema-4.sql", *_DEPARTURE_SCRIPTS],
)
# A reader may not write, so it is shown what each later step would add.
_STAND_INS = (
    """CREATE TEMP TABLE tags (key, value, item);
    CREATE TEMP TABLE changes (item, state_ns, metadata_ns);""",
    """CREATE TEMP VIEW frames AS SELECT *, NULL AS checksum FROM main.frames;
    CREATE TEMP VIEW windows AS SELECT *, NULL AS checksum FROM main.windows;""",
    """CREATE TEMP VIEW contents AS SELECT *, 1 AS revision FROM main.contents;
    CREATE TEMP TABLE arrivals (item INTEGER PRIMARY KEY, birth, arrived_ns, edited_ns, is_settled);
    CREATE TEMP TABLE removals (path, sha256, size, mtime_ns, birth, removed_ns, seen_ns, state);
    CREATE TEMP VIEW departures AS SELECT * FROM earlier_departures;""",
)


class DamagedStore(StoreError):
    def __init__(self, folder: Path, cause: object) -> None:
        super().__init__(folder, cause)

    def __str__(self) -> str:
        return "the store {} is damaged: {}; run `reelvec store repair`".format(*self.args)


@contextmanager
def store_errors(folder: Path) -> Iterator[None]:
    """Turn a failure of the disk or the database into a `StoreError`."""
    try:
        yield
    except sqlite3.Error as error:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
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


def _fuller_temporary_folder(folder: Path) -> str | None:
    """Return SQLite's temporary folder, if it is on a disk with less room than the store's."""
    temporary = os.environ.get("SQLITE_TMPDIR") or os.environ.get("TMPDIR") or "/var/tmp"
    try:
        is_apart = os.stat(temporary).st_dev != folder.stat().st_dev
        is_fuller = shutil.disk_usage(temporary).free < shutil.disk_usage(folder).free
    except OSError:
        return None
    return temporary if is_apart and is_fuller else None


def connect(
    folder: Path, *, create: bool = False, lenient: bool = False
) -> sqlite3.Connection | None:
    """Return a connection in autocommit mode, or None if there is no store and none is to be made.

    A database that was killed before its first commit counts as no store. `lenient` opens one
    that was cut short.
    """
    file = folder / FILE_NAME
    if not create and not os.path.isfile(file):
        return None
    if create:
        return _open(file, "mode=rwc", create=True)
    # Reading in WAL mode makes files beside the database, which a read-only disk does not allow.
    if not os.access(folder, os.W_OK) and not os.path.exists(f"{file}-wal"):
        return _open(file, "immutable=1", lenient=lenient)
    try:
        return _open(file, "mode=rw", lenient=lenient)
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode not in _NO_ROOM_FOR_LOG:
            raise
        # Nor does a full disk. SQLite can keep the log's index in memory, and still take its locks.
        if os.path.exists(f"{file}-shm"):
            return _open(file, "mode=ro&readonly_shm=1", lenient=lenient)
        if os.path.exists(f"{file}-wal") and os.path.getsize(f"{file}-wal"):
            raise  # the database alone would lack the latest work
        return _open(file, "immutable=1", lenient=lenient)


def _open(
    file: Path, mode: str, *, create: bool = False, lenient: bool = False
) -> sqlite3.Connection | None:
    connection = sqlite3.connect(
        f"{file.as_uri()}?{mode}",
        uri=True,
        timeout=_BUSY_SECONDS,
        isolation_level=None,
        check_same_thread=False,
    )
    try:
        if lenient:
            connection.execute("PRAGMA writable_schema = ON")
        version = _version(connection, file.parent)
        if create and not version:
            connection.execute("PRAGMA page_size = 16384")  # several vectors to a page
            connection.execute("PRAGMA journal_mode = WAL")
        if create and version < FORMAT_VERSION:
            steps = [_script(name) for names in _STEPS[version:] for name in names]
            connection.executescript(
                f"BEGIN IMMEDIATE; {''.join(steps)} PRAGMA application_id = {_APPLICATION_ID};"
                f"PRAGMA user_version = {FORMAT_VERSION}; COMMIT;"
            )
        elif 0 < version < FORMAT_VERSION:
            stand_ins = "".join(_STAND_INS[version - 1 :])
            connection.executescript(stand_ins + _script("earlier-departures.sql"))
        if create or version:
            return connection
    except BaseException:
        connection.close()
        raise
    connection.close()
    return None


def derive_departures(connection: sqlite3.Connection) -> None:
    """Do to rows that were copied from an earlier format what an upgrade does."""
    for statement in "".join(map(_script, _DEPARTURE_SCRIPTS)).split(";"):
        connection.execute(statement)


def is_table_sound(connection: sqlite3.Connection, table: str) -> bool:
    """Check it against its indexes. A query passes over a blank sector in either, with no error."""
    try:
        return bool(connection.execute(f"PRAGMA integrity_check({table})").fetchone() == ("ok",))
    except sqlite3.DatabaseError:
        return False


@cache
def _script(name: str) -> str:
    return Path(__file__).with_name(name).read_text("utf-8")


def _version(connection: sqlite3.Connection, folder: Path) -> int:
    # In this order, since a writer may make the store in between.
    queries = "SELECT count(*) FROM sqlite_master", "PRAGMA application_id", "PRAGMA user_version"
    tables, owner, version = (connection.execute(query).fetchone()[0] for query in queries)
    if tables and owner != _APPLICATION_ID:
        raise StoreError(f"{folder / FILE_NAME} is not a reelvec store")
    if version > FORMAT_VERSION:
        raise StoreError(
            f"the store {folder} has format {version}, and this reelvec reads up to "
            f"{FORMAT_VERSION}: upgrade reelvec"
        )
    return int(version) if tables else 0
