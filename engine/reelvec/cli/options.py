"""The options that commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from reelvec.engine import Preset as PresetName
from reelvec.media.limits import MAX_FRAMES
from reelvec.models.names import DEFAULT_MODEL
from reelvec.runtimes.plan import DeviceName, RuntimeName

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
Preset = Annotated[PresetName | None, Option(help="exact matches the model's own fp32 code.")]
Device = Annotated[DeviceName, Option(help="Where the model runs.")]
Runtime = Annotated[RuntimeName, Option(help="What runs the model.")]
Json = Annotated[bool, Option("--json", help="Print one JSON value on stdout.")]
