"""Only `reelvec.store` knows the store's tables. The result cache has a database of its own."""

import ast
import re
from pathlib import Path

import pytest

import reelvec

PACKAGE = Path(reelvec.__file__).parent
SQL = re.compile(
    r"\b(SELECT\s|(INSERT|REPLACE)\s+(OR\s+\w+\s+)?INTO\b|UPDATE\s.*\bSET\b|DELETE\s+FROM\b"
    r"|(CREATE|ALTER|DROP)\s+(TEMP\s+)?(TABLE|VIEW|INDEX)\b|PRAGMA\s|VACUUM\b)",
    re.DOTALL,
)
# The ways to run SQL through a reader or a writer.
WAYS_IN = {"connection", "first_value", "has_row", "windows_with_items"}


def find_leaks(source):
    """Return the line of each statement of SQL, and of each use of a store's connection."""
    lines = []
    for node in ast.walk(ast.parse(source)):
        is_sql = isinstance(node, ast.Constant) and SQL.search(str(node.value))
        is_way_in = isinstance(node, ast.Attribute) and node.attr in WAYS_IN
        if is_sql or is_way_in:
            lines.append(node.lineno)
    return lines


def test_no_module_outside_the_store_has_sql():
    leaks = []
    for file in sorted(PACKAGE.rglob("*.py")):
        name = file.relative_to(PACKAGE).as_posix()
        if not name.startswith("store/") and name != "io/cache.py":
            leaks += [f"{name}:{line}" for line in find_leaks(file.read_text("utf-8"))]
    assert leaks == []


@pytest.mark.parametrize(
    "source",
    [
        'run("SELECT count(*) FROM items")',
        'run(f"DELETE FROM {table}")',
        'query = "UPDATE items SET sampling = NULL"',
        'query = "INSERT OR IGNORE INTO tags VALUES (?, ?, ?)"',
        'query = "PRAGMA schema_version"',
        "reader.connection.close()",
        "reader.first_value(query)",
    ],
)
def test_a_leak_is_noticed(source):
    assert find_leaks(source) == [1]
