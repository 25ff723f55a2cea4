"""Real vLLM with a small model: in this process, and behind the `vllm serve` line of the docs."""

import asyncio
import io
import ipaddress
import json
import os
import re
import shlex
import socket
import subprocess
import time
from contextlib import contextmanager
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
from PIL import Image

from reelvec.extract import Model, Settings
from reelvec.extract.chat.client import open_chat, run_loop
from reelvec.extract.images import EncodedImage
from reelvec_bench.fixtures.servers import save_unsplit
from reelvec_bench.harness import python_command
from support.products import run, write_products

pytestmark = [
    pytest.mark.real_model,
    pytest.mark.skipif(not find_spec("vllm"), reason="vLLM is not installed"),
]

READERS_PAGE = Path(__file__).parents[2] / "docs/readers.md"
START_SECONDS = 600
CONTEXT_TOKENS = 8192  # all that the model has, and as many as --max-tokens is by default
SMALL_ENGINE = {"dtype": "float32", "enforce_eager": True, "kv_cache_memory_bytes": 1 << 30}
COLOUR = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "blue"]}, "shapes": {"enum": [0, 1]}},
    "required": ["colour", "shapes"],
    "additionalProperties": False,
}
ENDLESS = {"type": "array", "items": {"const": "red"}, "minItems": 100}


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    import torch

    if "cpu" not in version("vllm") and not torch.cuda.device_count():
        pytest.skip("this vLLM is built for a GPU: set REELVEC_GPU_CHECK=1 on a machine with one")
    return save_unsplit("HuggingFaceTB/SmolVLM-256M-Instruct", tmp_path_factory.mktemp("smol"))


def documented_command():
    """Return the variables of the docs' `vllm serve` line, and its options."""
    page = READERS_PAGE.read_text().replace("\\\n", "")
    variables, options = re.search(r"^(VLLM_.*) vllm serve \S+ (.*)$", page, re.M).groups()
    return dict(word.split("=") for word in variables.split()), shlex.split(options)


@contextmanager
def vllm_server(name, log):
    """Run the documented line with a small model, and yield its URL."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        _, port = probe.getsockname()
    variables, options = documented_command()
    options[options.index("--max-model-len") + 1] = str(CONTEXT_TOKENS)
    options += ["--port", str(port), "--dtype", "float32", "--enforce-eager"]
    options += ["--kv-cache-memory-bytes", str(SMALL_ENGINE["kv_cache_memory_bytes"])]
    command = python_command("-m", "vllm.entrypoints.cli.main", "serve", name, *options)
    with (
        log.open("wb") as file,
        subprocess.Popen(command, stdout=file, stderr=file, env=os.environ | variables) as server,
    ):
        try:
            deadline = time.monotonic() + START_SECONDS
            while b"Application startup complete" not in log.read_bytes():
                assert server.poll() is None, log.read_text()[-3000:]
                assert time.monotonic() < deadline, log.read_text()[-3000:]
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.terminate()


def red_square():
    data = io.BytesIO()
    Image.new("RGB", (64, 64), "red").save(data, "PNG")
    return EncodedImage("image/png", data.getvalue())


def listening_addresses():
    """Return the addresses on which the processes that this one started are listening."""
    return [
        ipaddress.ip_address(connection.laddr.ip)
        for child in psutil.Process().children(recursive=True)
        for connection in child.net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]


def check_answers_and_sockets(model, **settings):
    async def ask():
        chat = await open_chat(model, Settings(models=[model], **settings))
        try:
            parts = [red_square(), "What colour is it? Reply in indented JSON."]
            replies = await asyncio.gather(chat.reply(parts, COLOUR), chat.reply(parts, ENDLESS))
            return *replies, listening_addresses()
        finally:
            await chat.close()

    whole, loop, addresses = run_loop(ask)
    assert not whole.cut_off
    assert json.loads(whole.text)["colour"] == "red"
    assert not re.search(r"\s", whole.text + loop.text)
    assert loop.cut_off
    assert loop.looped
    assert loop.output_tokens < 60
    assert addresses
    assert all(address.is_loopback for address in addresses)


def test_in_this_process(small_model):
    check_answers_and_sockets(Model(small_model, reader="vllm"), vllm_args=SMALL_ENGINE)
    engines = [child for child in psutil.Process().children() if "VLLM" in child.name()]
    assert not psutil.wait_procs(engines, timeout=30)[1]  # or it would keep the GPU's memory


def test_behind_the_documented_server(small_model, tmp_path):
    folder = write_products(tmp_path / "products", 1)
    with vllm_server(small_model, tmp_path / "server.log") as url:
        check_answers_and_sockets(Model(url=url))
        options = {"strategy": "joint", "max_tokens": 40, "follow_ups": 0}
        report, rows = run(folder, models=[Model(url=url)], **options)
        too_many_tokens = run(folder, models=[Model(url=url)], max_tokens=CONTEXT_TOKENS + 1)
    assert report.usage.requests == 1
    assert "request_failed" not in str(rows)
    assert "--max-tokens" in too_many_tokens.report.stopped
