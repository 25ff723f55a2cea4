"""Run the command line, or only parse it."""

import contextlib
import io
import json
import logging
import shlex
import subprocess
import sys
from unittest.mock import patch

from typer.main import get_command

from reelvec.cli.app import app, run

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
        except SystemExit as exit:
            status = exit.code
    texts = (stream.buffer.getvalue().decode() for stream in (stdout, stderr))
    return subprocess.CompletedProcess(words, status, *texts)


def every_command(name="reelvec", command=None):
    found = {name: (command := command or get_command(app))}
    for word, own in getattr(command, "commands", {}).items():
        found |= every_command(f"{name} {word}", own)
    return found


def parse(line):
    """Return the command's full name, or raise for an unknown or missing option. Nothing runs."""
    name, *words = shlex.split(line, comments=True)
    commands = every_command()
    while words and f"{name} {words[0]}" in commands:
        name = f"{name} {words.pop(0)}"
    name += " speed" * (name == "reelvec bench")
    assert not hasattr(commands[name], "commands"), line
    commands[name].make_context(name, words)
    return name
