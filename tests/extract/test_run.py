"""A whole run: its concurrency, its cost, resuming it, and its output file."""

import signal
import subprocess
import threading
import time
from collections import Counter

import pytest

from reelvec import InputError
from reelvec.extract import Model
from reelvec_bench.fixtures.servers import MockResponse, MockServer
from support.commands import REELVEC, cli_json
from support.products import (
    RETRY_AT_ONCE,
    gives_its_number,
    number_of,
    rows_of,
    run,
    values_of,
    write_image,
    write_products,
)


def test_slots_are_filled_and_never_exceeded(tmp_path, server):
    """Each request waits for 63 others, so a run that holds fewer open fails."""
    all_slots_full = threading.Barrier(64)
    open_requests = []
    open_counts = []

    def answer(request):
        open_requests.append(request)
        open_counts.append(len(open_requests))
        all_slots_full.wait(30)
        open_requests.pop()
        return gives_its_number(request)

    server.answer = answer
    folder = write_products(tmp_path / "products", 192, images=1)
    assert run(folder, server, retries=0).report.outcomes["done"] == 192
    assert max(open_counts) == 64


def test_resuming_pays_only_for_what_changed(products, server, tmp_path):
    def new_requests(**settings):
        server.requests.clear()
        report = run(products, server, **settings).report
        assert report.usage.requests == len(server.requests)
        return len(server.requests)

    out = tmp_path / "out.jsonl"
    assert new_requests(limit=2) == 4
    assert new_requests() == 2

    (products / "P0").rename(products / "moved")
    assert new_requests(limit=1) == 0
    assert len(rows_of(out)) == 4  # no earlier row is dropped

    write_image(products / "P1/2.png", 99)
    assert new_requests() == 1
    assert ("Power", "99W") in values_of(rows_of(out)["P1"])

    assert new_requests(prompt="simple") == 6
    assert new_requests(models=[Model("another", server.url)]) == 6
    (products / "schema.txt").write_text("Power\nColour")
    assert new_requests() == 6


@pytest.mark.parametrize(("name", "sent_again"), [("default", 6), ("maker/model", 0)])
def test_two_servers_share_replies_only_for_a_hub_id(products, server, name, sent_again):
    run(products, models=[Model(name, server.url)])
    with MockServer(gives_its_number) as other:
        run(products, models=[Model(name, other.url)])
    assert len(other.requests) == sent_again


def test_the_token_cap_holds_and_a_dry_run_sends_nothing(products, server, tmp_path):
    command = ["extract", products, "-o", tmp_path / "out.jsonl", "--url", server.url]
    command += ["--check", "off", "--max-tokens", 50]
    plan = cli_json(*command, "--dry-run")
    assert plan["requests"] == 6
    assert plan["most_output_tokens"] == 300
    assert not server.requests
    assert not list(tmp_path.glob("out*"))

    # The mock bills 120 tokens a reply. This has room for three of them, and then to reserve one.
    most_for_one_request = plan["input_tokens"] // 6 + 50
    report = cli_json(*command, "--token-cap", 3 * 120 + most_for_one_request, status=3)
    assert len(server.requests) == 4
    assert report["usage"]["requests"] == 4
    assert "cap" in report["failed"][0]["reason"]
    assert len(rows_of(tmp_path / "out.jsonl")) == 3

    assert cli_json(*command, "--dry-run")["requests"] == 2
    assert cli_json(*command)["outcomes"]["done"] == 3


def test_a_failing_rerun_keeps_earlier_rows(products, server):
    before = run(products, server).rows
    server.answer = lambda _: MockResponse(status=401)
    report, after = run(products, server, max_tokens=99)
    assert report.outcomes["failed"] == 3
    assert after == before


def test_the_output_is_never_written_over_someone_elses_file(products, server, tmp_path):
    gold = tmp_path / "gold.jsonl"
    gold.write_text('{"item_id": "P0", "cpv_results": {}}')
    with pytest.raises(InputError, match="will not write over"):
        run(products, server, out=gold)
    assert sorted(tmp_path.iterdir()) == [gold, products]


def test_rows_of_another_setup_are_moved_aside(products, server, tmp_path):
    run(products, server)
    report, rows = run(products, server, strategy="joint", limit=1)
    assert list(rows) == ["P0"]
    assert len(rows_of(tmp_path / report.files["replaced"])) == 3


class TroubledModel:
    """A mock's answers, in which five images of six meet some trouble before they are answered."""

    def __init__(self):
        self.attempts = Counter()

    def __call__(self, request):
        number = number_of(request.images[0])
        trouble = ("busy", "error", "stall", "cut off", "prose", "none")[number % 6]
        self.attempts[number] += 1
        is_first_attempt = self.attempts[number] == 1
        is_first_question = request.parts[-1]["text"] == "Give the JSON."
        if is_first_attempt and trouble == "busy":
            return MockResponse("", 429, headers=RETRY_AT_ONCE)
        if is_first_attempt and trouble == "error":
            return MockResponse("", 500)
        if is_first_attempt and trouble == "stall":
            return MockResponse(status=504, seconds=3)
        if is_first_question and trouble == "cut off":
            return MockResponse('{"attributes": [{"name": "Power", "value": "12', cut_off=True)
        if is_first_question and trouble == "prose":
            return MockResponse("I see a fine product.")
        return MockResponse(gives_its_number(request).text, seconds=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(("stop", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_faults_and_a_kill_lose_nothing_and_repeat_nothing(tmp_path, server, stop, status):
    folder = write_products(tmp_path / "products", 30)
    out = tmp_path / "out.jsonl"
    slots = 8
    command = ["extract", folder, "-o", out, "--url", server.url, "--check", "off"]
    command += ["--concurrency", slots, "--timeout", 1.5]
    troubled_model = TroubledModel()
    is_killed = threading.Event()
    held_requests = set()

    def answer(request):
        """Past 70 requests all slots wait, so no reply is on its way at the kill."""
        if len(server.requests) > 70 and not is_killed.is_set():
            held_requests.add(str(request.body))
            is_killed.wait(30)
            return MockResponse(status=500)
        return troubled_model(request)

    server.answer = answer
    with subprocess.Popen([*REELVEC, *map(str, command)], stderr=subprocess.PIPE) as process:
        deadline = time.monotonic() + 60
        while len(held_requests) < slots and time.monotonic() < deadline:
            time.sleep(0.02)
        process.send_signal(stop)
        _, stderr = process.communicate(timeout=30)
    is_killed.set()
    assert b"Traceback" not in stderr
    assert process.returncode == status
    assert 0 < len(rows_of(out)) < 30

    with out.open("ab") as file:
        file.write(b'{"item_id": "P29", "ti')  # a row that the kill has torn
    assert cli_json(*command)["outcomes"] == {"done": 30, "partial": 0, "failed": 0}
    rows = rows_of(out)
    assert list(rows) == [f"P{number}" for number in range(30)]
    for number, row in enumerate(rows.values()):
        assert values_of(row) == [("Power", f"{2 * number}W"), ("Power", f"{2 * number + 1}W")]
    answered = [request for request in server.requests if request.response.status == 200]
    assert len({str(request.body) for request in answered}) == len(answered)
