"""When a trial is run again, and when its verdict is taken from the cache."""

import sys
from dataclasses import replace
from unittest.mock import Mock

import pytest

from reelvec.models.model import CacheError, EmbeddingModel
from reelvec.progress import Progress
from reelvec.runtimes import Backend, Verdict, verdicts
from reelvec.runtimes.gpus import Gpu
from reelvec.runtimes.verdicts import VerdictCache

H100 = Gpu(0, "H100", "9.0", 13000)


@pytest.fixture(scope="module")
def model(tiny):
    card = EmbeddingModel(
        tiny, Progress()
    ).card  # read now, before the cache is swapped for an empty one
    return EmbeddingModel(tiny, Progress(), known=card)


@pytest.fixture
def run_trial(model, monkeypatch, tmp_path):
    """A mock in the place of the trials, with an empty cache."""
    monkeypatch.setenv("REELVEC_CACHE", str(tmp_path))
    mock = Mock(return_value=Verdict(False, "drifts"))
    monkeypatch.setattr(verdicts, "run_trial", mock)
    return mock


@pytest.fixture
def trials_in_a_run(model, run_trial):
    """A function that asks twice for one verdict, as a new run would, and counts its trials."""

    def count(gpu=H100, retry=False):
        run_trial.reset_mock()
        judge = VerdictCache(model, Progress(), retry)
        for _ in range(2):
            assert judge("encoder", Backend("torch", "fp16", gpu)) == run_trial.return_value
        return run_trial.call_count

    return count


def test_a_verdict_is_remembered_for_all_gpus_of_its_kind(trials_in_a_run):
    assert trials_in_a_run() == 1
    assert trials_in_a_run() == 0
    assert trials_in_a_run(replace(H100, index=5)) == 0


def test_retry_runs_a_trial_once_more(trials_in_a_run):
    trials_in_a_run()
    assert trials_in_a_run(retry=True) == 1


def test_a_new_driver_or_package_calls_for_a_new_trial(trials_in_a_run, monkeypatch):
    trials_in_a_run()
    assert trials_in_a_run(replace(H100, driver=13010)) == 1
    monkeypatch.setattr(verdicts, "installed_version", lambda name: "99")
    assert trials_in_a_run() == 1


def test_a_full_gpu_is_tried_once_in_each_run(trials_in_a_run, run_trial):
    run_trial.return_value = Verdict.temporary_failure("out of memory", 0)
    assert trials_in_a_run() == 1
    assert trials_in_a_run() == 1


def test_a_full_gpu_does_not_rule_out_another_of_its_kind(model, run_trial):
    judge = VerdictCache(model, Progress())
    run_trial.return_value = Verdict.temporary_failure("out of memory", 0)
    assert not judge("encoder", Backend("torch", "fp16", H100)).passed
    run_trial.return_value = Verdict(True, "idle")
    assert judge("encoder", Backend("torch", "fp16", replace(H100, index=1))).passed


def test_a_backend_that_crashes_is_only_ruled_out(monkeypatch):
    monkeypatch.setattr(verdicts, "_TRIAL_COMMAND", [sys.executable, "-c", "import os; os.abort()"])
    verdict = verdicts.run_trial("encoder", Backend("torch", "fp16", H100), "any/model")
    assert not verdict.passed
    assert verdict.detail == "it crashed (exit status -6)"


@pytest.mark.parametrize("fault", [MemoryError("no room"), CacheError("no room")])
def test_a_tower_that_cannot_be_quantised_only_rules_out_eight_bits(
    model, run_trial, monkeypatch, fault
):
    monkeypatch.setattr(verdicts, "export_towers", Mock())
    monkeypatch.setattr(verdicts, "int8_graph", Mock(side_effect=fault))
    verdict = VerdictCache(model, Progress())("encoder", Backend("onnxruntime", "int8"))
    assert not verdict.passed
    assert "no room" in verdict.detail


def test_a_lapsed_verdict_in_a_read_only_cache_stands(model, run_trial, monkeypatch):
    monkeypatch.setattr(verdicts, "export_towers", Mock())
    run_trial.return_value = Verdict.temporary_failure("it crashed", 0)
    backend = Backend("openvino", "bf16")
    VerdictCache(model, Progress())("encoder", backend)
    monkeypatch.setattr("reelvec.models.model.FileLock", Mock(side_effect=PermissionError()))
    assert not VerdictCache(model, Progress())("encoder", backend).passed
