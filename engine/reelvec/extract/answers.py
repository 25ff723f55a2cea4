"""Take values out of a model's answer, in any of the shapes that models use, whole or cut off."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from jiter import from_json

from reelvec.extract.matching import MAX_VALUE_CHARS
from reelvec.extract.notation import is_bare, split_values, with_shared_unit

_LISTS = ("attributes", "cpv_results", "properties", "results")
_NOTHING = re.compile(
    r"[\W_]*|n/?a|null|unknown|not (shown|visible|specified|available|found|provided|mentioned)"
    r"|未知|不详|暂无|未(提供|显示|标注|注明|提及|找到)",
    re.I,
)
_OPENING = re.compile(r'\{\s*["}]|\[\s*(?:\]|\{\s*["}]|\{\s*$)')
# Numbers stay text, or 1.10 would come back as 1.1.
_DECODER = json.JSONDecoder(
    parse_float=str, parse_int=str, parse_constant=lambda _: None, strict=False
)


class Entry(NamedTuple):
    name: str
    value: str
    printed: str = ""
    variant: str = ""
    image: int | None = None


def json_answer(text: str) -> Any:
    """Return the last object or list of objects, past any thoughts, prose or code fence."""
    return next(reversed(_json_values(text)), None)


def whole_entries(text: str) -> list[Entry] | None:
    """None unless the text holds finished JSON with values in it, or with none on purpose."""
    try:
        found = [own for own in map(entries, _json_values(text)) if own is not None]
    except RecursionError:
        return None
    return [entry for own in found for entry in own] if found else None


def _json_values(text: str) -> list[Any]:
    text, values, at = _after_thoughts(text), [], 0
    while start := _OPENING.search(text, at):
        try:
            value, at = _DECODER.raw_decode(text, start.start())
        except (ValueError, RecursionError):
            return []  # what lies inside or before an unfinished answer is only a part
        values.append(value)
    return values


def has_begun(text: str) -> bool:
    return "{" in _after_thoughts(text)


def is_unfinished(text: str) -> bool:
    """Some servers cut an answer off and still say that it stopped."""
    return not _json_values(text) and bool(salvage(text))


def entries(answer: Any) -> list[Entry] | None:
    """None if the answer has no shape that holds values."""
    if isinstance(answer, dict):
        answer = next((answer[key] for key in _LISTS if key in answer), answer)
    if isinstance(answer, dict) and answer and answer.keys() <= {"error", "message", "code"}:
        return None
    if isinstance(answer, dict) and not (
        {"name", "value"} <= answer.keys() or "property_name" in answer
    ):
        found = _from_names(answer)
    else:
        listed = [answer] if isinstance(answer, dict) else answer
        if not isinstance(listed, list) or not all(isinstance(item, dict) for item in listed):
            return None
        found = (entry for item in listed for entry in _from_object(item))
    return [entry for entry in found if entry.name and not _NOTHING.fullmatch(entry.value)]


def salvage(text: str) -> list[Entry]:
    """Return what is certainly whole in an answer that was cut off: 12 may have been 125."""
    text = _after_thoughts(text)
    if not (start := re.search(r'\{\s*"|\[\s*\{', text)):
        return []
    text = text[start.start() :].rstrip("-+.0123456789eE")
    try:
        answer = from_json(text.encode(errors="replace"), partial_mode=True, float_mode="decimal")
    except ValueError:
        return []
    listed = (
        next((answer[k] for k in _LISTS if k in answer), None) if type(answer) is dict else answer
    )
    if isinstance(listed, list) and not text.rstrip(", \n]").endswith("}"):
        del listed[-1:]
    return entries(answer) or []


def with_thoughts_marked(text: str) -> str:
    """Open the thoughts of a reply that was cut off, where the prompt held their opening tag.

    Such a reply starts with prose, and any JSON in it is a draft.
    """
    is_answer = text.lstrip().startswith(("{", "[", "```"))
    return text if is_answer or "think>" in text or not text else f"<think>{text}"


def _after_thoughts(text: str) -> str:
    _, ended, rest = text.partition("</think>")
    return rest if ended else "" if text.lstrip().startswith("<think>") else text


def _from_object(item: dict[str, Any]) -> Iterator[Entry]:
    name = item.get("name") or item.get("property_name") or item.get("property")
    key = next((key for key in ("value", "property_value", "values") if key in item), None)
    if name and key:
        yield from _from_value(str(name), item[key], item, joined=key != "value")
    elif not (name or key):
        yield from _from_names(item)


def _from_names(answer: dict[str, Any]) -> Iterator[Entry]:
    """The benchmark's own shape: each name has its values, joined by commas."""
    for name, value in answer.items():
        inner = [
            own for own in (value if isinstance(value, list) else [value]) if isinstance(own, dict)
        ]
        if any("value" not in own or "name" in own for own in inner):  # a wrapper, such as "data"
            yield from entries(value) or ()
        else:
            yield from _from_value(name, value, {}, joined=True)


def _from_value(name: str, value: Any, item: dict[str, Any], joined: bool) -> Iterator[Entry]:
    for one in value if isinstance(value, list) else [value]:
        details = one if isinstance(one, dict) else item
        one = details.get("value") if isinstance(one, dict) else one
        if one is None or isinstance(one, list | dict):
            continue
        text = str(one).strip()[:MAX_VALUE_CHARS]
        text += str(details.get("unit") or "")[:20] if is_bare(text) else ""
        pieces = split_values(text)
        is_list = joined or not text.isascii() or all(re.search(r"\d", piece) for piece in pieces)
        image = str(details.get("image"))
        printed, variant = (
            str(details.get(key) or "").strip()[:MAX_VALUE_CHARS] for key in ("printed", "variant")
        )
        number = int(image) if image.isdecimal() and len(image) < 5 else None
        for piece in with_shared_unit(pieces) if is_list else [text]:
            yield Entry(name.strip()[:200], piece, printed, variant, number)
