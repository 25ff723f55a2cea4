"""Join a Ray cluster or start one, with no dashboard."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import ray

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
    try:
        yield
    finally:
        ray.shutdown()
