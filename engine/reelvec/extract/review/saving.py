"""Save a review file without writing over anyone's edits."""

import hashlib
import os
from collections.abc import Callable
from contextlib import closing
from itertools import count
from pathlib import Path

from reelvec.extract.output import work_folder
from reelvec.memo import Memo


def save_beside(out: Path, suffix: str, write: Callable[[Path], None]) -> Path:
    """Take the first of OUT.review, OUT.review-2, ... that is free, or is as a run left it."""
    draft = work_folder(out) / f"draft{suffix}"
    write(draft)
    with closing(Memo(work_folder(out))) as memo:
        for number in count(1):
            path = out.with_name(f"{out.stem}.review{f'-{number}' if number > 1 else ''}{suffix}")
            # Excel and LibreOffice mark a file that is open, perhaps with edits not yet saved.
            marks = (f"~${path.name}", f".~lock.{path.name}#")
            is_open = any(path.with_name(mark).exists() for mark in marks)
            is_ours = path.is_file() and memo.get("wrote", _digest(path))
            if not is_open and (is_ours or not os.path.lexists(path)):
                break
        memo.put(True, "wrote", _digest(draft))
    return draft.replace(path)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
