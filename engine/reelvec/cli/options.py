"""The options that commands share."""

import os
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import wraps
from inspect import Signature, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from reelvec.cli import output
from reelvec.engine import Engine
from reelvec.errors import InputError
from reelvec.io.reading import named_encodings, numbered_lines, reading
from reelvec.media import MAX_FRAMES
from reelvec.models.names import DEFAULT_MODEL
from reelvec.runtimes.selection import DecoderName, RuntimeName
from reelvec.runtimes.selection import Preset as PresetName
from reelvec.store.reader import snapshot_if_any


def _known_encoding(option: str) -> str:
    for name in named_encodings(option).values():
        try:
            "a".encode(name)
        except (LookupError, ValueError):
            raise InputError(
                f"unknown encoding {name!r}: try gbk, big5, cp1252 or utf-16"
            ) from None
    return option


Paths = Annotated[list[str], Argument(metavar="PATH...", help="Videos, images or folders of them.")]
Store = Annotated[Path, Option("--store", metavar="DIR", help="The store's folder.")]
SourceStore = Annotated[
    Path | None,
    Option("--store", metavar="DIR", help="Take the model and known frames from this store."),
]
Model = Annotated[
    str | None,
    Option(
        help="A hub id, an open_clip ARCH/TAG or a folder.",
        show_default=f"the store's, or {DEFAULT_MODEL}",
    ),
]
Frames = Annotated[
    int | None,
    Option(
        help=f"Frames per clip or window, 1 to {MAX_FRAMES}.", show_default="the store's, or 16"
    ),
]
Preset = Annotated[
    PresetName | None,
    Option(
        help="exact matches the model's own fp32 code; fast encodes less, and less exactly.",
        show_default="the store's, or exact",
    ),
]
Device = Annotated[str, Option(help="auto, cpu, cuda for every GPU, or such as cuda:0,2.")]
Runtime = Annotated[RuntimeName, Option(help="What runs the model.")]
Decoder = Annotated[DecoderName, Option(help="What decodes video. dali is not exact.")]
ImageOnnx = Annotated[
    Path | None,
    Option(metavar="FILE", help="For tensorrt: the model's image.onnx, quantised by you."),
]
Ray = Annotated[
    str | None,
    Option(metavar="ADDRESS", help="Decode and encode on Ray: HOST:PORT, auto, or local."),
]
Shard = Annotated[
    str | None, Option(metavar="I/N", help="Take one of N shares of the files, such as 3/8.")
]
SomePaths = Annotated[
    list[str] | None,
    Argument(metavar="[PATH]...", help="Videos, images, folders, or URLs such as s3://bucket/dir."),
]
ListFile = Annotated[
    Path | None, Option("--list", metavar="FILE", help="Further paths or URLs, one on each line.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON value on stdout.")]
Encoding = Annotated[
    str,
    Option(
        help="Of tables and lists, such as gbk; or by file: a.csv=gbk,b.json=big5.",
        callback=_known_encoding,
    ),
]


@dataclass(frozen=True)
class EngineOptions:
    model: Model = None
    frames: Frames = None
    preset: Preset = None
    device: Device = "auto"
    runtime: Runtime = "auto"
    decoder: Decoder = "auto"
    image_onnx: ImageOnnx = None

    def open(self, store: Path | None, **more: Any) -> Engine:
        return Engine(store, **{"progress": True, **asdict(self), **more})

    def open_for_files(self, store: Path | None, ray: str | None = None) -> Engine:
        """Say so if the store, and not the user, chooses the lossy preset."""
        engine = self.open(store, ray=ray)
        with snapshot_if_any(None if self.preset else engine.store) as reader:
            if reader and (settings := reader.settings()) and settings.preset == "fast":
                output.note("using the store's preset, fast; --preset exact gives exact vectors")
        return engine


def all_paths(paths: list[str] | None, list_file: Path | None, encoding: str) -> list[str]:
    """A path in the list starts at the list's own folder, or else at the working one."""
    names = list(paths or ())
    if list_file:
        with reading(list_file):
            for _, line in numbered_lines(list_file, encoding):
                name = line[1:-1] if line[0] == line[-1] == '"' else line
                beside = os.path.join(list_file.parent, name)
                if not name.startswith("# "):
                    names.append(beside if os.path.lexists(beside) else name)
    if not names:
        raise InputError(f"{list_file} lists no files" if list_file else "name a PATH, or a --list")
    return names


def with_engine_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer each field of `EngineOptions` in place of a command's parameter `asked`."""
    shared = signature(EngineOptions).parameters

    @wraps(command)
    def run(**given: Any) -> None:
        command(asked=EngineOptions(**{name: given.pop(name) for name in shared}), **given)

    own = [item for item in signature(command).parameters.values() if item.name != "asked"]
    shown = [item.replace(kind=item.KEYWORD_ONLY) for item in (*own, *shared.values())]
    run.__signature__ = Signature(shown)  # type: ignore[attr-defined]
    run.__annotations__ = {item.name: item.annotation for item in shown}
    return run
