"""An exported text tower on a CPU, whichever library runs its graph."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reelvec.models.model import EmbeddingModel
from reelvec.progress import Progress
from reelvec.runtimes.exports import DamagedTable, TokenTable, export_towers, text_graph
from reelvec.runtimes.quantised import int8_graph

TextGraph = Callable[[dict[str, NDArray[Any]]], NDArray[np.float32]]  # takes `TokenTable.feed`


class ExportedTextTower:
    """A token table and the graph that it feeds. `load` opens that graph on the first call."""

    def __init__(
        self,
        model: EmbeddingModel,
        in_int8: bool,
        load: Callable[[Path], TextGraph],
        progress: Progress,
    ) -> None:
        self._model = model
        self._in_int8 = in_int8
        self._load = load
        self._progress = progress
        self._parts: tuple[TokenTable, TextGraph] | None = None
        self._lock = threading.Lock()

    def __call__(self, ids: NDArray[np.int64]) -> NDArray[np.float32]:
        table, graph = self._open()
        try:
            feed = table.feed(ids)
        except DamagedTable:
            table, graph = self._open(repair=True)
            feed = table.feed(ids)
        return graph(feed)

    def _open(self, repair: bool = False) -> tuple[TokenTable, TextGraph]:
        """`repair` checks every file whole, and exports again if need be."""
        with self._lock:
            if self._parts is None or repair:
                needed = "table" if self._in_int8 else "text"
                export = export_towers(
                    self._model, self._progress, towers="both" if repair else needed
                )
                if self._in_int8:
                    path = int8_graph(self._model, "text", self._progress)
                else:
                    path = text_graph(export)
                self._parts = (TokenTable(export), self._load(path))
            return self._parts
