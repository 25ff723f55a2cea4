"""Commands that answer in words: ask and caption."""

from pathlib import Path
from typing import Annotated

import typer

from reelvec.cli import options, output
from reelvec.engine import Engine
from reelvec.errors import InputError
from reelvec.labels import read_labels
from reelvec.models.names import DEFAULT_CAPTIONER


@options.with_engine_options
def ask(
    asked: options.EngineOptions,
    video: Annotated[str, typer.Argument(help="A video or an image.")],
    question: str,
    choices: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The answers: lines, a CSV or a JSON list.")
    ] = None,
    choice: Annotated[list[str] | None, typer.Option(help="An answer. May be repeated.")] = None,
    k: Annotated[int, typer.Option("-k", help="How many answers to show.")] = 5,
    encoding: options.Encoding = "utf-8-sig",
    as_json: options.Json = False,
) -> None:
    """Rank the possible answers to a question about one file.

    Example: reelvec ask clip.mp4 "who is surfing?" --choice "a man" --choice "a dog"
    """
    answers = [*(read_labels(choices, encoding) if choices else ()), *(choice or ())]
    with asked.open(None) as engine:
        ranked = engine.ask(video, question, answers, k=k)
    if as_json:
        output.print_json(ranked)
    else:
        for best in ranked:
            output.say(f"{best.score:6.3f}  {best.label}")


def caption(
    paths: options.Paths,
    model: Annotated[
        str, typer.Option(help="blip2, instructblip, pix2struct, or a chat model's id or folder.")
    ] = DEFAULT_CAPTIONER,
    frames: options.Frames = None,
    prompt: Annotated[str | None, typer.Option(help="What the model is told.")] = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Write a sentence about each file.

    Example: reelvec caption clips/ --model HuggingFaceTB/SmolVLM-256M-Instruct --frames 4
    """
    engine = Engine(frames=frames, device=device, progress=True)
    result, whole = output.until_interrupted(lambda: engine.caption(paths, model, prompt))
    if whole and not result.files and not result.failed:
        raise InputError("no videos or images were found")
    if as_json:
        output.print_json(result.files)
    else:
        for file in result.files:
            output.say(f"{file.path}: {file.caption}")
    output.finish(result.failed, whole)
