"""The demo command: clips in, searches out, with nothing to prepare."""

import math
import platform
import random
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

import typer
from PIL import Image, ImageDraw

from reelvec import __version__
from reelvec.cli import options, output
from reelvec.errors import ReelvecError
from reelvec.media.discovery import list_media
from reelvec.media.writing import write_video
from reelvec.models.model import Model
from reelvec.models.names import DEFAULT_MODEL, canonical_name, digest_of
from reelvec.progress import Progress
from reelvec.runtimes.base import Verdict
from reelvec.runtimes.onnx_runtime import export_towers
from reelvec.runtimes.selection import Choice, Request, cpu_plan, make_plan, with_cpu_encoder
from reelvec.runtimes.verdicts import VerdictCache
from reelvec.system import cache_folder, installed_version


@options.with_engine_options
def demo(
    asked: options.EngineOptions,
    folder: Annotated[
        Path, typer.Argument(help="Your own clips. If it has none, a few are drawn into it.")
    ] = Path("reelvec-demo"),
    query: Annotated[
        list[str] | None, typer.Option(help="Search for this instead. May be repeated.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Index a few clips, at 4 frames each unless told otherwise, and search them.

    Example: reelvec demo videos/ --query "a dog on a beach"
    """

    key = digest_of([str(folder.resolve()), asked.model and canonical_name(asked.model)])
    store = cache_folder() / "demo" / key[:12]
    frames = 4 if asked.frames is None else asked.frames
    with replace(asked, frames=frames).open(store) as engine:
        found = {Path(path).name for path in list_media([str(folder)]).files}
        if found <= {scene.file_name for scene in SCENES}:
            draw_clips(folder)
        report = engine.index(folder)
        queries = query or [scene.query for scene in SCENES]
        searches = {text: engine.search(text, k=3) for text in queries}
    if as_json:
        found_by_query = [{"query": text, "hits": hits} for text, hits in searches.items()]
        output.print_json({"store": str(store), "index": report, "searches": found_by_query})
    else:
        output.print_report(report)
        for text, hits in searches.items():
            print()
            output.say(f'"{text}"')
            output.print_hits(hits)
        print()
        output.say(f'Try your own: reelvec search "a night sky" --store {shlex.quote(str(store))}')
    output.finish(report.failed)


# MERGED: Small drawn clips for the demo.

_SIZE, _RATE, _FRAMES = (320, 240), 12, 36
Pen = ImageDraw.ImageDraw


def _ball(pen: Pen, phase: float) -> None:
    pen.rectangle((0, 0, 320, 200), "white")
    pen.rectangle((0, 200, 320, 240), "gray")
    pen.circle((60 + 200 * phase, 164 - 110 * abs(math.sin(phase * 3 * math.pi))), 36, "red")


def _boat(pen: Pen, phase: float) -> None:
    x, y = 90 + 140 * phase, 160 + 4 * math.sin(phase * 12)
    pen.rectangle((0, 0, 320, 160), "skyblue")
    pen.rectangle((0, 160, 320, 240), "royalblue")
    pen.polygon([(x - 60, y), (x + 60, y), (x + 40, y + 24), (x - 40, y + 24)], "saddlebrown")
    pen.polygon([(x + 3, y - 115), (x + 55, y - 8), (x + 3, y - 8)], "white")
    pen.polygon([(x - 3, y - 95), (x - 48, y - 8), (x - 3, y - 8)], "ivory")
    pen.line((x, y - 120, x, y), "black", 3)


def _moon(pen: Pen, phase: float) -> None:
    pen.rectangle((0, 0, 320, 240), "midnightblue")
    stars = random.Random(0)
    for _ in range(60):
        pen.circle((stars.uniform(0, 320), stars.uniform(0, 240)), stars.uniform(0.5, 2), "white")
    x, y = 120 + 70 * phase, 130 - 50 * phase
    pen.circle((x, y), 48, "lightyellow")
    pen.circle((x + 22, y - 10), 42, "midnightblue")


def _snowman(pen: Pen, phase: float) -> None:
    pen.rectangle((0, 0, 320, 200), "lightsteelblue")
    pen.rectangle((0, 200, 320, 240), "snow")
    for y, radius in ((180, 46), (115, 34), (66, 24)):
        pen.circle((160, y), radius, "white", "gray")
    for spot in ((151, 60), (169, 60), (160, 105), (160, 122), (160, 165)):
        pen.circle(spot, 3, "black")
    pen.polygon([(160, 66), (186, 71), (160, 74)], "orange")
    pen.rectangle((144, 18, 176, 44), "black")
    pen.rectangle((134, 42, 186, 47), "black")
    flakes = random.Random(0)
    for _ in range(70):
        pen.circle(
            (flakes.uniform(0, 320), (flakes.uniform(0, 240) + 200 * phase) % 240), 2, "white"
        )


@dataclass(frozen=True)
class Scene:
    file_name: str
    query: str
    draw: Callable[[Pen, float], None]  # the second argument runs from 0 to 1

    def picture(self, phase: float) -> Image.Image:
        picture = Image.new("RGB", _SIZE)
        self.draw(ImageDraw.Draw(picture), phase)
        return picture


SCENES = (
    Scene("ball.mp4", "a red ball bouncing", _ball),
    Scene("boat.mp4", "a sailing boat at sea", _boat),
    Scene("moon.mp4", "the moon and stars at night", _moon),
    Scene("snowman.mp4", "a snowman in falling snow", _snowman),
)


def draw_clips(folder: Path) -> None:
    """Write the clips that `folder` lacks. No file is replaced."""
    folder.mkdir(parents=True, exist_ok=True)
    for scene in SCENES:
        if not (path := folder / scene.file_name).exists():
            write_video(path, (scene.picture(i / _FRAMES) for i in range(_FRAMES)), _RATE)


# MERGED: The doctor command.

# Distribution to module. A package can be installed and still fail to load.
_REQUIRED = {"av": "av", "pillow": "PIL.Image", "torch": "torch", "torchvision": "torchvision",
             "transformers": "transformers", "open-clip-torch": "open_clip"}  # fmt: skip
_OPTIONAL = {"onnxruntime": "onnxruntime", "onnxruntime-gpu": "onnxruntime", "onnx": "onnx",
             "onnxscript": "onnxscript", "faiss-cpu": "faiss", "faiss-gpu": "faiss",
             "nvidia-dali-cuda130": "nvidia.dali", "tensorrt-cu13": "tensorrt",
             "openvino": "reelvec.runtimes._openvino"}  # fmt: skip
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
    judge = VerdictCache(Model(model or DEFAULT_MODEL, progress), progress, retry)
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


# MERGED: The export command.


def export(
    model: options.Model = None,
    to: Annotated[
        Literal["onnx", "tensorrt"],
        typer.Option(help="Both towers as ONNX, or the image tower as an engine for this GPU."),
    ] = "onnx",
    out: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="DIR", help="Also copy the files to this folder."),
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Read the model's newest revision and export again.")
    ] = False,
    device: options.Device = "auto",
    image_onnx: options.ImageOnnx = None,
    as_json: options.Json = False,
) -> None:
    """Export a model now, instead of on first use.

    Example: reelvec export --model google/siglip-base-patch16-224 -o exported/
    """
    own_tower = str(image_onnx.absolute()) if image_onnx else None
    request = Request(device, "onnxruntime" if to == "onnx" else to, "pyav", own_tower)
    if out and out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise ReelvecError(f"cannot export into {out}: it must be a new or empty folder")
    progress = Progress(visible=True)
    source = Model(model or DEFAULT_MODEL, progress)
    if force:
        source.refresh()
    if to == "onnx":
        folder = export_towers(source, progress, force)
        on_cpu = Request("cpu")  # its trial too, so that a first run has nothing to write
        with_cpu_encoder(cpu_plan(on_cpu, ""), on_cpu, VerdictCache(source, progress, retry=force))
        files = {"image": "image.onnx", "text": "text.onnx"}
    else:
        folder = _export_engine(request, source, progress, force).parent
        files = {"image": "image.engine"}
    if out:
        folder = shutil.copytree(folder, out, dirs_exist_ok=True)
        (folder / "card.json").write_text(source.card.to_json(), encoding="utf-8")
    paths = {tower: str(folder / name) for tower, name in files.items()}
    output.print_fields({"model": source.card.pinned_name} | paths, as_json)


def _export_engine(request: Request, model: Model, progress: Progress, force: bool) -> Path:
    """The trial builds the engine, and checks it against torch."""
    backend = make_plan(request, VerdictCache(model, progress, retry=force)).backends[0]
    assert backend.gpu
    import torch

    from reelvec.runtimes._gpu import BATCH_SIZE
    from reelvec.runtimes._tensorrt import engine_file

    with torch.cuda.device(-1 if backend.gpu.index is None else backend.gpu.index):
        return engine_file(backend, model, BATCH_SIZE, progress, force)
