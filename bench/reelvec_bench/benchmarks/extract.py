"""`reelvec bench extract`: how well and how fast attributes are read, checked and scored.

The products are invented and drawn, so that every true value is known.
"""

import hashlib
import json
import re
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from reelvec.evals.attributes import Scoring, evaluate
from reelvec.extract import Model, Settings, extract, read_products, same_value
from reelvec.system import installed_version
from reelvec_bench.fixtures.catalogue import write_catalogue
from reelvec_bench.fixtures.facts import Language, write_scoring_set
from reelvec_bench.fixtures.models import quieten_transformers
from reelvec_bench.fixtures.servers import (
    SMALL_MODEL,
    MockRequest,
    MockResponse,
    MockServer,
    save_unsplit,
    transformers_server,
)
from reelvec_bench.harness import Harness, python_command, reelvec_command, run_command
from reelvec_bench.report import Figures, ReportTable

_BENCHMARK_PRODUCTS = 4481  # the size of the public benchmark
_BENCHMARK_PAIRS = 95_024
_SERVER_PRODUCTS = 6
_SERVER_LIMITS = {"max_tokens": 256, "follow_ups": 0}
_MOCK_ANSWER = {"attributes": [{"name": "Power", "value": "5kW", "printed": "Power 5kW"}]}
# It prints the seconds to score two files, or only to parse and normalise them. Each run has a
# new process, so that no cache is warm. Imports are not timed.
_SCORING_SCRIPT = """
import gc, json, sys, time
from pathlib import Path
from reelvec.evals.attributes import Scoring, evaluate
from reelvec.evals.attributes.official import normalise

rival, predictions, gold = sys.argv[1:]
start = time.perf_counter()
if rival == "score":
    evaluate(Scoring(predictions=Path(predictions), gold=Path(gold)))
else:
    gc.disable()
    gold_rows = [json.loads(line) for line in open(gold, encoding="utf-8")]
    rows = [json.loads(line) for line in open(predictions, encoding="utf-8")]
    [normalise(value) for row in gold_rows for values in row["cpv_results"].values()
     for value in values]
    [normalise(value) for row in rows for pair in row["prediction_cpv_results"]
     for value in pair["property_value"].split(",")]
print(time.perf_counter() - start)
"""


@dataclass(frozen=True)
class _ExtractSetup:
    """The scenarios' inputs: a scratch folder, and the catalogue's size, seed and language."""

    scratch: Path
    products: int
    seed: int
    language: Language

    @cached_property
    def listing(self) -> Path:
        """The catalogue's products.jsonl. The catalogue is drawn when a scenario first needs it."""
        return write_catalogue(self.scratch / "catalogue", self.products, self.seed, self.language)

    @property
    def cache(self) -> Path:
        """Where OCR results and replies are kept, for all scenarios to share."""
        return self.scratch / "cache"

    def extract_and_score(self, name: str, settings: Settings) -> Figures:
        """Extract the catalogue with these settings, and return its counts and strict score."""
        out = self.scratch / f"{name}.jsonl"
        settings = replace(settings, cache=self.cache)
        report = asdict(extract(read_products(self.listing), out, settings, review=False))
        scores = evaluate(Scoring(predictions=out, gold=self.listing, only_predicted=True))
        figures = {key: report[key] for key in ("products", "outcomes", "held", "usage", "seconds")}
        return figures | {"strict": scores["strict"], "errors": scores["errors"]}


def run_extract(
    names: Sequence[str], products: int, seed: int, language: Language, out: Path | None = None
) -> Figures:
    with Harness(SCENARIOS, names, out) as harness:
        for package in ("openai", "pint", "rapidocr"):
            harness.report["versions"][package] = installed_version(package)
        harness.report |= {"seed": seed, "language": language}
        return harness.run(_ExtractSetup(harness.scratch, products, seed, language))


def time_scoring(folder: Path, scale: float = 1, repeats: int = 5) -> Figures:
    """Time scoring against only parsing and normalising, at `scale` times the benchmark's size.

    It is timed again at four times that, to show how it grows.
    """
    small = _time_scoring_set(folder / "scoring-1", scale, repeats)
    large = _time_scoring_set(folder / "scoring-4", 4 * scale, repeats)
    return {
        "x1": small,
        "x4": large,
        "ratio": round(small["score"] / small["parse"], 2),
        "growth": round(large["score"] / small["score"], 2),
    }


def _time_scoring_set(folder: Path, scale: float, repeats: int) -> Figures:
    products = round(_BENCHMARK_PRODUCTS * scale)
    pairs = round(_BENCHMARK_PAIRS * scale)
    files = write_scoring_set(folder, products, pairs)
    runs: dict[str, list[float]] = {"parse": [], "score": []}
    for _ in range(repeats):
        for rival, seconds in runs.items():
            printed = run_command(python_command("-c", _SCORING_SCRIPT, rival, *files))
            seconds.append(round(float(printed), 4))
    medians = {rival: statistics.median_high(seconds) for rival, seconds in runs.items()}
    return {"products": products, "pairs": pairs, "runs": runs, **medians}


def keep_busy(folder: Path, slots: int = 64, seconds: float = 1, rounds: int = 20) -> Figures:
    """Measure how full `reelvec extract` keeps a server whose every reply takes `seconds`.

    `busy` is the share of the slots' time in use, from the first request to the last reply. The
    evidence check is off, so OCR costs nothing.
    """
    _write_noise_products(folder, photos=slots * rounds)
    (folder / "schema.txt").write_text("Power\nSpeed\n", "utf-8")
    answer = json.dumps(_MOCK_ANSWER)
    with MockServer(lambda _: MockResponse(answer, seconds=seconds)) as server:
        options = ["--check", "off", "--url", server.url, "--concurrency", slots]
        run_command(reelvec_command("extract", folder, "-o", f"{folder}.jsonl", *options))
    starts = np.array([request.start for request in server.requests])
    ends = np.array([request.end for request in server.requests])
    in_progress = [int(((starts <= moment) & (moment < ends)).sum()) for moment in starts]
    elapsed = float(ends.max() - starts.min())
    return {
        "slots": slots,
        "latency_seconds": seconds,
        "requests": len(starts),
        "most_at_once": max(in_progress),
        "busy": round(len(starts) * seconds / slots / elapsed, 4),
    }


def _write_noise_products(folder: Path, photos: int) -> None:
    """Write product folders of 1 to 11 photos of 800x800 noise each, until there are `photos`."""
    random = np.random.default_rng(0)
    product_number = 0
    photos_left = photos
    while photos_left:
        product_number += 1
        product = folder / f"P{product_number}"
        product.mkdir(parents=True)
        count = min(photos_left, int(random.integers(1, 12)))
        for number in range(count):
            noise = Image.fromarray(random.integers(256, size=(60, 60, 3), dtype=np.uint8))
            noise.resize((800, 800)).save(product / f"{number}.jpg")
        photos_left -= count


class _PlantedClaim(NamedTuple):
    """A value that the mock model gives for a product's property, rightly or not."""

    item_id: str
    name: str
    value: str
    variant: str

    def as_attribute(self) -> dict[str, str]:
        """Return it as a model would answer, quoting the property's name as it is printed."""
        printed = f"{self.name}: {self.value}"
        return {"name": self.name, "value": self.value, "variant": self.variant, "printed": printed}

    def is_in(self, row: dict[str, Any]) -> bool:
        """Say whether a product's output row holds this value, for this variant."""
        return any(
            same_value(self.name, self.value, pair["property_value"])
            and any(evidence["variant"] == self.variant for evidence in pair["evidence"])
            for pair in row["prediction_cpv_results"]
            if pair["property_name"] == self.name
        )


def check_planted(listing: Path, out: Path, cache: Path, seed: int) -> Figures:
    """Count the planted errors that the evidence check removes, and the right numbers it keeps.

    A mock model claims every number that is printed in a drawn catalogue. For each it also claims
    wrong ones: an invented number, a neighbouring property's, and another variant's.
    """
    random = Random(seed)
    kinds: dict[_PlantedClaim, str] = {}
    answers: dict[bytes, list[dict[str, str]]] = {}  # by the image's hash
    for product in _read_jsonl(listing):
        for image in product["images"]:
            digest = hashlib.sha256((listing.parent / image["image_path"]).read_bytes()).digest()
            answers[digest] = []
            for kind, claim in _plant_claims(product, image, random):
                kinds[claim] = kind
                answers[digest].append(claim.as_attribute())

    def answer(request: MockRequest) -> MockResponse:
        attributes = answers[hashlib.sha256(request.images[0]).digest()]
        return MockResponse(json.dumps({"attributes": attributes}))

    with MockServer(answer) as server:
        # Images are sent whole, so that the mock knows each by its bytes.
        models = [Model("planted", server.url)]
        settings = Settings(models=models, tile=False, max_side=8000, cache=cache)
        extract(read_products(listing), out, settings, review=False)
    return _count_kept_claims(kinds, {row["item_id"]: row for row in _read_jsonl(out)})


def _read_jsonl(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def _plant_claims(
    product: dict[str, Any], image: dict[str, Any], random: Random
) -> Iterator[tuple[str, _PlantedClaim]]:
    """Yield the mock model's claims about one image, each after its kind."""
    numbers = [
        _PlantedClaim(product["item_id"], **entry)
        for entry in image["printed"]
        if re.search(r"\d", entry["value"])
    ]
    for index, right in enumerate(numbers):
        if right.name not in product["cpv_schema"]:
            continue
        yield "right", right
        adjacent = numbers[max(0, index - 1) : index + 2]
        neighbours = [other for other in adjacent if other.name != right.name]
        same_property = [other for other in numbers if other.name == right.name]
        other_variants = [other for other in same_property if other is not right]
        wrong_values = {"invented": _misread(right.value, random)}
        if neighbours:
            wrong_values["neighbour"] = random.choice(neighbours).value
        if other_variants:
            wrong_values["other_variant"] = random.choice(other_variants).value
        true_values = [other.value for other in same_property if other.variant == right.variant]
        for kind, value in wrong_values.items():
            if not any(same_value(right.name, value, true_value) for true_value in true_values):
                yield kind, right._replace(value=value)


def _misread(value: str, random: Random) -> str:
    """Return a number with one of the mistakes that models make."""
    digit = random.choice(list(re.finditer(r"\d", value)))
    before = value[: digit.start()]
    after = value[digit.end() :]
    other_digit = (int(digit.group()) + random.randint(1, 9)) % 10
    mistakes = [
        value.replace(".", "", 1),  # a lost point
        value.lstrip("-≤≥±"),  # a lost sign or bound
        f"{before}{digit.group()}1{after}",  # a digit more
        f"{before}{other_digit}{after}",
    ]
    return random.choice([mistake for mistake in mistakes if mistake != value])


def _count_kept_claims(kinds: dict[_PlantedClaim, str], rows: dict[str, Any]) -> Figures:
    claimed = Counter[str]()
    kept = Counter[str]()
    errors = []
    for claim, kind in kinds.items():
        is_kept = claim.is_in(rows[claim.item_id])
        should_be_kept = kind == "right"
        claimed[kind] += 1
        kept[kind] += int(is_kept)
        if is_kept != should_be_kept:
            errors.append(f"{kind} {claim.item_id} {claim.name} {claim.value}")
    wrong_claimed = claimed.total() - claimed["right"]
    wrong_kept = kept.total() - kept["right"]
    return {
        "claims": dict(claimed),
        "kept": dict(kept),
        "right_kept": round(kept["right"] / claimed["right"], 4),
        "wrong_removed": round(1 - wrong_kept / wrong_claimed, 4),
        "errors": errors,
    }


def _scoring(setup: _ExtractSetup) -> Figures:
    return time_scoring(setup.scratch)


def _busy(setup: _ExtractSetup) -> Figures:
    return keep_busy(setup.scratch / "busy")


def _ocr(setup: _ExtractSetup) -> Figures:
    """Score the OCR reader, which needs no model."""
    return setup.extract_and_score("ocr", Settings())


def _planted(setup: _ExtractSetup) -> Figures:
    return check_planted(setup.listing, setup.scratch / "planted.jsonl", setup.cache, setup.seed)


def _real_server(setup: _ExtractSetup) -> Figures:
    """Score a small real model by strategy. With the check off and on, the replies are the same."""
    quieten_transformers()
    model = save_unsplit(SMALL_MODEL, setup.scratch / "model")
    runs = {}
    with transformers_server(setup.scratch / "server.log") as url:
        shared = Settings(
            models=[Model(model, url)],
            limit=_SERVER_PRODUCTS,
            concurrency=1,
            max_tokens=_SERVER_LIMITS["max_tokens"],
            follow_ups=_SERVER_LIMITS["follow_ups"],
        )
        for strategy in ("per-image", "joint"):
            for check in ("off", "strict"):
                settings = replace(shared, strategy=strategy, check=check)
                figures = setup.extract_and_score(f"{strategy}-{check}", settings)
                runs[f"{strategy}, check {check}"] = figures
    return {"model": SMALL_MODEL, **_SERVER_LIMITS, "runs": runs}


SCENARIOS = {
    "scoring": _scoring,
    "busy": _busy,
    "ocr": _ocr,
    "planted": _planted,
    "server": _real_server,
}


def tables(report: Figures) -> Iterator[ReportTable]:
    if scoring := report.get("scoring"):
        figures = {
            "seconds": f"{scoring['x1']['score']:.2f}",
            "time against parsing and normalising": f"{scoring['ratio']}x",
            "time for four times the products": f"{scoring['growth']}x",
        }
        yield ReportTable.of_figures("Scoring", figures)
    if busy := report.get("busy"):
        title = f"A server with {busy['slots']} slots"
        yield ReportTable.of_figures(title, {"busy": f"{busy['busy']:.1%}"})
    if ocr := report.get("ocr"):
        yield _strict_scores_table("The OCR reader", {"OCR": ocr})
    if planted := report.get("planted"):
        figures = {
            "planted errors removed": f"{planted['wrong_removed']:.1%}",
            "right numbers kept": f"{planted['right_kept']:.1%}",
        }
        yield ReportTable.of_figures("The evidence check", figures)
    if server := report.get("server"):
        yield _strict_scores_table(server["model"], server["runs"])


def _strict_scores_table(title: str, runs: Figures) -> ReportTable:
    rows = []
    for name, run in runs.items():
        scores = [f"{run['strict'][metric]:.1%}" for metric in ("precision", "recall")]
        rows.append([name, str(run["products"]), *scores])
    return ReportTable(title, ["", "products", "strict precision", "strict recall"], rows)
