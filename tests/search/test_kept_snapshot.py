"""A connection is kept only while that cannot show an earlier store, or a half-written one."""

import sqlite3
import subprocess
import sys

import pytest

from reelvec import StoreError
from reelvec.store import kept_snapshot
from reelvec.store.database import FILE_NAME
from reelvec.store.kept_snapshot import KeptSnapshot
from reelvec.store.writer import open_writer


@pytest.fixture
def store(engine, monkeypatch):
    """A store that counts as at rest as soon as it is written."""
    monkeypatch.setattr(kept_snapshot, "REST_SECONDS", 0)
    with open_writer(engine.store) as writer, writer.transaction():
        writer.adopt(engine.card, 4)
    return engine.store


@pytest.fixture
def undone():
    return []


@pytest.fixture
def read(store, undone):
    kept = KeptSnapshot()
    yield lambda action: kept.read(store, action, lambda: undone.append(True))
    kept.close()


def write_note(store):
    with open_writer(store) as writer, writer.transaction():
        writer.put_setting("note", "new" * 10_000)


def has_note(snapshot):
    return snapshot.setting("note") is not None


def itself(snapshot):
    return snapshot


def test_a_store_at_rest_is_opened_once(read):
    assert read(itself) is read(itself)


def test_a_store_that_was_just_written_is_opened_each_time(read, monkeypatch):
    monkeypatch.setattr(kept_snapshot, "REST_SECONDS", 60)
    assert read(itself) is not read(itself)


def test_the_connection_keeps_no_log_alive(read, store):
    read(has_note)
    write_note(store)
    assert list(store.glob(f"{FILE_NAME}-*")) == []


def test_a_finished_write_is_seen(read, store):
    read(has_note)
    write_note(store)
    assert read(has_note)


def test_a_commit_that_is_still_in_the_log_is_seen(read, store):
    read(has_note)
    with open_writer(store) as writer:
        with writer.transaction():
            writer.put_setting("note", "new")
        assert read(has_note)


def test_the_log_of_a_linked_database_is_found(read, store, tmp_path):
    (store / FILE_NAME).rename(tmp_path / "elsewhere")
    (store / FILE_NAME).symlink_to(tmp_path / "elsewhere")
    with open_writer(store) as writer:
        with writer.transaction():
            writer.put_setting("note", "new")
        assert read(has_note)


def test_a_write_that_was_killed_in_a_database_with_a_journal_is_not_seen(read, store):
    script = """if True:
        import os, sqlite3, sys
        connection = sqlite3.connect(sys.argv[1], isolation_level=None)
        connection.executescript("PRAGMA journal_mode = DELETE; PRAGMA cache_size = 1; BEGIN")
        connection.execute("INSERT INTO settings VALUES ('note', 'new')")
        connection.execute("CREATE TABLE spill AS SELECT zeroblob(1000000)")
        os._exit(0)"""
    subprocess.run([sys.executable, "-c", script, store / FILE_NAME], check=True)
    assert not read(has_note)


@pytest.mark.parametrize("fails", [False, True])
def test_what_was_read_beside_a_write_is_undone_and_read_again(read, store, undone, fails):
    def read_beside_a_write(snapshot):
        found = has_note(snapshot)
        if not found:
            write_note(store)
            if fails:
                raise sqlite3.DatabaseError("half of the pages are new")
        return found

    assert read(read_beside_a_write)
    assert undone


def test_damage_to_a_store_at_rest_is_named(read, store):
    read(has_note)
    (store / FILE_NAME).write_bytes(b"no database" * 1000)
    with pytest.raises(StoreError, match="is damaged"):
        read(has_note)
