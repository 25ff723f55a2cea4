"""A folder's list of checksums, which shows that it was finished and has not changed since."""

import hashlib
import json
import os
from pathlib import Path

from xxhash import xxh3_64

CHECKSUMS = "checksums.json"


def seal(folder: Path) -> None:
    """Write the list of checksums, and flush every file to the disk. Subfolders are left out."""
    files = [file for file in folder.iterdir() if file.is_file()]
    checksums = {file.name: _checksum(file) for file in files}
    (folder / CHECKSUMS).write_text(json.dumps(checksums), encoding="utf-8")
    for file in (*files, folder / CHECKSUMS):
        with file.open("r+b") as handle:
            os.fsync(handle.fileno())


def is_whole(folder: Path, unchecked: tuple[str, ...] = ()) -> bool:
    """Say whether a folder was sealed, and its files are unchanged.

    `unchecked` is how the names of some files start, which the caller checks or does not read.
    """
    try:
        checksums = json.loads((folder / CHECKSUMS).read_bytes())
        return all(
            _checksum(folder / name) == expected
            for name, expected in checksums.items()
            if not name.startswith(unchecked)
        )
    except (OSError, ValueError, AttributeError):
        return False


def _checksum(path: Path) -> str:
    """Hash a file at about 7 GB/s, which is fast enough to do whenever a tower is loaded."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxh3_64).hexdigest()
