"""Exporting a torch module to ONNX and TensorRT, and checking that it still computes the same.

Nothing here knows of reelvec's models: any module with one batched input and one output will do.
"""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def no_warnings() -> Iterator[None]:
    """Hide all warnings for a while, whether they go through `warnings` or through `logging`."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)
