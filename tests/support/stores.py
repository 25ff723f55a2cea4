"""Look at stores."""

import sqlite3
from contextlib import closing

_CONTENT = {
    "settings": "SELECT * FROM settings WHERE key IN ('card', 'frames', 'preset')",
    "contents": "SELECT sha256 FROM contents",
    "frames": "SELECT sha256, time_us, vector FROM frames JOIN contents c ON c.id = content",
    "windows": """SELECT sha256, frames, start_us, end_us, times_us, vector FROM windows
        JOIN samplings s ON s.id = sampling JOIN contents c ON c.id = content""",
    "items": """SELECT path, size, mtime_ns, sha256, frames, failure FROM items
        LEFT JOIN contents c ON c.id = items.content LEFT JOIN samplings s ON s.id = sampling""",
}


def dump(store):
    """Return all that a store holds, apart from its row numbers."""
    with closing(sqlite3.connect(store / "reelvec.sqlite")) as connection:
        return {name: sorted(connection.execute(query)) for name, query in _CONTENT.items()}


def execute(store, statement, *values):
    with closing(sqlite3.connect(store / "reelvec.sqlite")) as connection, connection:
        return connection.execute(statement, values).fetchall()


def counts(report):
    return report.added, report.unchanged, report.removed, report.frames_encoded
