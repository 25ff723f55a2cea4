"""The output of a run: a JSON Lines file with a row for each product.

A row is the IndustryBench-MIPU benchmark's prediction row, with evidence added.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from reelvec.errors import InputError, ReelvecError
from reelvec.extract.cache import work_folder
from reelvec.extract.claims import Claim, Findings, MergedValue, ProblemKind
from reelvec.extract.products import Product
from reelvec.extract.quantities import quantity_of
from reelvec.extract.schema import Property
from reelvec.io.tables import TABLE_SUFFIXES
from reelvec.io.writing import replace_file

Row = dict[str, Any]
_SETUP_KEY = "recipe"  # the field of a row that holds the models and options that made it
_ROW_OPENING = b'{"item_id": "'


def make_row(product: Product, values: Sequence[MergedValue], findings: Findings) -> Row:
    """Return a product's row.

    Its `outcome` is done, partial or failed. The scorer's `status` is success for the first two.
    """
    problems = sorted(set(findings.problems))
    if not problems:
        outcome = "done"
    elif findings.usable_reads:
        outcome = "partial"
    else:
        outcome = "failed"
    has_failed = outcome == "failed"
    properties = {item.name: item for item in product.schema}
    entries = [
        _value_fields(value, properties.get(value.name) or Property(value.name)) for value in values
    ]

    row = _product_fields(product) | {
        "prediction_cpv_results": [entry for entry in entries if "reason" not in entry],
        "status": "failed" if has_failed else "success",
        "error_type": _scorer_error_type(product, problems[0].kind) if has_failed else None,
        "attempts": findings.requests,
        "elapsed_ms": round(findings.seconds * 1000),
        "outcome": outcome,
        "problems": [{"kind": problem.kind, "cause": problem.cause} for problem in problems],
        "held": [entry for entry in entries if "reason" in entry],
        **_missing_fields(product, values, findings),
        "skipped_images": dict(sorted(findings.skipped.items())),
    }
    if findings.rendered:
        row["pdf_pages"] = findings.rendered
    if has_failed:
        row["raw_output"] = problems[0].raw_output
    return row


def _product_fields(product: Product) -> Row:
    fields: Row = {
        "item_id": product.id,
        "title": product.title,
        "cate1_name": product.top_category,
        "cate_name": product.category,
        "cpv_schema": [item.name for item in product.schema],
        "main_entity": product.entity,
    }
    if product.single is None:
        fields |= {"image_count": len(product.images), "image_paths": list(product.images)}
    else:
        fields |= {"record_id": product.id, "image_path": product.images[0], **product.single}
    fields["benchmark_cpv_results"] = product.gold or {}
    return fields


def _missing_fields(product: Product, values: Sequence[MergedValue], findings: Findings) -> Row:
    """List the properties with no value: `not_shown` if they are ruled out, or else `not_read`."""
    names_with_values = {value.name for value in values}
    missing = [item.name for item in product.schema if item.name not in names_with_values]
    if findings.problems:  # then any of them may well be on an image
        return {"not_read": missing}
    fields = {"not_shown": [name for name in missing if name not in findings.may_be_shown]}
    if not_read := [name for name in missing if name in findings.may_be_shown]:
        fields["not_read"] = not_read
    return fields


def _scorer_error_type(product: Product, kind: ProblemKind) -> str:
    """Return the nearest of the fewer kinds of problem that the benchmark's scorer knows."""
    if kind == "output_truncated" and product.single is not None:
        return kind
    if kind in ("output_truncated", "output_parse_failed"):
        return "output_parse_failed"
    return "request_failed"


def _value_fields(value: MergedValue, item: Property) -> Row:
    claims = [claim for claim in value.claims if value.held or not claim.held]
    fields: Row = {"property_name": value.name, "property_value": value.text}
    if quantity := quantity_of(item, value.text, (claim.printed for claim in claims)):
        fields["quantity"] = quantity
    if variants := [claim.variant for claim in claims if claim.variant]:
        fields["variants"] = list(dict.fromkeys(variants))
    if value.conflict:
        fields["conflict"] = True
    if value.catalogue:
        fields |= {"catalogue": value.catalogue, "as_read": value.as_read}
    without_repeats = {str(entry): entry for entry in map(_evidence_fields, claims)}
    fields["evidence"] = list(without_repeats.values())
    if value.held:
        fields["reason"] = value.held
    return fields


def _evidence_fields(claim: Claim) -> Row:
    page = claim.page
    is_page_certain = (
        claim.place or claim.image_is_known or all(tile.page == page for tile in claim.tiles)
    )
    return {
        "image": page.name if is_page_certain else None,
        "image_size": list(page.size) if is_page_certain else None,
        "printed": claim.printed,
        "box": list(claim.place.box) if claim.place else None,
        "label_box": list(claim.place.label) if claim.place and claim.place.label else None,
        "check": claim.check,
        "variant": claim.variant,
        "reader": claim.reader,
    }


def encode_row(row: Row) -> bytes:
    """Return a row as one line of JSON in UTF-8."""
    return json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def refuse_table_name(path: Path) -> None:
    """Refuse a name such as x.csv, under which no program would open JSON Lines, not even this."""
    if path.suffix.lower() in TABLE_SUFFIXES:
        raise InputError(
            f"will not write {path}: the rows are JSON Lines, so end its name in .jsonl"
        )


class RowFile:
    """The output file, which at every moment holds each product at most once and loses no row.

    Entering it takes its lock and loads the earlier rows; `start` comes next, and then `put`. A new
    product's row is appended at once. A row that replaces an earlier one waits until the file
    closes, when it is rewritten in the order of `product_ids`.

    Rows of products that this run leaves out stay, unless they were made with another setup (other
    models or options). Then all the earlier rows move to `moved_to`, so no file mixes two setups.
    """

    def __init__(self, path: Path, product_ids: Iterable[str]) -> None:
        self.path = path
        self.moved_to: Path | None = None
        self._product_ids = list(product_ids)
        self._lines: dict[str, bytes] = {}  # by product id
        self._earlier_setups: list[object] = []
        self._exits = ExitStack()

    def __enter__(self) -> Self:
        refuse_table_name(self.path)
        if self.path.exists() and not self.path.is_file():
            raise InputError(f"cannot write {self.path}: it is not a regular file")
        self._load()  # before anything is made beside a file that is not ours
        work_folder(self.path).mkdir(parents=True, exist_ok=True)
        with ExitStack() as exits:
            try:
                exits.enter_context(FileLock(work_folder(self.path) / "lock", timeout=0))
            except Timeout:
                raise ReelvecError(f"another run is writing {self.path}") from None
            self._load()  # again, since another run may have ended just now
            self._exits = exits.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()

    def start(self, setup: dict[str, Any]) -> None:
        """Open the file for rows that are made with `setup`, which is recorded in each."""
        self._setup = setup
        if any(earlier != setup for earlier in self._earlier_setups):
            now = datetime.now().strftime("%Y%m%d-%H%M%S-%f")
            self.moved_to = work_folder(self.path) / f"replaced-{now}.jsonl"
            replace_file(self.moved_to, self._lines.values())
            self._lines.clear()
        self._rewrite()
        self._exits.callback(self._rewrite)
        self._file = self._exits.enter_context(self.path.open("ab"))

    def put(self, row: Row) -> None:
        """Add a product's row, or replace its earlier one.

        A failed row replaces only a failed one, so that a mistyped folder or a server that is down
        costs no earlier result.
        """
        product_id = row["item_id"]
        line = encode_row(row | {_SETUP_KEY: self._setup})
        earlier = self._lines.get(product_id)
        if earlier is None:
            self._lines[product_id] = line
            self._file.write(line)
            self._file.flush()
        elif row["outcome"] != "failed" or json.loads(earlier).get("outcome") == "failed":
            self._lines[product_id] = line

    def rows(self) -> Iterator[Row]:
        return map(json.loads, self._ordered_lines())

    def _ordered_lines(self) -> list[bytes]:
        product_ids = dict.fromkeys([*self._product_ids, *self._lines])
        return [self._lines[product_id] for product_id in product_ids if product_id in self._lines]

    def _rewrite(self) -> None:
        replace_file(self.path, self._ordered_lines())

    def _load(self) -> None:
        """Read the earlier rows, and refuse a file that holds anything else."""
        self._lines = {}
        self._earlier_setups = []
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    self._load_line(line)
                except (ValueError, KeyError, TypeError, RecursionError):
                    if line.strip() and not self._is_torn_row(line):
                        cause = f"line {number} is not a row of `reelvec extract`"
                        raise InputError(f"will not write over {self.path}: {cause}") from None

    def _load_line(self, line: bytes) -> None:
        row = json.loads(line)
        setup = row[_SETUP_KEY]
        self._lines[row["item_id"]] = line.rstrip() + b"\n"
        if setup not in self._earlier_setups:
            self._earlier_setups.append(setup)

    def _is_torn_row(self, line: bytes) -> bool:
        """Say whether a line is the start of a row that a killed run did not finish."""
        return (
            not line.endswith(b"\n")
            and work_folder(self.path).exists()
            and _ROW_OPENING.startswith(line[: len(_ROW_OPENING)])
        )
