"""How long scoring takes at the benchmark's size, against only parsing and normalising."""

import sys
from pathlib import Path
from typing import Any

from reelvec_bench.fixtures.facts import PAIRS, PRODUCTS, write_scoring_set
from reelvec_bench.measure import run_command

# Each rival gets a new process, so that no cache is warm. Imports are not timed.
_TIMED = """
import gc, json, sys, time
from pathlib import Path
from reelvec.evals.attributes import Scoring, evaluate
from reelvec.evals.attributes.official import normalise
way, predictions, gold = sys.argv[1:]
start = time.perf_counter()
if way == "score":
    evaluate(Scoring(predictions=Path(predictions), gold=Path(gold)))
else:
    gc.disable()
    wanted = [json.loads(line) for line in open(gold, encoding="utf-8")]
    said = [json.loads(line) for line in open(predictions, encoding="utf-8")]
    [normalise(v) for row in wanted for values in row["cpv_results"].values() for v in values]
    [normalise(piece) for row in said for pair in row["prediction_cpv_results"]
     for piece in pair["property_value"].split(",")]
print(time.perf_counter() - start)
"""


def time_scoring(folder: Path, scale: float = 1, repeats: int = 5) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for times in (1, 4):
        products, pairs = round(PRODUCTS * scale * times), round(PAIRS * scale * times)
        files = write_scoring_set(folder / f"scoring-{times}", products, pairs)
        runs: dict[str, list[float]] = {"parse": [], "score": []}
        for way in [*runs] * repeats:
            command = [sys.executable, "-P", "-c", _TIMED, way, *map(str, files)]
            runs[way].append(round(float(run_command(command)), 4))
        medians = {way: sorted(own)[len(own) // 2] for way, own in runs.items()}
        result[f"x{times}"] = {"products": products, "pairs": pairs, "runs": runs} | medians
    small, large = result["x1"], result["x4"]
    ratios = {"ratio": small["score"] / small["parse"], "growth": large["score"] / small["score"]}
    return result | {name: round(ratio, 2) for name, ratio in ratios.items()}
