"""Drop what no result needs, and give the space back."""

from reelvec.store.writer import Writer

COMPACTED_SETTING = "compactions"  # a searcher starts afresh when it changes
_MERGES_SETTING = "merges"
_HIDDEN = "sampling IS NULL AND failure IS NULL"
_UNUSED = {
    "items": f"""{_HIDDEN} AND NOT (
        EXISTS (SELECT 1 FROM settings WHERE key = '{_MERGES_SETTING}')
        AND EXISTS (SELECT 1 FROM changes WHERE item = items.id AND state_ns))""",
    "windows": "NOT EXISTS (SELECT 1 FROM items WHERE items.sampling = windows.sampling)",
    "samplings": "NOT EXISTS (SELECT 1 FROM items WHERE items.sampling = samplings.id)",
    "frames": """id NOT IN (SELECT own.id FROM samplings
        CROSS JOIN windows ON sampling = samplings.id CROSS JOIN json_each(times_us) AS pooled
        CROSS JOIN frames AS own ON own.content = samplings.content
        AND own.recipe = samplings.recipe AND own.time_us = pooled.value)""",
    "contents": """id NOT IN (
        SELECT content FROM items WHERE content UNION SELECT content FROM frames)""",
}


def drop_unused(store: Writer) -> dict[str, int]:
    """Return how many rows went. Ids of items and windows stay, and are never used again."""
    run = store.connection.execute
    # The deletes leave no reference behind, and checking each would scan `items` for each content.
    run("PRAGMA foreign_keys = OFF")
    try:
        with store.transaction():
            hidden = f"SELECT id FROM items WHERE {_HIDDEN}"
            run(f"DELETE FROM tags WHERE item IN ({hidden})")
            run(f"UPDATE changes SET metadata_ns = 0 WHERE item IN ({hidden})")
            run(f"UPDATE items SET content = NULL, metadata = '{{}}' WHERE {_HIDDEN}")
            run(
                f"DELETE FROM changes WHERE item IN (SELECT id FROM items WHERE {_UNUSED['items']})"
            )
            counts = {
                t: run(f"DELETE FROM {t} WHERE {rows}").rowcount for t, rows in _UNUSED.items()
            }
            count_compaction(store)
    finally:
        run("PRAGMA foreign_keys = ON")
    return {name: counts[name] for name in ("items", "windows", "frames")}


def keep_deletions(store: Writer) -> None:
    """From now on a deleted item's name outlasts compaction, or a merge could bring it back."""
    if not store.setting(_MERGES_SETTING):
        store.put_setting(_MERGES_SETTING, "yes")


def count_compaction(store: Writer) -> None:
    store.put_setting(COMPACTED_SETTING, str(int(store.setting(COMPACTED_SETTING) or 0) + 1))


def shrink(store: Writer) -> None:
    """Readers go on meanwhile. It takes free space of up to twice the database's new size."""
    run = store.connection.execute
    if run("PRAGMA freelist_count").fetchone()[0]:
        run("VACUUM")
    run("PRAGMA wal_checkpoint(TRUNCATE)")
