"""The identity of an ONNX model, whose weights may lie in files beside it."""

import hashlib
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError


def onnx_digest(path: Path) -> str:
    """Hash the graph and its external weights. Raises `ValueError` or `OSError` for a bad file."""
    try:
        graph = onnx.load_model_from_string(path.read_bytes()).graph
    except DecodeError:
        raise ValueError("it is not an ONNX file") from None
    tensors = [*graph.initializer, *(item.t for node in graph.node for item in node.attribute)]
    names = {e.value for tensor in tensors for e in tensor.external_data if e.key == "location"}
    digest = hashlib.sha256()
    for file in (path, *(path.parent / name for name in sorted(names))):
        if file != path and (".." in file.relative_to(path.parent).parts or not file.is_file()):
            raise ValueError(f"its weights {file.name} are not in a file beside it")
        with file.open("rb") as data:
            digest.update(hashlib.file_digest(data, "sha256").digest())
    return digest.hexdigest()
