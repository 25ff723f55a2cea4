"""Score a file of predictions against gold."""

import gc
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from reelvec.errors import InputError
from reelvec.evals.attributes import official, official_files
from reelvec.evals.attributes.matching import Prediction, read_predictions
from reelvec.evals.attributes.report import check_folder, write_report
from reelvec.evals.attributes.scores import Scores, difference, read_subtypes
from reelvec.evals.attributes.tally import judged_part, latest_rows, tally
from reelvec.extract.gold import Gold, read_gold
from reelvec.extract.settings import Model
from reelvec.progress import Progress
from reelvec.system import cache_folder

if TYPE_CHECKING:
    from reelvec.evals.attributes.judge import ModelJudge


@dataclass(frozen=True, kw_only=True)
class Scoring:
    """`judge_cache` and `official_results` are the released scorer's files, for `official`."""

    predictions: Path
    gold: Path
    against: Path | None = None
    only_predicted: bool = False
    subtypes: Path | None = None
    judge: Model | None = None
    judge_cache: Path | None = None
    official_results: Path | None = None
    encoding: str = "utf-8-sig"


def evaluate(scoring: Scoring, out: Path | None = None, progress: bool = False) -> dict[str, Any]:
    """Return `strict`, `paper`, `official` and the breakdowns. `out` gets the report's files."""
    if out:
        check_folder(out)
    with _without_collector():
        return _evaluate(scoring, out, Progress(progress))


def _evaluate(scoring: Scoring, out: Path | None, progress: Progress) -> dict[str, Any]:
    all_gold = gold = read_gold(Path(scoring.gold), scoring.encoding)
    rows = _read(Path(scoring.predictions), gold, scoring)
    rival_rows = _read(Path(scoring.against), gold, scoring) if scoring.against else None
    subtypes = read_subtypes(Path(scoring.subtypes), scoring.encoding) if scoring.subtypes else {}
    latest, rival = latest_rows(rows), latest_rows(rival_rows or rows)
    if scoring.only_predicted:
        gold = {item: own for item, own in gold.items() if item in latest and item in rival}
        if not gold:
            raise InputError("the two runs have no product of the gold in common")
    judge, cache = _open_judge(scoring, progress), _read_cache(scoring)
    while True:
        counted = tally(gold, latest, judge)
        rival_scores = Scores(tally(gold, rival, judge)) if rival_rows else None
        if scoring.official_results:
            results = official_files.read_results(Path(scoring.official_results))
        else:
            results = list(official.match_rows(rows, all_gold, judge or _say_no, cache))
        if not (judge and judge.settle()):
            break
    if judge and scoring.judge_cache:
        judged = (r for r in results if r.match_method == "llm")
        new = {(*r[3:5], tuple(sorted(r.bench_values))): r.matched_bench_values for r in judged}
        official_files.append_to_cache(Path(scoring.judge_cache), new)
    scores, scope = Scores(counted), list(dict.fromkeys(r.id for r in rows if not r.failed))
    states = {state: counted.products[state] for state in ("predicted", "failed", "not_predicted")}
    report = {
        "strict": scores.overall("strict"),
        "paper": scores.overall("paper"),
        "official": official.aggregate(results, all_gold, scope)["overall"]
        | official.statistics(results),
        "products": {"gold": len(gold), **states, "not_in_gold": len(latest.keys() - all_gold)},
        "errors": dict(Counter(mistake.error for mistake in counted.wrong) + counted.misses),
        "by": scores.breakdowns(gold, subtypes),
        "judge": judge and {"cases": len(judge.verdicts), "failed": judge.failures},
    }
    if rival_scores:
        report["against"] = {
            "strict": rival_scores.overall("strict"),
            "lead": difference(scores, rival_scores),
            "by": rival_scores.breakdowns(gold, subtypes),
        }
    if out:
        groups = {by: official.aggregate(results, all_gold, scope, by) for by in official.GROUPINGS}
        write_report(out, report, counted.wrong, results, groups)
    return report


def _read(path: Path, gold: dict[str, Gold], scoring: Scoring) -> list[Prediction]:
    rows = read_predictions(path, scoring.encoding)
    if not any(row.id in gold for row in rows):
        examples = f"{rows[0].id!r} against {next(iter(gold))!r}"
        raise InputError(f"no product of {path} is in {scoring.gold}: ids are such as {examples}")
    if all(own.reviewed_only for own in gold.values()):
        rows = [row for row in rows if row.id in gold]
    return [judged_part(row, gold[row.id]) if row.id in gold else row for row in rows]


def _open_judge(scoring: Scoring, progress: Progress) -> "ModelJudge | None":
    if not scoring.judge:
        return None
    from reelvec.evals.attributes.judge import ModelJudge

    return ModelJudge(scoring.judge, cache_folder() / "judge", progress)


def _read_cache(scoring: Scoring) -> official.JudgeCache:
    if not scoring.judge_cache or (scoring.judge and not Path(scoring.judge_cache).exists()):
        return {}
    return official_files.read_cache(Path(scoring.judge_cache))


def _say_no(*_: object) -> list[str]:
    return []


@contextmanager
def _without_collector() -> Iterator[None]:
    """Scoring makes millions of objects and no cycles; the collector would only walk them again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
