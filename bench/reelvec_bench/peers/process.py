"""A rival in a process of its own, which may be another Python's, kept loaded between turns."""

import json
import os
import subprocess
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

from reelvec.errors import ReelvecError

_SCRIPT = str(Path(__file__).with_name("rivals.py"))
_QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "OTEL_SDK_DISABLED": "true"}


class PeerError(ReelvecError):
    """A rival is not installed, or cannot do what was asked."""


class Peer:
    """`cpu_seconds` adds up what its calls have taken."""

    def __init__(self, python: str, home: str) -> None:
        self.cpu_seconds = 0.0
        self._process = subprocess.Popen(
            [python, "-P", _SCRIPT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | _QUIET | {"PIXELTABLE_HOME": os.path.join(home, "pixeltable")},
            text=True,
        )

    def __call__(self, verb: str, *arguments: object) -> Any:
        process = self._process
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            print(json.dumps([verb, *arguments]), file=process.stdin, flush=True)
        if not (line := process.stdout.readline()):
            raise PeerError(f"it ended with status {process.wait()}; has its Python torch?")
        reply = json.loads(line)
        if "error" in reply:
            raise PeerError(reply["error"])
        self.cpu_seconds += reply["cpu"]
        return reply["result"]

    def close(self) -> None:
        self._process.communicate()


class Field:
    """The rivals that could be started, with their versions, and why the others could not."""

    def __init__(self, python: str, kinds: Mapping[str, tuple[Any, ...]]) -> None:
        self._python, self._kinds, self._stack = python, kinds, ExitStack()
        self.peers: dict[str, Peer] = {}
        self.versions: dict[str, str] = {}
        self.absent: dict[str, str] = {}

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            home = stack.enter_context(TemporaryDirectory(prefix="reelvec-peers-"))
            for name, kind in self._kinds.items():
                peer = Peer(self._python, home)
                stack.callback(peer.close)
                try:
                    peer(*kind)
                    self.peers[name], self.versions[name] = peer, peer("version")
                except PeerError as error:
                    self.absent[name] = str(error)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()
