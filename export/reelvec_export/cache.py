"""Folders of derived files that appear whole or not at all."""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
from xxhash import xxh3_64

_MANIFEST = "checksums.json"


def is_whole(folder: Path, prefix: str = "") -> bool:
    """Say whether `folder` was finished, and its files that start with `prefix` are unchanged."""
    try:
        sums = json.loads((folder / _MANIFEST).read_bytes()).items()
        return all(_checksum(folder / name) == own for name, own in sums if name.startswith(prefix))
    except (OSError, ValueError, AttributeError):
        return False


def ensure(
    folder: Path, build: Callable[[Path], None], *, force: bool = False, prefix: str = ""
) -> Path:
    """Return `folder`, after having `build` fill a stand-in for it unless it is whole already.

    Of several processes, one builds and the others wait. If `build` fails, nothing changes.
    """
    if not force and is_whole(folder, prefix):
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if force or not is_whole(folder, prefix):
            if not force and (folder / _MANIFEST).exists():
                logging.getLogger(__name__).warning("%s is damaged, and is made again", folder)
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
    sums = {file.name: _checksum(file) for file in folder.iterdir()}
    (folder / _MANIFEST).write_text(json.dumps(sums), encoding="utf-8")
    for file in folder.iterdir():
        with file.open("r+b") as handle:
            os.fsync(handle.fileno())


def _checksum(path: Path) -> str:
    """It is fast enough to run whenever a tower is loaded: about 7 GB/s."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxh3_64).hexdigest()
