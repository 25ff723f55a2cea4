"""What `reelvec bench` offers, and what it refuses before anything is measured."""

import re
from importlib import import_module

import pytest

from support.commands import cli


def test_help_lists_only_the_commands_for_users():
    listed = re.findall(r"^\W{1,2}([a-z]+)  ", cli("bench", "--help").stdout, re.MULTILINE)
    assert listed == ["speed", "peers", "fidelity", "feed", "gpu", "catalogue"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["speed", "peers", "embed", "suite", "extract", "moments", "serve"]
)
def test_help_names_the_scenarios_that_there_are(name):
    scenarios = import_module(f"reelvec_bench.benchmarks.{name}").SCENARIOS
    words = " ".join(re.findall(r"[a-z]+", cli("bench", name, "--help").stdout))
    assert f"just these of {' '.join(scenarios)}" in words


def test_a_file_that_is_no_report_is_refused(tmp_path):
    other = tmp_path / "other.json"
    other.write_text("[]")
    done = cli("bench", "--against", other, "-o", tmp_path / "a.json", status=2)
    assert "was not saved by" in done.stderr


def test_an_unknown_peer_is_refused(tmp_path):
    done = cli("bench", "peers", "--peer", "x", "-o", tmp_path / "a.json", status=2)
    assert "unknown peer 'x'" in done.stderr
