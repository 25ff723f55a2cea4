"""How many planted errors the evidence check removes, and how many right numbers it keeps."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Any

from reelvec.extract import Model, Settings, extract, read_products, same_value
from reelvec_bench.fixtures.servers import MockRequest, MockResponse, MockServer

_Claim = dict[str, str]


def check_planted(listing: Path, out: Path, cache: Path, seed: int) -> dict[str, Any]:
    """A mock model gives every printed number, and for each an invented one and a neighbour's.

    Every claim has a variant of its own or none, and quotes its property's name as printed.
    """
    random, answers = Random(seed), dict[str, list[_Claim]]()
    kinds: dict[tuple[str, str, str, str], str] = {}
    for product in map(json.loads, listing.read_text("utf-8").splitlines()):
        for image in product["images"]:
            digest = hashlib.sha256((listing.parent / image["image_path"]).read_bytes()).hexdigest()
            answers[digest] = []
            for kind, claim in _claims(image["printed"], product["cpv_schema"], random):
                kinds[product["item_id"], claim["name"], claim["value"], claim["variant"]] = kind
                answers[digest].append(claim | {"printed": f"{claim['name']}: {claim['value']}"})

    def answer(request: MockRequest) -> MockResponse:
        listed = answers[hashlib.sha256(request.images[0]).hexdigest()]
        return MockResponse(json.dumps({"attributes": listed}))

    with MockServer(answer) as server:
        # Whole images, so that the mock knows each by its bytes.
        models = [Model("planted", server.url)]
        settings = Settings(models=models, tile=False, max_side=8000, cache=cache)
        extract(read_products(listing), out, settings, review=False)
    rows = {row["item_id"]: row for row in map(json.loads, out.read_text("utf-8").splitlines())}
    counts, kept, errors = Counter[str](), Counter[str](), []
    for (item, name, value, variant), kind in kinds.items():
        is_kept = any(
            same_value(name, value, own["property_value"])
            and any(evidence["variant"] == variant for evidence in own["evidence"])
            for own in rows[item]["prediction_cpv_results"]
            if own["property_name"] == name
        )
        counts[kind] += 1
        kept[kind] += is_kept
        errors += [f"{kind} {item} {name} {value}"] if is_kept != (kind == "right") else []
    wrong, passed = (tally.total() - tally["right"] for tally in (counts, kept))
    return {
        "claims": dict(counts),
        "kept": dict(kept),
        "right_kept": round(kept["right"] / counts["right"], 4),
        "wrong_removed": round(1 - passed / wrong, 4),
        "errors": errors,
    }


def _claims(
    printed: list[_Claim], schema: list[str], random: Random
) -> Iterator[tuple[str, _Claim]]:
    numbers = [entry for entry in printed if re.search(r"\d", entry["value"])]
    for place, entry in enumerate(numbers):
        if entry["name"] not in schema:
            continue
        yield "right", entry
        near = [n for n in numbers[max(0, place - 1) : place + 2] if n["name"] != entry["name"]]
        rows = [n for n in numbers if n["name"] == entry["name"] and n is not entry]
        wrong = {"invented": _invented(entry["value"], random)}
        wrong |= {"neighbour": random.choice(near)["value"]} if near else {}
        wrong |= {"other_variant": random.choice(rows)["value"]} if rows else {}
        own = [
            n["value"]
            for n in numbers
            if (n["name"], n["variant"]) == (entry["name"], entry["variant"])
        ]
        for kind, value in wrong.items():
            if not any(same_value(entry["name"], value, right) for right in own):
                yield kind, entry | {"value": value}


def _invented(value: str, random: Random) -> str:
    """As models err: a lost point, sign or bound, a digit more, or another digit."""
    digit = random.choice(list(re.finditer(r"\d", value)))
    before, after = value[: digit.start()], value[digit.end() :]
    forms = [value.replace(".", "", 1), value.lstrip("-≤≥±"), f"{before}{digit[0]}1{after}"]
    forms.append(f"{before}{(int(digit[0]) + random.randint(1, 9)) % 10}{after}")
    return random.choice([form for form in forms if form != value])
