"""Write a file so that it is the old one or the new one, whenever the process dies."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

from reelvec.errors import InputError, ReelvecError


@contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    target = path.resolve()
    try:
        with TemporaryDirectory(dir=target.parent, prefix=".reelvec-") as folder:
            draft = Path(folder, target.name)
            with draft.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
    except OSError as error:
        raise ReelvecError(f"cannot write {path}: {error.strerror or error}") from error


def replace_file(path: Path, chunks: Iterable[bytes]) -> None:
    with whole_file(path) as file:
        file.writelines(chunks)


def hash_of(path: Path) -> str:
    """Return what tells later whether a file is still as it was written."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_writable(path: Path) -> None:
    """Make the file's folder, and raise now what writing it would raise after all the work."""
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a folder")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        TemporaryDirectory(dir=path.parent, prefix=".reelvec-").cleanup()
    except OSError as error:
        raise ReelvecError(f"cannot write {path}: {error.strerror}") from error
