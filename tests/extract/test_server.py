"""The two HTTP APIs: what is sent, which key goes where, and what each answer leads to."""

import json

import pytest

from reelvec import InputError
from reelvec.extract import Model, Settings
from reelvec.extract.chat.client import open_chat, run_loop
from reelvec.extract.chat.server import ChatServer
from reelvec_bench.fixtures.servers import MockResponse, MockServer
from support.commands import cli
from support.products import RETRY_AT_ONCE, gives_its_number, run, values_of, write_products

BOTH_APIS = pytest.mark.parametrize("api", ["openai", "anthropic"])
VENDOR_SECRETS = (
    "OPENAI_API_KEY",
    "OPENAI_ADMIN_KEY",
    "OPENAI_ORG_ID",
    "OPENAI_PROJECT_ID",
    "ANTHROPIC_API_KEY",
    "ANTHROPIC_AUTH_TOKEN",
)


@BOTH_APIS
def test_a_request_has_the_fixed_text_first_and_a_closed_schema(products, server, api):
    report, rows = run(products, server, reader=api, thinking=False)
    assert values_of(rows["P1"]) == [("Power", "2W"), ("Power", "3W")]
    assert report.usage.requests == 6
    assert report.usage.input_tokens == 600
    assert len({request.parts[0]["text"] for request in server.requests}) == 1

    request = server.requests[0]
    if api == "openai":
        assert request.body["chat_template_kwargs"] == {"enable_thinking": False}
        assert request.body["temperature"] == 0
        schema = request.body["response_format"]["json_schema"]["schema"]
    else:
        assert request.body["thinking"] == {"type": "disabled"}
        assert request.path == "/v1/messages"
        schema = request.body["output_config"]["format"]["schema"]
    entry = schema["properties"]["attributes"]["items"]
    assert entry["properties"]["name"]["enum"] == ["Power", "Speed", "Voltage", "Weight"]
    assert entry["required"] == list(entry["properties"])


@BOTH_APIS
def test_vendors_keys_go_to_no_other_server(products, server, api, monkeypatch):
    for name in VENDOR_SECRETS:
        monkeypatch.setenv(name, "vendor-secret")
    for name in ("OPENAI_CUSTOM_HEADERS", "ANTHROPIC_CUSTOM_HEADERS"):
        monkeypatch.setenv(name, "Authorization: vendor-secret\nX-Team: vendor-secret")
    monkeypatch.setenv("SERVER_KEY", "server-secret")
    run(products, server, reader=api)
    run(products, models=[Model("other", server.url, api, "SERVER_KEY")])

    headers = [json.dumps(request.headers) for request in server.requests]
    assert len(headers) == 12
    assert "vendor-secret" not in "".join(headers)
    assert "server-secret" not in "".join(headers[:6])
    assert all("server-secret" in text for text in headers[6:])
    with pytest.raises(InputError, match="only to its vendor"):
        run(products, models=[Model("m", server.url, api, "OPENAI_API_KEY")])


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
    assert ChatServer(Model("m", url), Settings()).client_options()["api_key"] == key


@BOTH_APIS
def test_images_follow_no_redirect_and_no_proxy(products, server, monkeypatch, api):
    with MockServer(gives_its_number) as other:
        monkeypatch.setenv("HTTP_PROXY", other.url.removesuffix("/v1"))
        for name in ("NO_PROXY", "no_proxy", "http_proxy"):
            monkeypatch.delenv(name, raising=False)
        location = {"location": f"{other.url}/chat/completions"}
        server.answer = lambda _: MockResponse(status=307, headers=location)
        report = run(products, server, reader=api).report
    assert server.requests
    assert not other.requests
    assert "redirects are not followed" in report.stopped


def test_a_key_that_the_server_repeats_is_in_no_output(products, server, tmp_path, monkeypatch):
    monkeypatch.setenv("SERVER_KEY", "server-secret")
    server.answer = lambda request: MockResponse(f"bad {request.headers['authorization']}", 400)
    command = ["extract", products, "-o", tmp_path / "run/out.jsonl", "--url", server.url]
    done = cli(*command, "--api-key-env", "SERVER_KEY", status=1)
    assert "bad Bearer [key]" in done.stderr
    assert "server-secret" not in done.stdout + done.stderr
    saved = [path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert b"server-secret" not in b"".join(saved)


def test_a_key_typed_in_place_of_its_variable_is_not_shown(products, server, tmp_path):
    command = ["extract", products, "-o", tmp_path / "out.jsonl", "--url", server.url]
    assert "sk-typed" not in cli(*command, "--api-key-env", "sk-typed", status=2).stderr


def fail_three_products(tmp_path, server, api, status, text):
    """Run while the server gives only this answer. Return the folder, the report and the tries."""
    folder = write_products(tmp_path / "products", 3, images=1)
    server.answer = lambda _: MockResponse(text, status, raw=True, headers=RETRY_AT_ONCE)
    report, rows = run(folder, server, reader=api, retries=2, concurrency=1)
    assert len(rows) == 3
    for row in rows.values():
        assert row["outcome"] == "failed"
        assert row["status"] == "failed"
        assert row["not_read"]
        assert row["problems"][0]["cause"]
    tries = len(server.requests)
    server.requests.clear()
    server.answer = gives_its_number
    return folder, report, tries


@BOTH_APIS
@pytest.mark.parametrize(
    ("status", "text"),
    [(500, "plain text"), (529, "overloaded"), (200, "<html>a proxy's page")],
)
def test_a_passing_failure_is_retried_and_not_cached(tmp_path, server, api, status, text):
    folder, report, tries = fail_three_products(tmp_path, server, api, status, text)
    assert tries == 9
    assert not report.stopped
    assert run(folder, server, reader=api).report.outcomes["done"] == 3
    assert len(server.requests) == 3


@BOTH_APIS
@pytest.mark.parametrize(("status", "text"), [(400, "bad image"), (413, "too large")])
def test_a_refusal_is_sent_again_only_if_that_is_asked_for(tmp_path, server, api, status, text):
    folder, report, tries = fail_three_products(tmp_path, server, api, status, text)
    assert tries == 3
    assert not report.stopped
    assert run(folder, server, reader=api).report.outcomes["done"] == 0
    assert run(folder, server, reader=api, retry_failed=True).report.outcomes["done"] == 3
    assert len(server.requests) == 3


@BOTH_APIS
@pytest.mark.parametrize(
    ("status", "text"),
    [
        (401, "no"),
        (404, "no such model"),
        (429, '{"error": {"code": "insufficient_quota"}}'),
        (429, '{"error": {"details": {"error_code": "enforced_spend_limit_reached"}}}'),
        (400, "You have reached your specified API usage limits"),
        (400, "max_tokens=8192 cannot be greater than max_model_len=4096"),
        (400, "max_tokens is too large: 8192. This model supports at most 4096"),
        (400, "Unrecognized request argument supplied: reasoning_effort"),
        (400, "adaptive thinking is not supported on this model"),
    ],
)
def test_what_every_request_would_get_stops_the_run(tmp_path, server, api, status, text):
    folder, report, tries = fail_three_products(tmp_path, server, api, status, text)
    assert tries == 1
    assert report.stopped
    assert run(folder, server, reader=api).report.outcomes["done"] == 3
    assert len(server.requests) == 3


def test_openai_is_asked_not_to_store(monkeypatch):
    """Nothing is sent."""
    monkeypatch.setenv("OPENAI_API_KEY", "for-openai")
    chat = run_loop(lambda: open_chat(Model("m", "https://api.openai.com/v1"), Settings()))
    assert chat._options["store"] is False


def test_an_ipv6_address_keeps_its_brackets():
    """Nothing is sent."""
    chat = run_loop(lambda: open_chat(Model("m", "http://[::1]:8000/v1"), Settings()))
    assert chat.location == "http://[::1]:8000"


@pytest.mark.parametrize(
    ("api", "reason"),
    [
        ("anthropic", "refusal"),
        ("anthropic", "schema_enforcement_failed"),
        ("openai", "content_filter"),
    ],
)
def test_a_reply_that_is_withdrawn_gives_no_value_and_is_counted(products, server, api, reason):
    text = '{"Power": "1W"}'
    body_for_both_apis = {
        "content": [{"type": "text", "text": text}],
        "stop_reason": reason,
        "choices": [{"message": {"content": text}, "finish_reason": reason}],
        "usage": {"input_tokens": 100, "prompt_tokens": 100},
    }
    server.answer = lambda _: MockResponse(json.dumps(body_for_both_apis), raw=True)
    report = run(products, server, reader=api).report
    assert report.outcomes["failed"] == 3
    assert report.values == 0
    assert report.usage.input_tokens == 600


def answer_as_azure(request):
    if "chat_template_kwargs" in request.body:
        return MockResponse("Unrecognized request argument supplied: chat_template_kwargs", 400)
    for name in ("max_tokens", "temperature"):
        if name in request.body:
            message = f"Unsupported parameter: '{name}' is not supported with this model"
            error = {"message": message, "code": "unsupported_parameter"}
            return MockResponse(json.dumps({"error": error}), 400)
    return gives_its_number(request)


@pytest.mark.parametrize(("thinking", "effort"), [(None, None), (False, "none")])
def test_a_host_of_openais_models_gets_openais_options(products, server, thinking, effort):
    server.answer = answer_as_azure
    report = run(products, server, thinking=thinking, max_tokens=77, concurrency=2).report
    assert report.outcomes["done"] == 3
    assert report.usage.requests == 6
    assert len(server.requests) <= 8
    body = server.requests[-1].body
    assert body["max_completion_tokens"] == 77
    assert body["store"] is False
    assert body.get("reasoning_effort") == effort


def test_a_host_that_refuses_both_sets_of_options_stops_the_run(products, server):
    server.answer = lambda _: MockResponse("unsupported_value: 'temperature'", 400)
    assert run(products, server, concurrency=1).report.stopped
    assert len(server.requests) == 2


@pytest.mark.parametrize("owner", ["vllm", "another"])
@pytest.mark.parametrize("thinking", [None, True])
def test_no_thinking_is_greedy_and_only_vllm_gets_its_options(products, server, owner, thinking):
    server.owner = owner
    assert run(products, server, thinking=thinking).report.outcomes["done"] == 3
    for request in server.requests:
        assert request.body.get("temperature") == (None if thinking else 0)
        assert ("repetition_detection" in request.body) == (owner == "vllm")
        is_asked = request.body.get("chat_template_kwargs", {}).get("enable_thinking")
        assert is_asked == (bool(thinking) if owner == "vllm" else thinking)
