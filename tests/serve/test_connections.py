"""Clients that leave or go silent."""

import asyncio
import socket
import threading
import time
from contextlib import closing, suppress

import pytest
import uvicorn
from starlette.responses import Response

from reelvec.serve import ServerSettings, server
from reelvec.serve.batching import BatchingQueue
from reelvec.serve.middleware import RequestGuard

LARGE_BYTES = 32 << 20


def head(path, *header_lines):
    """Return the whole head of a GET."""
    lines = [f"GET {path} HTTP/1.1", "host: localhost", *header_lines, "", ""]
    return "\r\n".join(lines).encode()


def wait_until(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.01)
    pytest.fail("it never happened")


class SlowSite:
    """A server on which /large answers at once. Any other path waits in a queue for `release`."""

    def __init__(self):
        self.release = threading.Event()
        self.started_paths = []
        self.queue = BatchingQueue("views", self.process, capacity=99)
        self.listener = socket.create_server(("127.0.0.1", 0))
        config = uvicorn.Config(
            RequestGuard(self.app, ServerSettings()),
            http=server.WatchedConnection,
            lifespan="off",
            log_config=None,
            timeout_keep_alive=999,
        )
        self.server = server.WatchingServer(config)
        self.open_connections = self.server.server_state.connections

    def process(self, paths):
        self.started_paths += paths
        self.release.wait(30)
        return paths

    async def app(self, scope, receive, send):
        if scope["path"] == "/large":
            response = Response(bytes(LARGE_BYTES))
        else:
            await self.queue.run([scope["path"]])
            response = Response(b"done")
        await response(scope, receive, send)

    def connect(self, first_bytes):
        """Return a client's socket that has sent some bytes, once the server has accepted it."""
        before = set(self.open_connections)
        client = socket.create_connection(self.listener.getsockname(), 30)
        client.sendall(first_bytes)
        wait_until(lambda: set(self.open_connections) - before)
        return client


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setattr(server, "_SILENCE_CHECK_SECONDS", 0.02)
    monkeypatch.setattr(server, "_FIRST_HEAD_SECONDS", 0.4)
    monkeypatch.setattr(server, "_IDLE_SECONDS", 0.4)
    site = SlowSite()
    thread = threading.Thread(target=asyncio.run, args=[site.server.serve([site.listener])])
    thread.start()
    with closing(site.queue):
        yield site
        site.release.set()
        site.server.should_exit = True
        thread.join()


def test_the_waiting_work_of_clients_that_have_left_is_dropped(site):
    with site.connect(head("/first")):
        wait_until(lambda: site.started_paths)
        leaving = [site.connect(head(f"/{number}")) for number in range(5)]
        wait_until(lambda: len(site.queue) == 5)
        for client in leaving:
            client.close()
        wait_until(lambda: len(site.queue) == 0)
        with site.connect(head("/last")) as last:
            site.release.set()
            assert b"200 OK" in last.recv(99)
    assert site.started_paths == ["/first", "/last"]


@pytest.mark.parametrize(
    "sent",
    [b"", b"GET / HTTP/1.1\r\nho", head("/") + b"GET /", head("/", "content-length: 9") + b"a"],
    ids=["nothing", "half a head", "half a second head", "half a body that is not read"],
)
def test_a_connection_that_never_finishes_its_request_is_closed(site, sent):
    site.release.set()
    with site.connect(sent):
        wait_until(lambda: not site.open_connections)


def test_a_head_that_trickles_does_not_keep_its_connection(site):
    with site.connect(b"GET /") as client:

        def is_closed_after_another_byte():
            with suppress(ConnectionError):
                client.sendall(b"a")
            return not site.open_connections

        wait_until(is_closed_after_another_byte)


def test_the_oldest_silent_connection_makes_room_for_a_new_one(site, monkeypatch):
    monkeypatch.setattr(server, "_FIRST_HEAD_SECONDS", 999)
    monkeypatch.setattr(server, "_max_connections", lambda: 3)
    with site.connect(head("/slow")) as waiting, site.connect(b"") as oldest, site.connect(b""):
        wait_until(lambda: site.started_paths)
        with site.connect(b""):
            assert oldest.recv(1) == b""
        site.release.set()
        assert b"200 OK" in waiting.recv(99)


def test_a_client_that_reads_nothing_is_closed(site):
    with site.connect(head("/large")):
        wait_until(lambda: not site.open_connections)


def test_a_client_that_waits_for_its_answer_is_not_closed(site):
    with site.connect(head("/slow")) as waiting:
        with site.connect(b""):  # once this one is closed, the limit on silence has passed
            wait_until(lambda: len(site.open_connections) == 1)
        site.release.set()
        assert b"200 OK" in waiting.recv(99)


def test_a_slow_download_is_whole(site):
    received_bytes = 0
    with site.connect(head("/large", "connection: close")) as client:
        while chunk := client.recv(1 << 20, socket.MSG_WAITALL):
            received_bytes += len(chunk)
            time.sleep(len(chunk) / LARGE_BYTES)  # a second in all
    assert received_bytes > LARGE_BYTES
