"""The parser of a model's answer, which takes values out of any of the shapes that models use.

An answer may follow the model's thoughts, sit among prose or in a code fence, and be cut off. It
is never repaired by closing its brackets, since a 12 at its end may have been 125.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from jiter import from_json

from reelvec.extract.matching import MAX_VALUE_CHARS
from reelvec.extract.notation import is_bare, split_values, with_shared_unit
from reelvec.extract.schema import MAX_NAME_CHARS

_LIST_KEYS = ("attributes", "cpv_results", "properties", "results")  # where the entries may be
_VALUE_KEYS = ("value", "property_value", "values")
_ERROR_KEYS = frozenset(["error", "message", "code"])
_MAX_UNIT_CHARS = 20
_NO_VALUE = re.compile(
    r"[\W_]*|n/?a|null|unknown|not (shown|visible|specified|available|found|provided|mentioned)"
    r"|未知|不详|暂无|未(提供|显示|标注|注明|提及|找到)",
    re.I,
)
_JSON_OPENING = re.compile(r'\{\s*["}]|\[\s*(?:\]|\{\s*["}]|\{\s*$)')
_NONEMPTY_JSON_OPENING = re.compile(r'\{\s*"|\[\s*\{')
# Numbers stay text, or 1.10 would come back as 1.1.
_DECODER = json.JSONDecoder(
    parse_float=str, parse_int=str, parse_constant=lambda _: None, strict=False
)


class AnswerEntry(NamedTuple):
    """One value of one property, as a model gave it."""

    name: str
    value: str
    printed: str = ""
    variant: str = ""
    image: int | None = None  # which of the request's images shows it, from 1


def json_answer(text: str) -> Any:
    """Return the last JSON object or list of objects in a reply, or None. Its numbers are text."""
    values = _json_values(text)
    return values[-1] if values else None


def whole_entries(text: str) -> list[AnswerEntry] | None:
    """Return the entries of a finished answer, or None if the reply holds no such answer.

    An empty list is an answer: the model found no values.
    """
    try:
        parsed = [_entries(value) for value in _json_values(text)]
    except RecursionError:
        return None
    answers = [entries for entries in parsed if entries is not None]
    if not answers:
        return None
    return [entry for entries in answers for entry in entries]


def salvage_entries(text: str) -> list[AnswerEntry]:
    """Return the entries that are certainly whole in an answer that was cut off."""
    text = _after_thoughts(text)
    opening = _NONEMPTY_JSON_OPENING.search(text)
    if not opening:
        return []
    text = text[opening.start() :].rstrip("-+.0123456789eE")  # a last number may be unfinished
    try:
        answer = from_json(text.encode(errors="replace"), partial_mode=True, float_mode="decimal")
    except ValueError:
        return []
    listed = _unwrap(answer)
    is_last_object_closed = text.rstrip(", \n]").endswith("}")
    if isinstance(listed, list) and not is_last_object_closed:
        del listed[-1:]
    return _entries(answer) or []


def has_begun_json(text: str) -> bool:
    return "{" in _after_thoughts(text)


def is_unfinished(text: str) -> bool:
    """Say whether an answer stops midway. Some servers cut one off, and still say that it ended."""
    return not _json_values(text) and bool(salvage_entries(text))


def mark_unfinished_thoughts(text: str) -> str:
    """Put `<think>` before a cut-off reply that starts with prose, so that it gives no value.

    Some chat templates put that opening tag in the prompt. A reply that is cut off while the model
    thinks then has no tag at all, and any JSON in it is only a draft.
    """
    starts_as_answer = text.lstrip().startswith(("{", "[", "```"))
    if not text or starts_as_answer or "think>" in text:
        return text
    return f"<think>{text}"


def _after_thoughts(text: str) -> str:
    _, closing_tag, rest = text.partition("</think>")
    if closing_tag:
        return rest
    return "" if text.lstrip().startswith("<think>") else text


def _json_values(text: str) -> list[Any]:
    """Return each JSON object or list of objects in a reply, or none if any is unfinished."""
    text = _after_thoughts(text)
    values = []
    position = 0
    while opening := _JSON_OPENING.search(text, position):
        try:
            value, position = _DECODER.raw_decode(text, opening.start())
        except (ValueError, RecursionError):
            return []  # what lies inside or before an unfinished answer is only a part
        values.append(value)
    return values


def _unwrap(answer: Any) -> Any:
    """Return what is under a key such as "attributes", or else the answer itself."""
    if isinstance(answer, dict):
        return next((answer[key] for key in _LIST_KEYS if key in answer), answer)
    return answer


def _entries(answer: Any) -> list[AnswerEntry] | None:
    """Return the entries of a parsed answer, or None if it has no shape that holds values."""
    answer = _unwrap(answer)
    if isinstance(answer, dict):
        if answer and answer.keys() <= _ERROR_KEYS:
            return None
        is_one_entry = {"name", "value"} <= answer.keys() or "property_name" in answer
        entries = _from_entry_object(answer) if is_one_entry else _from_mapping(answer)
    elif isinstance(answer, list) and all(isinstance(item, dict) for item in answer):
        entries = (entry for item in answer for entry in _from_entry_object(item))
    else:
        return None
    return [entry for entry in entries if entry.name and not _NO_VALUE.fullmatch(entry.value)]


def _from_entry_object(item: dict[str, Any]) -> Iterator[AnswerEntry]:
    """Read the shape that the prompt asks for: {"name": "Power", "value": "2kW"}."""
    name = item.get("name") or item.get("property_name") or item.get("property")
    key = next((key for key in _VALUE_KEYS if key in item), None)
    if name and key:
        yield from _from_values(str(name), item[key], item, is_comma_joined=key != "value")
    elif not name and not key:
        yield from _from_mapping(item)


def _from_mapping(answer: dict[str, Any]) -> Iterator[AnswerEntry]:
    """Read the benchmark's shape, where each name has its values: {"Power": "1kW, 2kW"}."""
    for name, value in answer.items():
        objects = [item for item in _as_list(value) if isinstance(item, dict)]
        is_wrapper = any("value" not in item or "name" in item for item in objects)
        if is_wrapper:  # such as {"data": {"Power": "2kW"}}
            yield from _entries(value) or ()
        else:
            yield from _from_values(name, value, {}, is_comma_joined=True)


def _from_values(
    name: str, values: Any, shared_details: dict[str, Any], is_comma_joined: bool
) -> Iterator[AnswerEntry]:
    """Read one value or a list. Each is plain, or is an object with its own details.

    The details are the fields beside a value: `unit`, `printed`, `variant` and `image`.
    """
    name = name.strip()[:MAX_NAME_CHARS]
    for item in _as_list(values):
        if isinstance(item, dict):
            value = item.get("value")
            details = item
        else:
            value = item
            details = shared_details
        if value is None or isinstance(value, list | dict):
            continue
        text = _clipped(value)
        if is_bare(text):
            text += str(details.get("unit") or "")[:_MAX_UNIT_CHARS]
        printed = _clipped(details.get("printed") or "")
        variant = _clipped(details.get("variant") or "")
        image = _image_number(details.get("image"))
        for piece in _split_if_list(text, is_comma_joined):
            yield AnswerEntry(name, piece, printed, variant, image)


def _split_if_list(text: str, is_comma_joined: bool) -> list[str]:
    """Split a text at its commas, unless it is one English phrase, such as "steel, zinc plated"."""
    pieces = split_values(text)
    if is_comma_joined or not text.isascii() or all(re.search(r"\d", piece) for piece in pieces):
        return with_shared_unit(pieces)
    return [text]


def _image_number(given: object) -> int | None:
    digits = str(given)
    return int(digits) if digits.isdecimal() and len(digits) < 5 else None


def _clipped(value: object) -> str:
    return str(value).strip()[:MAX_VALUE_CHARS]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
