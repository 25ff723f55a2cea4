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
        cause = "it is not in that encoding; name its own with --encoding"
        raise InputError(f"cannot read {place} as text: {cause}") from error
    except KeyError as error:
        raise InputError(f"cannot read {place}: it has no {error}") from error
    except (*_DAMAGE, *DAMAGED_ARCHIVE, pickle.UnpicklingError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"cannot read {place}: {cause}") from error


def check_size(path: Path, limit: int = MAX_TEXT_BYTES) -> None:
    if path.stat().st_size > limit:
        raise ValueError(f"it is past the limit of {limit >> 20:,} MiB")


def numbered_lines(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    """Yield the lines that are not blank."""
    check_size(path)
    with path.open(encoding=encoding) as file:
        for number, line in enumerate(file, 1):
            if "\0" in line:
                raise UnicodeError
            if line := line.removeprefix("\ufeff").strip():  # joined files have a mark each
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
