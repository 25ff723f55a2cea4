"""A product's result, as the benchmark's prediction row with evidence added."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from reelvec.errors import InputError, ReelvecError
from reelvec.extract.cache import work_folder
from reelvec.extract.claims import Claim, Findings
from reelvec.extract.merging import Value
from reelvec.extract.products import Product
from reelvec.io.tables import TABLE_SUFFIXES
from reelvec.io.writing import replace_file

Row = dict[str, Any]


def make_row(product: Product, values: Sequence[Value], findings: Findings) -> Row:
    """`outcome` is done, partial or failed. The scorer's `status` is success for the first two."""
    problems = sorted(set(findings.problems))
    outcome = "done" if not problems else "partial" if findings.answered else "failed"
    row: Row = {
        "item_id": product.id,
        "title": product.title,
        "cate1_name": product.top_category,
        "cate_name": product.category,
        "cpv_schema": [item.name for item in product.schema],
        "main_entity": product.entity,
    }
    if product.single is None:
        row |= {"image_count": len(product.images), "image_paths": list(product.images)}
    else:
        row |= {"record_id": product.id, "image_path": product.images[0], **product.single}
    named = {value.name for value in values}
    row |= {
        "benchmark_cpv_results": product.gold or {},
        "prediction_cpv_results": [_value(value) for value in values if not value.held],
        "status": "failed" if outcome == "failed" else "success",
        "error_type": _error_type(product, problems[0].kind) if outcome == "failed" else None,
        "attempts": findings.requests,
        "elapsed_ms": round(findings.seconds * 1000),
        "outcome": outcome,
        "problems": [{"kind": problem.kind, "cause": problem.cause} for problem in problems],
        "held": [_value(value) | {"reason": value.held} for value in values if value.held],
        # After a problem, a property with no value may well be on an image.
        "not_shown" if outcome == "done" else "not_read": [
            item.name for item in product.schema if item.name not in named
        ],
        "skipped_images": dict(sorted(findings.skipped.items())),
    }
    if findings.drawn:
        row["pdf_pages"] = findings.drawn
    if outcome == "failed":
        row["raw_output"] = problems[0].raw_output
    return row


def _error_type(product: Product, kind: str) -> str:
    """The scorer knows fewer kinds."""
    if kind == "output_truncated":
        return kind if product.single is not None else "output_parse_failed"
    return kind if kind == "output_parse_failed" else "request_failed"


def _value(value: Value) -> Row:
    row: Row = {"property_name": value.name, "property_value": value.text}
    row |= {"conflict": True} if value.conflict else {}
    row |= {"catalogue": value.catalogue, "as_read": value.as_read} if value.catalogue else {}
    found = [_evidence(claim) for claim in value.claims if value.held or not claim.held]
    return row | {"evidence": list({str(entry): entry for entry in found}.values())}


def _evidence(claim: Claim) -> Row:
    page = claim.tiles[0].page
    is_sure = claim.place or claim.image_is_known or all(t.page == page for t in claim.tiles)
    return {
        "image": page.name if is_sure else None,
        "image_size": list(page.size) if is_sure else None,
        "printed": claim.printed,
        "box": claim.place and list(claim.place.box),
        "check": claim.check,
        "variant": claim.variant,
        "reader": claim.reader,
    }


# MERGED: The output file. At every moment it holds each product at most once, and loses no row.


def encode_row(row: Row) -> bytes:
    return json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def check_name(path: Path) -> None:
    """Under a table's name, JSON Lines would open in no program, this one included."""
    if path.suffix.lower() in TABLE_SUFFIXES:
        raise InputError(
            f"will not write {path}: the rows are JSON Lines, so end its name in .jsonl"
        )


def _is_read(line: bytes) -> bool:
    return bool(json.loads(line).get("outcome") != "failed")


class Output:
    """New products are appended as they end. Rows that change are put in place when it closes.

    Rows of products that this run leaves out stay, unless they were made with another `recipe`:
    then the whole file is moved to `moved_to`, so that no file mixes two set-ups.
    """

    def __init__(self, path: Path, order: Iterable[str]) -> None:
        self._path, self._order = path, list(order)
        self._lines: dict[str, bytes] = {}
        self._recipes: list[object] = []
        self._exits = ExitStack()
        self.moved_to: Path | None = None

    def __enter__(self) -> Self:
        check_name(self._path)
        if self._path.exists() and not self._path.is_file():
            raise InputError(f"cannot write {self._path}: it is not a regular file")
        with ExitStack() as exits:
            self._load()  # before anything is made beside a file that is not ours
            work_folder(self._path).mkdir(parents=True, exist_ok=True)
            try:
                exits.enter_context(FileLock(work_folder(self._path) / "lock", timeout=0))
            except Timeout:
                raise ReelvecError(f"another run is writing {self._path}") from None
            self._load()
            self._exits = exits.pop_all()
        return self

    def start(self, recipe: object) -> None:
        if any(other != recipe for other in self._recipes):
            stamp = datetime.now().strftime("%Y%m%d-%H%M%S-%f")
            self.moved_to = work_folder(self._path) / f"replaced-{stamp}.jsonl"
            replace_file(self.moved_to, self._lines.values())
            self._lines.clear()
        self._rewrite()
        self._exits.callback(self._rewrite)
        self._file = self._exits.enter_context(self._path.open("ab"))

    def __exit__(self, *_: object) -> None:
        self._exits.close()

    def put(self, row: Row) -> None:
        line, is_new = encode_row(row), row["item_id"] not in self._lines
        if not is_new and row["outcome"] == "failed" and _is_read(self._lines[row["item_id"]]):
            return  # a mistyped folder or a server that is down costs no earlier result
        self._lines[row["item_id"]] = line
        if is_new:
            self._file.write(line)
            self._file.flush()

    def rows(self) -> Iterator[Row]:
        return map(json.loads, self._in_order())

    def _in_order(self) -> list[bytes]:
        items = dict.fromkeys([*self._order, *self._lines])
        return [self._lines[item] for item in items if item in self._lines]

    def _rewrite(self) -> None:
        replace_file(self._path, self._in_order())

    def _load(self) -> None:
        self._lines, self._recipes = {}, []
        if not self._path.exists():
            return
        with self._path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    row = json.loads(line)
                    self._lines[row["item_id"]], recipe = line.rstrip() + b"\n", row["recipe"]
                    self._recipes += [recipe] if recipe not in self._recipes else []
                except (ValueError, KeyError, TypeError, RecursionError):
                    is_torn = not line.endswith(b"\n") and work_folder(self._path).exists()
                    if line.strip() and not (is_torn and b'{"item_id": "'.startswith(line[:13])):
                        cause = f"line {number} is not a row of `reelvec extract`"
                        raise InputError(f"will not write over {self._path}: {cause}") from None
