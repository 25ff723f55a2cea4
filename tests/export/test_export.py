import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from reelvec.models import model as cache
from reelvec.runtimes.onnx_runtime import OnnxSession
from reelvec_export.onnx import export_onnx
from reelvec_export.parity import ParityError, check_parity

INPUTS = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)


def test_an_export_takes_any_batch_size(tmp_path):
    layer = torch.nn.Linear(4, 3).eval()
    assert export_onnx(layer, INPUTS, tmp_path / "a.onnx", OnnxSession) < 1e-5
    assert OnnxSession(tmp_path / "a.onnx")(np.zeros((111, 4), np.float32)).shape == (111, 3)


def test_a_module_whose_vectors_depend_on_the_batch_is_refused(tmp_path):
    class Leaky(torch.nn.Module):
        def forward(self, batch):
            return batch + batch.mean(dim=0)

    with pytest.raises(ParityError, match="off by"):
        export_onnx(Leaky().eval(), INPUTS, tmp_path / "a.onnx", OnnxSession)


@pytest.mark.parametrize("got", [INPUTS * 1.01, INPUTS * np.nan, INPUTS[:2]])
def test_parity_sees_scale_nan_and_shape(got):
    with pytest.raises(ParityError):
        check_parity(got, INPUTS)


def test_a_failed_build_changes_nothing(tmp_path):
    def fail(draft):
        (draft / "file").write_text("half")
        raise OSError("disk full")

    folder = cache.ensure(tmp_path / "entry", lambda draft: (draft / "file").write_text("whole"))
    with pytest.raises(OSError, match="disk full"):
        cache.ensure(folder, fail, force=True)
    assert (folder / "file").read_text() == "whole"
    assert not list(tmp_path.glob("*.partial"))


def test_rivals_build_once_and_damage_is_rebuilt(tmp_path):
    builds = []

    def build(draft):
        builds.append(draft)
        time.sleep(0.1)
        (draft / "file").write_text("whole")

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda _: cache.ensure(tmp_path / "entry", build), range(3)))
    assert len(builds) == 1
    (tmp_path / "entry/file").write_text("wh")
    assert (cache.ensure(tmp_path / "entry", build) / "file").read_text() == "whole"
