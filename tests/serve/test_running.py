"""Queues, keys, draining, and a store that changes."""

import asyncio
import os
import socket
import threading
from contextlib import closing
from types import SimpleNamespace

import httpx2
import pytest

from reelvec import Engine, InputError, ReelvecError
from reelvec.serve import ServerSettings
from reelvec.serve.errors import Refusal
from reelvec.serve.lanes import Lane
from reelvec.serve.metrics import Metrics
from reelvec.serve.server import run_server
from reelvec.serve.service import Service
from reelvec_bench.benchmarks import search
from reelvec_bench.benchmarks import serve as load
from reelvec_bench.benchmarks.serve import search_during_changes
from reelvec_bench.fixtures.servers import served
from support.commands import cli


def test_waiting_items_are_batched_queries_go_first_and_a_full_lane_refuses():
    batches, started, gate = [], threading.Event(), threading.Event()

    def work(items):
        batches.append(items)
        started.set()
        gate.wait(30)
        return [ValueError(item) if item == "bad" else item.upper() for item in items]

    async def scene(lane):
        tasks = [asyncio.create_task(lane.run(["first"]))]
        await asyncio.to_thread(started.wait, 30)
        tasks += [
            asyncio.create_task(lane.run(own)) for own in (["a", "b"], ["bad"], ["c", "d"], ["e"])
        ]
        tasks.append(asyncio.create_task(lane.run(["query"], urgent=True)))
        await asyncio.sleep(0)
        gate.set()
        return await asyncio.gather(*tasks, return_exceptions=True)

    with closing(Lane("texts", work, capacity=4, batch_size=4)) as lane:
        _, pair, bad, split, refused, query = asyncio.run(scene(lane))
    assert batches == [["first"], ["query"], ["a", "b", "bad", "c"], ["d"]]
    assert (pair, split, query, type(bad)) == (["A", "B"], ["C", "D"], ["QUERY"], ValueError)
    assert (type(refused), refused.status, refused.headers) == (Refusal, 429, {"Retry-After": "1"})


def test_a_large_request_shares_the_lane_and_is_dropped_with_its_client():
    done, gate = [], threading.Event()

    def work(items):
        gate.wait(30)
        done.extend(items)
        return items

    async def scene(lane):
        gone, bulk, small = (
            asyncio.create_task(lane.run(own)) for own in ([0] * 5, [1] * 100, [2])
        )
        await asyncio.sleep(0)
        gone.cancel()
        await asyncio.sleep(0)
        gate.set()
        await asyncio.gather(bulk, small)

    with closing(Lane("texts", work, capacity=20)) as lane:
        asyncio.run(scene(lane))
    assert (done.count(0) <= 1, done.count(1), done.index(2) < 70) == (True, 100, True)


@pytest.mark.parametrize("runtime", ["openvino", "onnxruntime"])
def test_nothing_starts_openvinos_threads_at_a_texts_priority(tiny, runtime, monkeypatch):
    def priority(*_):
        return [os.getpriority(os.PRIO_PROCESS, threading.get_native_id())]

    monkeypatch.setattr("reelvec.serve.service._embed_files", priority)
    monkeypatch.setattr(Service, "_embed_texts", priority)
    with closing(Service(Engine(model=tiny, runtime=runtime), ServerSettings(), Metrics())) as own:
        [texts], [files], [examples] = (
            asyncio.run(lane.run([0])) for lane in (own.texts, own.files, own.examples)
        )
    assert (files, examples) == (15, 15 if runtime == "openvino" else texts)
    assert [texts] == priority()


def test_the_port_is_held_while_the_model_loads():
    def load(_):
        with pytest.raises(ReelvecError, match="in use"):
            run_server(SimpleNamespace(store=None), settings, print)
        raise InterruptedError

    with socket.create_server(("127.0.0.1", 0)) as free:
        settings = ServerSettings(port=free.getsockname()[1])
    with pytest.raises(InterruptedError):
        run_server(SimpleNamespace(store=None, embed_texts=load), settings, print)


def test_a_paused_download_does_not_hold_the_drain(engine, videos):
    with (videos / "a.mp4").open("ab") as file:
        file.write((40 << 20).to_bytes(4) + b"free" + bytes((40 << 20) - 8))
    engine.index(videos / "a.mp4")
    with served("--store", engine.store) as server, socket.socket() as client:
        client.connect(("127.0.0.1", int(server.url.rpartition(":")[2])))
        client.sendall(b"GET /files/1 HTTP/1.1\r\nhost: localhost\r\n\r\n")
        assert b"200 OK" in client.recv(99)
        server.process.terminate()
        assert server.process.wait(60) == 0


@pytest.mark.parametrize(
    "options", [{"host": "0.0.0.0"}, {"host": ""}, {"allowed_hosts": ("a.example",)}]
)
def test_beyond_loopback_a_key_is_needed(options):
    with pytest.raises(InputError, match="REELVEC_API_KEY"):
        ServerSettings(**options)
    assert "secret" not in repr(ServerSettings(**options, api_key="secret"))


def test_a_key_guards_all_but_the_empty_page_and_health(site):
    environment = os.environ | {"REELVEC_API_KEY": "a secret"}
    with (
        served(
            "--store", site.engine.store, "--allow-host", "a.example", env=environment
        ) as server,
        httpx2.Client(base_url=server.url, trust_env=False) as http,
    ):
        guarded = [
            "/search?q=a",
            "/store",
            "/files",
            "/files/1",
            "/files/1/thumbnail",
            "/metrics",
            "/v1/models",
            "/docs",
        ]
        assert {http.get(path).status_code for path in guarded} == {401}
        assert {http.get(path).status_code for path in ("/", "/healthz", "/page/app.js")} == {200}
        assert http.get("/healthz", headers={"host": "A.example:443"}).status_code == 200
        assert http.post("/session", headers={"authorization": "Bearer a secre"}).status_code == 401
        proxied = {"authorization": "bearer a secret", "origin": "https://a.example:8443"}
        reply = http.post("/session", headers=proxied)
        assert "secret" not in reply.headers["set-cookie"]
        assert {http.get(path).status_code for path in guarded} == {200}


def test_sigterm_finishes_what_was_taken(tiny):
    body = b'{"input": "a dog"}'
    head = "POST /v1/embeddings HTTP/1.1\r\nhost: localhost\r\nexpect: 100-continue\r\n"
    with served("--model", tiny) as server:
        address = "127.0.0.1", int(server.url.rpartition(":")[2])
        assert "another with --port" in cli("serve", "--port", address[1], status=1).stderr
        with socket.create_connection(address, 30) as client:
            client.sendall(f"{head}content-length: {len(body)}\r\n\r\n".encode())
            assert b" 100 " in client.recv(999)
            server.process.terminate()
            with pytest.raises(ConnectionError):
                for _ in range(3000):
                    socket.create_connection(address, 30).close()
                    threading.Event().wait(0.01)
            client.sendall(body)
            assert b"200 OK" in client.recv(999)
        assert server.process.wait(30) == 0


def test_searches_go_on_through_indexing_and_compaction(engine, videos, tmp_path):
    engine.index(videos)
    result = search_during_changes(tmp_path, engine.store, rounds=3)
    assert result["searches"] > 10 and result["deleted"] > 10
    assert [result[key] for key in ("failed", "deleted_files_returned", "files_missed")] == [0] * 3


def test_the_benchmarks_run(tiny):
    report = load.run_serve(tiny, ["throughput", "latency", "overload"], seconds=1, texts=64)
    assert (report["overload"]["right"] > 0, report["overload"]["other"]) == (True, 0)
    assert len(list(load.tables(report))) == 3
    report = search.run_search([2000], width=16, queries=10, writes=100)
    assert (report["sizes"][0]["recall"], len(list(search.tables(report)))) == (1, 2)
