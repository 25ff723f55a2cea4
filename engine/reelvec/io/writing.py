"""Write a file so that it is the old one or the new one, whenever the process dies."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO

import numpy as np

from reelvec.errors import InputError, ReelvecError
from reelvec.results import Embeddings


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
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
    with atomic_write(path) as file:
        file.writelines(chunks)


def file_sha256(path: Path) -> str:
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


# MERGED: Write embeddings as NumPy or Parquet files that appear whole or not at all.


def check_vector_path(path: Path) -> None:
    """Raise now what `write_vectors` would otherwise raise after all the encoding."""
    if path.suffix.lower() not in _WRITERS:
        raise InputError(f"cannot write {path}: its name must end in {' or '.join(_WRITERS)}")
    check_writable(path)


def write_vectors(path: Path, embeddings: Embeddings) -> None:
    with atomic_write(path) as file:
        _WRITERS[path.suffix.lower()](file, embeddings)


def _write_npz(file: BinaryIO, embeddings: Embeddings) -> None:
    np.savez(file, paths=np.array(embeddings.paths, str), vectors=embeddings.vectors)


def _write_parquet(file: BinaryIO, embeddings: Embeddings) -> None:
    import pyarrow
    from pyarrow import parquet

    # Parquet strings are UTF-8, which a file name need not be.
    paths = [os.fsencode(path).decode(errors="backslashreplace") for path in embeddings.paths]
    width = embeddings.vectors.shape[1]
    vectors = pyarrow.FixedSizeListArray.from_arrays(embeddings.vectors.ravel(), width)
    parquet.write_table(pyarrow.table({"path": paths, "vector": vectors}), file)


_WRITERS = {".npz": _write_npz, ".parquet": _write_parquet}


# MERGED: The HTML pages' templates. All text in them is escaped.


def load_template(path: str) -> Any:
    """`path` starts at the package. A report extends report.html."""
    from jinja2 import Environment, PackageLoader

    loader = PackageLoader("reelvec", ".")
    return Environment(loader=loader, autoescape=True, lstrip_blocks=True).get_template(path)
