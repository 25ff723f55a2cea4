"""The released scorer's result rows and judge cache, read and written."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from reelvec.evals.attributes.official import JudgeCache, Result
from reelvec.io.reading import json_lines, json_object, numbered_lines, reading


def result_row(result: Result) -> dict[str, Any]:
    row: dict[str, Any] = result._asdict()
    if not result.cross_matched_property:
        del row["cross_matched_property"]
    row["in_schema"] = result.match_method != "no_schema"
    return row | {"is_correct": bool(result.matched_bench_values), "reason": result.match_method}


def read_results(path: Path) -> list[Result]:
    """Read the rows that the scorer's `run_eval.py` wrote, with its own judge's verdicts."""
    results = []
    with reading(path):
        for _, row in json_lines(path):
            # A right row that names no value earns precision and no recall.
            matched = (matched_values(row) or [""]) if row["is_correct"] else []
            texts = [str(row.get(key) or "") for key in Result._fields[:5]]
            rest = row.get("bench_values") or [], row["match_method"], matched
            results.append(Result._make([*texts, *rest, row.get("cross_matched_property") or ""]))
    return results


def matched_values(verdict: dict[str, Any]) -> list[str]:
    listed = verdict.get("matched_bench_values")
    if not isinstance(listed, list):
        listed = [listed or verdict.get("matched_bench_value") or None]
    return [str(value) for value in listed if value is not None]


def read_cache(path: Path) -> JudgeCache:
    cache: JudgeCache = {}
    with reading(path):
        for _, line in numbered_lines(path):
            with suppress(ValueError, TypeError, KeyError):  # the scorer skips these too
                row = json_object(line)
                name, piece, own = row["key"]
                cache[name, piece, tuple(own)] = matched_values(row)
    return cache


def append_to_cache(path: Path, verdicts: JudgeCache) -> None:
    with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
        file.write("\n" if file.tell() else "")  # its last line may be unfinished
        for key, matched in verdicts.items():
            row = {"key": key, "is_correct": bool(matched), "matched_bench_values": matched}
            print(json.dumps(row | {"reason": ""}, ensure_ascii=False), file=file)
