"""The fused pooling and scoring kernel, against the NumPy reference."""

from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from reelvec_kernels import reference

fused = pytest.importorskip("reelvec_kernels.fused", reason="torch is not a CUDA build")
from reelvec_kernels.compiler import KernelError, compile_kernel  # noqa: E402

FRAME_COUNTS = (3, 0, 16, 1, 5, 0, 2, 7, 4)  # of each video


class Inputs(NamedTuple):
    frames: object
    offsets: object
    texts: object


def make_inputs(gpu, text_count, dtype=torch.float16, width=768):
    """Return the same inputs as arrays and as tensors. One frame is zero, and some texts tie."""
    random = np.random.default_rng(width)
    offsets = np.cumsum([0, *FRAME_COUNTS])
    frames = torch.tensor(random.normal(0, 3, (offsets[-1], width))).to(dtype)
    frames[3] = 0
    texts = reference.unit_length(random.normal(size=(text_count, width)))
    middle = text_count // 2
    texts[middle : middle + 2] = texts[0]
    tensors = [torch.as_tensor(values, device=gpu.device) for values in (frames, offsets, texts)]
    return Inputs(frames.float().numpy(), offsets, texts), Inputs(*tensors)


def assert_same_ranking(got, want):
    scores, rows = got
    want_scores, want_rows = want
    assert np.array_equal(rows.cpu(), want_rows)
    assert np.allclose(scores.cpu(), want_scores, atol=2e-6)


@pytest.mark.parametrize("normalise", [False, True])
@pytest.mark.parametrize(
    ("dtype", "width"),
    [
        (torch.float16, 768),
        pytest.param(torch.bfloat16, 515, marks=pytest.mark.slow),
        pytest.param(torch.float32, 1152, marks=pytest.mark.slow),
    ],
)
def test_both_kernels_equal_the_reference(gpu, dtype, width, normalise):
    host, device = make_inputs(gpu, 41, dtype, width)
    got = fused.pool_videos(device.frames, device.offsets, normalise_frames=normalise)
    want = reference.pool_videos(host.frames, host.offsets, normalise_frames=normalise)
    assert np.allclose(got.cpu(), want, atol=2e-6)
    assert_same_ranking(
        fused.score_videos(*device, 5, normalise_frames=normalise),
        reference.score_videos(*host, 5, normalise_frames=normalise),
    )


@pytest.mark.parametrize(("text_count", "k"), [(3, 9), (40, 33), (2049, 4)])
def test_any_k_and_any_number_of_texts(gpu, text_count, k):
    host, device = make_inputs(gpu, text_count)
    scores, rows = fused.score_videos(*device, k)
    want_scores, _ = reference.score_videos(*host, k)
    assert np.allclose(scores.cpu(), want_scores, atol=2e-6)
    # A matrix product may round equal texts differently, so rows are judged by their scores.
    all_scores = reference.pool_videos(host.frames, host.offsets) @ host.texts.T
    scores_of_rows = np.take_along_axis(all_scores, rows.cpu().numpy(), 1)
    assert np.allclose(scores_of_rows, want_scores, atol=2e-6)
    for rows_of_video in rows.tolist():
        assert len(set(rows_of_video)) == min(k, text_count)


def test_strided_and_unaligned_inputs(gpu):
    host, (frames, offsets, texts) = make_inputs(gpu, 9)
    unaligned = torch.cat([frames.new_zeros(1), frames.flatten()])[1:].view(frames.shape)
    strided = texts.T.contiguous().T
    got = fused.score_videos(unaligned, offsets, strided, 3)
    assert_same_ranking(got, reference.score_videos(*host, 3))


def test_no_videos_or_no_texts_give_empty_results(gpu):
    _, (frames, offsets, texts) = make_inputs(gpu, 9)
    scores, _ = fused.score_videos(frames, offsets[:1], texts, 3)
    assert scores.shape == (0, 3)
    _, rows = fused.score_videos(frames, offsets, texts[:0], 3)
    assert rows.shape == (len(FRAME_COUNTS), 0)


def test_wild_offsets_read_nothing_outside_the_frames(gpu):
    host, device = make_inputs(gpu, 1)
    wild = torch.tensor([-(10**12), 2, 10**12, 5], device=gpu.device)
    clamped = np.array([0, 2, len(host.frames), len(host.frames)])
    got = fused.pool_videos(device.frames, wild).cpu()
    assert np.allclose(got, reference.pool_videos(host.frames, clamped), atol=2e-6)


def test_what_the_kernel_cannot_take_is_named(gpu):
    _, (frames, offsets, texts) = make_inputs(gpu, 2)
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
    queries=matrices(st.sampled_from([-2, -1, -0.0, 0, 1, 2, np.nan])),
    candidates=matrices(st.integers(-2, 2)),
    k=st.integers(1, 25),
)
def test_the_running_top_k_keeps_ties_in_order_across_chunks(queries, candidates, k):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fused, "_TEXTS_PER_CHUNK", 3)
        patch.setattr(fused, "_SCORES_PER_CHUNK", 12)
        scores, rows = fused.top_k(torch.tensor(queries), torch.tensor(candidates), k)
    want_scores, want_rows = reference.top_k(queries, candidates, k)
    assert np.array_equal(scores, want_scores)
    assert np.array_equal(rows, want_rows)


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
