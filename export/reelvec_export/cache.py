"""Folders of derived files that appear whole or not at all."""

import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

_MANIFEST = "manifest.json"


def is_whole(folder: Path) -> bool:
    """Say whether `folder` was finished and still has every file at its size."""
    try:
        sizes = json.loads((folder / _MANIFEST).read_bytes())
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False


def ensure(folder: Path, build: Callable[[Path], None], *, force: bool = False) -> Path:
    """Return `folder`, after having `build` fill a stand-in for it unless it is whole already.

    Of several processes, one builds and the others wait. If `build` fails, nothing changes.
    """
    if not force and is_whole(folder):
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if force or not is_whole(folder):
            draft = Path(f"{folder}.partial")
            shutil.rmtree(draft, ignore_errors=True)  # left by a killed build
            draft.mkdir()
            try:
                build(draft)
                _seal(draft)
                shutil.rmtree(folder, ignore_errors=True)
                draft.rename(folder)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
    return folder


def _seal(folder: Path) -> None:
    sizes = {file.name: file.stat().st_size for file in folder.iterdir()}
    (folder / _MANIFEST).write_text(json.dumps(sizes), encoding="utf-8")
    for file in folder.iterdir():
        with file.open("r+b") as handle:
            os.fsync(handle.fileno())
