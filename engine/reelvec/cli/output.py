"""What commands print, and the exit status that they end with.

Results go to stdout, through `say` and the `print_` functions. Everything else goes to stderr,
through `note` and `fail`.
"""

import json
import sys
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, redirect_stdout
from dataclasses import asdict
from typing import NoReturn, TypeVar, cast

import typer

from reelvec.results import Failure, Hit, IndexReport, Interrupted

# The exit statuses.
DONE = 0
FAILED = 1
WRONG_USAGE = 2
SOME_FAILED = 3  # done, but some of the inputs failed
INTERRUPTED = 130

NOTHING_FOUND = "no videos or images were found"
_MAX_KINDS_SHOWN = 12
_PIPED_TABLE_WIDTH = 250  # columns
_JOINERS = "\u200c\u200d"

_Result = TypeVar("_Result")


def printable(text: str) -> str:
    """Escape what a terminal would act on or could not show, such as a file name's line break."""
    return "".join(char if _is_safe_to_print(char) else ascii(char).strip("'") for char in text)


def _is_safe_to_print(character: str) -> bool:
    # macOS names a screenshot with a narrow space, and emoji and Persian have joiners.
    return (
        character.isprintable() or character in _JOINERS or unicodedata.category(character) == "Zs"
    )


def say(line: str) -> None:
    """Print a line of results on stdout. What its encoding cannot hold is escaped."""
    encoding = sys.stdout.encoding
    print(printable(line).encode(encoding, "backslashreplace").decode(encoding))


def note(line: str) -> None:
    """Print a remark on stderr."""
    print(printable(line), file=sys.stderr)


def fail(message: str) -> None:
    """Print an error on stderr. The caller still has to exit."""
    note(f"error: {message}")


def print_json(value: object) -> None:
    """Print a value as one line of JSON, in which a dataclass is an object."""
    print(json.dumps(value, default=asdict, allow_nan=False), flush=True)


def print_fields(fields: Mapping[str, object], as_json: bool) -> None:
    """Print names and their values, in two columns or as a JSON object."""
    if as_json:
        print_json(fields)
        return
    name_width = max(map(len, fields))
    for name, value in fields.items():
        label = name.replace("_", " ")
        text = ", ".join(map(str, value)) if isinstance(value, list) else value
        say(f"{label:<{name_width}}  {text}")


def print_grid(grid: Sequence[Sequence[str]], title: str | None = None) -> None:
    """Print a table whose first row is its header, and a blank line."""
    from rich.console import Console
    from rich.table import Table

    header, *rows = grid
    table = Table(*header, title=title, title_justify="left", box=None, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*map(printable, row))
    width = None if sys.stdout.isatty() else _PIPED_TABLE_WIDTH
    Console(markup=False, emoji=False, width=width).print(table)
    print()


def print_hits(hits: Sequence[Hit]) -> None:
    """Print a line for each hit of a search: its score, its best moment, its scene and its path."""
    for hit in hits:
        scene = f"{_clock(hit.start_seconds)}-{_clock(hit.end_seconds)}"
        say(f"{hit.score:6.3f}  {_clock(hit.seconds):>8}  {scene:>15}  {hit.path}")


def _clock(seconds: float) -> str:
    """Return a time as minutes and seconds, such as 1:05.3."""
    minutes, tenths = divmod(round(seconds * 10), 600)
    return f"{minutes}:{tenths / 10:04.1f}"


def print_index_report(report: IndexReport) -> None:
    """Print in one line what a run changed in a store."""
    say(
        f"{report.added} added, {report.unchanged} unchanged, {report.removed} removed, "
        f"{len(report.failed)} failed; {report.frames_encoded} frames encoded"
    )


def note_passed_over(counts: Mapping[str, int]) -> None:
    """Say how many files of each kind were passed over, if any were."""
    kinds = list(counts)
    parts = [f"{counts[kind]:,} {kind}" for kind in kinds[:_MAX_KINDS_SHOWN]]
    others = sum(counts[kind] for kind in kinds[_MAX_KINDS_SHOWN:])
    if others:
        parts.append(f"{others:,} others")
    if parts:
        note(f"passed over: {', '.join(parts)}")


def note_failures(failures: Sequence[Failure]) -> None:
    """List the inputs that failed, each with its cause."""
    for failure in failures:
        note(f"failed: {failure.path}: {failure.reason}")


def results_only() -> AbstractContextManager[object]:
    """Return a context that keeps stdout for results, by sending what is printed in it to stderr.

    Ray, for one, announces a node's death on stdout.
    """
    return redirect_stdout(sys.stderr)


def until_interrupted(run: Callable[[], _Result]) -> tuple[_Result, bool]:
    """Return a run's result, and whether Ctrl-C stopped it. If so, the result is the part done."""
    try:
        return run(), False
    except Interrupted as interruption:
        return cast(_Result, interruption.finished), True


def finish(failures: Sequence[Failure], *, interrupted: bool = False) -> NoReturn:
    """List the inputs that failed, and exit with the status that fits."""
    note_failures(failures)
    if interrupted:
        note("interrupted; finished work is kept")
        raise typer.Exit(INTERRUPTED)
    raise typer.Exit(SOME_FAILED if failures else DONE)
