"""The headline score's matching: one to one, and only between values that mean the same."""

from collections.abc import Sequence
from typing import Any

from reelvec.evals.attributes.official import Judge
from reelvec.evals.attributes.pairing import without_identical
from reelvec.extract.matching import meaning_of, same_figures
from reelvec.extract.notation import SEPARATOR, split_values, with_shared_unit


def pieces_of(name: str, value: Any, gold: Sequence[str]) -> list[str]:
    """Split a prediction into values. The gold settles whether "100,200" is one value or two."""
    if isinstance(value, list):
        return [
            piece for item in value if item is not None for piece in pieces_of(name, item, gold)
        ]
    if (text := str(value).strip()) in gold:
        return [text]
    pieces = split_values(text)
    if not gold or (len(pieces) < 2 and "," not in text):
        return pieces
    if SEPARATOR.search("".join(gold)):
        joined = (known for known in gold if len(split_values(known)) > 1)
        if any(meaning_of(name, known) == meaning_of(name, text) for known in joined):
            return [text]
    parts = [part for piece in pieces for part in _thousands_or_list(name, piece, gold)]
    return parts if parts[:1] and parts[0] in gold else with_shared_unit(parts)


def _thousands_or_list(name: str, piece: str, gold: Sequence[str]) -> list[str]:
    if "," not in piece or piece in gold:
        return [piece]
    known, parts = {meaning_of(name, value) for value in gold}, piece.split(",")
    parts = parts if parts[0] in gold else with_shared_unit(parts)
    is_list = (
        meaning_of(name, piece) not in known
        and sum(meaning_of(name, p) in known for p in parts) > 1
    )
    return parts if is_list else [piece]


def strict_matches(
    name: str, pieces: list[str], values: list[str], judge: Judge | None
) -> tuple[list[str], list[str]]:
    """Return the pieces that are wrong, and the gold values that were missed."""
    wrong, missed = without_identical(pieces, values)
    if not (missed and wrong):
        return wrong, missed
    meanings = [meaning_of(name, value) for value in missed]
    for piece in list(wrong):
        if (key := meaning_of(name, piece)) in meanings:
            del missed[meanings.index(key)]
            meanings.remove(key)
            wrong.remove(piece)
    for piece in list(wrong) if judge else ():
        # The judge is not even asked about values whose figures differ.
        open_values = [value for value in missed if same_figures(name, piece, value)]
        verdict = judge(name, piece, values) if judge and open_values else None
        if hits := [value for value in verdict or () if value in open_values]:
            missed.remove(hits[0])
            wrong.remove(piece)
    return wrong, missed


def error_type(piece: str, pieces: list[str], values: list[str]) -> str:
    if not values:
        return "extra_property"
    if piece in values and pieces.count(piece) > 1:
        return "repeated_value"
    return "wrong_number" if any(map(str.isdigit, piece)) else "wrong_words"
