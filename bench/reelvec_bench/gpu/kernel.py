"""The fused kernel against eager and compiled torch, and against the card's own bandwidth."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import normalize

from reelvec_bench.benchmarks.gpu_compute import Result, Setting, target
from reelvec_bench.measure import Timing, race
from reelvec_kernels import fused

_FRAMES, _TEXTS, _K = 16, 101, 5
_INPUT_SETS = 8  # used in turn, since one would stay in the L2 cache


def plain_scores(frames: torch.Tensor, texts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """It is given equal lengths, which spares it the ragged mean."""
    pooled = frames.view(-1, _FRAMES, frames.shape[1]).mean(dim=1, dtype=torch.float32)
    best = (normalize(pooled, dim=1) @ texts.T).topk(_K)
    return best.values, best.indices


@torch.inference_mode()
def kernel(setting: Setting) -> Result:
    scoring, pooling = _scoring(setting), _pooling(setting)
    return {"targets": scoring.pop("targets") | pooling.pop("targets"), **scoring, **pooling}


def _scoring(setting: Setting) -> Result:
    sizes = setting.sizes
    sets = [_videos(setting, sizes.scored_videos) for _ in range(_INPUT_SETS)]

    def time_each(ways: dict[str, Callable[..., Any]], text_count: int) -> dict[str, Timing[Any]]:
        texts = normalize(torch.randn(text_count, sizes.width, device=setting.gpu.device), dim=1)

        def rival(way: Callable[..., Any]) -> Callable[[], Any]:
            return setting.repeated(lambda n: way(*sets[n % _INPUT_SETS], texts), sizes.launches)

        return race({name: rival(way) for name, way in ways.items()}, sizes.repeats)

    def microseconds(timings: dict[str, Timing[Any]]) -> Result:
        return {name: round(t.median / sizes.launches * 1e6, 1) for name, t in timings.items()}

    compiled = torch.compile(plain_scores)
    ours: dict[str, Callable[..., Any]] = {
        "fused": lambda frames, offsets, texts: fused.score_videos(frames, offsets, texts, _K),
        "chunked": lambda frames, offsets, texts: fused.top_k(
            fused.pool_videos(frames, offsets), texts, _K
        ),
    }
    theirs: dict[str, Callable[..., Any]] = {
        "eager": lambda frames, _, texts: plain_scores(frames, texts),
        "compiled": lambda frames, _, texts: compiled(frames, texts),
    }
    timings = time_each(ours | theirs, _TEXTS)
    for timing in timings.values():
        torch.testing.assert_close(timing.result[0], timings["eager"].result[0], rtol=0, atol=1e-5)
    seconds = {name: timing.median for name, timing in timings.items()}
    return {
        "targets": {
            "speedup_over_eager": target(seconds["eager"] / seconds["fused"], 3),
            "speedup_over_compiled": target(seconds["compiled"] / seconds["fused"], 1),
        },
        "microseconds_by_text_count": {str(_TEXTS): microseconds(timings)}
        | {str(count): microseconds(time_each(ours, count)) for count in sizes.text_counts},
    }


def _pooling(setting: Setting) -> Result:
    frames, offsets = _videos(setting, setting.sizes.pooled_videos)
    copy, times = torch.empty_like(frames), max(1, setting.sizes.launches // 8)
    rivals = {
        "pool": setting.repeated(lambda _: fused.pool_videos(frames, offsets), times),
        "copy": setting.repeated(lambda _: copy.copy_(frames), times),
    }
    timings = race(rivals, setting.sizes.repeats)
    pooled = timings["pool"].result
    want = normalize(frames[-_FRAMES:].float().mean(dim=0), dim=0)
    torch.testing.assert_close(pooled[-1], want, rtol=0, atol=1e-5)
    moved = {"pool": frames.nbytes + pooled.nbytes, "copy": 2 * frames.nbytes}
    rates = {name: moved[name] * times / timings[name].median / 1e9 for name in rivals}
    return {
        "targets": {"share_of_bandwidth": target(rates["pool"] / rates["copy"], 0.7)},
        "gigabytes_per_second": {name: round(rate, 1) for name, rate in rates.items()},
    }


def _videos(setting: Setting, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    device = setting.gpu.device
    frames = torch.randn(count * _FRAMES, setting.sizes.width, dtype=torch.float16, device=device)
    return frames, torch.arange(count + 1, device=device) * _FRAMES
