"""Plain lists of names. A line is left out only where it cannot be one of them."""

import re
from collections.abc import Container
from itertools import pairwise

from reelvec.cells import filled, is_decoration, is_not_a_number, is_note
from reelvec.tables import plain_name

COLONS = (":", "：")
_NUMBERED = re.compile(r"(\d{1,9})(?:[.):,;]\s*|\s+)(\S.*)")
_BULLET = re.compile(r"^(?:[-*•]|\d{1,4}[.)])\s+")


def list_lines(text: str) -> list[str]:
    """Return the lines, less comments, bullets and the titles above bullets or indented lines.

    A blank line is an empty text.
    """
    lines = [line.rstrip() for line in text.splitlines() if not is_decoration([line.strip()])]
    written = [at for at, line in enumerate(lines) if line]
    titles = {at for at, below in pairwise(written) if _heads(lines[at], lines[below])}
    bulleted = [at for at in written if _BULLET.match(lines[at].lstrip())]
    if len(bulleted) > 2 and bulleted == written[1:]:
        titles.add(written[0])
    return [_BULLET.sub("", line.strip()) for at, line in enumerate(lines) if at not in titles]


def _heads(line: str, below: str) -> bool:
    if not line.endswith(COLONS):
        return False
    starts_bullets = _BULLET.match(below.lstrip()) and not _BULLET.match(line.lstrip())
    return bool(starts_bullets) or _indent(below) > _indent(line)


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def heading_place(lines: list[str], headings: Container[str]) -> int | None:
    """Return which line is the list's heading: the first, or one that a gap parts from a title.

    Anywhere else, such a word is one of the names.
    """
    written = [at for at, line in enumerate(lines) if line]
    if written and plain_name(lines[written[0]]) in headings:
        return written[0]
    gaps = [below for at, below in pairwise(written) if below > at + 1]
    if len(written) > 2 and gaps == [written[1]] and plain_name(lines[gaps[0]]) in headings:
        return gaps[0]
    return None


def names_in_column(cells: list[str], headings: Container[str], usual_heading: str) -> list[str]:
    """Return the names in a table of one column, which may have a heading."""
    if (place := heading_place(cells, headings)) is not None:
        names = [name for name in filled(cells[place + 1 :]) if not is_not_a_number(name)]
        while names and is_note(names[-1:]):
            names.pop()
        return names
    names = filled(cells)
    if len(names) > 2 and " " in names[0] and plain_name(names[1]) in headings:
        raise ValueError(
            f"`{names[1]}` may be a heading under a title, or one of the names: "
            f"put `{usual_heading}` in the first row, in place of any title"
        )
    return names


def without_colons(lines: list[str]) -> list[str]:
    return [line[:-1].rstrip() if line.endswith(COLONS) else line for line in lines]


def without_numbers(lines: list[str]) -> list[str]:
    """Undo a numbering of every line. "1 person", "2 people", "3 people" is none."""
    numbered = [match for line in lines if (match := _NUMBERED.fullmatch(line))]
    numbers = [int(match[1]) for match in numbered]
    names = [match[2] for match in numbered]
    counts = any(numbers == list(range(first, first + len(lines))) for first in (0, 1))
    return names if counts and len(set(names)) == len(names) > 1 else lines
