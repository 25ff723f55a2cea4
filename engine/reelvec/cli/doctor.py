"""The doctor command."""

import platform
import shutil
import subprocess
import sys
from typing import Annotated

import typer

from reelvec import __version__
from reelvec.cli import options, output
from reelvec.machine import cache_folder, installed_version
from reelvec.models.model import Model
from reelvec.models.names import DEFAULT_MODEL
from reelvec.progress import Progress
from reelvec.runtimes.cpu_choice import with_cpu_encoder
from reelvec.runtimes.plan import Choice, make_plan
from reelvec.runtimes.request import Request
from reelvec.runtimes.verdicts import Verdict, Verdicts

# Distribution to module. A package can be installed and still fail to load.
_REQUIRED = {"av": "av", "pillow": "PIL.Image", "torch": "torch", "torchvision": "torchvision",
             "transformers": "transformers", "open-clip-torch": "open_clip"}  # fmt: skip
_OPTIONAL = {"onnxruntime": "onnxruntime", "onnxruntime-gpu": "onnxruntime", "onnx": "onnx",
             "onnxscript": "onnxscript", "faiss-cpu": "faiss", "faiss-gpu": "faiss",
             "nvidia-dali-cuda130": "nvidia.dali", "tensorrt-cu13": "tensorrt",
             "openvino": "reelvec.runtimes._openvino_import"}  # fmt: skip
_RIVALS = (("onnxruntime", "onnxruntime-gpu"), ("faiss-cpu", "faiss-gpu"))
_EXPORT_BYTES = 2 << 30  # the default model's download and its export
_TRY_IMPORTS = """
import importlib, sys
for name in sys.argv[1:]:
    try:
        importlib.import_module(name)
    except Exception as error:
        print(name, "does not load:", repr(error)[:300])
"""


def doctor(
    model: options.Model = None,
    device: options.Device = "auto",
    runtime: options.Runtime = "auto",
    decoder: options.Decoder = "auto",
    preset: options.Preset = None,
    retry: Annotated[
        bool, typer.Option("--retry", help="Try the backends again, whatever is remembered.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Show which backends would be used and why, and check the installation.

    Example: reelvec doctor --preset fast
    """
    progress = Progress(visible=True)
    judge = Verdicts(Model(model or DEFAULT_MODEL, progress), progress, retry)
    request = Request(device, runtime, decoder, preset=preset or "exact")
    plan = make_plan(request, judge)
    # With no model named, a check of the installation downloads none.
    plan = with_cpu_encoder(plan, request, judge if model or retry or preset else _untried)
    modules = _REQUIRED | _OPTIONAL
    packages = {name: installed_version(name) for name in modules}
    cache = cache_folder()
    free = shutil.disk_usage(next(p for p in (cache, *cache.parents) if p.exists())).free
    problems = [f"{name} is not installed" for name in _REQUIRED if not packages[name]]
    problems += [
        f"{one} and {other} overwrite each other: uninstall both, then install one"
        for one, other in _RIVALS
        if packages[one] and packages[other]
    ]
    problems += _import_failures([modules[name] for name in modules if packages[name]])
    if free < _EXPORT_BYTES:
        problems.append(f"only {free >> 20} MiB are free for exports in {cache}")
    facts = {"reelvec": __version__, "python": platform.python_version()}
    facts |= {"platform": platform.platform(), "cache": str(cache)}
    if as_json:
        output.print_json(facts | {"plan": plan, "packages": packages, "problems": problems})
    else:
        choices = {name: value for name, value in vars(plan).items() if isinstance(value, Choice)}
        output.print_fields(
            facts
            | {"cores": str(plan.cores)}
            | {name: f"{choice.name}: {choice.reason}" for name, choice in choices.items()}
            | {name: found for name, found in packages.items() if found},
            as_json=False,
        )
        for line in [f"problem: {problem}" for problem in problems] or ["no problems found"]:
            output.say(line)
    raise typer.Exit(output.FAILED if problems else 0)


def _untried(*_: object) -> Verdict:
    return Verdict(True, "if it passes its trial on the model, which --model runs")


def _import_failures(modules: list[str]) -> list[str]:
    """Import in a child, since a broken native library can take the process down."""
    command = [sys.executable, "-P", "-c", _TRY_IMPORTS, *modules]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    failures = [line for line in done.stdout.splitlines() if " does not load: " in line]
    if done.returncode:
        failures.append(f"importing the packages crashed Python (exit status {done.returncode})")
    return failures
