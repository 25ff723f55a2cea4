"""Put a report's files in a folder, which never holds parts of two, and loses no earlier one."""

import shutil
from collections.abc import Iterable, Mapping
from itertools import count
from pathlib import Path

from filelock import FileLock

from reelvec.errors import InputError, ReelvecError
from reelvec.io.writing import check_writable, replace_file

RESULTS = "results.json"  # the first to go and the last to come, so the report is whole with it
NAMES = (RESULTS, "report.html", "misses.html", "results.csv", "results.md", "predictions.jsonl")
_DRAFT = ".reelvec-draft"  # while it is there, the files beside it are ours, whole or not


def check_folder(out: Path) -> None:
    """Before the work, not after it. Anyone else's files are left alone."""
    ours = out / RESULTS
    is_ours = b'"reelvec":' in ours.read_bytes() if ours.is_file() else (out / _DRAFT).is_dir()
    if not is_ours and (taken := next((n for n in NAMES if (out / n).exists()), None)):
        raise InputError(f"{out / taken} is there, and is not a report: choose another folder")
    check_writable(ours)


def publish(out: Path, files: Mapping[str, Iterable[str]]) -> Path | None:
    """Return where the report that was there has gone."""
    draft = out / _DRAFT
    try:
        with FileLock(out / ".reelvec.lock"):
            draft.mkdir(exist_ok=True)
            for name in NAMES:
                texts = files[name]
                replace_file(draft / name, (t.encode(errors="backslashreplace") for t in texts))
            earlier = _keep_earlier(out) if (out / RESULTS).exists() else None
            for name in NAMES:
                (out / name).unlink(missing_ok=True)
            for name in reversed(NAMES):
                (draft / name).rename(out / name)
            shutil.rmtree(draft)
    except OSError as error:
        raise ReelvecError(f"cannot write the report to {out}: {error.strerror}") from error
    return earlier


def _keep_earlier(out: Path) -> Path:
    (copy := out / _DRAFT / "earlier").mkdir(exist_ok=True)
    for name in NAMES:
        if (out / name).exists():
            with (out / name).open("rb") as file:
                replace_file(copy / name, file)
    (out / "earlier").mkdir(exist_ok=True)
    places = (out / "earlier" / str(number) for number in count(1))
    return copy.rename(next(place for place in places if not place.exists()))
