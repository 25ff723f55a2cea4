"""The quantising pass, on a small network with a few very large channels."""

import numpy as np
import onnx_ir as ir
import pytest

from reelvec.runtimes.exports import OnnxSession
from reelvec_export import Fidelity, ParityError
from reelvec_export.graphs import NodeWriter, linear_layers
from reelvec_export.int8 import quantise

WIDTH = 64
LOOSE = Fidelity(0.99, 0.99)


def tokens(seed, count=8):
    """Draw items whose channels, and whose tokens, differ much in size."""
    random = np.random.default_rng(seed)
    states = random.normal(size=(count, 9, WIDTH)) * 10 ** random.uniform(-1, 1, (count, 9, 1))
    states[..., :2] *= 100
    return states.astype(np.float32)


def save_network(path, weights, bias=0.1):
    """Save linear layers in a row, with the tokens' mean after them."""
    states = ir.val("input", ir.DataType.FLOAT, ["batch", 9, WIDTH])
    graph = ir.Graph([states], [], nodes=[], opset_imports={"": 20}, name="network")
    writer = NodeWriter(graph, "layer")
    for weight in weights:
        product = writer.op("MatMul", states, writer.constant(weight))
        states = writer.op("Add", product, writer.constant(np.full(WIDTH, bias)))
    mean = writer.op("ReduceMean", states, writer.constant([1], np.int64), keepdims=0)
    mean.dtype = ir.DataType.FLOAT
    graph.extend(writer.nodes)
    graph.outputs.append(mean)
    ir.save(ir.Model(graph, ir_version=10), path)
    return path


def random_weights(count):
    weights = np.random.default_rng(0).normal(size=(count, WIDTH, WIDTH)) / WIDTH**0.5
    weights[0, :2] /= 100  # so the small channels matter as much as the large ones
    return weights


@pytest.fixture
def network(tmp_path):
    return save_network(tmp_path / "fp32.onnx", random_weights(4))


def quantised(source, bound=LOOSE, name="int8.onnx", **options):
    target = source.with_name(name)
    feeds = [{"input": tokens(seed)} for seed in (1, 2)]
    quantise(source, target, lambda path: OnnxSession(path).outputs, *feeds, bound, **options)
    return target


def fidelity_of(copy, source):
    unseen = tokens(3)
    return Fidelity.of(OnnxSession(copy)(unseen), OnnxSession(source)(unseen))


def levels_of(path):
    tensors = [value.const_value.numpy() for value in ir.load(path).graph.initializers.values()]
    return [
        tensor.astype(int) for tensor in tensors if tensor.dtype == np.int8 and tensor.ndim == 2
    ]


def test_large_channels_do_not_drown_the_others(network):
    copy = quantised(network)
    assert len(levels_of(copy)) == 4
    assert 0.999 < fidelity_of(copy, network).lowest < 1 - 1e-6


def test_a_vector_does_not_depend_on_the_rest_of_its_batch(network):
    session = OnnxSession(quantised(network))
    batch = tokens(3)
    batch[1:] *= 1000
    assert np.allclose(session(batch)[:1], session(batch[:1]), atol=1e-6)


def test_the_pass_is_deterministic(network):
    files = [quantised(network), network.with_name("int8.onnx.data")]
    first = [file.read_bytes() for file in files]
    quantised(network)
    assert [file.read_bytes() for file in files] == first


@pytest.mark.parametrize("any_cpu", [True, False])
def test_only_weights_for_any_cpu_cannot_overflow_16_bits(network, any_cpu):
    any_fidelity = Fidelity(0, 0)  # on a CPU without VNNI, the other weights do overflow
    levels = np.stack(levels_of(quantised(network, any_fidelity, any_cpu=any_cpu)))
    largest_pair_sum = 255 * np.abs(levels[:, ::2] + levels[:, 1::2]).max()
    assert (largest_pair_sum < 2**15) == any_cpu


def test_the_most_harmful_layer_stays_in_fp32(tmp_path):
    weights = random_weights(8)
    # The next layer undoes this one, and so enlarges what was lost when its input was rounded.
    left, _, right = np.linalg.svd(weights[3])
    weights[3] = left * np.geomspace(1, 1e-3, WIDTH) @ right
    weights[4] = np.linalg.inv(weights[3])
    weights[[1, 2, 5, 6, 7]] = np.eye(WIDTH)
    source = save_network(tmp_path / "fp32.onnx", weights, bias=0)
    copy = quantised(source, Fidelity(0.999, 0.998))
    in_fp32 = [layer.weight for [layer] in linear_layers(ir.load(copy).graph).values()]
    assert any(np.allclose(weight, weights[4]) for weight in in_fp32 if len(weight) == WIDTH)
    assert len(levels_of(copy)) == 6
    assert fidelity_of(copy, source).mean > 0.999


def test_a_bound_that_eight_bits_cannot_hold_is_refused(network):
    with pytest.raises(ParityError, match="eight bits keep only a cosine of"):
        quantised(network, Fidelity(1 - 1e-9, 1 - 1e-9))
    assert not network.with_name("int8.onnx").exists()
