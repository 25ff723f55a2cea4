"""What a person reviews: a line for each value of a row, with a state that grades the doubt.

The workbooks and the page show the same lines, and `review_files` writes them all.
"""

import os
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import quote

from reelvec.extract.claims import OTHER_VARIANT
from reelvec.extract.output import Row

# Each state and what it means: a value's, with the most doubtful first, and then those of a
# property that has no value.
STATES = {
    "held": "it is not reported as a fact",
    "conflict": "another image or reader gives another value",
    "unverified": "OCR could not make sure of it",
    "unchecked": "it was not checked",
    "elsewhere": "it is printed, but not as the whole value of this property",
    "relabelled": "it is printed under another name",
    "confirmed": "it is printed under the property's name",
    "known": "it is one of the known values",
    "other variant": OTHER_VARIANT,
    "not read": "no value was read, but an image may show one",
    "not shown": "every image was read, and none was found to show it",
}
# The states that are named for a `check`, the surest first. Any other check is "unverified".
_CHECKS = ("confirmed", "relabelled", "elsewhere", "unchecked")


class ReviewLine(NamedTuple):
    """A value of a row, or a property with none. Its `state` says how much it needs a look."""

    name: str
    value: str
    state: str
    why: str
    variants: str = ""
    catalogue: str = ""
    evidence: Row | None = None  # the best that it has


def lines_of(row: Row) -> Iterator[ReviewLine]:
    """Yield a row's reported values, its held ones, and then its properties that have none."""
    for value in (*row["prediction_cpv_results"], *row["held"]):
        best = min(value["evidence"], key=_weakness, default=None)
        state = _state_of(value, best)
        yield ReviewLine(
            name=value["property_name"],
            value=value["property_value"],
            state=state,
            why=value.get("reason") or STATES[state],
            variants=", ".join(variants_of(value)),
            catalogue=value.get("catalogue", ""),
            evidence=best,
        )
    why = STATES["not read"]
    if row["outcome"] != "done":
        why = "the product was not read whole, so an image may show it"
    for name in row.get("not_read", ()):
        yield ReviewLine(name, "", "not read", why)
    for name in row.get("not_shown", ()):
        yield ReviewLine(name, "", "not shown", STATES["not shown"])


def variants_of(value: Row) -> list[str]:
    """Return the models or sizes that the evidence of a row's value names."""
    return [*filter(None, dict.fromkeys(entry["variant"] for entry in value["evidence"]))]


def _weakness(evidence: Row) -> tuple[int, bool, bool]:
    check = evidence["check"]
    rank = _CHECKS.index(check) if check in _CHECKS else len(_CHECKS)
    return rank, not evidence["box"], not evidence["image"]


def _state_of(value: Row, evidence: Row | None) -> str:
    if reason := value.get("reason"):
        return "other variant" if reason == OTHER_VARIANT else "held"
    if value.get("conflict"):
        return "conflict"
    if evidence is None or value.get("catalogue") == "confirmed":
        return "known"
    check: str = evidence["check"]
    return check if check in _CHECKS else "unverified"


def image_path(row: Row, image: str) -> str:
    """Return the file of one of a row's images, relative to the folder of the rows' file."""
    path: str = row.get("pdf_pages", {}).get(image) or os.path.join(row["image_folder"], image)
    return path


def image_link(row: Row, image: str) -> str:
    """Return the URL of one of a row's images, relative to the folder of the rows' file."""
    return path_as_link(image_path(row, image))


def path_as_link(path: str) -> str:
    scheme = "file://" if os.path.isabs(path) else ""
    # Quoting keeps a name such as "javascript:..." a name.
    return scheme + quote(os.fsencode(path.replace(os.sep, "/")))
