"""Run the application under uvicorn."""

import errno
import socket
from collections.abc import Callable
from contextlib import closing, suppress

import numpy as np
import uvicorn

from reelvec.engine import Engine
from reelvec.errors import ReelvecError
from reelvec.serve import ServerSettings
from reelvec.serve.app import make_app
from reelvec.serve.connections import IDLE_SECONDS, Connection, WatchingServer
from reelvec.serve.metrics import Metrics
from reelvec.serve.service import Service
from reelvec.store.reader import snapshot

_DRAIN_SECONDS = 120


def run_server(engine: Engine, settings: ServerSettings, announce: Callable[[str], None]) -> None:
    """Warm up, listen, and on SIGTERM or Ctrl-C finish the requests that were taken."""
    if engine.store:
        with snapshot(engine.store):
            pass
    with _listening(settings) as listener:
        engine.embed_texts("warm up")
        if engine.store:
            for _ in range(2):  # the second reads a large store's index into memory
                engine.search(vector=np.ones(engine.card.dimension))
        metrics = Metrics()
        with closing(Service(engine, settings, metrics)) as service:
            config = uvicorn.Config(
                make_app(service, settings, metrics),
                log_level="error",
                access_log=False,  # it would keep every query
                server_header=False,
                ws="none",
                http=Connection,
                timeout_keep_alive=IDLE_SECONDS,
                timeout_graceful_shutdown=_DRAIN_SECONDS,
            )
            host, port = listener.getsockname()[:2]
            with suppress(KeyboardInterrupt):  # uvicorn raises the signal again once it has drained
                announce(f"http://{f'[{host}]' if ':' in host else host}:{port}")
                WatchingServer(config).run([listener])


def _listening(settings: ServerSettings) -> socket.socket:
    """Before the model loads: a taken port fails at once, and an early client only has to wait."""
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    # asyncio turns Nagle's delay off only if the protocol is named, as `create_server` does not.
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((settings.host.strip("[]"), settings.port))
        listener.listen()
    except OSError as error:
        listener.close()
        cause = f"cannot listen on {settings.host}:{settings.port}: {error.strerror}"
        if error.errno in (errno.EADDRINUSE, errno.EACCES):
            cause += "; name another with --port, where 0 takes a free one"
        raise ReelvecError(cause) from error
    return listener
