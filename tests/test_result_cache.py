"""The result cache's stored format. It holds paid replies, so an older cache must still open."""

import sqlite3
from contextlib import closing

import pytest

from reelvec.io.cache import ResultCache

# The rows that the first release wrote for `VALUES`.
RELEASED_ROWS = [
    (-2579373564162414282, bytes.fromhex("47175f8ddbf38750620001")),
    (6443692965563977626, bytes.fromhex("873e260feb6e10916a7b2274657874223a20225c7536636635227d")),
]
VALUES = {("vector", b"key"): b"\0\1", ("reply", "model", 1.5, None): {"text": "泵"}}


@pytest.fixture
def released_cache(tmp_path):
    with closing(sqlite3.connect(tmp_path / "memo-2.0.sqlite")) as connection, connection:
        connection.execute("CREATE TABLE memo (id INTEGER PRIMARY KEY, value BLOB)")
        connection.executemany("INSERT INTO memo VALUES (?, ?)", RELEASED_ROWS)
    return tmp_path


def test_a_released_cache_gives_its_values(released_cache):
    with closing(ResultCache(released_cache)) as cache:
        assert {key: cache.get(*key) for key in VALUES} == VALUES


def test_a_file_too_damaged_for_writes_is_still_read(released_cache):
    with closing(sqlite3.connect(released_cache / "memo-2.0.sqlite")) as connection:
        connection.execute("ALTER TABLE memo ADD COLUMN stray")
    with closing(ResultCache(released_cache)) as cache:
        cache.put("a new value", "new")
    assert (released_cache / "memo-2.1.sqlite").exists()
    with closing(ResultCache(released_cache)) as cache:
        assert cache.get("new") == "a new value"
        assert {key: cache.get(*key) for key in VALUES} == VALUES
