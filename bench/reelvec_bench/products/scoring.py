"""How long scoring takes at the benchmark's size, against only parsing and normalising."""

import json
import sys
from pathlib import Path
from random import Random
from typing import Any

from reelvec_bench.measure import run_command
from reelvec_bench.products.facts import FACTS, MODEL

PRODUCTS, PAIRS, NAMES = 4481, 95_024, 4554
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


def write_scoring_set(folder: Path, products: int, pairs: int) -> tuple[Path, Path]:
    """Half of the gold is predicted: 60% of that exactly, the rest respelt, wrong or misnamed."""
    random = Random(0)
    kinds = [MODEL, *FACTS]
    names = [
        (f"{chr(0x4E00 + n // 30)}{kinds[n % 30].chinese}", kinds[n % 30]) for n in range(NAMES)
    ]
    folder.mkdir(parents=True)
    paths = folder / "predictions.jsonl", folder / "gold.jsonl"
    with (
        paths[0].open("w", encoding="utf-8") as said,
        paths[1].open("w", encoding="utf-8") as wanted,
    ):
        for number in range(products):
            left = pairs * (number + 1) // products - pairs * number // products
            schema, gold, predicted = random.sample(names, 40), {}, []
            for name, fact in schema:
                drawn = (
                    fact.draw(random, "zh") + fact.unit for _ in range(random.choice([1, 1, 1, 4]))
                )
                if not (values := list(dict.fromkeys(drawn))[:left]):
                    break
                gold[name], left = values, left - len(values)
                if random.random() < 0.54:
                    text = ",".join(_altered(value, random) for value in values)
                    label = name if random.random() < 0.9 else random.choice(schema)[0]
                    predicted.append({"property_name": label, "property_value": text})
            shared = {"item_id": str(number), "title": "厂家直供", "cate1_name": f"类{number % 18}"}
            shared |= {"cate_name": f"类{number % 900}", "main_entity": "产品"}
            images = [f"images/{number}_{n}.jpg" for n in range(random.randint(1, 11))]
            about = shared | {
                "cpv_schema": [name for name, _ in schema],
                "image_count": len(images),
            }
            records = [{"image_index": n, "image_path": path} for n, path in enumerate(images)]
            row = {"image_paths": images, "benchmark_cpv_results": gold, "status": "success"}
            print(_json(about | {"images": records, "cpv_results": gold}), file=wanted)
            print(_json(about | row | {"prediction_cpv_results": predicted}), file=said)
    return paths


def _altered(value: str, random: Random) -> str:
    forms = [
        value,
        value.upper().replace("×", "*") + " ",
        f"{value}型",
        f"{random.randint(1, 99)}{value}",
    ]
    return random.choices(forms, [6, 2, 1, 1])[0]


def _json(row: dict[str, Any]) -> str:
    return json.dumps(row, ensure_ascii=False)
