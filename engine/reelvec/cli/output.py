"""What commands print. Results go to stdout, everything else to stderr."""

import json
import sys
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, redirect_stdout
from dataclasses import asdict
from typing import TypeVar, cast

import typer

from reelvec.results import Failure, Hit, IndexReport, Interrupted

FAILED, WRONG_USAGE, SOME_FAILED, INTERRUPTED = 1, 2, 3, 130
NOTHING_FOUND = "no videos or images were found"
T = TypeVar("T")
_KINDS_SHOWN = 12


def printable(text: str) -> str:
    """Escape what a terminal would act on or could not show, such as a file name's line break."""
    return "".join(c if c.isprintable() or _is_spacing(c) else ascii(c)[1:-1] for c in text)


def _is_spacing(character: str) -> bool:
    """macOS names a screenshot with a narrow space, and emoji and Persian have joiners."""
    return character in "\u200c\u200d" or unicodedata.category(character) == "Zs"


def say(line: str) -> None:
    encoding = sys.stdout.encoding
    print(printable(line).encode(encoding, "backslashreplace").decode(encoding))


def note(line: str) -> None:
    print(printable(line), file=sys.stderr)


def fail(message: str) -> None:
    note(f"error: {message}")


def print_json(value: object) -> None:
    print(json.dumps(value, default=asdict, allow_nan=False), flush=True)


def print_fields(fields: Mapping[str, object], as_json: bool) -> None:
    if as_json:
        return print_json(fields)
    width = max(map(len, fields))
    for name, value in fields.items():
        text = ", ".join(map(str, value)) if isinstance(value, list) else value
        say(f"{name.replace('_', ' '):<{width}}  {text}")
    return None


def print_grid(grid: Sequence[Sequence[str]], title: str | None = None) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table(*grid[0], title=title, title_justify="left", box=None, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for row in grid[1:]:
        table.add_row(*map(printable, row))
    Console(markup=False, emoji=False, width=None if sys.stdout.isatty() else 250).print(table)
    print()


def print_hits(hits: Sequence[Hit]) -> None:
    for hit in hits:
        minutes, tenths = divmod(round(hit.seconds * 10), 600)
        say(f"{hit.score:6.3f}  {minutes:3d}:{tenths / 10:04.1f}  {hit.path}")


def print_report(report: IndexReport) -> None:
    say(
        f"{report.added} added, {report.unchanged} unchanged, {report.removed} removed, "
        f"{len(report.failed)} failed; {report.frames_encoded} frames encoded"
    )


def note_passed_over(counts: Mapping[str, int]) -> None:
    kinds = [f"{count:,} {kind}" for kind, count in counts.items()]
    if rest := sum(list(counts.values())[_KINDS_SHOWN:]):
        kinds[_KINDS_SHOWN:] = [f"{rest:,} others"]
    if kinds:
        note(f"passed over: {', '.join(kinds)}")


def results_only() -> AbstractContextManager[object]:
    """Within it, what a library prints goes to stderr. Ray announces a node's death on stdout."""
    return redirect_stdout(sys.stderr)


def until_interrupted(run: Callable[[], T]) -> tuple[T, bool]:
    """Return a run's result, or the part that was finished at Ctrl-C, and whether it is whole."""
    try:
        return run(), True
    except Interrupted as stop:
        return cast(T, stop.finished), False


def finish(failed: Sequence[Failure], whole: bool = True) -> None:
    """List the inputs that failed, and leave with the status that fits."""
    for failure in failed:
        note(f"failed: {failure.path}: {failure.reason}")
    if not whole:
        note("interrupted; finished work is kept")
    raise typer.Exit(INTERRUPTED if not whole else SOME_FAILED if failed else 0)
