"""The strict and paper scores: precision, recall and F1, overall and by group.

`MatchCounter` matches a run's values and counts them for each property of each product.
`RunScores` adds those counts up. A product's values are not independent, so its intervals count
products.
"""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from reelvec.evals.attributes.matching import (
    Judge,
    PredictionRow,
    error_type,
    paper_matches,
    split_prediction,
    strict_matches,
)
from reelvec.evals.statistics import bootstrap_clusters, clustered_shares
from reelvec.extract.gold import Gold, Values
from reelvec.extract.matching import distinct_values, meaning_of
from reelvec.extract.schema import ID_HEADINGS, NAME_HEADINGS, name_key
from reelvec.io.reading import reading
from reelvec.io.tables import find_table, read_sheets

METRICS = ("precision", "recall", "f1")
Subtypes = dict[tuple[str, str], str]  # by product id, or "" for any, and by `name_key`
_Method = Literal["strict", "paper"]
_ANY_PRODUCT = ""
_IMAGE_BANDS = {3: "1-3", 6: "4-6", 10: "7-10", 15: "11-15"}  # by the band's highest count
_VALUE_BANDS = {10: "0-10", 20: "11-20", 40: "21-40"}
_PRODUCT_RESAMPLES = 1000
_COUNT_COLUMNS = ("product", "gold", "predicted", "strict", "paper")


class Mistake(NamedTuple):
    """A value that the strict score counts as wrong or as missed: a line of mistakes.jsonl."""

    item_id: str
    property_name: str
    error: str
    predicted: str | None  # None for a miss
    gold: list[str]  # all of the property's, or for a miss the one that was missed


class MatchCounter:
    """The matches between a run and the gold, counted for each property of each product.

    Attributes:
        gold: The products that were scored. A product's number is its position here.
        property_names: The property of each row of `counts`.
        counts: A flat table, with a row for each property of each product: the product's number,
            its gold values, its predicted values, the strict matches and the paper's matches.
        mistakes: The predicted values that are strictly wrong, and the gold values not found.
        products_by_state: How many products were `predicted`, `failed` or `not_predicted`.
    """

    def __init__(
        self, gold: dict[str, Gold], rows: dict[str, PredictionRow], judge: Judge | None
    ) -> None:
        self.gold = gold
        self.property_names: list[str] = []
        self.counts: list[int] = []
        self.mistakes: list[Mistake] = []
        self.products_by_state = {"predicted": 0, "failed": 0, "not_predicted": 0}
        self._judge = judge
        for number, (item_id, product) in enumerate(gold.items()):
            self._count_product(number, item_id, product.values, rows.get(item_id))

    def _count_product(
        self, number: int, item_id: str, listed_gold: Values, row: PredictionRow | None
    ) -> None:
        """Add one product's rows to `counts`: the properties that the run lacks, then its own."""
        predicted: Values = {}
        respelt_names: set[str] = set()
        if row is None:
            state = "not_predicted"
        elif row.failed:
            state = "failed"
        else:
            state = "predicted"
            predicted, respelt_names = _values_under_gold_names(row, listed_gold)
        self.products_by_state[state] += 1
        # Gold values that mean the same count once.
        distinct_gold = {
            name: values if len(values) < 2 else distinct_values(name, values)
            for name, values in listed_gold.items()
        }

        reason = "missing_property" if state == "predicted" else f"product_{state}"
        for name, gold in distinct_gold.items():
            if gold and name not in predicted:
                self._note_misses(item_id, name, reason, gold)
                self.property_names.append(name)
                self.counts += (number, len(gold), 0, 0, 0)

        for name, values in predicted.items():
            gold = distinct_gold.get(name, [])
            if len(gold) < len(listed_gold.get(name, ())):
                values = _without_second_spellings(name, values, listed_gold[name])
            if values == gold:
                strict = paper = len(gold)
            else:
                strict = self._count_strict_matches(item_id, name, values, gold)
                paper = paper_matches(name, values, gold, self._judge)
            if name in respelt_names:
                paper = 0
            self.property_names.append(name)
            self.counts += (number, len(gold), len(values), strict, paper)

    def _count_strict_matches(
        self, item_id: str, name: str, predicted: list[str], gold: list[str]
    ) -> int:
        """Return how many values match strictly, and note the others as mistakes."""
        wrong, missed = strict_matches(name, predicted, gold, self._judge)
        for value in wrong:
            error = error_type(value, predicted, gold)
            self.mistakes.append(Mistake(item_id, name, error, value, gold))
        self._note_misses(item_id, name, "missing_value", missed)
        return len(gold) - len(missed)

    def _note_misses(self, item_id: str, name: str, reason: str, missed: list[str]) -> None:
        for value in missed:
            self.mistakes.append(Mistake(item_id, name, reason, None, [value]))


def _values_under_gold_names(row: PredictionRow, gold: Values) -> tuple[Values, set[str]]:
    """Return a row's single values by property, with each name spelt as in the gold.

    Also return the names that the row spelt otherwise, in case or spacing. The paper refuses those.
    """
    predicted: Values = {}
    respelt_names: set[str] = set()
    gold_names: dict[str, str] = {}  # by `name_key`. Few rows need it
    for given_name, value in row.pairs:
        name = given_name
        if name not in gold:
            gold_names = gold_names or _names_by_key(gold)
            name = gold_names.get(name_key(given_name), given_name)
            if name != given_name and _fold_width(name) != _fold_width(given_name):
                respelt_names.add(name)
        gold_values = gold.get(name, ())
        values = [value] if value in gold_values else split_prediction(name, value, gold_values)
        if values:
            predicted.setdefault(name, []).extend(values)
    return predicted, respelt_names


def _names_by_key(gold: Values) -> dict[str, str]:
    """Index the gold's names. Of two names with one key, the one that has values counts."""
    names: dict[str, str] = {}
    for name, values in gold.items():
        key = name_key(name)
        if values or key not in names or not gold[names[key]]:
            names[key] = name
    return names


def _fold_width(name: str) -> str:
    """Turn full-width letters and marks, as Chinese text has them, into the usual ones."""
    return unicodedata.normalize("NFKC", name)


def _without_second_spellings(name: str, predicted: list[str], gold: list[str]) -> list[str]:
    """Drop the repeats that the gold has too. If it spells a value twice, so may a prediction."""
    spellings = Counter(meaning_of(name, value) for value in set(gold))
    seen = Counter[object]()
    kept = []
    for value in predicted:
        meaning = meaning_of(name, value)
        seen[meaning] += 1
        is_allowed_repeat = 1 < seen[meaning] <= spellings[meaning]
        if not is_allowed_repeat:
            kept.append(value)
    return kept


class _ValueCounts(NamedTuple):
    """How many values are in the gold, were predicted, and match. The arrays have one shape."""

    gold: NDArray[Any]
    predicted: NDArray[Any]
    correct: NDArray[Any]

    def denominators(self) -> dict[str, NDArray[Any]]:
        """Return what `correct` is divided by, for each of `METRICS`."""
        mean = (self.predicted + self.gold) / 2
        return {"precision": self.predicted, "recall": self.gold, "f1": mean}


class _Grouping(NamedTuple):
    """The groups' names, and the number of each labelled thing's group."""

    names: list[str]
    numbers: NDArray[np.int64]


class RunScores:
    """A run's scores with their intervals, as they appear in the report."""

    def __init__(self, counter: MatchCounter) -> None:
        self._gold = counter.gold
        self._property_names = counter.property_names
        table = np.array(counter.counts, np.int64).reshape(-1, len(_COUNT_COLUMNS))
        self._columns = dict(zip(_COUNT_COLUMNS, table.T, strict=True))
        self._product_numbers = self._columns["product"]

    def overall(self, method: _Method) -> dict[str, Any]:
        one_group = _Grouping(["all"], np.zeros_like(self._product_numbers))
        return self._score_groups(one_group, method)["all"]

    def breakdowns(self, subtypes: Subtypes) -> dict[str, dict[str, Any]]:
        """Return the strict score of each group, for each way to group the values."""
        products = self._gold.values()
        gold_counts = self._strict_counts_by_product().gold.tolist()
        product_labels = {
            "category": [gold.top_category or gold.category or "none" for gold in products],
            "leaf_category": [gold.category or "none" for gold in products],
            "image_count": [_band(gold.image_count, _IMAGE_BANDS) for gold in products],
            "attribute_count": [_band(count, _VALUE_BANDS) for count in gold_counts],
        }
        groupings = {}
        for title, labels in product_labels.items():
            names, group_of_product = _group_by_label(labels)
            groupings[title] = _Grouping(names, group_of_product[self._product_numbers])
        groupings["property"] = _group_by_label(self._property_names)
        if subtypes:
            groupings["subtype"] = _group_by_label(self._subtype_labels(subtypes))
        return {title: self._score_groups(groups, "strict") for title, groups in groupings.items()}

    def lead_over(self, other: "RunScores") -> dict[str, dict[str, Any]]:
        """Return this run's lead on each strict metric, with a paired bootstrap over products."""
        runs = [self._strict_counts_by_product(), other._strict_counts_by_product()]
        counts = np.stack(runs, axis=1)  # [3, runs, products]

        def leads(times_drawn: NDArray[np.int64]) -> list[float]:
            totals = _ValueCounts(*(counts @ times_drawn))
            differences = []
            for denominator in totals.denominators().values():
                ours, theirs = totals.correct / np.maximum(denominator, 0.5)  # never by 0
                differences.append(float(ours - theirs))
            return differences

        product_count = len(self._gold)
        differences = leads(np.ones(product_count, np.int64))
        intervals = bootstrap_clusters(leads, product_count, _PRODUCT_RESAMPLES).T
        return {
            metric: {"difference": round(difference, 4), "interval": interval.round(4).tolist()}
            for metric, difference, interval in zip(METRICS, differences, intervals, strict=True)
        }

    def _sum_counts(self, bins: NDArray[np.int64], bin_count: int, method: _Method) -> _ValueCounts:
        """Add up the table's rows, given the bin of each."""
        return _ValueCounts(
            gold=np.bincount(bins, self._columns["gold"], bin_count),
            predicted=np.bincount(bins, self._columns["predicted"], bin_count),
            correct=np.bincount(bins, self._columns[method], bin_count),
        )

    def _strict_counts_by_product(self) -> _ValueCounts:
        return self._sum_counts(self._product_numbers, len(self._gold), "strict")

    def _subtype_labels(self, subtypes: Subtypes) -> list[str]:
        item_ids = list(self._gold)
        labels = []
        for number, name in zip(self._product_numbers.tolist(), self._property_names, strict=True):
            key = name_key(name)
            label = subtypes.get((item_ids[number], key)) or subtypes.get((_ANY_PRODUCT, key))
            labels.append(label or "unlabelled")
        return labels

    def _score_groups(self, grouping: _Grouping, method: _Method) -> dict[str, dict[str, Any]]:
        """Score each group of the table's rows. A cluster is one product's rows in one group."""
        product_count = len(self._gold)
        group_count = len(grouping.names)
        cluster_keys, cluster_of_row = np.unique(
            grouping.numbers * product_count + self._product_numbers, return_inverse=True
        )
        group_of_cluster = cluster_keys // product_count
        counts = self._sum_counts(cluster_of_row, len(cluster_keys), method)

        def group_totals(weights: NDArray[Any] | None) -> Any:
            return np.bincount(group_of_cluster, weights, group_count).astype(int).tolist()

        # Each field and interval is first a list with an entry for each group.
        fields = {}
        intervals = {}
        for metric, trials in counts.denominators().items():
            shares = clustered_shares(counts.correct, trials, group_of_cluster, group_count)
            fields[metric] = shares.share.round(4).tolist()
            intervals[metric] = np.column_stack([shares.low, shares.high]).round(4).tolist()
        fields["correct"] = group_totals(counts.correct)
        fields["predicted"] = group_totals(counts.predicted)
        fields["gold"] = group_totals(counts.gold)
        fields["products"] = group_totals(None)

        scores = {}
        for group, name in enumerate(grouping.names):
            score = {field: values[group] for field, values in fields.items()}
            score["intervals"] = {metric: values[group] for metric, values in intervals.items()}
            scores[name] = score
        return scores


def read_subtypes(path: Path, encoding: str) -> Subtypes:
    """Read a table that gives properties their subtypes, for all products or for one."""
    headings = {
        "subtype": "subtype semanticsubtype type label 子类型 类型",
        "id": ID_HEADINGS,
        "name": NAME_HEADINGS,
    }
    subtypes: Subtypes = {}
    with reading(path):
        table = find_table(read_sheets(path, encoding), headings)
        if not table or "name" not in table.places:
            raise ValueError("it has no header with `property` and `subtype`")
        if "id" in table.places:
            table = table.with_whole_numbers(table.places["id"])
        for record in table.records():
            subtype = record["subtype"]
            if not subtype:
                continue
            key = record.get("id", _ANY_PRODUCT), name_key(record["name"])
            first_subtype = subtypes.setdefault(key, subtype)
            if first_subtype != subtype:
                raise ValueError(f"{record['name']} is both `{first_subtype}` and `{subtype}`")
    return subtypes


def _group_by_label(labels: Sequence[str]) -> _Grouping:
    names = sorted(set(labels), key=_label_order)
    number_of = {name: number for number, name in enumerate(names)}
    return _Grouping(names, np.array([number_of[label] for label in labels], np.int64))


def _label_order(label: str) -> tuple[int, str]:
    """Sort bands such as "4-6" and "16+" by their first number, ahead of all other labels."""
    start, _, _ = label.rstrip("+").partition("-")
    is_band = start.isdecimal() and len(start) < 4
    position = int(start) if is_band else 1000
    return position, label


def _band(count: float | None, bands: dict[int, str]) -> str:
    if count is None:
        return "unknown"
    for highest, name in bands.items():
        if count <= highest:
            return name
    return f"{max(bands) + 1}+"
