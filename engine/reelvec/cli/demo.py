"""The commands that try out an installation: `demo`, `doctor` and `export`.

The demo needs no download but its model, so the module ends with the small clips that it draws.
"""

import math
import platform
import random
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import typer
from PIL import Image
from PIL.ImageDraw import ImageDraw
from typer import Argument, Option

from reelvec import __version__
from reelvec.cli import options, output
from reelvec.errors import InputError, ModelError, ReelvecError
from reelvec.media.discovery import list_media
from reelvec.models.card import CARD_FILE
from reelvec.models.model import EmbeddingModel
from reelvec.models.names import DEFAULT_MODEL, canonical_name, digest_of
from reelvec.progress import Progress
from reelvec.results import Hit, IndexReport
from reelvec.runtimes import Verdict
from reelvec.runtimes.encoder import Encoder
from reelvec.runtimes.exports import export_towers
from reelvec.runtimes.model_folder import write_model_folder
from reelvec.runtimes.precisions import suited_to, with_cpu_encoder
from reelvec.runtimes.quantised import TOWERS, int8_graph, write_int8_towers
from reelvec.runtimes.selection import Choice, Plan, PrecisionName, Request, make_plan
from reelvec.runtimes.verdicts import VerdictCache
from reelvec.system import cache_folder, installed_version
from reelvec_export import ParityError

_DEMO_FRAMES = 4
_DEMO_HITS = 3

# Each package's module, which `doctor` imports: a package can be installed and still fail to load.
_REQUIRED_PACKAGES = {
    "av": "av",
    "pillow": "PIL.Image",
}
_TORCH_PACKAGES = {  # required too, except where only exported models are run
    "torch": "torch",
    "torchvision": "torchvision",
    "transformers": "transformers",
    "open-clip-torch": "open_clip",
}
_OPTIONAL_PACKAGES = {
    "onnxruntime": "onnxruntime",
    "onnxruntime-gpu": "onnxruntime",
    "onnx": "onnx",
    "onnxscript": "onnxscript",
    "faiss-cpu": "faiss",
    "faiss-gpu": "faiss",
    "nvidia-dali-cuda130": "nvidia.dali",
    "tensorrt-cu13": "tensorrt",
    "openvino": "reelvec.runtimes._openvino",  # which turns its telemetry off
}
_PACKAGES = _REQUIRED_PACKAGES | _TORCH_PACKAGES | _OPTIONAL_PACKAGES
_CLASHING_PACKAGES = (("onnxruntime", "onnxruntime-gpu"), ("faiss-cpu", "faiss-gpu"))
_NEEDED_CACHE_BYTES = 4 << 30  # for the default model's download and its export
_TRY_IMPORTS = """
import importlib, sys
for name in sys.argv[1:]:
    try:
        importlib.import_module(name)
    except Exception as error:
        print(name, "does not load:", repr(error)[:300])
"""


@options.with_engine_options
def demo(
    engine_options: options.EngineOptions,
    folder: Annotated[
        Path, Argument(help="Your own clips. If it has none, a few are drawn into it.")
    ] = Path("reelvec-demo"),
    query: Annotated[
        list[str] | None, Option(help="Search for this instead. May be repeated.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Index a few clips, at 4 frames each unless told otherwise, and search them.

    Example: reelvec demo videos/ --query "a dog on a beach"
    """
    store = _demo_store(folder, engine_options.model)
    if engine_options.frames is None:
        engine_options = replace(engine_options, frames=_DEMO_FRAMES)
    queries = query or [scene.query for scene in _SCENES]
    with engine_options.open(store) as engine:
        if not _has_users_files(folder):
            draw_clips(folder)
        report = engine.index(folder)
        hits_by_query = {text: engine.search(text, k=_DEMO_HITS) for text in queries}
    if as_json:
        searches = [{"query": text, "hits": hits} for text, hits in hits_by_query.items()]
        output.print_json({"store": str(store), "index": report, "searches": searches})
    else:
        _print_demo(report, hits_by_query, store)
    output.finish(report.failed)


def _demo_store(folder: Path, model: str | None) -> Path:
    """Return the demo's store for a folder and a model. It lies in the cache, not in the folder."""
    model_name = canonical_name(model) if model else model
    key = digest_of([str(folder.resolve()), model_name])
    return cache_folder() / "demo" / key[:12]


def _has_users_files(folder: Path) -> bool:
    """Say whether a folder holds any video or image besides the drawn clips."""
    drawn = {scene.file_name for scene in _SCENES}
    return any(Path(path).name not in drawn for path in list_media([str(folder)]).files)


def _print_demo(report: IndexReport, hits_by_query: dict[str, list[Hit]], store: Path) -> None:
    output.print_index_report(report)
    for text, hits in hits_by_query.items():
        print()
        output.say(f'"{text}"')
        output.print_hits(hits)
    print()
    output.say(f'Try your own: reelvec search "a night sky" --store {shlex.quote(str(store))}')


def doctor(
    model: options.Model = None,
    device: options.Device = "auto",
    runtime: options.Runtime = "auto",
    precision: options.Precision = "auto",
    decoder: options.Decoder = "auto",
    preset: options.Preset = None,
    retry: Annotated[
        bool, Option("--retry", help="Try the backends again, whatever is remembered.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Show which backends would be used and why, and check the installation.

    Example: reelvec doctor --preset fast
    """
    progress = Progress(visible=True)
    checkpoint = EmbeddingModel(model or DEFAULT_MODEL, progress)
    request = Request(device, runtime, decoder, preset=preset or "exact", precision=precision)
    encoder = Encoder(checkpoint, request, progress, retry)
    # The CPU's trials download a model, which a plain check of the installation must not do.
    wants_cpu_trials = model or retry or preset or precision != "auto" or checkpoint.has_been_used
    plan = encoder.plan if wants_cpu_trials else _plan_without_cpu_trials(encoder)

    versions = {package: installed_version(package) for package in _PACKAGES}
    installed = {package: version for package, version in versions.items() if version}
    problems = _package_problems(list(installed))
    if not checkpoint.exported:
        problems += _disk_problems(cache_folder())
    facts = {
        "reelvec": __version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "cache": str(cache_folder()),
    }
    if as_json:
        output.print_json(facts | {"plan": plan, "packages": versions, "problems": problems})
    else:
        output.print_fields(facts | _describe_plan(plan) | installed, as_json=False)
        for problem in problems:
            output.say(f"problem: {problem}")
        if not problems:
            output.say("no problems found")
    raise typer.Exit(output.FAILED if problems else output.DONE)


def _plan_without_cpu_trials(encoder: Encoder) -> Plan:
    """Return the plan as far as it is known without loading the model."""
    untried = Verdict(True, "if it passes its trial on the model, which --model runs")
    in_fp32 = replace(encoder.request, precision="fp32")
    plan = with_cpu_encoder(encoder.device_plan, in_fp32, lambda *_: untried)
    if plan is encoder.device_plan:
        return plan
    return replace(plan, precision=Choice("auto", "the model's trials decide, which --model runs"))


def _describe_plan(plan: Plan) -> dict[str, str]:
    """Return a plan's core count, and each backend that it chose with the reason."""
    description = {"cores": str(plan.cores)}
    for role, choice in vars(plan).items():
        if isinstance(choice, Choice):
            description[role] = f"{choice.name}: {choice.reason}"
    return description


def _package_problems(installed: list[str]) -> list[str]:
    """Return a line for each package that is missing, clashes with another, or does not load."""
    runs_only_exports = "onnxruntime" in installed and "torch" not in installed
    required = _REQUIRED_PACKAGES | ({} if runs_only_exports else _TORCH_PACKAGES)
    problems = [f"{name} is not installed" for name in required if name not in installed]
    for one, other in _CLASHING_PACKAGES:
        if one in installed and other in installed:
            advice = "uninstall both, then install one"
            problems.append(f"{one} and {other} overwrite each other: {advice}")
    return problems + _import_problems([_PACKAGES[name] for name in installed])


def _import_problems(modules: list[str]) -> list[str]:
    """Return a line for each module that does not load.

    They are imported in a child, since a broken native library can take the process down.
    """
    command = [sys.executable, "-P", "-c", _TRY_IMPORTS, *modules]
    child = subprocess.run(command, capture_output=True, text=True, check=False)
    problems = [line for line in child.stdout.splitlines() if " does not load: " in line]
    if child.returncode:
        problems.append(f"importing the packages crashed Python (exit status {child.returncode})")
    return problems


def _disk_problems(cache: Path) -> list[str]:
    nearest_folder = next(folder for folder in (cache, *cache.parents) if folder.exists())
    free_bytes = shutil.disk_usage(nearest_folder).free
    if free_bytes < _NEEDED_CACHE_BYTES:
        return [f"only {free_bytes >> 20} MiB are free for exports in {cache}"]
    return []


def export(
    model: options.Model = None,
    to: Annotated[
        Literal["onnx", "tensorrt"],
        Option(help="Both towers as ONNX, or the image tower as an engine for this GPU."),
    ] = "onnx",
    out: Annotated[
        Path | None,
        Option("--output", "-o", metavar="DIR", help="Also write this folder, to run as --model."),
    ] = None,
    force: Annotated[
        bool, Option("--force", help="Read the model's newest revision and export again.")
    ] = False,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    image_onnx: options.ImageOnnx = None,
    as_json: options.Json = False,
) -> None:
    """Export a model now, instead of on first use.

    Example: reelvec export --model google/siglip2-base-patch16-224 -o exported/
    """
    # This raises, before any download, if the runtime is missing or does not go with the options.
    request = Request(
        device=device,
        runtime="onnxruntime" if to == "onnx" else to,
        decoder="pyav",
        image_onnx=str(image_onnx.absolute()) if image_onnx else None,
        precision=precision,
    )
    if to == "onnx" and precision not in ("auto", "fp32", "int8"):
        raise InputError(f"ONNX files are exported in fp32 or int8, and not in {precision}")
    if out and out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise ReelvecError(f"cannot export into {out}: it must be a new or empty folder")
    progress = Progress(visible=True)
    checkpoint = EmbeddingModel(model or DEFAULT_MODEL, progress)
    if force:
        checkpoint.refresh()
    if to == "tensorrt":
        files = {"image": _export_tensorrt(request, checkpoint, out, progress, force)}
    elif precision == "int8":
        files = _export_int8(checkpoint, out, progress, force)
    else:
        files = _export_onnx(checkpoint, out, precision, progress, force)
    paths = {tower: str(path) for tower, path in files.items()}
    output.print_fields({"model": checkpoint.card.pinned_name} | paths, as_json)


def _export_onnx(
    model: EmbeddingModel,
    out: Path | None,
    precision: PrecisionName,
    progress: Progress,
    force: bool,
) -> dict[str, Path]:
    """Export both towers in fp32 into the cache, and into `out` as a model. Return their files.

    The CPU's trials are run too, so that a first run has nothing to write to the cache.
    """
    folder = export_towers(model, progress, force)
    request = Request("cpu", precision=precision)
    _ = Encoder(model, request, progress, retry=force).plan
    if out:
        with_int8 = suited_to(model.card, request).precision != "fp32"
        write_model_folder(model, out, progress, with_int8)
        folder = out
    return {tower: folder / f"{tower}.onnx" for tower in TOWERS}


def _export_int8(
    model: EmbeddingModel, out: Path | None, progress: Progress, force: bool
) -> dict[str, Path]:
    """Quantise both towers: into `out` for any CPU, or else into the cache for this one."""
    export_towers(model, progress, force)
    try:
        if out:
            files = write_int8_towers(model, out, progress)
            _write_card(model, out)
            return files
        _ = Encoder(model, Request("cpu", precision="int8"), progress, retry=force).plan
        return {tower: int8_graph(model, tower, progress) for tower in TOWERS}
    except ParityError as error:
        raise ModelError(f"cannot export {model.name!r} in int8: {error}") from error


def _export_tensorrt(
    request: Request, model: EmbeddingModel, out: Path | None, progress: Progress, force: bool
) -> Path:
    """Build the image tower's TensorRT engine in the cache, copy it to `out`, and return it."""
    # The plan's trial builds the engine, and checks it against torch.
    plan = make_plan(request, VerdictCache(model, progress, retry=force))
    backend = plan.backends[0]
    assert backend.gpu
    import torch

    from reelvec.runtimes._gpu import BATCH_SIZE
    from reelvec.runtimes._tensorrt import engine_file

    with torch.cuda.device(backend.gpu.index):
        file = engine_file(backend, model, BATCH_SIZE, progress, force)
    if not out:
        return file
    shutil.copytree(file.parent, out, dirs_exist_ok=True)
    _write_card(model, out)
    return out / file.name


def _write_card(model: EmbeddingModel, folder: Path) -> None:
    (folder / CARD_FILE).write_text(model.card.to_json(), encoding="utf-8")


# The drawn clips. Each `_draw_` function paints one frame, at a `phase` that runs from 0 to 1.

_CLIP_SIZE = (320, 240)
_CLIP_FRAMES = 36
_CLIP_FRAMES_PER_SECOND = 12


def draw_clips(folder: Path) -> None:
    """Write those of the demo's clips that `folder` lacks. No file is replaced."""
    from reelvec.media.writing import write_video

    folder.mkdir(parents=True, exist_ok=True)
    for scene in _SCENES:
        path = folder / scene.file_name
        if not path.exists():
            frames = (scene.frame(index / _CLIP_FRAMES) for index in range(_CLIP_FRAMES))
            write_video(path, frames, _CLIP_FRAMES_PER_SECOND)


def _draw_ball(pen: ImageDraw, phase: float) -> None:
    pen.rectangle((0, 0, 320, 200), "white")
    pen.rectangle((0, 200, 320, 240), "gray")
    bounce_height = 110 * abs(math.sin(phase * 3 * math.pi))
    pen.circle((60 + 200 * phase, 164 - bounce_height), 36, "red")


def _draw_boat(pen: ImageDraw, phase: float) -> None:
    x = 90 + 140 * phase
    y = 160 + 4 * math.sin(phase * 12)
    pen.rectangle((0, 0, 320, 160), "skyblue")
    pen.rectangle((0, 160, 320, 240), "royalblue")
    pen.polygon([(x - 60, y), (x + 60, y), (x + 40, y + 24), (x - 40, y + 24)], "saddlebrown")
    pen.polygon([(x + 3, y - 115), (x + 55, y - 8), (x + 3, y - 8)], "white")
    pen.polygon([(x - 3, y - 95), (x - 48, y - 8), (x - 3, y - 8)], "ivory")
    pen.line((x, y - 120, x, y), "black", 3)


def _draw_moon(pen: ImageDraw, phase: float) -> None:
    pen.rectangle((0, 0, 320, 240), "midnightblue")
    stars = random.Random(0)
    for _ in range(60):
        pen.circle((stars.uniform(0, 320), stars.uniform(0, 240)), stars.uniform(0.5, 2), "white")
    x = 120 + 70 * phase
    y = 130 - 50 * phase
    pen.circle((x, y), 48, "lightyellow")
    pen.circle((x + 22, y - 10), 42, "midnightblue")  # which leaves a crescent


def _draw_snowman(pen: ImageDraw, phase: float) -> None:
    pen.rectangle((0, 0, 320, 200), "lightsteelblue")
    pen.rectangle((0, 200, 320, 240), "snow")
    for y, radius in ((180, 46), (115, 34), (66, 24)):
        pen.circle((160, y), radius, "white", "gray")
    for eye_or_button in ((151, 60), (169, 60), (160, 105), (160, 122), (160, 165)):
        pen.circle(eye_or_button, 3, "black")
    pen.polygon([(160, 66), (186, 71), (160, 74)], "orange")
    pen.rectangle((144, 18, 176, 44), "black")
    pen.rectangle((134, 42, 186, 47), "black")
    flakes = random.Random(0)
    for _ in range(70):
        flake_x = flakes.uniform(0, 320)
        flake_y = (flakes.uniform(0, 240) + 200 * phase) % 240
        pen.circle((flake_x, flake_y), 2, "white")


class _DemoScene(NamedTuple):
    """One drawn clip, and the query that should find it."""

    file_name: str
    query: str
    draw: Callable[[ImageDraw, float], None]

    def frame(self, phase: float) -> Image.Image:
        image = Image.new("RGB", _CLIP_SIZE)
        self.draw(ImageDraw(image), phase)
        return image


_SCENES = (
    _DemoScene("ball.mp4", "a red ball bouncing", _draw_ball),
    _DemoScene("boat.mp4", "a sailing boat at sea", _draw_boat),
    _DemoScene("moon.mp4", "the moon and stars at night", _draw_moon),
    _DemoScene("snowman.mp4", "a snowman in falling snow", _draw_snowman),
)
