"""The shapes that annotation files come in."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from reelvec.evals.video.tasks import Item
from reelvec.prompts import check_text


def lines(text: str) -> list[str]:
    return [line.strip() for line in re.split(r"[\r\n]", text) if line.strip()]


def json_records(text: str) -> list[dict[str, Any]]:
    """Read a JSON list or JSON Lines."""
    if text.lstrip().startswith("["):
        return list(json.loads(text))
    return list(map(json.loads, lines(text)))


def item(video: object, text: str = "", answer: object = "", choices: Iterable[str] = ()) -> Item:
    """Make an item from a file's values, whose types nothing has checked yet."""
    made = Item(str(video).strip(), text, str(answer), tuple(choices))
    try:
        for value in (made.text, made.answer, *made.choices):
            check_text(value, f"a text of {made.video}", blank=True)
    except ValueError as error:
        raise ValueError(str(error)) from None  # so that the file is named
    return made


def option(choices: list[str], index: object) -> str:
    number = re.fullmatch(r"\s*(\d+)(\.0*)?\s*", str(index))  # spreadsheets write 4.0
    if not number or int(number[1]) >= len(choices):
        raise ValueError(f"the answer {index!r} is not a number from 0 to {len(choices) - 1}")
    return choices[int(number[1])]


def most_frequent(answers: Iterable[object], count: int | None = None) -> list[str]:
    """Of equally frequent answers the earlier wins, which gives the paper's MSVD-QA."""
    return [answer for answer, _ in Counter(map(str, answers)).most_common(count)]


def grouped(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for video, text in pairs:
        groups.setdefault(video, []).append(text)
    return groups
