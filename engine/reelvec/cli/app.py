"""The list of commands, and how a command line is parsed and run.

Only the command that is run is imported. The app itself holds a placeholder for each, with the
line that `reelvec --help` shows, and `_LazyGroup` swaps the real command in once it is named.

Every command is parsed by `_StrictCommand`, so that no value on a command line is dropped.
"""

import os
import sys
from collections.abc import Callable
from copy import copy
from pkgutil import resolve_name
from typing import Annotated, Any, NamedTuple

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption
from typer.main import get_group

from reelvec import __version__
from reelvec.cli import output
from reelvec.errors import InputError, ReelvecError
from reelvec.media.files import is_url


class _CommandEntry(NamedTuple):
    """Where a command is defined, and how `reelvec --help` lists it."""

    definition: str  # "MODULE:NAME" of a function, or of a Typer app with subcommands
    panel: str
    summary: str


_START = "Get started"
_LIBRARY = "Search a library"
_FILES = "Get an answer for each file"
_PRODUCTS = "Read products' attributes"
_MEASURE = "Measure"
_COMMANDS = {
    "demo": _CommandEntry("reelvec.cli.demo:demo", _START, "Index a few clips, and search them."),
    "doctor": _CommandEntry(
        "reelvec.cli.demo:doctor", _START, "Show the backends, and check the installation."
    ),
    "export": _CommandEntry(
        "reelvec.cli.demo:export", _START, "Export a model now, instead of on first use."
    ),
    "index": _CommandEntry(
        "reelvec.cli.index:index", _LIBRARY, "Add new and changed files to a store."
    ),
    "search": _CommandEntry(
        "reelvec.cli.index:search", _LIBRARY, "Find files and moments by a text or an example."
    ),
    "serve": _CommandEntry(
        "reelvec.cli.index:serve", _LIBRARY, "Serve embeddings, search and a page over HTTP."
    ),
    "store": _CommandEntry(
        "reelvec.cli.index:store_app", _LIBRARY, "Inspect or repair a store, and move vectors."
    ),
    "embed": _CommandEntry("reelvec.cli.embed:embed", _FILES, "Write one unit vector per file."),
    "classify": _CommandEntry(
        "reelvec.cli.embed:classify", _FILES, "Rank class names for each file, with no training."
    ),
    "ask": _CommandEntry(
        "reelvec.cli.embed:ask", _FILES, "Rank the possible answers to a question about a file."
    ),
    "caption": _CommandEntry(
        "reelvec.cli.embed:caption", _FILES, "Write a sentence about each file."
    ),
    "extract": _CommandEntry(
        "reelvec.cli.extract:extract", _PRODUCTS, "Read products' images into property-value pairs."
    ),
    "review": _CommandEntry(
        "reelvec.cli.extract:review", _PRODUCTS, "Turn a reviewed sheet into gold."
    ),
    "eval": _CommandEntry("reelvec.cli.evals:eval_app", _MEASURE, "Score models on benchmarks."),
    "bench": _CommandEntry(
        "reelvec_bench.cli:bench", _MEASURE, "Measure speed, memory and fidelity."
    ),
}
# The modules that only some commands import, and that a small installation lacks.
_EXTRA_BY_MODULE = dict.fromkeys(("psutil", "torchcodec"), "bench extra") | dict.fromkeys(
    (
        *("torch", "torchvision", "transformers", "open_clip", "safetensors", "onnx_ir"),
        *("anthropic", "jiter", "openai", "openpyxl", "pint", "pyarrow", "pypdfium2"),
        *("rapidfuzz", "Stemmer"),
    ),
    "cpu extra or its gpu extra",
)


class _LazyGroup(TyperGroup):
    """The top-level command, which imports a subcommand only when the command line names it."""

    def resolve_command(self, ctx: Any, args: list[str]) -> tuple[str | None, Any, list[str]]:
        name, _placeholder, remaining_args = super().resolve_command(ctx, args)
        return name, load_command(name) if name else None, remaining_args


app = typer.Typer(
    cls=_LazyGroup, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)
for _name, _entry in _COMMANDS.items():
    app.command(_name, help=_entry.summary, rich_help_panel=_entry.panel)(lambda: None)


def _show_version(is_wanted: bool) -> None:
    if is_wanted:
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
    """Run the command in `sys.argv`. An error that a user can mend is one line, not a traceback."""
    try:
        app(prog_name="reelvec")
    except InputError as error:
        output.fail(str(error))
        sys.exit(output.WRONG_USAGE)
    except (ReelvecError, OSError) as error:
        output.fail(str(error))
        sys.exit(output.FAILED)
    except ModuleNotFoundError as error:
        module, _, _ = (error.name or "").partition(".")
        if module not in _EXTRA_BY_MODULE:
            raise
        output.fail(f"this needs {module}: install reelvec with its {_EXTRA_BY_MODULE[module]}")
        sys.exit(output.FAILED)


def load_command(name: str) -> Any:
    """Import a top-level command, and return it as a Click command or group."""
    definition = resolve_name(_COMMANDS[name].definition)
    parent = typer.Typer()
    if isinstance(definition, typer.Typer):
        parent.add_typer(definition, name=name)
    else:
        parent.command(name)(definition)
    _make_strict(parent)
    return get_group(parent).commands[name]


def _make_strict(typer_app: typer.Typer) -> None:
    """Have each command of an app, at any depth, parsed by `_StrictCommand`."""
    for command in typer_app.registered_commands:
        command.cls = _StrictCommand
    for group in typer_app.registered_groups:
        assert group.typer_instance
        _make_strict(group.typer_instance)


class _StrictCommand(TyperCommand):
    """A command whose parsing drops no value.

    Left alone, the parser gives an option only the one word that follows it, and keeps only the
    last value of an option that takes one. This reads `--task a b` as `--task a --task b`, and
    refuses `--seed 1 --seed 2`.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words = self._with_options_repeated(args)
        self._refuse_second_values(ctx, words)
        return super().parse_args(ctx, words)

    @property
    def _options(self) -> list[TyperOption]:
        return [param for param in self.params if isinstance(param, TyperOption)]

    def _with_options_repeated(self, args: list[str]) -> list[str]:
        """Return the words, with an option's name written again before each further value."""
        options = {name: option for option in self._options for name in option.opts}
        words: list[str] = []
        current_name = None  # of the option whose values are being read
        awaits_first_value = False
        for index, word in enumerate(args):
            if awaits_first_value:
                awaits_first_value = False
            elif word == "--":  # all that follows is an argument
                return words + args[index:]
            elif word.startswith("-"):
                current_name, _, _ = word.partition("=")
                awaits_first_value = word in options and not options[word].is_flag
            elif current_name in options and self._is_further_value(options[current_name], word):
                words.append(current_name)
            else:
                current_name = None
            words.append(word)
        return words

    def _is_further_value(self, option: TyperOption, word: str) -> bool:
        """Say whether a word after an option's value is another value, and not an argument."""
        if not option.multiple:
            return False
        has_arguments = len(self.params) > len(self._options)
        if not has_arguments:
            return True
        test = _FURTHER_VALUE_TESTS.get(option.opts[0])
        return test is not None and test(word)

    def _refuse_second_values(self, ctx: Any, words: list[str]) -> None:
        """Fail if an option that takes one value is given two that differ."""
        given = self._all_given_values(ctx, words)
        for option in self._options:
            values = list(dict.fromkeys(given.get(option.name or "", ())))
            if option.multiple or len(values) < 2:
                continue
            if option.is_flag:
                ctx.fail(f"give {option.opts[0]} or {option.secondary_opts[0]}, not both")
            ctx.fail(f"{option.opts[0]} takes one value, and got {values[0]!r} and {values[1]!r}")

    def _all_given_values(self, ctx: Any, words: list[str]) -> dict[str, Any]:
        """Return every value of each option, by parsing with a copy in which all may repeat."""
        collector = copy(self)
        collector.params = [copy(param) for param in self.params]
        for option in collector._options:
            option.multiple = True
        values, _arguments, _order = collector.make_parser(ctx).parse_args(list(words))
        return values


def _is_not_a_path(word: str) -> bool:
    """Say whether a word names no file and has no slash.

    A word with a slash counts as a path, so that a mistyped folder is still reported as missing.
    """
    return not os.path.lexists(word) and os.sep not in word


def _could_be_a_model(word: str) -> bool:
    """Say whether a word names no file, as a hub id does, or names a checkpoint's folder."""
    return not os.path.lexists(word) or os.path.isfile(os.path.join(word, "config.json"))


# In a command that also has arguments, these tell an option's further value from an argument.
# An option that is not here must be repeated for each value.
_FURTHER_VALUE_TESTS: dict[str, Callable[[str], bool]] = {
    "--api-key-env": _is_not_a_path,
    "--batch": str.isdecimal,
    "--by": _is_not_a_path,
    "--model": _could_be_a_model,
    "--only": _is_not_a_path,
    "--peer": _is_not_a_path,
    "--query": _is_not_a_path,
    "--rows": str.isdecimal,
    "--template": lambda word: "{}" in word,
    "--url": is_url,
}
