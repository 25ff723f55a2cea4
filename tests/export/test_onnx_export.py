"""Exporting to ONNX, and the parity check that guards it."""

import numpy as np
import pytest
import torch

from reelvec.runtimes.onnx_runtime import OnnxSession
from reelvec_export.onnx import export_onnx
from reelvec_export.parity import ParityError, check_parity

INPUTS = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)


@pytest.mark.slow
def test_an_export_takes_any_batch_size(tmp_path):
    path = tmp_path / "linear.onnx"
    error = export_onnx(torch.nn.Linear(4, 3).eval(), INPUTS, path, OnnxSession)
    assert error < 1e-5
    assert OnnxSession(path)(np.zeros((111, 4), np.float32)).shape == (111, 3)


@pytest.mark.slow
def test_a_module_whose_vectors_depend_on_the_batch_is_refused(tmp_path):
    class Leaky(torch.nn.Module):
        def forward(self, batch):
            return batch + batch.mean(dim=0)

    with pytest.raises(ParityError, match="off by"):
        export_onnx(Leaky().eval(), INPUTS, tmp_path / "leaky.onnx", OnnxSession)


@pytest.mark.parametrize(
    ("got", "message"),
    [(INPUTS * 1.01, "off by"), (INPUTS * np.nan, "not finite"), (INPUTS[:2], "has shape")],
)
def test_parity_sees_scale_nan_and_shape(got, message):
    with pytest.raises(ParityError, match=message):
        check_parity(got, INPUTS)
