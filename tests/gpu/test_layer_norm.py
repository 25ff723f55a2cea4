import pytest
import torch

layer_norm = pytest.importorskip("reelvec_kernels.layer_norm", reason="torch is not a CUDA build")


def inputs(gpu, dtype, count, width):
    """The states lie far from zero, where a careless variance loses its digits."""
    torch.manual_seed(width)
    tensors = [torch.randn(count, width) + 40, *torch.randn(3, width)]
    return [tensor.to(gpu.device, dtype) for tensor in tensors]


@pytest.mark.parametrize(
    ("dtype", "width"), [(torch.float16, 768), (torch.bfloat16, 515), (torch.float16, 1152)]
)
def test_the_layer_norm_equals_the_reference(gpu, dtype, width):
    given = inputs(gpu, dtype, 7, width)
    states, shift, weight, bias = (tensor.double() for tensor in given)
    want = torch.layer_norm(states + shift, (width,), weight, bias, 1e-2)
    got = layer_norm.shifted_layer_norm(*given, 1e-2)
    half_a_step = torch.finfo(dtype).eps / 2
    torch.testing.assert_close(got.double(), want, rtol=half_a_step, atol=2e-5)


def test_no_rows_give_no_rows(gpu):
    assert layer_norm.shifted_layer_norm(*inputs(gpu, torch.float16, 0, 8), 1e-5).shape == (0, 8)


def test_a_vector_of_another_width_is_refused(gpu):
    states, shift, weight, bias = inputs(gpu, torch.float16, 2, 8)
    with pytest.raises(ValueError, match="does not go with the states"):
        layer_norm.shifted_layer_norm(states, shift[1:], weight, bias, 1e-5)
