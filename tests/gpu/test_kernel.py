import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from reelvec_kernels import reference

fused = pytest.importorskip("reelvec_kernels.fused", reason="torch is not a CUDA build")
from reelvec_kernels.compiler import KernelError, compile_kernel  # noqa: E402

SHAPES = [(torch.float16, 768), (torch.bfloat16, 515), (torch.float32, 1152)]


def problem(gpu, dtype, width, text_count, counts=(3, 0, 16, 1, 5, 0, 2, 7, 4)):
    random = np.random.default_rng(width)
    offsets = np.cumsum([0, *counts])
    frames = torch.tensor(random.normal(0, 3, (offsets[-1], width))).to(dtype)
    frames[3] = 0
    texts = reference.unit_length(random.normal(size=(text_count, width)))
    texts[text_count // 2 :][:2] = texts[0]
    on_host = frames.float().numpy(), offsets, texts
    return on_host, [torch.as_tensor(x, device=gpu.device) for x in (frames, offsets, texts)]


def assert_same_ranking(got, want):
    assert np.array_equal(got[1].cpu(), want[1])
    assert np.allclose(got[0].cpu(), want[0], atol=2e-6)


@pytest.mark.parametrize("normalise", [False, True])
@pytest.mark.parametrize(("dtype", "width"), SHAPES)
def test_both_kernels_equal_the_reference(gpu, dtype, width, normalise):
    host, device = problem(gpu, dtype, width, 41)
    option = {"normalise_frames": normalise}
    pooled = fused.pool_videos(*device[:2], **option).cpu()
    assert np.allclose(pooled, reference.pool_videos(*host[:2], **option), atol=2e-6)
    want = reference.score_videos(*host, 5, **option)
    assert_same_ranking(fused.score_videos(*device, 5, **option), want)


@pytest.mark.parametrize(("text_count", "k"), [(3, 9), (40, 33), (2049, 4)])
def test_any_k_and_any_number_of_texts(gpu, text_count, k):
    host, device = problem(gpu, *SHAPES[0], text_count)
    got, want = fused.score_videos(*device, k), reference.score_videos(*host, k)
    assert np.allclose(got[0].cpu(), want[0], atol=2e-6)
    # A matrix product may round equal texts differently, so rows are judged by their scores.
    products = reference.pool_videos(*host[:2]) @ host[2].T
    assert np.allclose(np.take_along_axis(products, got[1].cpu().numpy(), 1), want[0], atol=2e-6)
    assert all(len(set(row)) == min(k, text_count) for row in got[1].tolist())


def test_strided_unaligned_and_empty_inputs(gpu):
    host, (frames, offsets, texts) = problem(gpu, *SHAPES[0], 9)
    shifted = torch.cat([frames.new_zeros(1), frames.flatten()])[1:].view(frames.shape)
    want = reference.score_videos(*host, 3)
    assert_same_ranking(fused.score_videos(shifted, offsets, texts.T.contiguous().T, 3), want)
    assert fused.score_videos(frames, offsets[:1], texts, 3)[0].shape == (0, 3)
    assert fused.score_videos(frames, offsets, texts[:0], 3)[1].shape == (9, 0)


def test_wild_offsets_read_nothing_outside_the_frames(gpu):
    host, (frames, _, _) = problem(gpu, *SHAPES[0], 1)
    offsets = torch.tensor([-(10**12), 2, 10**12, 5], device=gpu.device)
    want = reference.pool_videos(host[0], np.array([0, 2, len(frames), len(frames)]))
    assert np.allclose(fused.pool_videos(frames, offsets).cpu(), want, atol=2e-6)


def test_what_the_kernel_cannot_take_is_named(gpu):
    _, (frames, offsets, texts) = problem(gpu, *SHAPES[0], 2)
    for arguments, message in [
        ((frames.double(), offsets, texts, 1), "frames must be fp16"),
        ((frames.repeat(1, 3), offsets, texts, 1), "1 to 2048 wide"),
        ((frames, offsets.int(), texts, 1), "offsets must be int64"),
        ((frames, offsets, texts[:, 1:], 1), "texts must be float32"),
        ((frames, offsets, texts, 0), "at least 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            fused.score_videos(*arguments)


def matrices(elements):
    return arrays(np.float32, st.tuples(st.integers(0, 20), st.just(3)), elements=elements)


@given(
    matrices(st.sampled_from([-2, -1, -0.0, 0, 1, 2, np.nan])),
    matrices(st.integers(-2, 2)),
    st.integers(1, 25),
)
def test_the_running_top_k_keeps_ties_in_order_across_chunks(queries, candidates, k):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fused, "_TEXTS_PER_CHUNK", 3)
        patch.setattr(fused, "_SCORES_PER_CHUNK", 12)
        scores, rows = fused.top_k(torch.tensor(queries), torch.tensor(candidates), k)
    want = reference.top_k(queries, candidates, k)
    assert np.array_equal(scores, want[0])
    assert np.array_equal(rows, want[1])


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)])
@pytest.mark.parametrize("kernel", ["pool_videos", "score_videos"])
def test_nvrtc_compiles_it(kernel, capability):
    cubin, symbol = compile_kernel(f"reelvec::{kernel}<reelvec::Half, 768>", capability)
    assert cubin.startswith(b"\x7fELF")
    assert kernel.encode() in symbol
    assert symbol in cubin


def test_a_failed_compilation_shows_its_log():
    with pytest.raises(KernelError, match="no_such_kernel"):
        compile_kernel("reelvec::no_such_kernel<float, 8>", (9, 0))
