"""Finds the stored files whose facts are not recorded, as after an upgrade."""

import os

from reelvec.store.reader import StoreReader


def paths_without_facts(store: StoreReader) -> list[str]:
    """Return the files and URLs in the results whose content has no row in `facts`."""
    rows = store.connection.execute(
        """SELECT path FROM items JOIN samplings ON samplings.id = sampling
        WHERE size IS NOT NULL AND samplings.content IS NOT NULL
        AND NOT EXISTS (SELECT 1 FROM facts WHERE facts.content = samplings.content)"""
    )
    return [os.fsdecode(path) for (path,) in rows]
