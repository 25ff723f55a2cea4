"""Exporting to ONNX, and the parity check that guards it."""

import numpy as np
import pytest
import torch

from reelvec.runtimes.exports import OnnxSession
from reelvec_export import ParityError, check_parity
from reelvec_export.onnx import export_onnx

INPUTS = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)
IDS = np.random.default_rng(0).integers(111, size=(6, 4))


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


class TwiceReadEmbedding(torch.nn.Embedding):
    """A table that also reads rows which its input does not name."""

    def forward(self, ids):
        return (super().forward(ids) + super().forward(ids // 2)).mean(dim=1)


@pytest.mark.slow
def test_an_embedding_table_goes_into_a_file_of_its_own(tmp_path):
    layers = [torch.nn.Embedding(111, 19), torch.nn.Flatten(), torch.nn.Linear(4 * 19, 33)]
    module = torch.nn.Sequential(*layers).eval()
    export_onnx(module, IDS, tmp_path / "text.onnx", OnnxSession, table_path=tmp_path / "table")
    assert np.array_equal(np.load(tmp_path / "table"), layers[0].weight.detach())


@pytest.mark.slow
def test_a_table_that_is_read_in_another_way_too_stays_among_the_weights(tmp_path):
    module = TwiceReadEmbedding(111, 19).eval()
    export_onnx(module, IDS, tmp_path / "text.onnx", OnnxSession, table_path=tmp_path / "table")
    assert not (tmp_path / "table").exists()


@pytest.mark.parametrize(
    ("got", "message"),
    [(INPUTS * 1.01, "off by"), (INPUTS * np.nan, "not finite"), (INPUTS[:2], "has shape")],
)
def test_parity_sees_scale_nan_and_shape(got, message):
    with pytest.raises(ParityError, match=message):
        check_parity(got, INPUTS)
