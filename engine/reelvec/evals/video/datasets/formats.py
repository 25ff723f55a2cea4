"""The shapes that annotation files come in."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from reelvec.cells import is_decoration, json_name
from reelvec.evals.video.tasks import Item
from reelvec.prompts import check_text
from reelvec.reading import json_object


def lines(text: str) -> list[str]:
    """Return the lines that are neither blank nor comments."""
    stripped = (line.strip() for line in re.split(r"[\r\n]", text))
    return [line for line in stripped if line and not is_decoration([line])]


def pairs(text: str, form: str) -> list[tuple[str, str]]:
    """Return each line's two parts. `form` has a group for each, whose name an error gives."""
    found = [(line, re.fullmatch(form, line)) for line in lines(text)]
    if bad := next((line for line, match in found if not match), None):
        wanted = " and ".join(re.compile(form).groupindex)
        raise ValueError(f"the line {bad[:80]!r} is not {wanted}")
    return [(match[1], match[2]) for _, match in found if match]


def json_records(text: str) -> list[dict[str, Any]]:
    """Read a JSON list or JSON Lines."""
    if text.lstrip().startswith("["):
        records: list[dict[str, Any]] = json.loads(text)
        if not all(isinstance(record, dict) for record in records):
            raise ValueError("it must be a list of objects")
        return records
    records = []
    for line in lines(text):
        try:
            records.append(json_object(line))
        except ValueError:
            raise ValueError(f"the line {line[:80]!r} is not a JSON object") from None
    return records


def words(value: Any, owner: object, blank: bool = False) -> str:
    """Check a text of a video or a class, whose type nothing has checked yet."""
    is_whole = type(value) is int or (type(value) is float and value.is_integer())
    text = json_name(value) if is_whole else value  # such as the answer to "how many?"
    try:
        check_text(text, f"a text of {owner}", blank=blank)
    except ValueError as error:
        raise ValueError(str(error)) from None  # so that the file is named
    return str(text).replace("\u00a0", " ")


def video_id(value: object) -> str:
    """Return a video's name or number as text."""
    if not isinstance(value, str | int | float) or not json_name(value):
        raise ValueError(f"{value!r:.80} is not a video's id")
    return json_name(value)


def texts(values: object, owner: object) -> tuple[str, ...]:
    if not isinstance(values, list) or not any(str(value).strip() for value in values):
        raise ValueError(f"{owner} needs a list of texts")
    return tuple(words(value, owner, blank=True) for value in values)


def labelled(video: str, label: object) -> Item:
    return Item(video, answer=words(label, video))


def query(video: str, text: object) -> Item:
    return Item(video, words(text, video))


def question(video: str, text: object, answer: object) -> Item:
    return Item(video, words(text, video), words(answer, video))


def captioned(video: str, captions: object) -> Item:
    return Item(video, choices=texts(captions, video))


def choice(video: str, text: str, options: object, index: object) -> Item:
    choices = texts(options, video)
    number = re.fullmatch(r"\s*(\d+)(\.0*)?\s*", str(index))  # spreadsheets write 4.0
    if not number or int(number[1]) >= len(choices):
        raise ValueError(f"the answer {index!r} is not a number from 0 to {len(choices) - 1}")
    return Item(video, words(text, video, blank=True), choices[int(number[1])], choices)


def most_frequent(answers: Iterable[str], count: int | None = None) -> list[str]:
    """Of equally frequent answers the earlier wins, which gives the paper's MSVD-QA."""
    return [answer for answer, _ in Counter(answers).most_common(count)]


def one_spelling(items: Sequence[Item], answers: Iterable[str]) -> tuple[list[Item], list[str]]:
    """Answers that differ only in case are one, spelt as it is first in `answers`."""
    first: dict[str, str] = {}
    for answer in answers:
        first.setdefault(answer.casefold(), answer)
    spelt = ((item, first.get(item.answer.casefold(), item.answer)) for item in items)
    same = [item if own == item.answer else replace(item, answer=own) for item, own in spelt]
    return same, list(first.values())


def grouped(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for video, text in pairs:
        groups.setdefault(video, []).append(text)
    return groups
