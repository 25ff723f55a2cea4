"""The benchmark of search quality runs, and counts an event only in its own film and range."""

import pytest

from reelvec import Hit
from reelvec_bench.benchmarks import moments
from support.clips import write_clip, write_shots


@pytest.mark.parametrize(
    ("path", "start", "end", "is_right"),
    [("film", 10, 13, True), ("film", 8, 15, True), ("film", 0, 32, False), ("x", 10, 13, False)],
)
def test_an_event_counts_only_with_its_range(path, start, end, is_right):
    event = moments._Event(["words"], "film", start_seconds=10, own_clip="clip")
    assert event.is_hit(Hit(path, 1, 11, start_seconds=start, end_seconds=end)) == is_right


@pytest.mark.slow
def test_the_moments_benchmark_runs(tiny, tmp_path):
    lines = ["video,caption"]
    for colour in ("red", "blue", "white"):
        write_shots(tmp_path / f"{colour}.mp4", [(colour, 4)])
        lines.append(f"{colour}.mp4,something {colour}")
    table = tmp_path / "colours.csv"
    table.write_text("\n".join(lines))
    footage = [str(write_clip(tmp_path / "footage" / f"{seed}.mp4", seed)) for seed in range(2)]
    sizes = moments.MomentSizes(films=1, shots=2, clips=1, photos=1)
    report = moments.run_moments([table], footage, tiny, [], sizes)
    assert report["events"]["exact"]["film_frames"] == 16
    assert report["clips"]["colours"]["by_scene"] == report["clips"]["colours"]["by_mean"]
    assert len(list(moments.tables(report))) == 2
