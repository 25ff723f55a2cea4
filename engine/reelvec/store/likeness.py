"""Which of a content's copies a file is: the one with its birth, or whose path ends most alike."""

import os

from reelvec.media.files import is_same_birth

COMPARED_NAMES = 6  # a file's own, and those of the folders above it
_DEPTHS = range(COMPARED_NAMES, 0, -1)


def ending(path: str, depth: int) -> str:
    """Return the last `depth` names of a path, each after a separator."""
    names = path.split(os.sep)
    return "".join(os.sep + name for name in names[max(len(names) - depth, 0) :])


def likeness(path: str, birth: str | None, other: str, other_birth: str | None) -> list[bool]:
    """Rank how surely two sightings of one content are of one file."""
    endings = (other.endswith(ending(path, depth)) for depth in _DEPTHS)
    return [is_same_birth(birth, other_birth), path == other, *endings]


def nearest_first(path: str, birth: str | None) -> tuple[str, list[object]]:
    """Return `likeness` as the terms of an ORDER BY over `path` and `birth`, and their values."""
    terms = ["coalesce(birth = ?, 0) DESC", "path = ? DESC"]
    values: list[object] = [birth, os.fsencode(path)]
    for depth in _DEPTHS:
        tail = os.fsencode(ending(path, depth))
        terms.append("substr(path, ?) = ? DESC")
        values += [-len(tail), tail]
    return ", ".join(terms), values
