"""Join a Ray cluster or start one, with no dashboard and nothing printed on stdout."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import ray
from ray._private.worker import print_worker_logs

from reelvec.cluster import LOCAL
from reelvec.errors import ReelvecError, first_line
from reelvec.machine import usable_cores


@contextmanager
def without_dashboard() -> Iterator[None]:
    """Start a head node so. Its dashboard process polls the clouds' metadata services, even with
    `include_dashboard=False` and usage reports off."""
    with patch("ray._private.node.Node.start_api_server"):
        yield


@contextmanager
def connected(address: str) -> Iterator[None]:
    """A connection that the program has made itself is used, and left open."""
    if ray.is_initialized():
        yield
        return
    local = {"num_cpus": usable_cores(), "include_dashboard": False} if address == LOCAL else {}
    if address.startswith("ray://"):
        raise ReelvecError(
            "Ray Data cannot use a ray:// address: give the head's HOST:PORT, or auto"
        )
    try:
        with without_dashboard():
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **local)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise ReelvecError(f"cannot reach Ray at {address}: {first_line(error)}") from error
    with patch("ray._private.worker.print_worker_logs", _to_stderr):
        try:
            yield
        finally:
            ray.shutdown()


def _to_stderr(data: dict[str, str], _: object, ignore_prefix: bool = False) -> None:
    """Ray reports a dead worker on stdout, which is for results."""
    print_worker_logs(data, sys.stderr, ignore_prefix)
