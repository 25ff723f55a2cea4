"""What `--help` shows, and how little a command imports before it runs."""

import re
import subprocess
import sys

import pytest

from support.commands import cli, every_command, parse

HEAVY_LIBRARIES = {
    "anthropic",
    "av",
    "faiss",
    "fastapi",
    "huggingface_hub",
    "matplotlib",
    "onnxruntime",
    "open_clip",
    "openai",
    "openvino",
    "pyarrow",
    "ray",
    "tensorrt",
    "torch",
    "transformers",
    "vllm",
}
# Runs the command lines in its arguments, and then prints every module that has been imported.
LIST_IMPORTS = """
import sys
from reelvec.cli.app import app
for line in sys.argv[1:]:
    app(line.split(), standalone_mode=False)
print(*sys.modules, file=sys.stderr)
"""


def modules_imported_by(*lines):
    command = [sys.executable, "-P", "-c", LIST_IMPORTS, *lines]
    return set(subprocess.run(command, capture_output=True, text=True, check=True).stderr.split())


def test_no_commands_help_imports_a_heavy_library():
    top_level = every_command()["reelvec"].commands
    imported = modules_imported_by("--help", *(f"{name} --help" for name in top_level))
    assert "reelvec_bench.cli" in imported
    assert not imported & HEAVY_LIBRARIES


def test_a_command_imports_no_other_group_of_commands():
    imported = modules_imported_by("--help", "search --help")
    assert "reelvec.cli.index" in imported
    assert not imported & {"reelvec_bench", "reelvec.cli.demo", "reelvec.extract", "reelvec.evals"}


def test_the_help_groups_commands_by_job():
    help_text = cli("--help").stdout
    assert re.search(r"Search a library.*\n.*index.*\n.*search", help_text)
    assert re.search(r"Measure.*\n.*eval.*\n.*bench", help_text)


def test_a_mistyped_command_gets_a_suggestion():
    assert "Did you mean 'search'" in cli("serch", status=2).stderr


@pytest.mark.parametrize("name", list(every_command()))
def test_each_commands_help_has_an_example_that_parses(name):
    examples = re.findall(r"Example: (.*)", every_command()[name].help)
    assert examples
    for example in examples:
        assert parse(example).startswith(name)
