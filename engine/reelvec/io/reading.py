"""Read a user's file, so that whatever is wrong with it names it."""

import codecs
import csv
import io
import json
import os
import pickle
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import Any

from reelvec.errors import InputError, first_line

MAX_TEXT_BYTES = 2 << 30
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
ARCHIVE_ERRORS = (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)
_DAMAGE = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    OverflowError,
    RecursionError,
    csv.Error,
)
_JSON = json.JSONDecoder(parse_constant=lambda _: None)  # NaN is how pandas writes a gap
_MARK_BYTES = 3  # of the longest byte order mark


@contextmanager
def reading(place: object) -> Iterator[None]:
    """Whatever is wrong with a file's content becomes an `InputError` that names it."""
    try:
        yield
    except InputError:
        raise
    except UnicodeError as error:
        name = PurePath(str(place)).name.rpartition(":")[2]  # a zip's member follows a colon
        cause = f"it is in another encoding; name that, as in --encoding {name}=gbk"
        raise InputError(f"cannot read {place} as text: {cause}") from error
    except json.JSONDecodeError as error:
        raise InputError(f"cannot read {place}: it is not valid JSON: {error}") from error
    except KeyError as error:
        raise InputError(f"cannot read {place}: it has no {error}") from error
    except (*_DAMAGE, *ARCHIVE_ERRORS, pickle.UnpicklingError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"cannot read {place}: {cause}") from error


def check_size(path: Path, limit: int = MAX_TEXT_BYTES) -> None:
    _check_count(path.stat().st_size, limit)


def read_text(path: Path, encoding: str, limit: int) -> str:
    check_size(path, limit)
    with path.open("rb") as file:
        data = file.read(-1 if path.is_file() else limit + 1)  # a pipe has no size
    _check_count(len(data), limit)
    return decode_text(data, path.name, encoding)


def decode_text(data: bytes, name: str, encoding: str) -> str:
    """Return the text of the file `name`. `encoding` is as for `named_encodings`."""
    text = _checked_text(_decode(data, _encoding_of(name, encoding), "strict")[0])
    return text.replace("\ufeff", "")  # joined files have a mark each


def _decode(data: bytes, encoding: str, errors: str) -> tuple[str, str]:
    """Return the text and its encoding, which is the one that a byte order mark names, if any."""
    import webencodings

    fallback = webencodings.Encoding(encoding, codecs.lookup(encoding))
    text, used = webencodings.decode(data, fallback, errors)
    return text, used.name


def named_encodings(option: str) -> dict[str, str]:
    """Read "gbk", which is kept under an empty name, or "a.csv=gbk,b.json=big5"."""
    named: dict[str, str] = {}
    for entry in option.split(","):
        name, _, encoding = entry.strip().rpartition("=")
        if named.setdefault(PurePath(name).name.lower(), encoding) != encoding:
            files = name or "all files"
            raise InputError(f"two encodings are named for {files}: write a.csv=gbk,b.csv=big5")
    return named


def _encoding_of(name: str, option: str) -> str:
    """JSON is UTF-8 by its standard, so it takes another encoding only by its own name."""
    named, name = named_encodings(option), PurePath(name).name.lower()
    is_json = name.removesuffix(".gz").endswith(JSON_SUFFIXES)
    return named.get(name) or (not is_json and named.get("")) or "utf-8-sig"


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
    with path.open("rb") as file:
        start = file.peek()[:_MARK_BYTES]
        _, used = _decode(start, _encoding_of(path.name, encoding), "ignore")
        for number, line in enumerate(io.TextIOWrapper(file, used), 1):
            if line := _checked_text(line).strip():  # joined files have a mark each
                yield number, line


def json_object(line: str) -> dict[str, Any]:
    if not isinstance(value := _JSON.decode(line), dict):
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


# MERGED: Arguments that take one value or many. A lone string is never split into its letters.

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
    return [_require_string(text) for text in listed]


def _require_string(text: object) -> str:
    if not isinstance(text, str):
        raise InputError(f"a text must be a string, not {text!r:.80}")
    return text
