"""Drop what no result needs, and give the space back."""

from reelvec.store.departures import Cause
from reelvec.store.sealing import seal
from reelvec.store.writer import Writer

COMPACTED_SETTING = "compactions"  # a searcher starts afresh when it changes
_GONE = "sampling IS NULL AND failure IS NULL AND metadata = '{}'"
_UNUSED = {
    "items": _GONE,
    "windows": "NOT EXISTS (SELECT 1 FROM items WHERE items.sampling = windows.sampling)",
    "samplings": "NOT EXISTS (SELECT 1 FROM items WHERE items.sampling = samplings.id)",
    "frames": """id NOT IN (SELECT own.id FROM samplings
        CROSS JOIN windows ON sampling = samplings.id CROSS JOIN json_each(times_us) AS pooled
        CROSS JOIN frames AS own ON own.content = samplings.content
        AND own.recipe = samplings.recipe AND own.time_us = pooled.value)""",
    "contents": """id NOT IN (
        SELECT content FROM items WHERE content UNION SELECT content FROM frames)""",
}
_FORGET_REMOVED = f"""UPDATE departures SET metadata = NULL WHERE EXISTS (
    SELECT 1 FROM departures AS removed WHERE removed.path = departures.path
    AND removed.cause = {Cause.REMOVED:d} AND (
        removed.left_ns = departures.left_ns
        OR removed.left_ns > departures.left_ns AND departures.cause < {Cause.GONE:d}))"""


def drop_unused(store: Writer, forget: bool = False) -> dict[str, int]:
    """Return how many rows went. Ids of items and windows stay, and are never used again.

    The metadata of removed files goes, earlier versions' too. What is known of files that are gone
    is sealed or, with `forget`, dropped.
    """
    run = store.connection.execute
    # The deletes leave no reference behind, and checking each would scan `items` for each content.
    run("PRAGMA foreign_keys = OFF")
    run("PRAGMA temp_store = FILE")  # what this and `shrink` set aside is as large as the store
    try:
        with store.transaction():
            run("DELETE FROM departures" if forget else _FORGET_REMOVED)
            for table in ("changes", "arrivals"):
                run(f"DELETE FROM {table} WHERE item IN (SELECT id FROM items WHERE {_GONE})")
            counts = {
                t: run(f"DELETE FROM {t} WHERE {rows}").rowcount for t, rows in _UNUSED.items()
            }
            seal(store)
            count_compaction(store)
    finally:
        run("PRAGMA foreign_keys = ON")
    return {name: counts[name] for name in ("items", "windows", "frames")}


def count_compaction(store: Writer) -> None:
    store.put_setting(COMPACTED_SETTING, str(int(store.setting(COMPACTED_SETTING) or 0) + 1))


def shrink(store: Writer) -> None:
    """Readers go on meanwhile. It takes free space of up to twice the database's new size."""
    run = store.connection.execute
    run("VACUUM")  # even with no free page: rows may have left every page a part empty
    run("PRAGMA wal_checkpoint(TRUNCATE)")
