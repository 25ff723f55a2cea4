"""Connections that are closed once their client has gone silent.

uvicorn times only the pause between two requests, and any byte ends that pause. It would wait for
ever for the head of a request, or for a client to read its answer.
"""

import asyncio
import os
import socket
import time

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

IDLE_SECONDS = 75  # longer than clients keep a connection, who then never meet a closed one
_FIRST_HEAD_SECONDS = 30
_DRAINING_SECONDS = 3  # a paused player would hold a shutdown up
_STEP_SECONDS = 1.0
_SPARE_FILES = 96  # for the store, the decoders and the files that are served
_ACCEPTS_AT_ONCE = 8


class Connection(H11Protocol):
    """Knows for how long it has waited for its client. `Guard` times a request's body."""

    silent_seconds = 0.0
    _drains = 0
    _progress: object = None

    @property
    def needs_head(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._opened_at = time.monotonic()
        if len(self.connections) >= _max_connections():
            self._close_most_silent()
        super().connection_made(transport)

    def resume_writing(self) -> None:
        self._drains += 1
        super().resume_writing()

    def count_silence(self, seconds: float) -> None:
        """Part of a head is no progress, or a byte now and then would keep the connection."""
        unsent = self.transport.get_write_buffer_size()
        progress = self.cycle, self.needs_head, self._drains, unsent
        is_silent = (self.needs_head or unsent) and progress == self._progress
        self.silent_seconds = self.silent_seconds + seconds if is_silent else 0
        self._progress = progress

    def _close_most_silent(self) -> None:
        """Silent clients must not use up the files that the process may open."""
        idle = [
            other
            for other in self.connections
            if isinstance(other, Connection) and other.needs_head
            if not other.transport.is_closing()
        ]
        if idle:
            min(idle, key=lambda other: (-other.silent_seconds, other._opened_at)).transport.close()


def _max_connections() -> int:
    limit = os.sysconf("SC_OPEN_MAX")
    return max(limit - _SPARE_FILES, limit // 2)


class WatchingServer(uvicorn.Server):
    """Its configuration must name `Connection` as the HTTP protocol."""

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        watching = asyncio.create_task(self._close_silent_connections())
        try:
            await super().serve(sockets)
        finally:
            watching.cancel()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """asyncio accepts a whole backlog at once, before any connection can make room."""
        backlog = self.config.backlog
        self.config.backlog = _ACCEPTS_AT_ONCE
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(backlog)

    async def _close_silent_connections(self) -> None:
        """Count steps, not clock time: while the server is suspended, no client can be heard."""
        while True:
            await asyncio.sleep(_STEP_SECONDS)
            for connection in list(self.server_state.connections):
                assert isinstance(connection, Connection)
                connection.count_silence(_STEP_SECONDS)
                if connection.silent_seconds >= self._patience_seconds(connection):
                    connection.transport.abort()

    def _patience_seconds(self, connection: Connection) -> float:
        if self.should_exit:
            return _DRAINING_SECONDS
        return IDLE_SECONDS if connection.cycle else _FIRST_HEAD_SECONDS
