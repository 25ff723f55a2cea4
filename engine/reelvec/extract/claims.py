"""What readers return, and the protocol that they share."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from reelvec.extract.images import Box, Tile
from reelvec.extract.matching import same_value
from reelvec.extract.products import Product

# What OCR made of a claim. See `ocr.evidence`.
Check = Literal["confirmed", "relabelled", "elsewhere", "other_row", "not_found", "unchecked"]


class Place(NamedTuple):
    """Where OCR finds a value. `table` has all the variants that are printed under its label."""

    box: Box
    label: Box | None = None
    variant: str = ""
    table: tuple[str, ...] = ()


def is_variant(first: str, second: str) -> bool:
    first, second = (name.removesuffix("型").strip() for name in (first, second))
    return bool(first and second) and same_value("model", first, second)


@dataclass
class Claim:
    """A reader's word that one of `tiles` shows a value: the first, if the image is known."""

    name: str
    value: str
    printed: str = ""
    variant: str = ""
    tiles: Sequence[Tile] = ()
    reader: str = ""
    check: Check = "unchecked"
    place: Place | None = None
    held: str = ""  # why it is no fact
    image_is_known: bool = False


class ProductProblem(NamedTuple):
    """`kind` is request_failed, output_parse_failed, output_truncated, unreadable_image,
    bad_input or not_read."""

    kind: str
    cause: str
    raw_output: str = ""


@dataclass
class Findings:
    """Readers add to one of these for each product."""

    claims: list[Claim] = field(default_factory=list)
    problems: list[ProductProblem] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # images, and why
    drawn: dict[str, str] = field(default_factory=dict)  # pages of PDFs, and their pictures
    answered: int = 0  # how many reads gave anything usable, even an empty list
    requests: int = 0
    seconds: float = 0.0

    def add_problem(self, kind: str, tiles: Sequence[Tile], cause: object, raw: str = "") -> None:
        names = list(dict.fromkeys(tile.page.name for tile in tiles))
        where = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
        self.problems.append(ProductProblem(kind, f"{where}: {cause}", raw[:2000]))


class AttributeReader(Protocol):
    name: str

    async def read(self, product: Product, tiles: Sequence[Tile], findings: Findings) -> None: ...
