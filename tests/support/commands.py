"""The tree of commands, and whether a command line would be accepted."""

import shlex

from typer.main import get_command

from reelvec.cli.app import app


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
