"""Save a review file without writing over anyone's edits."""

import os
from collections.abc import Callable
from contextlib import closing
from itertools import count
from pathlib import Path

from reelvec.extract.output import work_folder
from reelvec.memo import Memo
from reelvec.writing import hash_of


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
            is_ours = path.is_file() and memo.get("wrote", hash_of(path))
            if not is_open and (is_ours or not os.path.lexists(path)):
                break
        memo.put(True, "wrote", hash_of(draft))
    return draft.replace(path)
