"""Run the command line, or only parse it."""

import contextlib
import functools
import io
import json
import logging
import shlex
import subprocess
import sys
from unittest.mock import patch

from typer.main import get_command

from reelvec.cli.app import app, load_command, run

REELVEC = [sys.executable, "-P", "-m", "reelvec"]


def cli(*words, status=0, cwd=None, **process_options):
    """Run a command and check its exit status. Return its `stdout` and `stderr` as text.

    It runs in this process, unless it needs one of its own for an option of `subprocess.run`.
    """
    words = [str(word) for word in words]
    if process_options:
        done = subprocess.run(
            [*REELVEC, *words],
            capture_output=True,
            text=True,
            timeout=300,
            cwd=cwd,
            **process_options,
        )
    else:
        done = _run_in_process(words, cwd or ".")
    assert "Traceback" not in done.stderr
    assert done.returncode == status, done.stderr
    return done


def cli_json(*words, **options):
    """Run a command with `--json`, as `cli` does, and return the value that it printed."""
    return json.loads(cli(*words, "--json", **options).stdout)


def _run_in_process(words, folder):
    stdout = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)
    stderr = io.TextIOWrapper(io.BytesIO(), "utf-8", "backslashreplace", write_through=True)
    logger = logging.getLogger("reelvec")
    status = 0
    with (
        contextlib.chdir(folder),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
        patch.object(sys, "argv", ["reelvec", *words]),
        patch.object(logger, "handlers", [logging.lastResort]),  # which pytest's would displace
    ):
        try:
            run()
        except SystemExit as stop:
            status = stop.code
    return subprocess.CompletedProcess(words, status, _written(stdout), _written(stderr))


def _written(stream):
    return stream.buffer.getvalue().decode()


@functools.cache
def every_command():
    """Return every command and group by its full name, such as "reelvec store info"."""
    root = get_command(app)
    commands = {"reelvec": root}
    for name in root.commands:  # which holds only placeholders
        commands |= _with_subcommands(f"reelvec {name}", load_command(name))
    return commands


def _with_subcommands(full_name, command):
    commands = {full_name: command}
    for name, subcommand in getattr(command, "commands", {}).items():
        commands |= _with_subcommands(f"{full_name} {name}", subcommand)
    return commands


def parse(line):
    """Return the command's full name, or raise for an unknown or missing option. Nothing runs."""
    name, *words = shlex.split(line, comments=True)
    commands = every_command()
    while words and f"{name} {words[0]}" in commands:
        name = f"{name} {words.pop(0)}"
    if name == "reelvec bench":
        name = "reelvec bench speed"  # its default
    assert not hasattr(commands[name], "commands"), f"{line} names a group, and no command"
    commands[name].make_context(name, words)
    return name
