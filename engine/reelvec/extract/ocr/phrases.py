"""Labels and values that share a phrase with no colon, as in "额定电压220V,功率3kW"."""

import re
from collections.abc import Iterator

from reelvec.extract.notation import HAN
from reelvec.extract.ocr.figures import figures_in
from reelvec.extract.ocr.labels import LabelMatcher, names_a_measure

_MAX_PHRASE_CHARS = 160
_CLAUSE_END = re.compile(r"(?<!\d)[,;。!]|[,;。!](?!\d)")
# A code or a figure; and after a Chinese word and a space, any word.
_VALUE_START = re.compile(
    rf"(?:^|(?<=[\s={HAN}).])|(?<=[a-z]{{3}})(?=\d))(?<!\d\.)"
    rf"(?:[-+±≤≥<>φ]|(?:[A-Z][-A-Za-z/]*|[AD]C )?\d|(?<=[ .])[A-Z]+$)|(?<=[{HAN}]{{2}} )\S"
)
_WORD = re.compile("[A-Za-z]{4}")
_LINK = re.compile(r"(?:\s(?i:is|of|to|up to|from)|[=为是达约]|可达|高达|[-–])\s*$")
_OPENS_CONDITION = re.compile(r"(?:\b(?i:at|for)|@)\s*$")


def pairs_in_phrase(text: str, labels: LabelMatcher) -> Iterator[tuple[str, str]]:
    """Yield each label in a line with its value: what follows it, or else the figure before it."""
    if len(text) > _MAX_PHRASE_CHARS:
        return
    for clause in _CLAUSE_END.split(text):
        clause = clause.strip()
        pairs = list(_labels_before_values(clause, labels))
        yield from pairs or _label_after_figure(clause, labels)


def _labels_before_values(clause: str, labels: LabelMatcher) -> Iterator[tuple[str, str]]:
    """Yield the pairs of a clause. Words before a value are a label's, even if it is unknown."""
    spans: list[tuple[str, int, int]] = []  # each label, where it starts, and where its value does
    position = 0
    resume = 0
    for value in _VALUE_START.finditer(clause):
        if value.start() < resume:
            continue
        words = clause[position : value.start()]
        label = _LINK.sub("", words).strip(" (")
        resume = _end_of_value(clause, value.start())
        if _OPENS_CONDITION.search(words):  # the label goes on, as in "Load for 1.8g 200kg"
            continue
        if _is_label(label, labels) or (spans and _WORD.search(label)):
            spans.append((label, position, value.start()))
        elif label and not spans and not figures_in(clause[value.start() :]):
            continue
        position = resume
    ends = [label_start for _, label_start, _ in spans[1:]] + [len(clause)]
    for (label, _, start), end in zip(spans, ends, strict=False):
        yield label, clause[start:end].strip()


def _is_label(text: str, labels: LabelMatcher) -> bool:
    """Say whether a text is a label. On a nameplate a unit is one, as in "RPM 1780"."""
    if text.endswith(("&", "/")):
        return False
    return labels.is_label(text) or any(
        len(part) > 1 and names_a_measure(part) for part in text.split("/")
    )


def _end_of_value(clause: str, start: int) -> int:
    for figure in figures_in(clause):
        if figure.start <= start < figure.end:
            return figure.end
    word = re.compile(rf"[{HAN}]+|[^\s{HAN}]+").match(clause, start)
    return word.end() if word else start + 1


def _label_after_figure(clause: str, labels: LabelMatcher) -> Iterator[tuple[str, str]]:
    """Yield the pair in a phrase such as "3.3V power supply"."""
    for figure in figures_in(clause)[-1:]:
        label = clause[figure.end :].strip()
        if figure.unit and label and labels.is_label(label):
            yield label, figure.text
