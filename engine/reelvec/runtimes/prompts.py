"""Prompts, which are the sentences that stand for class labels, and the checks on any text."""

import re
from collections.abc import Sequence

from reelvec.errors import InputError

DEFAULT_TEMPLATE = "a video of {}"
QA_PROMPT = "Question: {question} Answer: {answer}"
MAX_TEXT_CHARACTERS = 100_000  # models read far fewer: 64 or 77 tokens
# "ApplyEyeMakeup" and "BMXRiding" are several words; "iPhone" and "DVDs" are one.
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=\w[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")


def label_words(label: str) -> str:
    """Turn an identifier such as ApplyEyeMakeup or brush_hair into words. Phrases are kept."""
    label = label.strip()
    if " " in label:
        return label.replace("_", " ")
    words = _CAMEL_CASE_BOUNDARY.sub(" ", label).replace("_", " ").split()
    return " ".join(words).lower() if len(words) > 1 else label


def label_prompts(labels: Sequence[str], templates: Sequence[str]) -> list[str]:
    """Return every template filled with the first label, then with the second, and so on."""
    if not labels:
        raise InputError("there are no labels to classify with")
    if not templates:
        raise InputError("there are no templates to classify with")
    for template in templates:
        if "{}" not in template:
            raise InputError(f"the template {template!r} has no {{}} to stand for the label")
    prompts = []
    for label in labels:
        check_text(label, "a label", blank=False)
        words = label_words(label)
        prompts += [template.replace("{}", words) for template in templates]
    return prompts


def check_text(text: str, what: str, *, blank: bool) -> None:
    """Raise `InputError` for a text that no model can be given.

    `what` names the text in the message. `blank` says whether it may be empty or all spaces.
    """
    if not isinstance(text, str):
        raise InputError(f"{what} must be a string, not {type(text).__name__}")
    if len(text) > MAX_TEXT_CHARACTERS:
        limit = f"{MAX_TEXT_CHARACTERS:,}"
        raise InputError(f"{what} is too long: {len(text):,} characters, and the limit is {limit}")
    if not blank and not text.strip():
        raise InputError(f"{what} is empty")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{what} is not valid Unicode: {text[:40]!a}") from None
