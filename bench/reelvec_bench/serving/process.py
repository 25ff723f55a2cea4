"""`reelvec serve` in a process of its own, on a free port of the loopback address."""

import json
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from tempfile import TemporaryFile
from typing import NamedTuple

from reelvec.errors import ReelvecError


class Served(NamedTuple):
    url: str
    process: subprocess.Popen[bytes]


@contextmanager
def served(*options: object, env: Mapping[str, str] | None = None) -> Iterator[Served]:
    """A server that logs a traceback, or does not end well, is an error."""
    command = [sys.executable, "-P", "-m", "reelvec", "serve", "--port", "0", "--json"]
    with TemporaryFile() as log:
        with subprocess.Popen(
            [*command, *map(str, options)], stdout=subprocess.PIPE, stderr=log, env=env
        ) as process:
            assert process.stdout
            try:
                if line := process.stdout.readline():
                    yield Served(json.loads(line)["url"], process)
            finally:
                process.terminate()
        log.seek(0)
        said = log.read().decode(errors="replace").strip()
    if not line or process.returncode or "Traceback" in said:
        raise ReelvecError(f"the server ended with status {process.returncode}: {said[-3000:]}")
