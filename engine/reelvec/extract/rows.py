"""A product's result, as the benchmark's prediction row with evidence added."""

from collections.abc import Sequence
from typing import Any

from reelvec.extract.claims import Claim, Findings
from reelvec.extract.inputs.products import Product
from reelvec.extract.merging import Value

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
