"""Keys, retries and resuming, against a mock server on loopback."""

import json
import os
import signal
import subprocess
import threading
import time
from collections import Counter

import pytest

from reelvec import InputError
from reelvec.extract import Model, Settings
from reelvec.extract.chat.client import open_chat, run_loop
from reelvec.extract.chat.server import Server
from reelvec_bench.fixtures.servers import MockResponse, MockServer
from support.commands import REELVEC, cli, cli_json
from support.products import (
    QUICK,
    gives_its_number,
    number_of,
    rows_of,
    run,
    values_of,
    write_image,
    write_products,
)

APIS = pytest.mark.parametrize("api", ["openai", "anthropic"])
VENDOR_SECRETS = (
    "OPENAI_API_KEY OPENAI_ADMIN_KEY OPENAI_ORG_ID OPENAI_PROJECT_ID ANTHROPIC_API_KEY "
    "ANTHROPIC_AUTH_TOKEN"
)


@APIS
def test_a_request_has_the_fixed_text_first_and_a_closed_schema(products, server, api):
    report, rows = run(products, server, reader=api, thinking=False)
    assert values_of(rows["P1"]) == [("Power", "2W"), ("Power", "3W")]
    assert (report.usage.requests, report.usage.input_tokens) == (6, 600)
    assert len({request.parts[0]["text"] for request in server.requests}) == 1
    body = server.requests[0].body
    if api == "openai":
        shape = body["response_format"]["json_schema"]["schema"]
        assert (body["chat_template_kwargs"], body["temperature"]) == (
            {"enable_thinking": False},
            0,
        )
    else:
        shape = body["output_config"]["format"]["schema"]
        assert (body["thinking"], server.requests[0].path) == ({"type": "disabled"}, "/v1/messages")
    entry = shape["properties"]["attributes"]["items"]
    assert entry["properties"]["name"]["enum"] == ["Power", "Speed", "Voltage", "Weight"]
    assert entry["required"] == list(entry["properties"])


@APIS
def test_vendors_keys_go_to_no_other_server(products, server, api, monkeypatch):
    for name in VENDOR_SECRETS.split():
        monkeypatch.setenv(name, "vendor-secret")
    for name in ("OPENAI_CUSTOM_HEADERS", "ANTHROPIC_CUSTOM_HEADERS"):
        monkeypatch.setenv(name, "Authorization: vendor-secret\nX-Team: vendor-secret")
    monkeypatch.setenv("OWN_KEY", "own-secret")
    run(products, server, reader=api)
    run(products, server, models=[Model("other", server.url, api, "OWN_KEY")])
    headers = [json.dumps(request.headers) for request in server.requests]
    assert ["own-secret" in text for text in headers] == [False] * 6 + [True] * 6
    assert "vendor-secret" not in "".join(headers)
    with pytest.raises(InputError, match="only to its vendor"):
        run(products, server, models=[Model("m", server.url, api, "OPENAI_API_KEY")])


@pytest.mark.parametrize(
    ("url", "key"),
    [
        ("https://api.openai.com/v1", "for-openai"),
        ("https://API.anthropic.com", "for-anthropic"),
        ("http://api.openai.com/v1", "none"),
        ("https://api.openai.com.example/v1", "none"),
    ],
)
def test_which_key_a_url_would_get(url, key, monkeypatch):
    """Nothing is sent."""
    monkeypatch.setenv("OPENAI_API_KEY", "for-openai")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "for-anthropic")
    assert Server(Model("m", url), Settings()).client_options()["api_key"] == key


@APIS
def test_images_follow_no_redirect_and_no_proxy(products, server, monkeypatch, api):
    with MockServer(gives_its_number) as other:
        monkeypatch.setenv("HTTP_PROXY", other.url.removesuffix("/v1"))
        for name in ("NO_PROXY", "no_proxy", "http_proxy"):
            monkeypatch.delenv(name, raising=False)
        location = {"location": f"{other.url}/chat/completions"}
        server.answer = lambda _: MockResponse(status=307, headers=location)
        report, _ = run(products, server, reader=api)
    assert server.requests
    assert not other.requests
    assert "redirects are not followed" in report.stopped


def test_a_key_that_the_server_repeats_is_in_no_output(products, server, tmp_path):
    server.answer = lambda request: MockResponse(f"bad {request.headers['authorization']}", 400)
    words = ["extract", products, "-o", tmp_path / "run/out.jsonl", "--url", server.url]
    done = cli(*words, "--api-key-env", "OWN", status=1, env=os.environ | {"OWN": "own-secret"})
    saved = [path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert "bad Bearer [key]" in done.stderr
    assert b"own-secret" not in b"".join([*saved, (done.stdout + done.stderr).encode()])
    assert "sk-typed" not in cli(*words, "--api-key-env", "sk-typed", status=2).stderr


@APIS
@pytest.mark.parametrize(
    ("status", "text", "tries", "stops"),
    [
        (429, "slow down", 3, False),
        (500, "plain text", 3, False),
        (529, "overloaded", 3, False),
        (200, "<html>a proxy's page", 3, False),
        (400, "bad image", 1, False),
        (413, "too large", 1, False),
        (401, "no", 1, True),
        (404, "no such model", 1, True),
        (429, '{"error": {"code": "insufficient_quota"}}', 1, True),
        (429, '{"error": {"details": {"error_code": "enforced_spend_limit_reached"}}}', 1, True),
        (400, "You have reached your specified API usage limits", 1, True),
        (400, "max_tokens=8192 cannot be greater than max_model_len=4096", 1, True),
        (400, "max_tokens is too large: 8192. This model supports at most 4096", 1, True),
        (400, "Unrecognized request argument supplied: reasoning_effort", 1, True),
    ],
)
def test_only_what_the_rules_allow_is_retried(tmp_path, server, api, status, text, tries, stops):
    folder = write_products(tmp_path / "products", 5, images=1)
    server.answer = lambda _: MockResponse(text, status, raw=True, headers=QUICK)
    report, rows = run(folder, server, reader=api, retries=2, concurrency=1)
    assert len(server.requests) == (1 if stops else 5 * tries)
    assert bool(report.stopped) == stops
    assert [(row["outcome"], row["status"]) for row in rows.values()] == [("failed",) * 2] * 5
    assert all(row["not_read"] and row["problems"][0]["cause"] for row in rows.values())
    server.answer, server.requests = gives_its_number, []
    assert run(folder, server, reader=api)[0].outcomes["done"] == (5 if stops or tries > 1 else 0)
    assert run(folder, server, reader=api, retry_failed=True)[0].outcomes["done"] == 5
    assert len(server.requests) == 5


def test_slots_are_filled_and_never_exceeded(tmp_path, server):
    """Each request waits for 63 others, so a run that holds fewer open fails."""
    full, running, peak = threading.Barrier(64), [], []

    def answer(request):
        running.append(request)
        peak.append(len(running))
        full.wait(30)
        running.pop()
        return gives_its_number(request)

    server.answer = answer
    report, _ = run(write_products(tmp_path / "products", 192, images=1), server, retries=0)
    assert (report.outcomes["done"], max(peak)) == (192, 64)


def test_resuming_pays_only_for_what_changed(products, server):
    def new_requests(**settings):
        server.requests.clear()
        return run(products, server, **settings)[0].usage.requests, len(server.requests)

    assert new_requests(limit=2) == (4, 4)
    assert new_requests() == (2, 2)
    (products / "P0").rename(products / "moved")
    assert new_requests(limit=1) == (0, 0)
    assert len(rows_of(products.parent / "out.jsonl")) == 4  # no earlier row is dropped
    write_image(products / "P1/2.png", 99)
    assert new_requests() == (1, 1)
    assert ("Power", "99W") in values_of(rows_of(products.parent / "out.jsonl")["P1"])
    assert new_requests(prompt="simple") == new_requests(models=[Model("b", server.url)]) == (6, 6)
    (products / "schema.txt").write_text("Power\nColour")
    assert new_requests() == (6, 6)


def test_the_token_cap_holds_and_a_dry_run_sends_nothing(products, server, tmp_path):
    words = ["extract", products, "-o", tmp_path / "out.jsonl", "--url", server.url]
    words += ["--check", "off", "--max-tokens", 50]
    plan = cli_json(*words, "--dry-run")
    assert (plan["requests"], plan["most_output_tokens"], server.requests) == (6, 300, [])
    assert not list(tmp_path.glob("out*"))
    cap = plan["input_tokens"] // 6 + 50 + 3 * 120
    report = cli_json(*words, "--token-cap", cap, status=3)
    assert report["usage"]["requests"] == len(server.requests) == 4
    assert "cap" in report["failed"][0]["reason"]
    assert len(rows_of(tmp_path / "out.jsonl")) == 3
    assert cli_json(*words, "--dry-run")["requests"] == 2
    assert cli_json(*words)["outcomes"]["done"] == 3


def troubled(attempts):
    """Each image meets one kind of trouble before it is answered."""

    def answer(request):
        number = number_of(request.images[0])
        attempts[number] += 1
        trouble, is_plain = number % 6, request.parts[-1]["text"] == "Give the JSON."
        if attempts[number] == 1 and trouble < 3:
            stall = MockResponse(status=504, seconds=3)
            return [MockResponse("", 429, headers=QUICK), MockResponse("", 500), stall][trouble]
        if is_plain and trouble == 3:
            return MockResponse('{"attributes": [{"name": "Power", "value": "12', cut_off=True)
        if is_plain and trouble == 4:
            return MockResponse("I see a fine product.")
        return MockResponse(gives_its_number(request).text, seconds=0.02)

    return answer


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_faults_and_a_kill_lose_nothing_and_repeat_nothing(tmp_path, server, stop):
    folder, out = write_products(tmp_path / "products", 60), tmp_path / "out.jsonl"
    words = ["extract", folder, "-o", out, "--url", server.url, "--check", "off"]
    words += ["--concurrency", 8, "--timeout", 1.5]
    answer, gate, waiting = troubled(Counter()), threading.Event(), []

    def held_back(request):
        """Past 100 requests all slots wait, so no reply is on its way at the kill."""
        if len(server.requests) > 100 and not gate.is_set():
            waiting.append(request)
            gate.wait(30)
            return MockResponse(status=500)
        return answer(request)

    server.answer = held_back
    with subprocess.Popen([*REELVEC, *map(str, words)], stderr=subprocess.PIPE) as process:
        deadline = time.monotonic() + 60
        while len({str(r.body) for r in waiting}) < 8 and time.monotonic() < deadline:
            time.sleep(0.02)
        process.send_signal(stop)
        assert b"Traceback" not in process.communicate(timeout=30)[1]
    gate.set()
    assert process.returncode == (130 if stop == signal.SIGINT else -9)
    assert 0 < len(rows_of(out)) < 60
    with out.open("ab") as file:
        file.write(b'{"item_id": "P59", "ti')
    assert cli_json(*words)["outcomes"] == {"done": 60, "partial": 0, "failed": 0}
    rows = rows_of(out)
    assert list(rows) == [f"P{n}" for n in range(60)]
    for n in range(60):
        assert values_of(rows[f"P{n}"]) == [("Power", f"{2 * n + k}W") for k in (0, 1)]
    answered = Counter(str(r.body) for r in server.requests if r.response.status == 200)
    assert set(answered.values()) == {1}


def test_the_output_is_never_written_over_someone_elses_file(products, server, tmp_path):
    (gold := tmp_path / "gold.jsonl").write_text('{"item_id": "P0", "cpv_results": {}}')
    with pytest.raises(InputError, match="will not write over"):
        run(products, server, out=gold)
    assert sorted(tmp_path.iterdir()) == [gold, products]
    run(products, server)
    report, rows = run(products, server, strategy="joint", limit=1)
    assert list(rows) == ["P0"]
    assert len(rows_of(tmp_path / report.files["replaced"])) == 3


@pytest.mark.parametrize(("name", "sent"), [("default", 6), ("maker/model", 0)])
def test_two_servers_share_replies_only_for_a_hub_id(products, server, name, sent):
    run(products, server, models=[Model(name, server.url)])
    with MockServer(gives_its_number) as other:
        run(products, other, models=[Model(name, other.url)])
    assert len(other.requests) == sent


def test_openai_is_asked_not_to_store_and_ipv6_is_an_address(monkeypatch):
    """Nothing is sent."""
    monkeypatch.setenv("OPENAI_API_KEY", "for-openai")

    def opened(url):
        return run_loop(lambda: open_chat(Model("m", url), Settings()))

    assert opened("https://api.openai.com/v1")._options["store"] is False
    assert opened("http://[::1]:8000/v1").place == "http://[::1]:8000"


@pytest.mark.parametrize("reason", ["refusal", "schema_enforcement_failed", "content_filter"])
def test_a_reply_that_is_withdrawn_gives_no_value_and_is_counted(products, server, reason):
    text = '{"Power": "1W"}'
    body = {"content": [{"type": "text", "text": text}], "stop_reason": reason}
    body["choices"] = [{"message": {"content": text}, "finish_reason": reason}]
    body["usage"] = {"input_tokens": 100, "prompt_tokens": 100}
    server.answer = lambda _: MockResponse(json.dumps(body), raw=True)
    report, _ = run(
        products, server, reader="openai" if reason == "content_filter" else "anthropic"
    )
    assert (report.outcomes["failed"], report.values, report.usage.input_tokens) == (3, 0, 600)


def test_a_server_that_takes_one_image_does_not_stop_a_joint_run(products, server, monkeypatch):
    monkeypatch.setattr("reelvec.extract.chat.client._FAILURES_IN_A_ROW", 1)
    refusal = MockResponse("At most 1 image(s) may be provided in one prompt", 400)
    server.answer = lambda request: refusal if request.images[1:] else gives_its_number(request)
    assert run(products, server, strategy="joint")[0].outcomes["done"] == 3


@pytest.mark.parametrize("thinking", [None, False])
def test_a_host_of_openais_models_gets_openais_options(products, server, thinking):
    def as_azure(request):
        if "chat_template_kwargs" in request.body:
            return MockResponse("Unrecognized request argument supplied: chat_template_kwargs", 400)
        if name := next((n for n in ("max_tokens", "temperature") if n in request.body), None):
            error = {"message": f"Unsupported parameter: '{name}' is not supported with this model"}
            return MockResponse(
                json.dumps({"error": error | {"code": "unsupported_parameter"}}), 400
            )
        return gives_its_number(request)

    server.answer = as_azure
    report, _ = run(products, server, thinking=thinking, max_tokens=77, concurrency=2)
    assert (report.outcomes["done"], report.usage.requests) == (3, 6)
    assert len(server.requests) <= 8
    body = server.requests[-1].body
    assert (body["max_completion_tokens"], body["store"]) == (77, False)
    assert body.get("reasoning_effort") == (None if thinking is None else "none")
    server.answer, server.requests = (
        lambda _: MockResponse("unsupported_value: 'temperature'", 400),
        [],
    )
    assert run(products, server, concurrency=1)[0].stopped
    assert len(server.requests) == 2
