"""The demo command: clips in, searches out, with nothing to prepare."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from reelvec.cli import options, output
from reelvec.machine import cache_folder
from reelvec.media.files import list_media
from reelvec.models.names import canonical_name, digest_of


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
    from reelvec.cli import scenes

    key = digest_of([str(folder.resolve()), asked.model and canonical_name(asked.model)])
    store = cache_folder() / "demo" / key[:12]
    frames = 4 if asked.frames is None else asked.frames
    with replace(asked, frames=frames).open(store) as engine:
        found = {Path(path).name for path in list_media([str(folder)]).files}
        if found <= {scene.file_name for scene in scenes.SCENES}:
            scenes.render(folder)
        report = engine.index(folder)
        queries = query or [scene.query for scene in scenes.SCENES]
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
