"""Read a command line so that no value on it is dropped."""

import os
import sys
from collections.abc import Callable
from copy import copy
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

from reelvec import __version__
from reelvec.cli import demo, evals
from reelvec.cli import demo as doctor
from reelvec.cli import demo as export
from reelvec.cli import embed as vectors
from reelvec.cli import embed as words
from reelvec.cli import extract as products
from reelvec.cli import index as library
from reelvec.cli import index as stores
from reelvec.cli.output import FAILED, WRONG_USAGE, fail
from reelvec.errors import InputError, ReelvecError
from reelvec.media.files import is_url
from reelvec_bench import cli as bench


def _is_no_path(word: str) -> bool:
    """A mistyped folder must still be reported as missing, so a slash makes a path too."""
    return not os.path.lexists(word) and os.sep not in word


def _is_model(word: str) -> bool:
    return not os.path.lexists(word) or os.path.isfile(os.path.join(word, "config.json"))


# In a command that also has arguments: which words after a list option's value are further values.
_IS_FURTHER_VALUE: dict[str, Callable[[str], bool]] = {
    "--api-key-env": _is_no_path,
    "--batch": str.isdecimal,
    "--by": _is_no_path,
    "--model": _is_model,
    "--only": _is_no_path,
    "--peer": _is_no_path,
    "--query": _is_no_path,
    "--template": lambda word: "{}" in word,
    "--url": is_url,
}


class Command(TyperCommand):
    """Reads `--task a b` as `--task a --task b`, and refuses two values where one is taken."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words = self._with_options_repeated(args)
        self._refuse_second_values(ctx, words)
        return super().parse_args(ctx, words)

    @property
    def _options(self) -> list[TyperOption]:
        return [param for param in self.params if isinstance(param, TyperOption)]

    def _with_options_repeated(self, args: list[str]) -> list[str]:
        options = {name: option for option in self._options for name in option.opts}
        words: list[str] = []
        name = ""  # of the option that came last
        awaits_value = False
        for place, word in enumerate(args):
            if awaits_value:
                awaits_value = False
            elif word == "--":
                return words + args[place:]
            elif word.startswith("-"):
                name = word.partition("=")[0]
                awaits_value = word in options and not options[word].is_flag
            elif name in options and self._is_further_value(options[name], word):
                words.append(name)
            else:
                name = ""
            words.append(word)
        return words

    def _is_further_value(self, option: TyperOption, word: str) -> bool:
        if not option.multiple:
            return False
        if len(self._options) == len(self.params):
            return True  # no argument could take the word
        test = _IS_FURTHER_VALUE.get(option.opts[0])
        return test is not None and test(word)

    def _refuse_second_values(self, ctx: Any, words: list[str]) -> None:
        """The parser keeps an option's last value, so a copy in which all repeat reads first."""
        collector = copy(self)
        collector.params = [copy(param) for param in self.params]
        for option in collector._options:
            option.multiple = True
        given = collector.make_parser(ctx).parse_args(list(words))[0]
        for option in self._options:
            values = list(dict.fromkeys(given.get(option.name or "", ())))
            if option.multiple or len(values) < 2:
                continue
            if option.is_flag:
                ctx.fail(f"give {option.opts[0]} or {option.secondary_opts[0]}, not both")
            ctx.fail(f"{option.opts[0]} takes one value, and got {values[0]!r} and {values[1]!r}")


def use_for_all_commands(app: typer.Typer) -> None:
    """Have each command of `app`, at any depth, read its line as `Command` does."""
    for command in app.registered_commands:
        command.cls = Command
    for group in app.registered_groups:
        assert group.typer_instance
        use_for_all_commands(group.typer_instance)


# MERGED: The commands, and how their errors become an exit status.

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
use_for_all_commands(app)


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
