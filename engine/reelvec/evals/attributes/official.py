"""A reimplementation of IndustryBench-MIPU's released scorer (commit 25210f1), faults included.

It takes 1.5mm for 15mm, and failed products cost it no recall. It is here for comparison only, and
must give that scorer's output exactly. This module also reads and writes that scorer's files, and
keeps its field names: there, "bench" means gold.

The scorer splits a prediction at commas. The first step that applies to a value is its method:

1. `no_schema`: the property was not asked for, so the value is wrong.
2. `rule`: it equals, or loosely matches, a gold value of the property.
3. `cache`: the judge's cache has a verdict.
4. `cross_name_rule`: it matches a gold value of a property with a related name.
5. `no_bench`: the gold has no value for the property, so the value is wrong.
6. `llm`: the judge decides. If it gives no answer, the method is `failed`.
"""

import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from reelvec.evals.attributes.matching import Judge, JudgeCase, PredictionRow
from reelvec.extract.gold import Gold, Values, clean_values
from reelvec.io.reading import json_lines, json_object, numbered_lines, reading

JudgeCache = dict[JudgeCase, list[str]]  # the gold values that a judge accepted
GROUPINGS = ("cate1_name", "cate_name", "property_name")
_DECIMAL = re.compile(r"\d+\.\d+")
_NOT_WORD = re.compile(r"\W+")


class OfficialResult(NamedTuple):
    """The scorer's verdict on one predicted value. It is right if it matched any gold value."""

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
    """Return a text as the scorer compares it: in capitals, with no trailing zeros or marks."""
    text = unicodedata.normalize("NFKC", text).upper()
    if "." in text:
        text = _DECIMAL.sub(lambda number: number[0].rstrip("0").rstrip("."), text)
    return _NOT_WORD.sub("", text)


_normalised = lru_cache(1 << 18)(normalise)


def _number_name_groups(groups: list[list[str]]) -> dict[str, int]:
    numbers = {}
    for number, names in enumerate(groups):
        for name in names:
            numbers[normalise(name)] = number
    return numbers


# Two names are related if they are in one group, or if one is a wildcard (such as "model number")
# and the other is not excluded from wildcards.
_NAME_RULES = json.loads(files(__package__).joinpath("name_rules.json").read_bytes())
_GROUP_OF_NAME = _number_name_groups(_NAME_RULES["equivalent_name_groups"])
_WILDCARDS = frozenset(map(normalise, _NAME_RULES["wildcard_names"]))
_EXCLUDED_FROM_WILDCARDS = frozenset(map(normalise, _NAME_RULES["wildcard_excluded_names"]))


def match_rows(
    rows: Iterable[PredictionRow], gold: dict[str, Gold], judge: Judge | None, cache: JudgeCache
) -> Iterator[OfficialResult]:
    """Yield the verdict on each predicted value of the rows whose status is "success".

    With no judge, each value that would be put to one is wrong.
    """
    for row in rows:
        if row.status != "success":
            continue
        product_gold = _gold_for_row(row, gold)
        for name, prediction in row.pairs:
            gold_values = product_gold.get(name) or _values_of_same_name(name, product_gold)
            was_asked_for = name in row.schema or _has_same_name(name, row.schema)
            for value in _split_at_commas(str(prediction).strip()):
                related_name = ""
                matched: list[str] = []
                if not was_asked_for:
                    method = "no_schema"
                elif matched := _matching_values(value, gold_values):
                    method = "rule"
                else:
                    method, matched, related_name = _match_by_later_steps(
                        name, value, gold_values, product_gold, judge, cache
                    )
                yield OfficialResult(
                    row.id,
                    row.top_category,
                    row.category,
                    name,
                    value,
                    gold_values,
                    method,
                    matched,
                    related_name,
                )


def _gold_for_row(row: PredictionRow, gold: dict[str, Gold]) -> Values:
    """Return the gold that a row carries, or the gold file's if it carries none."""
    from_file = gold[row.id].values if row.id in gold else {}
    if row.gold is None or row.gold == from_file:
        return from_file
    return clean_values(row.gold, keep_dropped=True)


def _values_of_same_name(name: str, gold: Values) -> list[str]:
    normalised = _normalised(name)
    for other_name, values in gold.items():
        if values and _normalised(other_name) == normalised:
            return values
    return []


def _has_same_name(name: str, schema: list[str]) -> bool:
    normalised = _normalised(name)
    return any(_normalised(other) == normalised and other.strip() for other in map(str, schema))


def _split_at_commas(text: str) -> list[str]:
    if "," not in text:
        return [text]
    values = [value for value in map(str.strip, text.split(",")) if value]
    return values or [text]


def _match_by_later_steps(
    name: str,
    value: str,
    gold_values: list[str],
    product_gold: Values,
    judge: Judge | None,
    cache: JudgeCache,
) -> tuple[str, list[str], str]:
    """Try steps 3 to 6. Return the method, the matched gold, and the related name if any."""
    if gold_values and cache:
        cached = cache.get(JudgeCase.of(name, value, gold_values))
        if cached is not None:
            return "cache", cached, ""

    normalised = _normalised(name)
    has_name_rule = normalised in _WILDCARDS or normalised in _GROUP_OF_NAME
    initial = normalised[:1]
    for other_name, other_values in product_gold.items():
        other = _normalised(other_name)
        # A shortcut: with no rule, the shorter of two related names starts with a character of
        # the longer.
        may_be_related = (
            has_name_rule or initial in other or other[:1] in normalised or other in _WILDCARDS
        )
        if may_be_related and _are_related_names(normalised, other):
            matched = _matching_values(value, other_values)
            if matched:
                return "cross_name_rule", matched, other_name

    if not gold_values:
        return "no_bench", [], ""
    verdict = judge(name, value, gold_values) if judge else []
    if verdict is None:
        return "failed", [], ""
    return "llm", verdict, ""


def _matching_values(value: str, gold_values: list[str]) -> list[str]:
    """Return the gold values that equal a value when normalised, then those that match loosely."""
    normalised = _normalised(value)
    if not normalised:
        return []
    if gold_values == [value]:
        return gold_values
    equal = []
    loose = []
    for gold_value in gold_values:
        other = _normalised(gold_value)
        if other == normalised:
            equal.append(gold_value)
        elif _match_loosely(normalised, other):
            loose.append(gold_value)
    return equal + loose


def _match_loosely(short: str, long: str) -> bool:
    """Say whether the shorter text is a subsequence of the longer.

    It must have three characters or more, and neither text may be only digits.
    """
    if len(short) > len(long):
        short, long = long, short
    if len(short) < 3 or short[0] not in long or short.isdigit() or long.isdigit():
        return False
    position = -1
    for character in short:  # a generator takes twice as long
        position = long.find(character, position + 1)
        if position < 0:
            return False
    return True


def _are_related_names(first: str, second: str) -> bool:
    """Say whether a value of one property may match the gold of another. Both are normalised."""
    if not first or not second or first == second:
        return False
    return (
        (first in _WILDCARDS and second not in _EXCLUDED_FROM_WILDCARDS)
        or (second in _WILDCARDS and first not in _EXCLUDED_FROM_WILDCARDS)
        or (first in _GROUP_OF_NAME and _GROUP_OF_NAME[first] == _GROUP_OF_NAME.get(second))
        or _match_loosely(first, second)
    )


@dataclass(slots=True)
class _OfficialTotals:
    """One group's counts. Pairing is many to many, so `correct` and `recalled` may differ."""

    correct: int = 0
    predicted: int = 0
    recalled: int = 0
    gold: int = 0

    def metrics(self) -> dict[str, Any]:
        precision = self.correct / (self.predicted or 1)
        recall = self.recalled / (self.gold or 1)
        f1 = 2 * precision * recall / (precision + recall or 1)
        return {
            "precision": round(precision, 4),
            "recall": round(recall, 4),
            "f1": round(f1, 4),
            "correct": self.correct,
            "total_pred": self.predicted,
            "recalled": self.recalled,
            "total_bench": self.gold,
        }


def aggregate(
    results: Sequence[OfficialResult],
    gold: dict[str, Gold],
    recall_scope: Iterable[str],
    by: str | None = None,
) -> dict[str, dict[str, Any]]:
    """Return the scorer's metrics for each group, or for the one group "overall".

    Args:
        results: The verdicts on the predicted values.
        gold: All products' gold.
        recall_scope: The ids of the products whose gold counts towards recall.
        by: The field to group by: one of `GROUPINGS`, or "item_id".
    """
    totals: dict[str, _OfficialTotals] = defaultdict(_OfficialTotals)
    found: dict[str, Values] = defaultdict(dict)  # by product, and then by `_recall_key`
    for result in results:
        group = totals[getattr(result, by) if by else "overall"]
        group.predicted += 1
        if result.matched_bench_values:
            group.correct += 1
            key = _recall_key(result.cross_matched_property or result.property_name)
            found[result.item_id].setdefault(key, []).extend(result.matched_bench_values)

    for item_id in recall_scope:
        product = gold.get(item_id)
        if not product:
            continue
        product_group = _group_of_product(item_id, product, by)
        found_in_product = found[item_id]
        for name, values in product.values.items():
            if not values:
                continue
            distinct = set(values)
            group = totals[name if by == "property_name" else product_group]
            group.gold += len(distinct)
            if found_values := found_in_product.get(_recall_key(name)):
                group.recalled += len(distinct.intersection(found_values))

    group_names = sorted(totals) if by else ["overall"]
    return {name: totals[name].metrics() for name in group_names}


def _group_of_product(item_id: str, product: Gold, by: str | None) -> str:
    fields = {"item_id": item_id, "cate1_name": product.top_category, "cate_name": product.category}
    return fields.get(by or "", "overall")


@lru_cache(1 << 16)
def _recall_key(name: str) -> str:
    """Return a name as the scorer compares it for recall. Unlike `normalise`, it keeps zeros."""
    return _NOT_WORD.sub("", unicodedata.normalize("NFKC", name).upper())


def method_counts(results: Sequence[OfficialResult]) -> dict[str, dict[str, int]]:
    """Return how many values each method decided, and how many were wrong in each way."""
    methods = Counter(result.match_method for result in results)
    errors = Counter(
        "extra_property" if result.match_method in ("no_schema", "no_bench") else "value_mismatch"
        for result in results
        if not result.matched_bench_values
    )
    return {"method_stats": dict(sorted(methods.items())), "error_breakdown": dict(errors)}


def result_row(result: OfficialResult) -> dict[str, Any]:
    """Return a result as a line of the scorer's eval_results.jsonl."""
    row: dict[str, Any] = result._asdict()
    if not result.cross_matched_property:
        del row["cross_matched_property"]
    row["in_schema"] = result.match_method != "no_schema"
    row["is_correct"] = bool(result.matched_bench_values)
    row["reason"] = result.match_method
    return row


def read_results(path: Path) -> list[OfficialResult]:
    """Read the eval_results.jsonl that the scorer wrote, with its own judge's verdicts."""
    with reading(path):
        return [_parse_result(row) for _, row in json_lines(path)]


def _parse_result(row: dict[str, Any]) -> OfficialResult:
    def text(field: str) -> str:
        return str(row.get(field) or "")

    matched = []
    if row["is_correct"]:
        # A right row that names no gold value earns precision and no recall.
        matched = matched_values(row) or [""]
    return OfficialResult(
        item_id=text("item_id"),
        cate1_name=text("cate1_name"),
        cate_name=text("cate_name"),
        property_name=text("property_name"),
        predicted_value=text("predicted_value"),
        bench_values=row.get("bench_values") or [],
        match_method=row["match_method"],
        matched_bench_values=matched,
        cross_matched_property=row.get("cross_matched_property") or "",
    )


def matched_values(verdict: dict[str, Any]) -> list[str]:
    """Return the gold values that a verdict names, as a list or as a single value."""
    matched = verdict.get("matched_bench_values")
    if isinstance(matched, list):
        return [str(value) for value in matched if value is not None]
    single_value = matched or verdict.get("matched_bench_value")
    return [str(single_value)] if single_value else []


def read_cache(path: Path) -> JudgeCache:
    """Read the scorer's eval_cache.jsonl. Like the scorer, skip any line that is damaged."""
    cache: JudgeCache = {}
    with reading(path):
        for _, line in numbered_lines(path):
            with suppress(ValueError, TypeError, KeyError):
                row = json_object(line)
                name, value, gold_values = row["key"]
                cache[JudgeCase(name, value, tuple(gold_values))] = matched_values(row)
    return cache


def append_to_cache(path: Path, results: Iterable[OfficialResult]) -> None:
    """Add the verdicts that the judge gave on these results to the scorer's eval_cache.jsonl."""
    verdicts: JudgeCache = {}
    for result in results:
        if result.match_method == "llm":
            case = JudgeCase.of(result.property_name, result.predicted_value, result.bench_values)
            verdicts[case] = result.matched_bench_values
    with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
        if file.tell():
            file.write("\n")  # its last line may be unfinished
        for case, matched in verdicts.items():
            row = {"key": case, "is_correct": bool(matched), "matched_bench_values": matched}
            print(json.dumps(row | {"reason": ""}, ensure_ascii=False), file=file)
