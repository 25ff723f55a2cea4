"""Set aside the vectors that earlier readers made of a picture which today's show otherwise."""

import json

from reelvec.media import CURRENT_REVISION
from reelvec.store.reader import StoreReader
from reelvec.store.writer import StoreWriter

_KEY = "outdated_readers"
_RECIPES = """SELECT id, description FROM recipes
    WHERE id IN (SELECT recipe FROM frames WHERE content = ?)"""


def outdated_recipe(recipe: str, revision: int) -> str:
    """Return the recipe that no run asks for, under which such vectors are still searched."""
    return json.dumps({_KEY: revision} | json.loads(recipe), sort_keys=True)


def is_outdated(recipe: str | None) -> bool:
    return recipe is not None and _KEY in json.loads(recipe)


def outdated_frame_count(store: StoreReader, digest: bytes) -> int | None:
    """Return the frame count that a content last had before its vectors were set aside."""
    rows = store.connection.execute(
        """SELECT frames, description FROM samplings JOIN recipes ON recipes.id = recipe
        JOIN contents ON contents.id = content WHERE sha256 = ? ORDER BY samplings.id DESC""",
        (digest,),
    )
    return next((frames for frames, recipe in rows.fetchall() if is_outdated(recipe)), None)


def revise(
    store: StoreWriter, digest: bytes, has_changed: bool, to: int = CURRENT_REVISION
) -> None:
    """Record that a stored content was checked against a later revision of the readers."""
    run = store.connection.execute
    [(content, revision)] = run("SELECT id, revision FROM contents WHERE sha256 = ?", (digest,))
    if has_changed:
        for recipe_id, recipe in run(_RECIPES, (content,)).fetchall():
            values = store.recipe_id(outdated_recipe(recipe, revision)), content, recipe_id
            for table in ("frames", "samplings"):
                run(f"UPDATE {table} SET recipe = ? WHERE content = ? AND recipe = ?", values)
    store.put_revision(digest, to)
