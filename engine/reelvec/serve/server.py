"""The application, and the uvicorn server that runs it.

uvicorn alone would wait for ever for the head of a request, or for a client to read its answer. It
times only the pause between two requests, and any byte ends that pause. So the server here also
closes each connection whose client has gone silent. `RequestGuard` times a request's body.
"""

import asyncio
import errno
import json
import os
import socket
import time
from collections.abc import Callable
from contextlib import closing, suppress
from importlib.resources import files
from typing import Literal

import numpy as np
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import HTMLResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from uvicorn.protocols.http.h11_impl import H11Protocol

from reelvec import __version__
from reelvec.engine import Engine
from reelvec.errors import InputError, ReelvecError
from reelvec.io.writing import load_template
from reelvec.media.files import SUFFIXES, VIDEO_SUFFIXES
from reelvec.serve import ServerSettings
from reelvec.serve.embedding_routes import embedding_routes
from reelvec.serve.item_routes import item_reading_routes, item_writing_routes
from reelvec.serve.middleware import (
    SESSION_COOKIE,
    MetricsMiddleware,
    RequestGuard,
    ServerMetrics,
    session_token,
)
from reelvec.serve.protocol import EXPECTED_ERRORS, answer_expected_error, answer_unexpected_error
from reelvec.serve.service import Service
from reelvec.serve.store_routes import file_routes, listing_routes, search_routes
from reelvec.store.reader import snapshot

_PAGE_FOLDER = files(__package__) / "page"
_Asset = Literal["address.js", "api.js", "app.js", "cards.js", "player.js", "style.css"]
_CLIENT_ERRORS = (
    "An `error` with a `message`: 400 bad input, 401 no bearer key, 413 too large, 429 busy"
)
_SHUTDOWN_SECONDS = 120  # to finish the requests that were taken
# How long a client may be silent: before its first request, after it, and during a shutdown.
_FIRST_HEAD_SECONDS = 30
_IDLE_SECONDS = 75  # longer than clients keep a connection, so that they never meet a closed one
_IDLE_SECONDS_AT_SHUTDOWN = 3  # a paused player would hold a shutdown up
_SILENCE_CHECK_SECONDS = 1.0
_RESERVED_FILES = 96  # for the store, the decoders and the files that are served
_ACCEPTS_AT_ONCE = 8


def run_server(engine: Engine, settings: ServerSettings, announce: Callable[[str], None]) -> None:
    """Serve an engine until SIGTERM or Ctrl-C, and then finish the requests that were taken.

    `announce` is given the server's URL once the model is loaded.
    """
    if settings.writable and not engine.store:
        raise InputError("--writable needs a folder to write to: name it with --store")
    if engine.store and not settings.writable:
        with snapshot(engine.store):  # raises if there is no such store
            pass
    # Listen before the model loads: a taken port fails at once, and an early client only waits.
    with _listen(settings) as listener:
        _warm_up(engine, settings)
        metrics = ServerMetrics()
        with closing(Service(engine, settings, metrics)) as service:
            config = uvicorn.Config(
                make_app(service, settings, metrics),
                log_level="error",
                access_log=False,  # it would keep every query
                server_header=False,
                ws="none",
                http=WatchedConnection,
                timeout_keep_alive=_IDLE_SECONDS,
                timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
            )
            with suppress(KeyboardInterrupt):  # uvicorn raises the signal again once it has drained
                announce(_url_of(listener))
                WatchingServer(config).run([listener])


def _listen(settings: ServerSettings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    # asyncio turns Nagle's delay off only if the protocol is named, which `create_server` omits.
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


def _warm_up(engine: Engine, settings: ServerSettings) -> None:
    engine.loader.keep_texts_apart()
    engine.embed_texts("warm up")
    if settings.writable:
        engine.items.create_store()
    if engine.store:
        for _ in range(2):  # the second search reads a large store's index into memory
            engine.search(vector=np.ones(engine.card.dimension))


def _url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    if listener.family == socket.AF_INET6:
        host = f"[{host}]"
    return f"http://{host}:{port}"


def make_app(service: Service, settings: ServerSettings, metrics: ServerMetrics) -> FastAPI:
    """Return the application, with all of its routes, middleware and error handlers."""
    app = FastAPI(
        title="reelvec",
        version=__version__,
        docs_url=None,  # FastAPI's own pages load their scripts from a CDN
        redoc_url=None,
        redirect_slashes=False,
        responses={
            "4XX": {"description": _CLIENT_ERRORS},
            "503": {"description": "The store, the disk or a decoder has failed"},
        },
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    for make_routes in (embedding_routes, search_routes, listing_routes, file_routes):
        app.include_router(make_routes(service))
    app.include_router(item_reading_routes(service))
    if settings.writable:
        app.include_router(item_writing_routes(service))
    _add_monitoring_routes(app, service, metrics)
    _add_page_routes(app, settings)
    app.add_middleware(RequestGuard, settings=settings)
    if settings.allowed_origins:
        app.add_middleware(  # outside the guard, since a browser's preflight has no key
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=("GET", "POST"),
            allow_headers=("Authorization", "Range"),
            expose_headers=("Link", "Retry-After"),
        )
    app.add_middleware(MetricsMiddleware, metrics=metrics)  # the last one is outermost
    for error_class in EXPECTED_ERRORS:
        app.add_exception_handler(error_class, answer_expected_error)
    app.add_exception_handler(Exception, answer_unexpected_error)
    return app


def _add_monitoring_routes(app: FastAPI, service: Service, metrics: ServerMetrics) -> None:
    @app.get("/healthz")
    def health() -> dict[str, str]:
        """200 while the store can be read. It needs no key."""
        service.check_health()
        return {"status": "ok"}

    @app.get("/livez")
    async def liveness() -> dict[str, str]:
        """200 while the process answers, whatever the state of the store. It needs no key."""
        return {"status": "ok"}

    @app.get("/metrics", response_class=Response)
    async def prometheus() -> Response:
        """Requests, latencies, queue depths and batch sizes."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)


def _add_page_routes(app: FastAPI, settings: ServerSettings) -> None:
    """Add the routes of the search page, and the page that lists the API."""

    @app.get("/", include_in_schema=False)
    async def search_page() -> HTMLResponse:
        return HTMLResponse((_PAGE_FOLDER / "index.html").read_bytes())

    @app.get("/page/suffixes.js", include_in_schema=False)
    async def still_suffixes() -> Response:
        """Tell the page which files to show as pictures. It plays any other."""
        suffixes = json.dumps(sorted(SUFFIXES - VIDEO_SUFFIXES))
        return Response(f"export const STILL_SUFFIXES = {suffixes};", media_type="text/javascript")

    @app.get("/page/{name}", include_in_schema=False)
    async def asset(name: _Asset) -> Response:
        media_type = "text/css" if name.endswith(".css") else "text/javascript"
        return Response((_PAGE_FOLDER / name).read_bytes(), media_type=media_type)

    @app.post("/session", include_in_schema=False, status_code=204)
    async def sign_in(request: Request, response: Response) -> None:
        """Give the page its session cookie. The guard has already checked the key."""
        if settings.keys:
            response.set_cookie(
                SESSION_COOKIE,
                session_token(settings.keys[0]),
                httponly=True,
                samesite="strict",
                secure=request.url.scheme == "https",
            )

    @app.get("/docs", include_in_schema=False)
    async def api_page() -> HTMLResponse:
        return HTMLResponse(load_template("serve/page/docs.html").render(api=app.openapi()))


class WatchedConnection(H11Protocol):
    """An HTTP connection that counts how long its client has kept it waiting."""

    silent_seconds = 0.0
    _times_drained = 0  # how often a full write buffer has emptied
    _last_state: object = None

    @property
    def awaits_request(self) -> bool:
        """Whether a request's head is due next. `cycle` is uvicorn's for the latest request."""
        return self.cycle is None or self.cycle.response_complete

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._opened_at = time.monotonic()
        if len(self.connections) >= _max_connections():
            self._close_most_silent_connection()
        super().connection_made(transport)

    def resume_writing(self) -> None:
        self._times_drained += 1
        super().resume_writing()

    def count_silence(self, seconds: float) -> None:
        """Add `seconds` to `silent_seconds` if the client has made no progress, or else reset it.

        Part of a head is no progress, or a byte now and then would keep the connection open.
        """
        unsent_bytes = self.transport.get_write_buffer_size()
        waits_for_client = self.awaits_request or unsent_bytes > 0
        state = (self.cycle, self.awaits_request, self._times_drained, unsent_bytes)
        if waits_for_client and state == self._last_state:
            self.silent_seconds += seconds
        else:
            self.silent_seconds = 0
        self._last_state = state

    def _close_most_silent_connection(self) -> None:
        """Make room, so that silent clients cannot use up the files that the process may open."""
        idle = [
            connection
            for connection in self.connections
            if isinstance(connection, WatchedConnection)
            and connection.awaits_request
            and not connection.transport.is_closing()
        ]
        if idle:
            most_silent = min(idle, key=lambda other: (-other.silent_seconds, other._opened_at))
            most_silent.transport.close()


def _max_connections() -> int:
    open_file_limit = os.sysconf("SC_OPEN_MAX")
    return max(open_file_limit - _RESERVED_FILES, open_file_limit // 2)


class WatchingServer(uvicorn.Server):
    """A uvicorn server that closes silent connections. Its `http` must be `WatchedConnection`."""

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        watcher = asyncio.create_task(self._close_silent_connections())
        try:
            await super().serve(sockets)
        finally:
            watcher.cancel()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """Start to accept connections, a few at a time.

        asyncio accepts its whole backlog at once, before any connection can make room. So it is
        told of a short backlog, and the sockets then get the real one.
        """
        backlog = self.config.backlog
        self.config.backlog = _ACCEPTS_AT_ONCE
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(backlog)

    async def _close_silent_connections(self) -> None:
        # Count steps, not clock time: while the server is suspended, no client can be heard.
        while True:
            await asyncio.sleep(_SILENCE_CHECK_SECONDS)
            for connection in list(self.server_state.connections):
                assert isinstance(connection, WatchedConnection)
                connection.count_silence(_SILENCE_CHECK_SECONDS)
                if connection.silent_seconds >= self._allowed_silence_seconds(connection):
                    connection.transport.abort()

    def _allowed_silence_seconds(self, connection: WatchedConnection) -> float:
        if self.should_exit:
            return _IDLE_SECONDS_AT_SHUTDOWN
        has_had_a_request = connection.cycle is not None
        return _IDLE_SECONDS if has_had_a_request else _FIRST_HEAD_SECONDS
