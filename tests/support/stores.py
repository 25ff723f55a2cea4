"""Look into stores, and change small libraries of photos as users do."""

import os
import shutil
import sqlite3
import threading
import time
from contextlib import closing, contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

import pytest
from PIL import Image

from reelvec import Engine
from reelvec.store.database import FILE_NAME
from reelvec.store.integrity import find_problems
from reelvec.store.reader import snapshot

PUBLIC = {"public": "yes"}
PRIVATE = {"public": "no"}
# Runs a test of the `library` fixture also as on a disk that does not know when a file was created.
on_any_disk = pytest.mark.parametrize("library", ["births", "no births"], indirect=True)
_DUMP_QUERIES = {
    "settings": "SELECT * FROM settings WHERE key IN ('card', 'frames', 'preset')",
    "contents": "SELECT sha256 FROM contents",
    "frames": "SELECT sha256, time_us, vector FROM frames JOIN contents c ON c.id = content",
    "windows": """SELECT sha256, frames, start_us, end_us, times_us, vector FROM windows
        JOIN samplings s ON s.id = sampling JOIN contents c ON c.id = content""",
    "items": """SELECT path, size, mtime_ns, sha256, frames, failure FROM items
        LEFT JOIN contents c ON c.id = items.content LEFT JOIN samplings s ON s.id = sampling""",
}


class IndexCounts(NamedTuple):
    """The counts of an `IndexReport`."""

    added: int = 0
    unchanged: int = 0
    removed: int = 0
    frames_encoded: int = 0


@pytest.fixture(scope="module")
def module_engine(tiny, tmp_path_factory):
    with Engine(tmp_path_factory.mktemp("engine") / "store", model=tiny, frames=4) as engine:
        yield engine


@pytest.fixture(name="engine")
def warm_engine(module_engine):
    """An `engine` with no store yet, whose model and decoders start only once in a module."""
    shutil.rmtree(module_engine.store, ignore_errors=True)
    return module_engine


def counts(report):
    return IndexCounts(report.added, report.unchanged, report.removed, report.frames_encoded)


def dump(store):
    """Return all that a store holds, apart from its row numbers."""
    with closing(sqlite3.connect(store / FILE_NAME)) as connection:
        return {name: sorted(connection.execute(query)) for name, query in _DUMP_QUERIES.items()}


def execute(store, statement, *values):
    """Run one statement behind the store's back, and return its rows."""
    with closing(sqlite3.connect(store / FILE_NAME)) as connection, connection:
        return connection.execute(statement, values).fetchall()


def downgrade_to_format_4(store):
    """Undo what format 5 adds to the tables. The windows stay as they are."""
    for table in ("facts", "quantities", "uploads", "thumbnails"):
        execute(store, f"DROP TABLE {table}")
    execute(store, "DROP INDEX uncut_samplings")
    execute(store, "ALTER TABLE samplings DROP COLUMN has_scenes")
    execute(store, "PRAGMA user_version = 4")


def index_as_format_4(engine, paths, **options):
    """Make a store as it was before scenes, with equal windows."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("reelvec.store.writer.cut_scenes", lambda windows, _: windows)
        engine.index(paths, **options)
    downgrade_to_format_4(engine.store)


def problems(store):
    """Return what `store verify` would find."""
    with snapshot(store) as reader:
        return find_problems(reader)


def every_hit(store, **options):
    """Return all that a search finds in a store of the tiny model. No model is run."""
    with Engine(store) as engine:
        return engine.search(vector=range(24), k=1000, **options)


def found_names(store, **options):
    """Return the sorted names, without their folders, of the files that a search finds."""
    return sorted(Path(hit.path).name for hit in every_hit(store, **options))


def found_paths(store):
    """Return the sorted paths, from the working folder, of the files in the results."""
    return sorted(metadata_by_path(store))


def metadata_by_name(store):
    return {Path(hit.path).name: hit.metadata for hit in every_hit(store)}


def metadata_by_path(store):
    """Return the metadata of each file in the results, by its path from the working folder."""
    return {os.path.relpath(hit.path): hit.metadata for hit in every_hit(store)}


def next_tick():
    """Wait until a file system's clock, which moves in steps, has moved on."""
    time.sleep(0.012)


def write_photo(path, shade):
    """Write a small photo in place, as `cp` does. Each shade is another content."""
    next_tick()
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (8, 8), (shade, 90, 30)).save(path, "PNG")


def save_photo(path, shade):
    """Write a new file and rename it over the old one, as most editors do."""
    draft = f"{path}.draft"
    write_photo(draft, shade)
    os.replace(draft, path)


@contextmanager
def serve_folder(folder, handler=SimpleHTTPRequestHandler):
    """Serve a folder's files over HTTP on the loopback address, and yield its URL."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
