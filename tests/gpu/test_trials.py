"""The trial of a GPU's encoder."""

import sys
from pathlib import Path

import pytest
import torch

from reelvec.models.towers import ImageTower
from reelvec.runtimes import Backend, verdicts
from reelvec.runtimes._gpu import BATCH_SIZE, GpuRuntime
from reelvec.runtimes.padding import Padder
from reelvec.runtimes.trials import try_backend
from reelvec.runtimes.verdicts import run_trial as run_trial_in_a_child
from support.stand_in import STAND_IN

TRIAL_ON_THE_STAND_IN = f"""
import sys, pytest
sys.path.insert(0, {str(Path(__file__).parents[1])!r})
from reelvec.runtimes.trials import main
from support.stand_in import stand_in
stand_in(pytest.MonkeyPatch())
main()
"""


@pytest.mark.slow
def test_a_trial_in_its_own_process_passes(gpu, tiny, monkeypatch):
    if gpu is STAND_IN:
        command = [sys.executable, "-P", "-c", TRIAL_ON_THE_STAND_IN]
        monkeypatch.setattr(verdicts, "_TRIAL_COMMAND", command)
    verdict = run_trial_in_a_child("encoder", Backend("torch", "fp16", gpu), tiny)
    assert verdict.passed, verdict.detail
    assert verdict.seconds > 0


def test_the_time_is_for_a_frame_in_batches_of_every_padded_size(cpu_as_gpu, model, monkeypatch):
    encode_images = GpuRuntime.encode_images
    sizes = []

    def note_size(runtime, *parts):
        sizes.append(sum(map(len, parts)))
        return encode_images(runtime, *parts)

    def take_one_second(run):
        sizes.clear()
        run()
        return 1.0

    monkeypatch.setattr(GpuRuntime, "encode_images", note_size)
    monkeypatch.setattr("reelvec.runtimes.trials._best_seconds", take_one_second)
    verdict = try_backend("encoder", Backend("torch", "fp32", cpu_as_gpu), model)
    assert verdict.seconds == 1 / sum(sizes)
    padder = Padder(torch.zeros(BATCH_SIZE))
    assert {len(padder.pad(torch.zeros(size))) for size in sizes} == set(padder.sizes)


@pytest.mark.parametrize(("factor", "message"), [(torch.inf, "not finite"), (1.05, "off by 0.05")])
def test_overflow_and_drift_rule_a_backend_out_for_good(
    cpu_as_gpu, model, monkeypatch, factor, message
):
    forward = ImageTower.forward

    def wrong_in_fp16(tower, pixels):
        vectors = forward(tower, pixels)
        return vectors * factor if tower.dtype == torch.float16 else vectors

    monkeypatch.setattr(ImageTower, "forward", wrong_in_fp16)
    verdict = try_backend("encoder", Backend("torch", "fp16", cpu_as_gpu), model)
    assert not verdict.passed
    assert message in verdict.detail
    assert verdict.expires is None
