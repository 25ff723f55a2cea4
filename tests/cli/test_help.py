import re
import subprocess
import sys

import pytest

from support.commands import every_command, parse

HEAVY = "torch transformers open_clip onnxruntime openvino av faiss pyarrow matplotlib ray vllm"
HEAVY += " fastapi openai anthropic huggingface_hub tensorrt"


def test_help_imports_no_heavy_library():
    command = [sys.executable, "-P", "-X", "importtime", "-m", "reelvec", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = set(re.findall(r"\| +(\w+)", done.stderr))
    assert "typer" in imported
    assert not imported & set(HEAVY.split())


@pytest.mark.parametrize("name", list(every_command()))
def test_each_commands_help_has_an_example_that_parses(name):
    examples = re.findall(r"Example: (.*)", every_command()[name].help)
    assert examples
    for example in examples:
        assert parse(example).startswith(name)
