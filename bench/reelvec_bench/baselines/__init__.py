"""The baselines that reelvec is raced against, and the means to run them in other processes.

`plain.py`, `rivals.py` and `pixeltable_udf.py` use nothing of reelvec, since they may run under
another Python, where they find each other by path. This module is the benchmark's side of that:
a peer is a process that runs `rivals.py` and holds one rival, loaded, between its turns.
"""

import json
import os
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from reelvec.errors import ReelvecError, first_line

PLAIN_SCRIPT = Path(__file__).with_name("plain.py")
_RIVALS_SCRIPT = Path(__file__).with_name("rivals.py")
_NO_TELEMETRY = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "NNCF_CI": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "OTEL_SDK_DISABLED": "true",
}


def check_torchcodec() -> None:
    """Raise now if the plain script's decoder cannot be loaded in this Python."""
    try:
        import_module("torchcodec.decoders")
    except (ImportError, OSError, RuntimeError) as error:
        raise ReelvecError(
            "the benchmark needs the bench extra, and FFmpeg's libraries for torchcodec: "
            f"{first_line(error)}"
        ) from error


class PeerError(ReelvecError):
    """A rival is not installed, or cannot do what was asked."""


class RivalSpec(NamedTuple):
    """The name of a class in `rivals.py`, and the arguments to make it with."""

    class_name: str
    arguments: tuple[object, ...] = ()


class Peer:
    """A process that holds one rival. `cpu_seconds` adds up the CPU time that its calls took."""

    def __init__(self, python: str, home: str) -> None:
        self.cpu_seconds = 0.0
        self._process = subprocess.Popen(
            [python, "-P", _RIVALS_SCRIPT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | _NO_TELEMETRY | {"PIXELTABLE_HOME": os.path.join(home, "pixeltable")},
            text=True,
        )

    def call(self, name: str, *arguments: object) -> Any:
        """Call the rival's method `name`, or make the rival if that is the name of its class."""
        process = self._process
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            print(json.dumps([name, *arguments]), file=process.stdin, flush=True)
        line = process.stdout.readline()
        if not line:
            raise PeerError(f"it ended with status {process.wait()}; has its Python torch?")
        reply = json.loads(line)
        if "error" in reply:
            raise PeerError(reply["error"])
        self.cpu_seconds += reply["cpu"]
        return reply["result"]

    def close(self) -> None:
        self._process.communicate()


@dataclass(frozen=True)
class PeerGroup:
    """By name: the peers that started, their libraries' versions, and why the others did not."""

    started: dict[str, Peer] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    absent: dict[str, str] = field(default_factory=dict)


@contextmanager
def start_peers(python: str, rivals: Mapping[str, RivalSpec]) -> Iterator[PeerGroup]:
    """Start a process under `python` for each rival, and end them all afterwards."""
    group = PeerGroup()
    with TemporaryDirectory(prefix="reelvec-peers-") as home, ExitStack() as processes:
        for name, rival in rivals.items():
            peer = processes.enter_context(closing(Peer(python, home)))
            try:
                peer.call(rival.class_name, *rival.arguments)
                group.versions[name] = peer.call("version")
                group.started[name] = peer
            except PeerError as error:
                group.absent[name] = str(error)
        yield group
