"""What a user hands to reelvec: arguments that are paths or texts, and text files.

An argument may be one value or many, and a lone string is never split into its letters.

A file is read inside `with reading(path):`. The code within raises a plain `ValueError` that
gives the cause, and `reading` turns it into an `InputError` that also names the file.

A file's encoding is never guessed. A byte order mark decides it, or else the `encoding` argument,
which takes the same forms as `--encoding`: see `named_encodings`.
"""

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
from typing import Any, NamedTuple

from reelvec.errors import InputError, first_line

PathLike = str | bytes | os.PathLike[str]
Paths = PathLike | Iterable[PathLike]

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
MAX_TEXT_BYTES = 2 << 30
ARCHIVE_ERRORS = (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)
# What a parser, or the code that takes its result apart, raises for content that is malformed.
_CONTENT_ERRORS = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    OverflowError,
    RecursionError,
    csv.Error,
    pickle.UnpicklingError,
)
_BYTE_ORDER_MARK = "\ufeff"
_LONGEST_MARK_BYTES = 3
_ALL_FILES = ""  # the key of an encoding that is given with no file's name
_JSON_DECODER = json.JSONDecoder(parse_constant=lambda _: None)  # pandas writes a gap as NaN


def path_text(path: PathLike) -> str:
    """Return a path, a URL or an id as text, or raise `InputError` if it cannot be one."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise InputError(f"a path or an id must be text or a Path, not {path!r:.80}")
    text = os.fsdecode(path)
    if not text:  # as from an unset shell variable; it would resolve to the working folder
        raise InputError("a path is empty")
    if "\0" in text:
        raise InputError(f"{text[:40]!a} cannot be a path: it has a null character")
    return text


def absolute_path(path: PathLike) -> Path:
    """Return a path from the root, with `~` expanded. Symbolic links are not followed."""
    return Path(os.path.abspath(os.path.expanduser(path_text(path))))


def path_list(paths: Paths) -> list[str]:
    """Return one path, or many, as a list of checked texts."""
    return [path_text(path) for path in _one_or_many(paths)]


def text_list(texts: str | Iterable[str]) -> list[str]:
    """Return one string, or many, as a list. Anything else raises `InputError`."""
    listed = _one_or_many(texts)
    for text in listed:
        if not isinstance(text, str):
            raise InputError(f"a text must be a string, not {text!r:.80}")
    return listed


def _one_or_many(values: object) -> list[Any]:
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        return [values]
    return list(values)


@contextmanager
def reading(place: object) -> Iterator[None]:
    """Turn whatever goes wrong in reading a file into an `InputError` that names it.

    `place` is how the message names the file: its path, or "ARCHIVE:MEMBER".
    """
    try:
        yield
    except InputError:
        raise
    except UnicodeError as error:
        file_name = PurePath(str(place)).name.split(":")[-1]
        cause = f"it is in another encoding; name that, as in --encoding {file_name}=gbk"
        raise InputError(f"cannot read {place} as text: {cause}") from error
    except json.JSONDecodeError as error:
        raise InputError(f"cannot read {place}: it is not valid JSON: {error}") from error
    except KeyError as error:
        raise InputError(f"cannot read {place}: it has no {error}") from error
    except (*_CONTENT_ERRORS, *ARCHIVE_ERRORS) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"cannot read {place}: {cause}") from error


def read_text(path: Path, encoding: str, limit: int) -> str:
    """Return the whole text of a file or a pipe, or raise if it has more than `limit` bytes."""
    check_size(path, limit)
    with path.open("rb") as file:
        data = file.read() if path.is_file() else file.read(limit + 1)  # a pipe has no size
    _check_byte_count(len(data), limit)
    return decode_text(data, path.name, encoding)


def decode_text(data: bytes, name: str, encoding: str) -> str:
    """Return the text of the file called `name`, whose bytes are `data`."""
    text = _decode(data, _encoding_for(name, encoding), errors="strict").text
    _refuse_unmarked_utf16(text)
    return text.replace(_BYTE_ORDER_MARK, "")  # files that were joined have a mark each


def numbered_lines(path: Path, encoding: str = "utf-8-sig") -> Iterator[tuple[int, str]]:
    """Yield each line that is not blank, stripped, with its number. The first line is 1."""
    check_size(path)
    with path.open("rb") as file:
        first_bytes = file.peek()[:_LONGEST_MARK_BYTES]
        start = _decode(first_bytes, _encoding_for(path.name, encoding), errors="ignore")
        for number, raw_line in enumerate(io.TextIOWrapper(file, start.encoding), start=1):
            _refuse_unmarked_utf16(raw_line)
            # Files that were joined have a mark each.
            line = raw_line.removeprefix(_BYTE_ORDER_MARK).strip()
            if line:
                yield number, line


def json_lines(path: Path, encoding: str = "utf-8-sig") -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each line's number and object from a JSON Lines file. One bad line fails the file."""
    with reading(path):
        for number, line in numbered_lines(path, encoding):
            try:
                record = json_object(line)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", error)  # less the position within the line
                message = f"line {number} is not a JSON object on one line: {cause}"
                raise ValueError(message) from None
            yield number, record


def json_object(line: str) -> dict[str, Any]:
    """Parse a JSON object, or raise `ValueError`. `NaN` and the infinities become `None`."""
    value = _JSON_DECODER.decode(line)
    if not isinstance(value, dict):
        raise ValueError("it is not a JSON object")
    return value


def check_size(path: Path, limit: int = MAX_TEXT_BYTES) -> None:
    """Raise `ValueError` if a file has more than `limit` bytes."""
    _check_byte_count(path.stat().st_size, limit)


def _check_byte_count(count: int, limit: int) -> None:
    if count > limit:
        raise ValueError(f"it is past the limit of {limit >> 20:,} MiB")


def named_encodings(option: str) -> dict[str, str]:
    """Parse the value of `--encoding` into encodings by file name, in lower case.

    The value is by file, as in "a.csv=gbk,b.json=big5", or for all files, as in "gbk". The latter
    is kept under an empty name.
    """
    encodings: dict[str, str] = {}
    for entry in option.split(","):
        path, _, encoding = entry.strip().rpartition("=")
        file_name = PurePath(path).name.lower()
        if encodings.get(file_name, encoding) != encoding:
            files = path or "all files"
            raise InputError(f"two encodings are named for {files}: write a.csv=gbk,b.csv=big5")
        encodings[file_name] = encoding
    return encodings


def _encoding_for(path: str, option: str) -> str:
    """Return the encoding that the value of `--encoding` gives to a file.

    JSON is UTF-8 by its standard, so the encoding for all files does not apply to it.
    """
    encodings = named_encodings(option)
    file_name = PurePath(path).name.lower()
    encoding = encodings.get(file_name)
    is_json = file_name.removesuffix(".gz").endswith(JSON_SUFFIXES)
    if not encoding and not is_json:
        encoding = encodings.get(_ALL_FILES)
    return encoding or "utf-8-sig"


class _DecodedText(NamedTuple):
    """A text, and the encoding that it was decoded from."""

    text: str
    encoding: str


def _decode(data: bytes, encoding: str, errors: str) -> _DecodedText:
    """Decode bytes as their byte order mark says or, if they have none, as `encoding`."""
    import webencodings

    fallback = webencodings.Encoding(encoding, codecs.lookup(encoding))
    text, used = webencodings.decode(data, fallback, errors)
    return _DecodedText(text, used.name)


def _refuse_unmarked_utf16(text: str) -> None:
    """Raise at a null character, which shows that UTF-16 with no mark was decoded as UTF-8."""
    if "\0" in text:
        raise UnicodeError
