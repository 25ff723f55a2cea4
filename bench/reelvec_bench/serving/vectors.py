"""Clustered unit vectors, shaped as embeddings are: topics of unequal size around a common mean."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as arrow
from numpy.typing import NDArray
from pyarrow import parquet

from reelvec_kernels import unit_length

_BLOCK = 20_000


class Topics:
    """Within a topic, vectors vary along a tenth of the dimensions, and a little along all."""

    def __init__(self, width: int, count: int = 1000) -> None:
        random, self._width = np.random.default_rng(0), width
        mean = unit_length(random.normal(size=(1, width)))
        self._centres = 0.6 * mean + 0.55 * unit_length(random.normal(size=(count, width)))
        self._axes = unit_length(random.normal(size=(max(2, width // 10), width)))
        self._shares = (shares := 1 / np.sqrt(np.arange(1, count + 1))) / shares.sum()

    def draw(self, rows: int, seed: int) -> NDArray[np.float32]:
        random, axes = np.random.default_rng(seed), len(self._axes)
        vectors = self._centres[random.choice(len(self._centres), rows, p=self._shares)]
        vectors += random.standard_normal((rows, axes), np.float32) @ (self._axes * 0.5 / axes**0.5)
        vectors += random.standard_normal(vectors.shape, np.float32) * (0.3 / self._width**0.5)
        return unit_length(vectors)

    def blocks(self, rows: int) -> Iterator[NDArray[np.float32]]:
        for start in range(0, rows, _BLOCK):
            yield self.draw(min(_BLOCK, rows - start), 1000 + start)


def write_parquet(path: Path, blocks: Iterator[NDArray[np.float32]], first: int = 0) -> Path:
    """Row n has the id vn, and the metadata `hundredth`: n modulo 100."""
    writer = None
    for block in blocks:
        numbers = np.arange(first, first := first + len(block))
        vectors = arrow.FixedSizeListArray.from_arrays(block.ravel(), block.shape[1])
        ids = [f"v{number}" for number in numbers]
        table = arrow.table({"id": ids, "vector": vectors, "hundredth": numbers % 100})
        writer = writer or parquet.ParquetWriter(path, table.schema, use_dictionary=False)
        writer.write_table(table)
    assert writer
    writer.close()
    return path
