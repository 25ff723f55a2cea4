"""Save a review file without writing over anyone's edits."""

import os
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import BinaryIO

from reelvec.extract.cache import open_cache, work_folder
from reelvec.io.writing import atomic_write, file_sha256


def save_beside(out: Path, word: str, suffix: str, write: Callable[[BinaryIO], None]) -> Path:
    """Take the first of OUT.word, OUT.word-2, ... that is free, or is as a run left it."""
    draft = work_folder(out) / f"{word}{suffix}"
    with atomic_write(draft) as file:
        write(file)
    with open_cache(work_folder(out)) as memo:
        for number in count(1):
            path = out.with_name(f"{out.stem}.{word}{f'-{number}' if number > 1 else ''}{suffix}")
            # Excel and LibreOffice mark a file that is open, perhaps with edits not yet saved.
            marks = (f"~${path.name}", f".~lock.{path.name}#")
            is_open = any(path.with_name(mark).exists() for mark in marks)
            is_ours = path.is_file() and memo.get("wrote", file_sha256(path))
            if not is_open and (is_ours or not os.path.lexists(path)):
                break
        memo.put(True, "wrote", file_sha256(draft))
    return draft.replace(path)
