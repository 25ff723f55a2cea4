"""Reads the facts that a store holds of its contents, and finds the files that lack them."""

import os

from reelvec.media.facts import MediaFacts
from reelvec.store.reader import StoreReader


def facts_of(store: StoreReader, digest: bytes) -> MediaFacts | None:
    """Return a content's facts, if they are recorded."""
    query = "SELECT facts.* FROM facts JOIN contents ON contents.id = content WHERE sha256 = ?"
    row = store.connection.execute(query, (digest,)).fetchone()
    return MediaFacts(*row[1:]) if row else None


def paths_without_facts(store: StoreReader) -> list[str]:
    """Return the files and URLs in the results whose content has no row in `facts`."""
    rows = store.connection.execute(
        """SELECT path FROM items JOIN samplings ON samplings.id = sampling
        WHERE size IS NOT NULL AND samplings.content IS NOT NULL
        AND NOT EXISTS (SELECT 1 FROM facts WHERE facts.content = samplings.content)"""
    )
    return [os.fsdecode(path) for (path,) in rows]
