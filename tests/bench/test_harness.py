"""The harness, its timers and its memory gauge. No test here looks at a speed."""

import json

import pytest

from reelvec import InputError
from reelvec_bench.harness import Harness, peak_megabytes, python_command, race


def test_only_the_named_scenarios_run():
    scenarios = {"double": lambda setup: 2 * setup, "triple": lambda setup: 3 * setup}
    with Harness(scenarios, ["triple"], out=None) as harness:
        report = harness.run(setup=5)
    assert report["triple"] == 15
    assert "double" not in report
    assert report["machine"]["cores"] >= 1


def test_an_unknown_scenario_is_refused_with_the_known_ones():
    with pytest.raises(InputError, match="unknown scenario 'c': choose from a, b"):
        Harness({"a": str, "b": str}, ["c"], out=None)


def test_a_run_that_is_cut_short_keeps_its_figures_and_not_its_scratch_folder(tmp_path):
    def interrupt(setup):
        raise KeyboardInterrupt

    out = tmp_path / "report.json"
    harness = Harness({"first": lambda setup: {"figure": 1}, "second": interrupt}, [], out)
    with pytest.raises(KeyboardInterrupt), harness:
        harness.run(setup=None, section="scenarios")
    assert json.loads(out.read_text())["scenarios"] == {"first": {"figure": 1}}
    assert not harness.scratch.exists()


def test_rivals_are_warmed_up_and_take_turns():
    calls = []
    timings = race({"a": lambda: calls.append("a"), "b": lambda: calls.append("b")}, repeats=2)
    assert "".join(calls) == "ababba"
    assert len(timings["a"].seconds) == 2


def test_the_memory_gauge_counts_children():
    child = "import time; data = b'x' * 100_000_000; time.sleep(0.5)"
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    assert peak_megabytes(python_command("-c", parent)) > 100
