"""CUDA graphs with no GPU: a capture records torch's operations, and a replay repeats them."""

import inspect
from contextlib import contextmanager

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from reelvec.runtimes._torch_cuda import Graphs
from reelvec_bench.fixtures.models import TINY_VISION

# A capture may hold none of these, since each makes the CPU wait for the GPU.
_WAIT_FOR_THE_HOST = ("_local_scalar_dense", "item", "is_nonzero", "nonzero", "lift_fresh")


class Recording(TorchDispatchMode):
    """A fake `CUDAGraph`. A replay writes its results into the tensors of the capture."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        assert operation.overloadpacket.__name__ not in _WAIT_FOR_THE_HOST
        keywords = keywords or {}
        result = operation(*arguments, **keywords)
        self.steps.append((operation, arguments, keywords, result))
        return result

    def replay(self):
        for operation, arguments, keywords, result in self.steps:
            fresh = operation(*arguments, **keywords)
            for old, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@pytest.fixture
def recordings(monkeypatch):
    """The list of the graphs that have been captured."""
    made = []
    signature = inspect.signature(torch.cuda.graph)

    @contextmanager
    def capture(*arguments, **keywords):
        given = signature.bind(*arguments, **keywords).arguments
        assert given["pool"] == "pool"
        assert given["stream"] == "stream"
        made.append(given["cuda_graph"])
        with given["cuda_graph"]:
            yield

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Recording)
    monkeypatch.setattr(torch.cuda, "graph", capture)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: "pool")
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: "stream")
    return made


@pytest.mark.parametrize("family", ["CLIP", "Siglip"])
@torch.no_grad()
def test_towers_can_be_captured_and_replayed_on_any_batch(family, recordings):
    config = getattr(transformers, f"{family}VisionConfig")(**TINY_VISION)
    network = transformers.AutoModel.from_config(config).eval()

    def tower(pixels):
        return network(pixels.float().permute(0, 3, 1, 2) / 255).pooler_output

    pixels = torch.randint(256, (16, 32, 32, 3), dtype=torch.uint8)
    graphs = Graphs(tower, torch.zeros_like(pixels))
    batches = [pixels, pixels[2:5], pixels[7:10], pixels[15:], pixels[1:10]]
    results = [graphs(batch) for batch in batches]  # all first: none may write over another
    for batch, got in zip(batches, results, strict=True):
        torch.testing.assert_close(got, tower(batch), atol=1e-4, rtol=0)
    assert len(recordings) == 4
    operations = [str(operation) for operation, *_ in recordings[0].steps]
    assert any("scaled_dot_product" in operation for operation in operations)
