"""How much each value needs a person's eye."""

import os
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import quote

from reelvec.extract.merging import OTHER_VARIANT
from reelvec.extract.output import Row

STATES = ("held", "conflict", "unconfirmed", "confirmed", "known", "other variant")  # worst first
_UNCONFIRMED = {
    "relabelled": "it is printed under another name",
    "elsewhere": "it is printed, but not under the property's name",
    "other_row": "OCR finds it in another row or column",
    "not_found": "OCR does not find it on the image",
    "unchecked": "it was not checked",
}


class Item(NamedTuple):
    name: str
    value: str
    state: str
    why: str
    catalogue: str
    evidence: list[Row]

    @property
    def variants(self) -> str:
        return ", ".join(dict.fromkeys(e["variant"] for e in self.evidence if e["variant"]))


def items_of(row: Row) -> Iterator[Item]:
    for value in (*row["prediction_cpv_results"], *row["held"]):
        evidence, catalogue = value["evidence"], value.get("catalogue", "")
        if reason := value.get("reason"):
            state, why = "other variant" if reason == OTHER_VARIANT else "held", reason
        elif value.get("conflict"):
            state, why = "conflict", "another image or reader gives another value"
        elif catalogue in ("confirmed", "unseen"):
            state, why = "known", ""
        else:
            why = _UNCONFIRMED.get(evidence[0]["check"], "")
            state = "unconfirmed" if why else "confirmed"
        yield Item(value["property_name"], value["property_value"], state, why, catalogue, evidence)


def image_link(row: Row, image: str) -> str:
    """A URL relative to the rows' folder. Quoting keeps a name such as "javascript:..." a name."""
    path = row.get("pdf_pages", {}).get(image) or os.path.join(row["image_folder"], image)
    return ("file://" if os.path.isabs(path) else "") + quote(
        os.fsencode(path.replace(os.sep, "/"))
    )
