"""Read a user's file, so that whatever is wrong with it names it."""

import csv
import json
import pickle
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from reelvec.errors import InputError, first_line

MAX_TEXT_BYTES = 2 << 30
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
DAMAGED_ARCHIVE = (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)
_DAMAGE = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    OverflowError,
    RecursionError,
    csv.Error,
)


@contextmanager
def reading(place: object) -> Iterator[None]:
    """Whatever is wrong with a file's content becomes an `InputError` that names it."""
    try:
        yield
    except InputError:
        raise
    except UnicodeError as error:
        cause = "it is in another encoding; name that with --encoding, such as gbk or utf-16"
        raise InputError(f"cannot read {place} as text: {cause}") from error
    except json.JSONDecodeError as error:
        raise InputError(f"cannot read {place}: it is not valid JSON: {error}") from error
    except KeyError as error:
        raise InputError(f"cannot read {place}: it has no {error}") from error
    except (*_DAMAGE, *DAMAGED_ARCHIVE, pickle.UnpicklingError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"cannot read {place}: {cause}") from error


def check_size(path: Path, limit: int = MAX_TEXT_BYTES) -> None:
    _check_count(path.stat().st_size, limit)


def read_text(path: Path, encoding: str, limit: int) -> str:
    check_size(path, limit)
    with path.open("rb") as file:
        data = file.read(-1 if path.is_file() else limit + 1)  # a pipe has no size
    _check_count(len(data), limit)
    with _encoding_of(path, encoding) as own:
        return _checked_text(data.decode(own))


@contextmanager
def _encoding_of(path: Path, named: str) -> Iterator[str]:
    """JSON is UTF-8 by its standard, whatever was named for a run's tables and lists."""
    is_json = path.suffix.lower() in JSON_SUFFIXES
    try:
        yield "utf-8-sig" if is_json else named
    except UnicodeError:
        if is_json:
            raise ValueError("JSON must be UTF-8; save it as that") from None
        raise


def _check_count(size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(f"it is past the limit of {limit >> 20:,} MiB")


def _checked_text(text: str) -> str:
    if "\0" in text:  # UTF-16 with no mark is valid UTF-8
        raise UnicodeError
    return text.removeprefix("\ufeff")


def numbered_lines(path: Path, encoding: str = "utf-8-sig") -> Iterator[tuple[int, str]]:
    """Yield the lines that are not blank."""
    check_size(path)
    with _encoding_of(path, encoding) as own, path.open(encoding=own) as file:
        for number, line in enumerate(file, 1):
            if line := _checked_text(line).strip():  # joined files have a mark each
                yield number, line


def json_object(line: str) -> dict[str, Any]:
    if not isinstance(value := json.loads(line), dict):
        raise ValueError("it is not a JSON object")
    return value


def json_lines(path: Path, encoding: str = "utf-8-sig") -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each line's number and object. One bad line fails the file."""
    with reading(path):
        for number, line in numbered_lines(path, encoding):
            try:
                yield number, json_object(line)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", error)
                raise ValueError(
                    f"line {number} is not a JSON object on one line: {cause}"
                ) from None
