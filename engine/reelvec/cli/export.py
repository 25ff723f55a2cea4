"""The export command."""

import shutil
from pathlib import Path
from typing import Annotated, Literal

import typer

from reelvec.cli import options, output
from reelvec.errors import ReelvecError
from reelvec.models.model import Model
from reelvec.models.names import DEFAULT_MODEL
from reelvec.progress import Progress
from reelvec.runtimes.cpu_choice import with_cpu_encoder
from reelvec.runtimes.exports import export_towers
from reelvec.runtimes.plan import cpu_plan, make_plan
from reelvec.runtimes.request import Request
from reelvec.runtimes.verdicts import Verdicts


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
        with_cpu_encoder(cpu_plan(on_cpu, ""), on_cpu, Verdicts(source, progress, retry=force))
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
    backend = make_plan(request, Verdicts(model, progress, retry=force)).backends[0]
    assert backend.gpu
    import torch

    from reelvec.runtimes._gpu import BATCH_SIZE
    from reelvec.runtimes._tensorrt import engine_file

    with torch.cuda.device(-1 if backend.gpu.index is None else backend.gpu.index):
        return engine_file(backend, model, BATCH_SIZE, progress, force)
