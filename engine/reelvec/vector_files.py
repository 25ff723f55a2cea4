"""Write embeddings as NumPy or Parquet files that appear whole or not at all."""

import os
from pathlib import Path
from typing import BinaryIO

import numpy as np

from reelvec.errors import InputError
from reelvec.results import Embeddings
from reelvec.writing import check_writable, whole_file


def check_destination(path: Path) -> None:
    """Raise now what `write_vectors` would otherwise raise after all the encoding."""
    if path.suffix.lower() not in _WRITERS:
        raise InputError(f"cannot write {path}: its name must end in {' or '.join(_WRITERS)}")
    check_writable(path)


def write_vectors(path: Path, embeddings: Embeddings) -> None:
    with whole_file(path) as file:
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
