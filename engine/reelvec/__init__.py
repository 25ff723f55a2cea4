"""Fast, exact video embedding, search and zero-shot classification."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from reelvec.errors import InputError, MediaError, ModelError, ReelvecError, StoreError, UnknownItem

if TYPE_CHECKING:
    from reelvec.engine import Engine
    from reelvec.media.reader import Frames, read_frames
    from reelvec.results import (
        Captions,
        Classifications,
        Embeddings,
        Failure,
        Hit,
        IndexReport,
        Item,
        Scene,
    )

__version__ = "0.1.0"
__all__ = [
    "Captions",
    "Classifications",
    "Embeddings",
    "Engine",
    "Failure",
    "Frames",
    "Hit",
    "IndexReport",
    "InputError",
    "Item",
    "MediaError",
    "ModelError",
    "ReelvecError",
    "Scene",
    "StoreError",
    "UnknownItem",
    "read_frames",
]

# Left alone, ONNX Runtime and the hub client report usage, and transformers asks a web service to
# convert checkpoints. Each reads its switch when it is imported.
for _switch in (
    "ORT_DISABLE_TELEMETRY",
    "HF_HUB_DISABLE_TELEMETRY",
    "DISABLE_SAFETENSORS_CONVERSION",
):
    os.environ.setdefault(_switch, "1")

# Loaded on first use: a search should not pay for FFmpeg, nor a decoder process for the engine.
_HOMES = {"Engine": "engine", "Frames": "media.reader", "read_frames": "media.reader"}


def __getattr__(name: str) -> Any:
    if name == "extract":
        return import_module("reelvec.extract")
    if name not in __all__:
        raise AttributeError(f"module 'reelvec' has no attribute {name!r}")
    return getattr(import_module(f"reelvec.{_HOMES.get(name, 'results')}"), name)
