"""Match every product strictly and as the paper does, and count by product and property."""

import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from reelvec.evals.attributes.matching import Prediction
from reelvec.evals.attributes.official import Judge
from reelvec.evals.attributes.paper import paper_matches
from reelvec.evals.attributes.strict import error_type, pieces_of, strict_matches
from reelvec.extract.gold import Gold, Values
from reelvec.extract.matching import distinct_values, meaning_of
from reelvec.extract.schema import name_key


class Mistake(NamedTuple):
    item_id: str
    property_name: str
    error: str
    predicted: str
    gold: list[str]


@dataclass
class Tally:
    """A cell is one property of one product. `counts` has five numbers for each."""

    items: list[str] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)  # item's number, gold, predicted, strict, paper
    wrong: list[Mistake] = field(default_factory=list)
    misses: Counter[str] = field(default_factory=Counter)
    products: Counter[str] = field(default_factory=Counter)


def latest_rows(rows: Iterable[Prediction]) -> dict[str, Prediction]:
    """A product's last row counts, unless that failed and an earlier one did not."""
    latest: dict[str, Prediction] = {}
    for row in rows:
        if not row.failed or row.id not in latest:
            latest[row.id] = row
    return latest


def judged_part(row: Prediction, own: Gold) -> Prediction:
    """Leave out what a review says nothing about, for all three scores."""
    if not own.reviewed_only:
        return row
    names = {name_key(name): name for name in own.values}
    pairs = []
    for given, value in row.pairs:
        name = given if given in own.values else names.get(name_key(given), given)
        pieces = pieces_of(name, value, own.values.get(name, ()))
        pairs += [(given, piece) for piece in pieces if own.judges(name, piece)]
    return replace(row, pairs=pairs, gold=None)


def tally(gold: dict[str, Gold], rows: dict[str, Prediction], judge: Judge | None) -> Tally:
    result = Tally(list(gold))
    names, counts = result.names, result.counts
    for number, (item, own) in enumerate(gold.items()):
        row = rows.get(item)
        state = "not_predicted" if row is None else "failed" if row.failed else "predicted"
        result.products[state] += 1
        values = {n: v if len(v) < 2 else distinct_values(n, v) for n, v in own.values.items()}
        said, respelt = _pieces(row, own.values) if row and state == "predicted" else ({}, set())
        unnamed = unlisted = 0
        for name, wanted in values.items():
            if name not in said and wanted:
                unnamed += len(wanted)
                names.append(name)
                counts += number, len(wanted), 0, 0, 0
        for name, pieces in said.items():
            wanted = values.get(name, [])
            if len(wanted) < len(own.values.get(name, ())):
                pieces = _without_respellings(name, pieces, own.values[name])
            strict = paper = len(wanted)
            if pieces != wanted:
                wrong, missed = strict_matches(name, pieces, wanted, judge)
                strict -= len(missed)
                paper = paper_matches(name, pieces, wanted, judge)
                unlisted += len(missed)
                for piece in wrong:
                    kind = error_type(piece, pieces, wanted)
                    result.wrong.append(Mistake(item, name, kind, piece, wanted))
            names.append(name)
            counts += number, len(wanted), len(pieces), strict, 0 if name in respelt else paper
        result.misses["missing_property" if state == "predicted" else f"product_{state}"] += unnamed
        result.misses["missing_value"] += unlisted
    return result


def _without_respellings(name: str, pieces: list[str], gold: list[str]) -> list[str]:
    """Where the gold spells one value in two ways, a prediction may do so too."""
    allowed = Counter(meaning_of(name, value) for value in set(gold))
    seen, kept = Counter[object](), []
    for piece in pieces:
        seen[key := meaning_of(name, piece)] += 1
        kept += [] if 1 < seen[key] <= allowed[key] else [piece]
    return kept


def _pieces(row: Prediction, values: Values) -> tuple[Values, set[str]]:
    """Return the predicted values under the gold's names, and the names that the paper refuses."""
    said: Values = {}
    respelt: set[str] = set()
    by_key: dict[str, str] = {}
    for name, value in row.pairs:
        if name not in values:
            if not by_key:  # of two names with one key, the one with values counts
                names = [*values, *filter(values.get, values)]
                by_key = dict(zip(map(name_key, names), names, strict=True))
            given, name = name, by_key.get(name_key(name), name)
            if given != name and len({unicodedata.normalize("NFKC", n) for n in (given, name)}) > 1:
                respelt.add(name)
        wanted = values.get(name, ())
        pieces = [value] if value in wanted else pieces_of(name, value, wanted)
        if pieces:
            said.setdefault(name, []).extend(pieces)
    return said, respelt
