"""What changed between two saved runs of one benchmark."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from reelvec.errors import InputError
from reelvec.io.reading import reading

_MARGIN = 0.1
_COSINE_MARGIN = 0.0005
_MUST_MATCH = ("benchmark", "settings", "clips")
_FREE_SETTINGS = ("repeats", "batches", "peers")  # they choose what is measured, and not its work


def read_old(path: Path, benchmark: str) -> dict[str, Any]:
    with reading(path):
        old = json.loads(path.read_text("utf-8-sig"))
    if not isinstance(old, dict) or old.get("benchmark") != benchmark:
        raise InputError(f"{path} was not saved by `reelvec bench {benchmark}`")
    return old


def compare(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """A time has changed if its median moved by a tenth and the two runs' spreads do not meet."""
    changes: dict[str, list[str]] = {"regressions": [], "improvements": []}
    before, compared = dict(_figures(old)), 0
    for place, now in _figures(new):
        then, name = before.get(place), " / ".join(place)
        if then is None:
            continue
        compared += 1
        if "cosine" in place[-1]:
            worse, better = now[0] < then[0] - _COSINE_MARGIN, now[0] > then[0] + _COSINE_MARGIN
            text = f"{name}: {then[0]:.4f} to {now[0]:.4f}"
        else:
            ratio = now[0] / then[0]
            worse = ratio > 1 + _MARGIN and min(now) > max(then)
            better = ratio < 1 / (1 + _MARGIN) and max(now) < min(then)
            text = f"{name}: {then[0]:g} to {now[0]:g} ({ratio - 1:+.0%})"
        if worse or better:
            changes["regressions" if worse else "improvements"].append(text)
    now_there = dict(_figures(new))
    gone = [" / ".join(place) for place in before if place[0] in new and place not in now_there]
    unlike = [key for key in (*_MUST_MATCH, "machine") if _work(old, key) != _work(new, key)]
    return {"compared": compared, "runs_differ_in": unlike, "not_measured": gone, **changes}


def describe_changes(result: dict[str, Any]) -> Iterator[str]:
    if unlike := result["runs_differ_in"]:
        yield f"the two runs differ in their {' and '.join(unlike)}, which may be the cause"
    yield from (f"no longer measured: {name}" for name in result["not_measured"])
    yield from (f"regression: {line}" for line in result["regressions"])
    yield from (f"improvement: {line}" for line in result["improvements"])
    yield f"{len(result['regressions'])} of {result['compared']} figures are worse than before"


def _work(report: dict[str, Any], key: str) -> object:
    value = report.get(key)
    if key == "settings" and isinstance(value, dict):
        return {name: each for name, each in value.items() if name not in _FREE_SETTINGS}
    return value


def _figures(
    node: Any, place: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], list[float]]]:
    """Yield each time, peak of memory and cosine: the figure, and then its runs."""
    if isinstance(node, dict) and isinstance(node.get("runs"), list):
        values: list[Any] = [node.get("median"), *node["runs"]]
        if all(isinstance(value, int | float) and value > 0 for value in values):
            yield place, values
    elif isinstance(node, dict):
        for key, child in node.items():
            yield from _figures(child, (*place, key))
    elif isinstance(node, int | float) and node > 0 and place[-1].endswith(("cosine", "megabytes")):
        yield place, [node]
