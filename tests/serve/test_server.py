"""The running server: its port, its threads' priorities, its shutdown, and a store that changes."""

import asyncio
import os
import socket
import threading
import time
from contextlib import closing
from types import SimpleNamespace
from unittest.mock import Mock
from urllib.parse import urlsplit

import httpx2
import pytest

from reelvec import Engine, ReelvecError
from reelvec.serve import ServerSettings
from reelvec.serve.middleware import ServerMetrics
from reelvec.serve.server import run_server
from reelvec.serve.service import Service
from reelvec_bench.benchmarks import serve as serve_benchmark
from reelvec_bench.fixtures.servers import served
from support.commands import cli

LOW_PRIORITY = 15  # a thread's niceness


def address_of(server):
    url = urlsplit(server.url)
    return url.hostname, url.port


def priority_of_this_thread():
    return os.getpriority(os.PRIO_PROCESS, threading.get_native_id())


def wait_until_refused(address):
    with pytest.raises(ConnectionError):
        for _ in range(3000):
            socket.create_connection(address, 30).close()
            time.sleep(0.01)


@pytest.mark.parametrize("runtime", ["openvino", "onnxruntime"])
def test_nothing_starts_openvinos_threads_at_a_texts_priority(tiny, runtime, monkeypatch):
    def answer_with_priority(*_):
        return [priority_of_this_thread()]

    monkeypatch.setattr("reelvec.serve.service._embed_uploads", answer_with_priority)
    monkeypatch.setattr(Service, "_embed_texts", answer_with_priority)
    normal = priority_of_this_thread()
    of_examples = LOW_PRIORITY if runtime == "openvino" else normal
    engine = Engine(model=tiny, runtime=runtime)
    with closing(Service(engine, ServerSettings(), ServerMetrics())) as service:
        assert asyncio.run(service.texts.run(["any"])) == [normal]
        assert asyncio.run(service.files.run(["any"])) == [LOW_PRIORITY]
        assert asyncio.run(service.examples.run(["any"])) == [of_examples]


def test_the_port_is_held_while_the_model_loads():
    def start_another_server_and_stop(_):
        with pytest.raises(ReelvecError, match="in use"):
            run_server(SimpleNamespace(store=None), settings, print)
        raise InterruptedError

    with socket.create_server(("127.0.0.1", 0)) as free_socket:
        _, port = free_socket.getsockname()
    settings = ServerSettings(port=port)
    loading_engine = Mock(store=None, embed_texts=start_another_server_and_stop)
    with pytest.raises(InterruptedError):
        run_server(loading_engine, settings, print)


def test_a_taken_port_gets_advice():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        _, port = taken.getsockname()
        assert "another with --port" in cli("serve", "--port", port, status=1).stderr


@pytest.mark.slow
def test_the_command_takes_its_key_from_the_environment_and_allows_a_named_host(tiny):
    environment = os.environ | {"REELVEC_API_KEY": "a secret"}
    with (
        served("--model", tiny, "--allow-host", "a.example", env=environment) as server,
        httpx2.Client(base_url=server.url, headers={"host": "a.example"}, trust_env=False) as http,
    ):
        assert http.get("/v1/models").status_code == 401
        with_key = http.get("/v1/models", headers={"authorization": "Bearer a secret"})
        assert with_key.status_code == 200


@pytest.mark.slow
def test_sigterm_finishes_what_was_taken(tiny):
    body = b'{"input": "a dog"}'
    head = (
        "POST /v1/embeddings HTTP/1.1\r\nhost: localhost\r\nexpect: 100-continue\r\n"
        f"content-length: {len(body)}\r\n\r\n"
    )
    with served("--model", tiny) as server:
        with socket.create_connection(address_of(server), 30) as client:
            client.sendall(head.encode())
            assert b" 100 " in client.recv(999)
            server.process.terminate()
            wait_until_refused(address_of(server))
            client.sendall(body)
            assert b"200 OK" in client.recv(999)
        assert server.process.wait(30) == 0


@pytest.mark.slow
def test_a_paused_download_does_not_hold_a_shutdown_up(engine, videos):
    padding_bytes = 40 << 20  # more than the sockets' buffers take
    with (videos / "a.mp4").open("ab") as file:
        file.write(padding_bytes.to_bytes(4) + b"free" + bytes(padding_bytes - 8))
    engine.index(videos / "a.mp4")
    with (
        served("--store", engine.store) as server,
        socket.create_connection(address_of(server)) as client,
    ):
        client.sendall(b"GET /files/1 HTTP/1.1\r\nhost: localhost\r\n\r\n")
        assert b"200 OK" in client.recv(99)
        server.process.terminate()
        assert server.process.wait(60) == 0


@pytest.mark.slow
def test_searches_go_on_through_indexing_and_compaction(engine, videos, tmp_path):
    engine.index(videos)
    result = serve_benchmark.search_during_changes(tmp_path, engine.store, rounds=3)
    assert result["searches"] > 10
    assert result["deleted"] > 10
    assert result["failed"] == 0
    assert result["deleted_files_returned"] == 0
    assert result["files_missed"] == 0
