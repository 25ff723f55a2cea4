"""The behaviour of IndustryBench-MIPU's released scorer (commit 25210f1), faults included.

It takes 1.5mm for 15mm, and failed products cost it no recall. It is here for comparison only.
"""

import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from importlib.resources import files
from typing import Any, NamedTuple

from reelvec.evals.attributes.matching import Prediction
from reelvec.extract.gold import Gold, Values, clean_values

# A judge returns the gold values that a predicted one stands for, or None if it did not answer.
Judge = Callable[[str, str, Sequence[str]], list[str] | None]
JudgeCache = dict[tuple[str, str, tuple[str, ...]], list[str]]
GROUPINGS = ("cate1_name", "cate_name", "property_name")
_DECIMAL, _NOT_WORD = re.compile(r"\d+\.\d+"), re.compile(r"\W+")
_RULES = json.loads(files(__package__).joinpath("name_rules.json").read_bytes())


class Result(NamedTuple):
    """The scorer's verdict on one predicted piece, under its own field names."""

    item_id: str
    cate1_name: str
    cate_name: str
    property_name: str
    predicted_value: str
    bench_values: list[str]
    match_method: str
    matched_bench_values: list[str]
    cross_matched_property: str = ""


def normalise(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).upper()
    if "." in text:
        text = _DECIMAL.sub(lambda number: number[0].rstrip("0").rstrip("."), text)
    return _NOT_WORD.sub("", text)


_norm = lru_cache(1 << 18)(normalise)
_WILD, _NEVER_WILD = (
    frozenset(map(normalise, _RULES[key])) for key in ("wildcard_names", "wildcard_excluded_names")
)
_GROUP_OF = {
    normalise(name): number
    for number, names in enumerate(_RULES["equivalent_name_groups"])
    for name in names
}


def match_rows(
    rows: Iterable[Prediction], gold: dict[str, Gold], judge: Judge, cache: JudgeCache
) -> Iterator[Result]:
    """A row that carries no gold of its own is matched against the gold file's."""
    for row in rows:
        if row.status != "success":
            continue
        filed = gold[row.id].values if row.id in gold else {}
        values = filed if row.gold is None or row.gold == filed else clean_values(row.gold, True)
        for name, value in row.pairs:
            pieces = [text := str(value).strip()]
            if "," in text:
                pieces = [piece for piece in map(str.strip, text.split(",")) if piece] or pieces
            normed = _norm(name)
            own = values.get(name) or next(
                (v for n, v in values.items() if v and _norm(n) == normed), []
            )
            is_allowed = name in row.schema or any(
                _norm(str(listed)) == normed and str(listed).strip() for listed in row.schema
            )
            for piece in pieces:
                if not is_allowed:
                    method, matched, other = "no_schema", list[str](), ""
                elif matched := _match(piece, own):
                    method, other = "rule", ""
                else:
                    method, matched, other = _later_stages(name, piece, own, values, judge, cache)
                yield Result(
                    row.id, row.top_category, row.category, name, piece, own, method, matched, other
                )


def _later_stages(
    name: str, piece: str, own: list[str], values: Values, judge: Judge, cache: JudgeCache
) -> tuple[str, list[str], str]:
    if own and cache and (key := (name, piece, tuple(sorted(own)))) in cache:
        return "cache", cache[key], ""
    normed = _norm(name)
    has_rule, first = normed in _WILD or normed in _GROUP_OF, normed[:1]
    for other, theirs in values.items():
        theirs_normed = _norm(other)
        # With no rule, the shorter of two related names starts with a character of the longer.
        is_near = has_rule or first in theirs_normed or theirs_normed[:1] in normed
        is_related = (is_near or theirs_normed in _WILD) and _related(normed, theirs_normed)
        if is_related and (matched := _match(piece, theirs)):
            return "cross_name_rule", matched, other
    if not own:
        return "no_bench", [], ""
    verdict = judge(name, piece, own)
    return "failed" if verdict is None else "llm", verdict or [], ""


def _match(piece: str, values: list[str]) -> list[str]:
    if not (normed := _norm(piece)):
        return []
    if values == [piece]:
        return values
    exact, loose = [], []
    for value in values:
        if (other := _norm(value)) == normed:
            exact.append(value)
        elif _loose(normed, other):
            loose.append(value)
    return exact + loose


def _loose(short: str, long: str) -> bool:
    if len(short) > len(long):
        short, long = long, short
    if len(short) < 3 or short[0] not in long or short.isdigit() or long.isdigit():
        return False
    at = 0
    for character in short:  # noqa: SIM110  a generator takes twice as long
        if not (at := long.find(character, at) + 1):
            return False
    return True


def _related(first: str, second: str) -> bool:
    return (
        (first in _WILD and second not in _NEVER_WILD)
        or (second in _WILD and first not in _NEVER_WILD)
        or _GROUP_OF.get(first, -1) == _GROUP_OF.get(second)
        or _loose(first, second)
    ) and bool(first and second and first != second)


@lru_cache(1 << 16)
def _name_key(name: str) -> str:
    return _NOT_WORD.sub("", unicodedata.normalize("NFKC", name).upper())


def aggregate(
    results: Sequence[Result], gold: dict[str, Gold], scope: Iterable[str], by: str | None = None
) -> dict[str, dict[str, Any]]:
    """Return the metrics `overall`, or for each value of one of `GROUPINGS` or of `item_id`."""
    counts: dict[str, list[int]] = defaultdict(lambda: [0, 0, 0, 0])
    covered: dict[str, dict[str, list[str]]] = defaultdict(dict)
    for result in results:
        count = counts[getattr(result, by) if by else "overall"]
        count[1] += 1
        if matched := result.matched_bench_values:
            count[0] += 1
            names = covered[result.item_id]
            key = _name_key(result.cross_matched_property or result.property_name)
            names[key] = names[key] + matched if key in names else matched
    for item in scope:
        if own := gold.get(item):
            groups = {"item_id": item, "cate1_name": own.top_category, "cate_name": own.category}
            group, names = groups.get(by or "", "overall"), covered[item]
            for name, values in own.values.items():
                if distinct := set(values):
                    count = counts[name if by == "property_name" else group]
                    count[3] += len(distinct)
                    if found := names.get(_name_key(name)):
                        count[2] += len(distinct.intersection(found))
    return {group: _metrics(*counts[group]) for group in (sorted(counts) if by else ["overall"])}


def _metrics(correct: int, predicted: int, recalled: int, wanted: int) -> dict[str, Any]:
    precision, recall = correct / (predicted or 1), recalled / (wanted or 1)
    f1 = 2 * precision * recall / (precision + recall or 1)
    ratios = {"precision": round(precision, 4), "recall": round(recall, 4), "f1": round(f1, 4)}
    counts = {"correct": correct, "total_pred": predicted}
    return ratios | counts | {"recalled": recalled, "total_bench": wanted}


def statistics(results: Sequence[Result]) -> dict[str, dict[str, int]]:
    wrong = Counter(
        "extra_property" if result.match_method in ("no_schema", "no_bench") else "value_mismatch"
        for result in results
        if not result.matched_bench_values
    )
    methods = Counter(result.match_method for result in results)
    return {"method_stats": dict(sorted(methods.items())), "error_breakdown": dict(wrong)}
