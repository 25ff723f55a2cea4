"""A small real model behind `transformers serve`, on loopback."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from reelvec.errors import ReelvecError

SMALL_MODEL = "HuggingFaceTB/SmolVLM-500M-Instruct"
_START_SECONDS = 120


def save_unsplit(name: str, folder: Path) -> str:
    """Save a SmolVLM with image splitting off, so that an image is 64 tokens and not 1,088."""
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(name, do_image_splitting=False)
    processor.save_pretrained(folder)
    transformers.AutoModelForImageTextToText.from_pretrained(name).save_pretrained(folder)
    return str(folder)


@contextmanager
def transformers_server(log: Path) -> Iterator[str]:
    """Yield its URL. It needs `transformers[serving]` and accelerate."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-P", "-m", "transformers.cli.transformers", "serve"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu", "--dtype", "float32"]
    quiet = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    with (
        log.open("wb") as file,
        subprocess.Popen(command, stdout=file, stderr=file, env=quiet) as server,
    ):
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _is_listening(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    cause = log.read_text(errors="replace").strip().rpartition("\n")[2]
                    raise ReelvecError(f"`transformers serve` did not start: {cause}")
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


def _is_listening(port: int) -> bool:
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
        return True
    return False
