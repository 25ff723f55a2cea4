"""Arguments that take one value or many. A lone string is never split into its letters."""

import os
from collections.abc import Iterable
from pathlib import Path

from reelvec.errors import InputError

PathLike = str | bytes | os.PathLike[str]
Paths = PathLike | Iterable[PathLike]


def path_text(path: PathLike) -> str:
    """Return a path, URL or id as text."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise InputError(f"a path or an id must be text or a Path, not {path!r:.80}")
    text = os.fsdecode(path)
    if not text:  # as from an unset shell variable; it would resolve to the working folder
        raise InputError("a path is empty")
    if "\0" in text:
        raise InputError(f"{text[:40]!a} cannot be a path: it has a null character")
    return text


def absolute_path(path: PathLike) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path_text(path))))


def path_list(paths: Paths) -> list[str]:
    if isinstance(paths, str | bytes) or not isinstance(paths, Iterable):
        return [path_text(paths)]
    return [path_text(path) for path in paths]


def text_list(texts: str | Iterable[str]) -> list[str]:
    is_one = isinstance(texts, str | bytes) or not isinstance(texts, Iterable)
    listed: list[object] = [texts] if is_one else list(texts)
    return [_checked_text(text) for text in listed]


def _checked_text(text: object) -> str:
    if not isinstance(text, str):
        raise InputError(f"a text must be a string, not {text!r:.80}")
    return text
