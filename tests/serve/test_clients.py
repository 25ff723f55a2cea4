"""Clients that leave or go silent."""

import asyncio
import socket
import threading
from contextlib import closing, suppress

import pytest
import uvicorn
from starlette.responses import Response

from reelvec.serve import ServerSettings, connections
from reelvec.serve.guard import Guard
from reelvec.serve.lanes import Lane

LARGE = 32 << 20


def head(path, *lines):
    return "\r\n".join([f"GET {path} HTTP/1.1", "host: localhost", *lines, "", ""]).encode()


def wait_until(condition):
    for _ in range(3000):
        if condition():
            return
        threading.Event().wait(0.01)
    pytest.fail("it never happened")


class Site:
    """/large answers at once, and any other path once its turn in a lane has come."""

    def __init__(self):
        self.gate = threading.Event()
        self.worked_on = []
        self.lane = Lane("views", self.work, capacity=99)
        self.listener = socket.create_server(("127.0.0.1", 0))
        config = uvicorn.Config(
            Guard(self.app, ServerSettings()),
            http=connections.Connection,
            lifespan="off",
            log_config=None,
            timeout_keep_alive=999,
        )
        self.server = connections.WatchingServer(config)
        self.open_connections = self.server.server_state.connections

    def work(self, paths):
        self.worked_on += paths
        self.gate.wait(30)
        return paths

    async def app(self, scope, receive, send):
        if scope["path"] != "/large":
            await self.lane.run([scope["path"]])
        await Response(bytes(LARGE if scope["path"] == "/large" else 1))(scope, receive, send)

    def connect(self, data):
        before = set(self.open_connections)
        client = socket.create_connection(self.listener.getsockname(), 30)
        client.sendall(data)
        wait_until(lambda: set(self.open_connections) - before)
        return client


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setattr(connections, "_STEP_SECONDS", 0.02)
    monkeypatch.setattr(connections, "_FIRST_HEAD_SECONDS", 0.4)
    monkeypatch.setattr(connections, "IDLE_SECONDS", 0.4)
    site = Site()
    thread = threading.Thread(target=asyncio.run, args=[site.server.serve([site.listener])])
    thread.start()
    with closing(site.lane):
        yield site
        site.gate.set()
        site.server.should_exit = True
        thread.join()


def test_the_waiting_work_of_clients_that_have_left_is_dropped(site):
    with site.connect(head("/first")):
        wait_until(lambda: site.worked_on)
        leaving = [site.connect(head(f"/{number}")) for number in range(5)]
        wait_until(lambda: len(site.lane) == 5)
        for client in leaving:
            client.close()
        wait_until(lambda: len(site.lane) == 0)
        with site.connect(head("/last")) as last:
            site.gate.set()
            assert b"200 OK" in last.recv(99)
    assert site.worked_on == ["/first", "/last"]


@pytest.mark.parametrize(
    "sent",
    [b"", b"GET / HTTP/1.1\r\nho", head("/") + b"GET /", head("/", "content-length: 9") + b"a"],
    ids=["nothing", "half a head", "half a second head", "half a body that is not read"],
)
def test_a_connection_that_never_finishes_its_request_is_closed(site, sent):
    site.gate.set()
    with site.connect(sent):
        wait_until(lambda: not site.open_connections)


def test_a_head_that_trickles_does_not_keep_its_connection(site):
    with site.connect(b"GET /") as client:

        def send_a_byte():
            with suppress(ConnectionError):
                client.sendall(b"a")
            return not site.open_connections

        wait_until(send_a_byte)


def test_the_oldest_silent_connection_makes_room_for_a_new_one(site, monkeypatch):
    monkeypatch.setattr(connections, "_FIRST_HEAD_SECONDS", 999)
    monkeypatch.setattr(connections, "_max_connections", lambda: 3)
    with site.connect(head("/slow")) as waiting, site.connect(b"") as oldest, site.connect(b""):
        wait_until(lambda: site.worked_on)
        with site.connect(b""):
            assert oldest.recv(1) == b""
        site.gate.set()
        assert b"200 OK" in waiting.recv(99)


def test_a_client_that_reads_nothing_is_closed(site):
    with site.connect(head("/large")):
        wait_until(lambda: not site.open_connections)


def test_a_client_that_waits_for_its_answer_is_not_closed(site):
    with site.connect(head("/slow")) as waiting:
        with site.connect(b""):
            wait_until(lambda: len(site.open_connections) == 1)
        site.gate.set()
        assert b"200 OK" in waiting.recv(99)


def test_a_slow_download_is_whole(site):
    received = 0
    with site.connect(head("/large", "connection: close")) as client:
        while chunk := client.recv(1 << 20, socket.MSG_WAITALL):
            received += len(chunk)
            threading.Event().wait(len(chunk) / LARGE)  # a second in all
    assert received > LARGE
