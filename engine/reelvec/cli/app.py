"""The commands, and how their errors become an exit status."""

import sys
from typing import Annotated

import typer

from reelvec import __version__
from reelvec.cli import (
    bench,
    demo,
    doctor,
    evals,
    export,
    library,
    parsing,
    products,
    stores,
    vectors,
    words,
)
from reelvec.cli.output import FAILED, WRONG_USAGE, fail
from reelvec.errors import InputError, ReelvecError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for _command in (
    demo.demo,
    library.index,
    library.search,
    library.serve,
    vectors.classify,
    vectors.embed,
    words.ask,
    words.caption,
    products.extract,
    products.review,
    export.export,
    doctor.doctor,
):
    app.command()(_command)
app.add_typer(stores.store, name="store")
app.add_typer(evals.evals, name="eval")
app.add_typer(bench.bench, name="bench")
parsing.use_for_all_commands(app)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"reelvec {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Embed, search and classify videos and images, and read products' attributes from images.

    Example: reelvec index videos/ --store library
    """


def run() -> None:
    try:
        app(prog_name="reelvec")
    except InputError as error:
        fail(str(error))
        sys.exit(WRONG_USAGE)
    except (ReelvecError, OSError) as error:
        fail(str(error))
        sys.exit(FAILED)
