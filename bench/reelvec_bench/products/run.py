"""Run the extraction scenarios, and put their results into words."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from reelvec.evals.attributes import Scoring, evaluate
from reelvec.extract import Model, Settings, extract, read_products
from reelvec.system import installed_version
from reelvec_bench.benchmarks.extract import check_planted
from reelvec_bench.fixtures import servers as serving
from reelvec_bench.fixtures.catalogue import write_catalogue
from reelvec_bench.fixtures.models import quieten_transformers
from reelvec_bench.products.busy import keep_busy
from reelvec_bench.products.scoring import time_scoring
from reelvec_bench.running import run_scenarios
from reelvec_bench.settings import Language

SCENARIOS = ("scoring", "busy", "ocr", "planted", "server")
_SERVER_PRODUCTS = 6


@dataclass
class _Bench:
    folder: Path
    products: int
    seed: int
    language: Language

    @cached_property
    def listing(self) -> Path:
        return write_catalogue(self.folder / "catalogue", self.products, self.seed, self.language)

    def scoring(self) -> dict[str, Any]:
        return time_scoring(self.folder)

    def busy(self) -> dict[str, Any]:
        return keep_busy(self.folder / "busy")

    def ocr(self) -> dict[str, Any]:
        return self._scored("ocr", Settings())

    def planted(self) -> dict[str, Any]:
        out = self.folder / "planted.jsonl"
        return check_planted(self.listing, out, self.folder / "cache", self.seed)

    def server(self) -> dict[str, Any]:
        """Both checks score the same replies."""
        quieten_transformers()
        name = serving.save_unsplit(serving.SMALL_MODEL, self.folder / "model")
        runs = {}
        with serving.transformers_server(self.folder / "server.log") as url:
            settings = Settings(models=[Model(name, url)], limit=_SERVER_PRODUCTS, concurrency=1)
            settings = replace(settings, max_tokens=256, follow_ups=0)
            for strategy in ("per-image", "joint"):
                for check in ("off", "strict"):
                    own = replace(settings, strategy=strategy, check=check)
                    runs[f"{strategy}, check {check}"] = self._scored(f"{strategy}-{check}", own)
        return {"model": serving.SMALL_MODEL, "max_tokens": 256, "follow_ups": 0, "runs": runs}

    def _scored(self, name: str, settings: Settings) -> dict[str, Any]:
        out, settings = (
            self.folder / f"{name}.jsonl",
            replace(settings, cache=self.folder / "cache"),
        )
        report = asdict(extract(read_products(self.listing), out, settings, review=False))
        scores = evaluate(Scoring(predictions=out, gold=self.listing, only_predicted=True))
        figures = {key: report[key] for key in ("products", "outcomes", "held", "usage", "seconds")}
        return figures | {"strict": scores["strict"], "errors": scores["errors"]}


def run_extract(
    names: Sequence[str], products: int, seed: int, language: Language
) -> dict[str, Any]:
    """With no `names`, run every scenario."""
    report = run_scenarios(SCENARIOS, names, lambda at: _Bench(at, products, seed, language))
    report["versions"] |= {name: installed_version(name) for name in ("openai", "pint", "rapidocr")}
    return report | {"seed": seed, "language": language}


def summary(report: dict[str, Any]) -> Iterator[str]:
    if result := report.get("scoring"):
        yield (
            f"scoring takes {result['x1']['score']:.2f} s: {result['ratio']}x parsing and "
            f"normalising; four times the products take {result['growth']}x"
        )
    if result := report.get("busy"):
        yield f"a server with {result['slots']} slots is {result['busy']:.1%} busy"
    if result := report.get("ocr"):
        yield f"OCR on {result['products']} products: {_figures(result)}"
    if result := report.get("planted"):
        yield (
            f"the check removes {result['wrong_removed']:.1%} of planted errors, "
            f"and keeps {result['right_kept']:.1%} of right numbers"
        )
    for name, result in report.get("server", {}).get("runs", {}).items():
        yield f"{report['server']['model']}, {name}: {_figures(result)}"


def _figures(result: dict[str, Any]) -> str:
    return "strict precision {precision:.1%}, recall {recall:.1%}".format(**result["strict"])
