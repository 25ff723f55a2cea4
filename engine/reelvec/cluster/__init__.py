"""Decode and encode on a Ray cluster. No pixels cross the network; only the driver writes."""

import os
from collections.abc import Generator, Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from typing import TYPE_CHECKING

from reelvec.errors import ModelError
from reelvec.models.card import ModelCard
from reelvec.pipeline.jobs import Admit, Handover, Job
from reelvec.runtimes.request import Request

if TYPE_CHECKING:
    from reelvec.cluster._ray import RayRunner

LOCAL = "local"


class Cluster:
    """A pipeline's stand-in. It connects when there is first a file to read."""

    def __init__(self, address: str, cards: Sequence[ModelCard], request: Request) -> None:
        if not find_spec("ray"):
            raise ModelError("Ray is not installed: install reelvec with its ray extra")
        self._arguments = address, cards, request
        self._runner: RayRunner | None = None
        self._exits = ExitStack()

    def run(self, jobs: Sequence[Job], admit: Admit) -> Generator[Handover, None, None]:
        if not jobs:
            return
        if self._runner is None:
            host = self._arguments[0].partition(":")[0]
            prepare_environment(loopback=host in (LOCAL, "localhost") or host.startswith("127."))
            from reelvec.cluster._ray import RayRunner
            from reelvec.cluster._ray_connection import connected

            self._exits.enter_context(connected(self._arguments[0]))
            self._runner = RayRunner(*self._arguments[1:])
        yield from self._runner.run(jobs, admit)

    def close(self) -> None:
        self._runner = None
        self._exits.close()


def prepare_environment(loopback: bool) -> None:
    """Ray reads these when it is imported."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")  # Ray Data trips a warning of its own
    if loopback:  # despite its name, this keeps all of Ray's ports on 127.0.0.1 on Linux too
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
