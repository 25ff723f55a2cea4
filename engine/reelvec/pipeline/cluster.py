"""The pipeline on a Ray cluster. No pixels cross the network, and only the driver uses a store."""

import os
from collections.abc import Generator, Mapping, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING

from reelvec.errors import ModelError
from reelvec.models.card import ModelCard
from reelvec.pipeline import FileRequest, Lookup, Update
from reelvec.runtimes.selection import Request

if TYPE_CHECKING:
    from reelvec.pipeline._ray import RayPipeline


class Cluster:
    """A pipeline that imports Ray, and connects to it, when there is first a file to read.

    `address` is a head node's, "auto" or "local". `cards` are the models, by encoder's name.
    """

    def __init__(self, address: str, cards: Mapping[str, ModelCard], request: Request) -> None:
        if not find_spec("ray"):
            raise ModelError("Ray is not installed: install reelvec with its ray extra")
        self._address = address
        self._cards = dict(cards)
        self._request = request
        self._pipeline: RayPipeline | None = None

    def run(self, requests: Sequence[FileRequest], lookup: Lookup) -> Generator[Update, None, None]:
        if not requests:
            return
        if self._pipeline is None:
            host = self._address.partition(":")[0]
            prepare_environment(loopback=host in ("local", "localhost") or host.startswith("127."))
            from reelvec.pipeline._ray import RayPipeline

            self._pipeline = RayPipeline(self._address, self._cards, self._request)
        yield from self._pipeline.run(requests, lookup)

    def close(self) -> None:
        if self._pipeline:
            self._pipeline.close()
        self._pipeline = None


def prepare_environment(loopback: bool) -> None:
    """Set the variables that Ray reads when it is imported."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")  # Ray Data trips a warning of its own
    if loopback:  # despite its name, this keeps all of Ray's ports on 127.0.0.1 on Linux too
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
