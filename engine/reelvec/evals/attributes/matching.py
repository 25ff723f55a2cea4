"""A run's predicted values, and the rules that pair them one to one with gold values.

The file has three parts: reading a run's rows, the strict score's rules, and the paper's rules.
Both sets of rules take the values of one property of one product, and `name` is that property.
"""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Self

from rapidfuzz.distance import LCSseq

from reelvec.extract.gold import Gold, clean_values, record_id
from reelvec.extract.matching import meaning_of, same_figures
from reelvec.extract.notation import (
    CHINESE_UNIT,
    SEPARATOR,
    split_values,
    symbol_of,
    with_shared_unit,
)
from reelvec.extract.schema import name_key
from reelvec.io.reading import json_lines, reading

# A judge decides what the rules leave open. Given a property's name, a predicted value and the gold
# values, it returns the gold values that the prediction stands for, or None if it has no answer.
Judge = Callable[[str, str, Sequence[str]], list[str] | None]
_NOT_FAILED = ("success", None)  # a row's status, or its lack of one
_MIN_CHARACTER_F1 = 0.6
_TRAILING_ZEROS = re.compile(r"(\.\d*[1-9])0+(?!\d)|(?<=\d)\.0+(?!\d)")
_PUNCTUATION = re.compile(r"[\W_]+")


class JudgeCase(NamedTuple):
    """One question for a judge, in the form under which its verdict is cached."""

    name: str
    predicted: str
    gold: tuple[str, ...]

    @classmethod
    def of(cls, name: str, predicted: str, gold: Iterable[str]) -> Self:
        return cls(name, predicted, tuple(sorted(gold)))


@dataclass(slots=True)
class PredictionRow:
    """One line of a run's file: what was predicted for one product.

    Attributes:
        id: The product's id.
        status: The row's status in lower case, if it has one.
        pairs: Properties' names and values. A value is as the file has it, so it may be a list, a
            number, or several values in one text.
        schema: The names of the properties that were asked for.
        gold: The row's own copy of the gold, if any, which the released scorer matches against.
        top_category: The product's broadest category.
        category: The product's narrowest category.
    """

    id: str
    status: str | None
    pairs: list[tuple[str, Any]]
    schema: list[str]
    gold: Any
    top_category: str
    category: str

    @property
    def failed(self) -> bool:
        return self.status not in _NOT_FAILED


def read_predictions(path: Path, encoding: str = "utf-8-sig") -> list[PredictionRow]:
    """Read a run's JSON Lines, in the benchmark's format or as `extract` writes them."""
    rows = []
    with reading(path):
        for line_number, record in json_lines(path, encoding):
            try:
                rows.append(_parse_row(record))
            except (ValueError, TypeError, AttributeError) as error:
                raise ValueError(f"line {line_number}: {error}") from error
        if not rows:
            raise ValueError("it holds no predictions")
    return rows


def latest_rows(rows: Iterable[PredictionRow]) -> dict[str, PredictionRow]:
    """Return the row that counts for each product: its last that did not fail, if it has one."""
    latest: dict[str, PredictionRow] = {}
    for row in rows:
        if not row.failed or row.id not in latest:
            latest[row.id] = row
    return latest


def reviewed_part(row: PredictionRow, gold: Gold) -> PredictionRow:
    """Return a row without the values that gold from a review says nothing about."""
    if not gold.reviewed_only:
        return row
    gold_names = {name_key(name): name for name in gold.values}
    pairs = []
    for given_name, value in row.pairs:
        name = given_name
        if name not in gold.values:
            name = gold_names.get(name_key(name), name)
        for single_value in split_prediction(name, value, gold.values.get(name, ())):
            if gold.judges(name, single_value):
                pairs.append((given_name, single_value))
    return replace(row, pairs=pairs, gold=None)


def _parse_row(record: dict[str, Any]) -> PredictionRow:
    status = record.get("status")
    if isinstance(status, str):
        status = status.strip().lower()
    if "prediction_cpv_results" not in record and status in _NOT_FAILED:
        raise ValueError("it has no `prediction_cpv_results`")
    is_from_extract = "recipe" in record

    entries = record.get("prediction_cpv_results") or ()
    if isinstance(entries, dict):
        entries = [
            {"property_name": name, "property_value": value} for name, value in entries.items()
        ]
    elif is_from_extract:
        entries = _entries_as_read(entries, record.get("held") or ())
    pairs = []
    for entry in entries:
        name = (entry.get("property_name") or "").strip()
        value = entry.get("property_value")
        if name and value not in (None, "", []):
            pairs.append((name, value))

    schema = record.get("cpv_schema") or ()
    gold = record.get("benchmark_cpv_results")
    if not isinstance(gold, dict | None):
        clean_values(gold, keep_dropped=True)  # to raise here, where the line is known
    if is_from_extract and not gold:
        gold = None  # `extract` had none to copy
    return PredictionRow(
        id=record_id(record),
        status=status,
        pairs=pairs,
        schema=schema.split(",") if isinstance(schema, str) else list(schema),
        gold=gold,
        top_category=str(record.get("cate1_name") or ""),
        category=str(record.get("cate_name") or ""),
    )


def _entries_as_read(reported: Iterable[Any], held_back: Iterable[Any]) -> list[Any]:
    """Undo `extract --known`, or a run would be graded on values that it was given."""
    entries = [entry for entry in reported if "catalogue" not in entry or entry.get("evidence")]
    entries += [entry for entry in held_back if entry.get("catalogue") == "contradicted"]
    return [
        entry | {"property_value": entry["as_read"]} if "as_read" in entry else entry
        for entry in entries
    ]


def split_prediction(name: str, value: Any, gold: Sequence[str]) -> list[str]:
    """Split a predicted value into single values. The gold decides if "100,200" is one or two."""
    if isinstance(value, list):
        values = []
        for element in value:
            if element is not None:
                values += split_prediction(name, element, gold)
        return values
    text = str(value).strip()
    if text in gold:
        return [text]
    pieces = split_values(text)
    if not gold or (len(pieces) < 2 and "," not in text):
        return pieces
    if _equals_a_gold_list(name, text, gold):
        return [text]
    values = []
    for piece in pieces:
        values += _split_unless_thousands(name, piece, gold)
    if values and values[0] in gold:
        return values
    return with_shared_unit(values)


def _equals_a_gold_list(name: str, text: str, gold: Sequence[str]) -> bool:
    """Say whether the gold keeps this very list, such as "a, b", as one value."""
    if not SEPARATOR.search("".join(gold)):
        return False
    lists = (value for value in gold if len(split_values(value)) > 1)
    return any(meaning_of(name, value) == meaning_of(name, text) for value in lists)


def _split_unless_thousands(name: str, piece: str, gold: Sequence[str]) -> list[str]:
    """Split at commas inside a number, if the gold has several of the parts but not the whole."""
    if "," not in piece or piece in gold:
        return [piece]
    gold_meanings = {meaning_of(name, value) for value in gold}
    if meaning_of(name, piece) in gold_meanings:
        return [piece]
    parts = piece.split(",")
    if parts[0] not in gold:
        parts = with_shared_unit(parts)
    parts_in_gold = sum(meaning_of(name, part) in gold_meanings for part in parts)
    return parts if parts_in_gold > 1 else [piece]


def strict_matches(
    name: str, predicted: list[str], gold: list[str], judge: Judge | None
) -> tuple[list[str], list[str]]:
    """Pair off values that mean the same. Return the wrong predictions and the missed gold.

    The judge can pair only values whose figures agree, and is not asked about any others.
    """
    wrong, missed = _without_identical(predicted, gold)
    if not (wrong and missed):
        return wrong, missed

    missed_meanings = [meaning_of(name, value) for value in missed]
    for value in list(wrong):
        meaning = meaning_of(name, value)
        if meaning in missed_meanings:
            position = missed_meanings.index(meaning)
            del missed[position]
            del missed_meanings[position]
            wrong.remove(value)

    if judge:
        for value in list(wrong):
            candidates = [known for known in missed if same_figures(name, value, known)]
            match = _ask_judge(judge, name, value, gold, candidates) if candidates else None
            if match is not None:
                missed.remove(match)
                wrong.remove(value)
    return wrong, missed


def error_type(wrong_value: str, predicted: list[str], gold: list[str]) -> str:
    """Name the kind of mistake that a value is, which `strict_matches` left unpaired."""
    if not gold:
        return "extra_property"
    if wrong_value in gold and predicted.count(wrong_value) > 1:
        return "repeated_value"
    return "wrong_number" if any(map(str.isdigit, wrong_value)) else "wrong_words"


def paper_matches(name: str, predicted: list[str], gold: list[str], judge: Judge | None) -> int:
    """Count the pairs that the paper's method finds, which is not what its released code does.

    It pairs greedily: first equal values, then values with a character F1 above 0.6, and then
    those that the judge accepts.
    """
    unpaired, missed = _without_identical(predicted, gold)
    if not (unpaired and missed):
        return len(gold) - len(missed)

    for find_match in (_equal_when_normalised, _best_character_overlap):
        for value in list(unpaired):
            match = find_match(value, missed) if missed else None
            if match is not None:
                missed.remove(match)
                unpaired.remove(value)

    if judge and missed:
        for value in unpaired:
            match = _ask_judge(judge, name, value, gold, missed)
            if match is not None:
                missed.remove(match)
    return len(gold) - len(missed)


def _equal_when_normalised(value: str, candidates: list[str]) -> str | None:
    normalised = _paper_form(value)
    if normalised:
        for candidate in candidates:
            if _paper_form(candidate) == normalised:
                return candidate
    return None


def _best_character_overlap(value: str, candidates: list[str]) -> str | None:
    """Return the candidate with the highest character F1, if that is above the paper's bound."""
    characters = _sorted_characters(value)
    best = None
    best_f1 = _MIN_CHARACTER_F1
    for candidate in candidates:
        other_characters = _sorted_characters(candidate)
        # The longest common subsequence of two sorted texts is the characters that they share.
        shared = LCSseq.similarity(characters, other_characters)
        f1 = 2 * shared / (len(characters) + len(other_characters) or 1)
        if f1 > best_f1:
            best = candidate
            best_f1 = f1
    return best


@lru_cache(1 << 17)
def _paper_form(text: str) -> str:
    """Normalise as the paper does: no case, punctuation or trailing zeros; units as symbols."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text)
        text = CHINESE_UNIT.sub(lambda unit: symbol_of(unit[0]), text)
    if "." in text:
        text = _TRAILING_ZEROS.sub(r"\1", text)
    return _PUNCTUATION.sub("", text.casefold())


@lru_cache(1 << 17)
def _sorted_characters(text: str) -> str:
    return "".join(sorted(_paper_form(text)))


def _without_identical(predicted: list[str], gold: list[str]) -> tuple[list[str], list[str]]:
    """Pair off identical texts. Return the predicted and the gold values that are left."""
    predicted_left = []
    gold_left = list(gold)
    for value in predicted:
        if value in gold_left:
            gold_left.remove(value)
        else:
            predicted_left.append(value)
    return predicted_left, gold_left


def _ask_judge(
    judge: Judge, name: str, value: str, gold: list[str], candidates: list[str]
) -> str | None:
    """Show the judge all of the gold, and return the first of its matches that is a candidate."""
    matches = judge(name, value, gold) or ()
    return next((match for match in matches if match in candidates), None)
