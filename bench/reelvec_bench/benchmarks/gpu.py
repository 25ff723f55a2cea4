"""Run the GPU scenarios, and save the report after each: GPU time can end without warning."""

import gc
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from reelvec.progress import Progress
from reelvec.runtimes.selection import Request, check_option
from reelvec.system import describe_machine
from reelvec_bench.benchmarks.gpu_compute import GpuSizes, Result, Setting
from reelvec_bench.fixtures.models import quieten_transformers
from reelvec_bench.gpu import encoder, files, kernel

SCENARIOS = {
    "encoder": encoder.encoder,
    "kernel": kernel.kernel,
    "files": files.short_files,
    "files-720p": files.large_files,
    "encoder-compiled": encoder.encoder_compiled,
    "encoder-tensorrt": encoder.encoder_tensorrt,
    "encoder-onnxruntime": encoder.encoder_onnxruntime,
}


def run_gpu(
    device: str,
    names: Sequence[str],
    sizes: GpuSizes,
    out: Path,
    model: str | None = None,
    clips: Sequence[str] = (),
) -> Result:
    """Use the first GPU of `device`. With no `names`, run every scenario."""
    for name in names:
        check_option("scenario", name, tuple(SCENARIOS))
    gpu, names = Request(device, "torch-compile").gpus()[0], names or list(SCENARIOS)
    quieten_transformers()
    report = describe_machine() | {"gpu": asdict(gpu), "sizes": asdict(sizes)}
    report["model"] = Path(model).name if model else "CLIP with random weights"
    report["clips"] = "given" if clips else "drawn"
    report["scenarios"] = {}
    with (
        TemporaryDirectory(prefix="reelvec-bench-") as scratch,
        Progress(visible=True).stage("Measuring", len(names), "scenarios") as advance,
    ):
        setting = Setting(gpu, sizes, Path(scratch), model, clips)
        for name in names:
            torch.manual_seed(0)
            report["scenarios"][name] = SCENARIOS[name](setting)
            out.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")
            gc.collect()
            torch.cuda.empty_cache()
            advance(1)
    return report


def summary(report: Result) -> Iterator[str]:
    for scenario, result in report["scenarios"].items():
        for state in {"absent", "refused"} & result.keys():
            yield f"{scenario}: {state}: {result[state]}"
        for name, figure in result.get("targets", {}).items():
            verdict = "meets" if figure["met"] else "MISSES"
            words = name.replace("_", " ")
            yield f"{scenario}: {words} {figure['value']:.6g} {verdict} {figure['target']}"
