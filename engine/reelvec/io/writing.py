"""The files that reelvec writes for a user: atomic writes, vector files and HTML pages.

A write is atomic when the path holds the whole old file or the whole new one, whenever the
process dies.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, BinaryIO

from reelvec.errors import InputError, ReelvecError

if TYPE_CHECKING:
    from jinja2 import Template

    from reelvec.results import Embeddings

_DRAFT_FOLDER_PREFIX = ".reelvec-"


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a new file, which takes the place of `path` only if the block ends without an error."""
    target = path.resolve()
    try:
        with TemporaryDirectory(dir=target.parent, prefix=_DRAFT_FOLDER_PREFIX) as folder:
            draft = Path(folder, target.name)
            with draft.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
    except OSError as error:
        raise ReelvecError(f"cannot write {path}: {error.strerror or error}") from error


def replace_file(path: Path, chunks: Iterable[bytes]) -> None:
    """Write `chunks` to `path` atomically."""
    with atomic_write(path) as file:
        file.writelines(chunks)


def check_writable(path: Path) -> None:
    """Make a file's folder, and raise now what writing the file would raise after all the work."""
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a folder")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        TemporaryDirectory(dir=path.parent, prefix=_DRAFT_FOLDER_PREFIX).cleanup()
    except OSError as error:
        raise ReelvecError(f"cannot write {path}: {error.strerror}") from error


def file_sha256(path: Path) -> str:
    """Return a file's SHA-256 in hex, which tells later whether it is still as it was written."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_vectors(path: Path, embeddings: "Embeddings") -> None:
    """Write paths and their vectors atomically, as NumPy's .npz or as Parquet, by the suffix."""
    write = _VECTOR_WRITERS[path.suffix.lower()]
    with atomic_write(path) as file:
        write(file, embeddings)


def check_vector_path(path: Path) -> None:
    """Raise now what `write_vectors` would raise after all the encoding."""
    if path.suffix.lower() not in _VECTOR_WRITERS:
        suffixes = " or ".join(_VECTOR_WRITERS)
        raise InputError(f"cannot write {path}: its name must end in {suffixes}")
    check_writable(path)


def _write_npz(file: BinaryIO, embeddings: "Embeddings") -> None:
    import numpy as np

    np.savez(file, paths=np.array(embeddings.paths, str), vectors=embeddings.vectors)


def _write_parquet(file: BinaryIO, embeddings: "Embeddings") -> None:
    import pyarrow
    from pyarrow import parquet

    # Parquet strings are UTF-8, which a file name need not be.
    paths = [os.fsencode(path).decode(errors="backslashreplace") for path in embeddings.paths]
    dimension = embeddings.vectors.shape[1]
    vectors = pyarrow.FixedSizeListArray.from_arrays(embeddings.vectors.ravel(), dimension)
    parquet.write_table(pyarrow.table({"path": paths, "vector": vectors}), file)


_VECTOR_WRITERS = {".npz": _write_npz, ".parquet": _write_parquet}


def load_template(path: str) -> "Template":
    """Return the Jinja template of an HTML page. It escapes all the text that it is given.

    `path` starts at the package's root. The template of a report extends "io/report.html".
    """
    from jinja2 import Environment, PackageLoader

    loader = PackageLoader("reelvec", ".")
    return Environment(loader=loader, autoescape=True, lstrip_blocks=True).get_template(path)
