"""The arguments and options that several commands share.

Each is an annotated type, which a command uses as a parameter's annotation: `store: options.Store`.
The options that configure an `Engine` come as one bundle: see `with_engine_options`.
"""

import os
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from reelvec.cli import output
from reelvec.engine import Engine
from reelvec.errors import InputError
from reelvec.io.reading import named_encodings, numbered_lines, reading
from reelvec.media import MAX_FRAMES
from reelvec.models.names import DEFAULT_MODEL
from reelvec.runtimes.selection import DecoderName, PrecisionName, RuntimeName
from reelvec.runtimes.selection import Preset as PresetName
from reelvec.store.reader import snapshot_if_any

MODEL_PANEL = "Model"
_BACKEND_PANEL = "Backends"
_CLUSTER_PANEL = "Several machines"


def in_panel(panel: str, help: str, *names: str, **settings: Any) -> Any:
    """Return a Typer option that `--help` lists in the panel with this title."""
    return Option(*names, help=help, rich_help_panel=panel, **settings)


def _check_encodings(option: str) -> str:
    """Return the value of `--encoding`, once Python is found to know each encoding in it."""
    for name in named_encodings(option).values():
        try:
            "a".encode(name)
        except (LookupError, ValueError):
            message = f"unknown encoding {name!r}: try gbk, big5, cp1252 or utf-16"
            raise InputError(message) from None
    return option


Paths = Annotated[list[str], Argument(metavar="PATH...", help="Videos, images or folders of them.")]
OptionalPaths = Annotated[
    list[str] | None,
    Argument(metavar="[PATH]...", help="Videos, images, folders, or URLs such as s3://bucket/dir."),
]
ListFile = Annotated[
    Path | None, Option("--list", metavar="FILE", help="Further paths or URLs, one on each line.")
]
Encoding = Annotated[
    str,
    Option(
        help="The encoding of tables and lists, such as gbk; or by file: a.csv=gbk,b.json=big5.",
        callback=_check_encodings,
    ),
]
Store = Annotated[Path, Option("--store", metavar="DIR", help="The store's folder.")]
SourceStore = Annotated[
    Path | None,
    Option("--store", metavar="DIR", help="Take the model and known frames from this store."),
]
Json = Annotated[bool, Option("--json", help="Print one JSON value on stdout.")]

Model = Annotated[
    str | None,
    in_panel(
        MODEL_PANEL,
        "A hub id, an open_clip ARCH/TAG or a folder.",
        show_default=f"the store's, or {DEFAULT_MODEL}",
    ),
]
Frames = Annotated[
    int | None,
    in_panel(
        MODEL_PANEL,
        f"Frames per clip or 32 s, 1 to {MAX_FRAMES}.",
        show_default="the store's, or 16",
    ),
]
Preset = Annotated[
    PresetName | None,
    in_panel(
        MODEL_PANEL,
        "exact keeps to the model's own fp32 code; fast encodes less, and less exactly.",
        show_default="the store's, or exact",
    ),
]

Device = Annotated[
    str, in_panel(_BACKEND_PANEL, "auto, cpu, cuda for every GPU, or numbered GPUs: cuda:0,2.")
]
Runtime = Annotated[RuntimeName, in_panel(_BACKEND_PANEL, "What runs the model.")]
Precision = Annotated[
    PrecisionName,
    in_panel(_BACKEND_PANEL, "auto takes the fastest that keeps a cosine of 0.999 to fp32."),
]
Decoder = Annotated[DecoderName, in_panel(_BACKEND_PANEL, "What decodes video. dali is not exact.")]
ImageOnnx = Annotated[
    Path | None,
    in_panel(
        _BACKEND_PANEL, "For tensorrt: the model's image.onnx, quantised by you.", metavar="FILE"
    ),
]

Ray = Annotated[
    str | None,
    in_panel(
        _CLUSTER_PANEL, "Decode and encode on Ray: HOST:PORT, auto, or local.", metavar="ADDRESS"
    ),
]
Shard = Annotated[
    str | None,
    in_panel(_CLUSTER_PANEL, "Take one of N shares of the files, such as 3/8.", metavar="I/N"),
]


@dataclass(frozen=True)
class EngineOptions:
    """The options of every command that opens an `Engine`, which has arguments of these names."""

    model: Model = None
    frames: Frames = None
    preset: Preset = None
    device: Device = "auto"
    runtime: Runtime = "auto"
    precision: Precision = "auto"
    decoder: Decoder = "auto"
    image_onnx: ImageOnnx = None

    def open(self, store: Path | None, progress: bool = True, **settings: Any) -> Engine:
        """Return an engine with these options, and any further `settings` that `Engine` takes."""
        return Engine(store, progress=progress, **asdict(self), **settings)

    def open_for_files(self, store: Path | None, ray: str | None = None) -> Engine:
        """Return an engine to encode files with. Warn if the store makes its vectors inexact."""
        engine = self.open(store, ray=ray)
        if self.preset is None and _has_fast_preset(engine.store):
            output.note("using the store's preset, fast; --preset exact gives exact vectors")
        return engine


def _has_fast_preset(store: Path | None) -> bool:
    with snapshot_if_any(store) as reader:
        settings = reader.settings() if reader else None
    return settings is not None and settings.preset == "fast"


def with_engine_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command an option for each field of `EngineOptions`, passed as `engine_options`.

    Typer reads a command's options from its signature, and cannot take them from a dataclass. So
    the wrapper's signature has the fields in place of the parameter `engine_options`.
    """
    fields = signature(EngineOptions).parameters

    @wraps(command)
    def wrapper(**values: Any) -> None:
        engine_values = {name: values.pop(name) for name in fields}
        command(engine_options=EngineOptions(**engine_values), **values)

    parameters = {**signature(command).parameters, **fields}
    del parameters["engine_options"]
    keywords = [parameter.replace(kind=Parameter.KEYWORD_ONLY) for parameter in parameters.values()]
    wrapper.__signature__ = Signature(keywords)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in keywords}
    return wrapper


def all_paths(paths: list[str] | None, list_file: Path | None, encoding: str) -> list[str]:
    """Return the paths on the command line, then those in the `--list` file, or raise if none."""
    names = list(paths or ())
    if list_file:
        names += _read_path_list(list_file, encoding)
    if not names:
        raise InputError(f"{list_file} lists no files" if list_file else "name a PATH, or a --list")
    return names


def _read_path_list(list_file: Path, encoding: str) -> list[str]:
    """Return the paths in a file, one on each line, less comments and the quotes around a path.

    A relative path starts at the list's folder if such a file is there, or else at the working one.
    """
    paths = []
    with reading(list_file):
        for _, line in numbered_lines(list_file, encoding):
            is_quoted = line.startswith('"') and line.endswith('"')
            path = line[1:-1] if is_quoted else line
            if path.startswith("# "):
                continue
            beside_list = os.path.join(list_file.parent, path)
            paths.append(beside_list if os.path.lexists(beside_list) else path)
    return paths
