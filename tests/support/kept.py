"""Models and exports that are kept from one run of the tests to the next, in build/test-cache."""

import hashlib
import shutil
from functools import cache
from pathlib import Path

import pytest
from filelock import FileLock

import reelvec
from reelvec.system import installed_version

_ROOT = Path(__file__).parents[2]
_SOURCES = ("engine/reelvec/models", "engine/reelvec/runtimes", "export")
_LIBRARIES = ("torch", "transformers", "onnx", "onnxscript", "onnxruntime", "openvino")


@cache
def kept_folder():
    """Return a folder that lasts until the code or the libraries that make exports change."""
    key = hashlib.sha256(repr([installed_version(name) for name in _LIBRARIES]).encode())
    for source in _SOURCES:
        for file in sorted((_ROOT / source).rglob("*.py")):
            key.update(file.read_bytes())
    folder = _ROOT / "build/test-cache" / key.hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    for other in folder.parent.iterdir():
        if other != folder:
            shutil.rmtree(other, ignore_errors=True)
    return folder


def exported_tiny_clip(seed, model_cache):
    """Return a tiny CLIP's folder, and copy its exports and trial results into `model_cache`."""
    folder = kept_folder() / f"tiny-{seed}"
    with FileLock(f"{folder}.lock"):
        if not (folder / "done").exists():
            _export_tiny_clip(seed, folder)
            (folder / "done").touch()
    shutil.copytree(folder / "cache", model_cache, dirs_exist_ok=True)
    return str(folder / "model")


def _export_tiny_clip(seed, folder):
    from reelvec_bench.fixtures.models import save_tiny_clip

    model = save_tiny_clip(folder / "model", seed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REELVEC_CACHE", str(folder / "cache"))
        engine = reelvec.Engine(model=model, device="cpu")
        engine.embed_texts("export")
        assert engine.plan.backends
