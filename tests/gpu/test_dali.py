"""The real DALI graph. On the CPU it reads VP8, VP9 and MJPEG; on a GPU, H.264 is used here."""

import json
import struct
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

from reelvec import Engine, MediaError
from reelvec.media.decoder import Decoder
from reelvec.media.files import stamp_file
from reelvec.media.preprocess import Preprocess
from reelvec.media.requests import FrameRequest
from reelvec.media.sampling import Sampling
from reelvec.media.writing import write_video
from reelvec.models import probes
from reelvec.runtimes import verdicts
from reelvec.runtimes.base import Backend
from support import make_media
from support.reference import EXACT, cosines

CROP = Preprocess(96, 96, 96, False, "bicubic", (0.5,) * 3, (0.5,) * 3)
SQUASH = replace(CROP, height=64, short_edge=None, resample="bilinear")
TURNS = [(1, 0, 0, 1), (0, 1, -1, 0), (-1, 0, 0, -1), (0, -1, 1, 0), (-1, 0, 0, 1), (0, 1, 1, 0)]
stand_in_only = pytest.mark.parametrize("gpu", ["stand-in"], indirect=True)


@pytest.fixture
def dali(gpu, need):
    need("dali")
    from reelvec.media._dali import DaliDecoder

    with closing(DaliDecoder(gpu.index)) as decoder:
        yield decoder


@pytest.fixture(scope="module")
def pyav():
    with closing(Decoder()) as decoder:
        yield decoder


@pytest.fixture
def write(gpu, tmp_path):
    def write(name="clip.mp4", frames=30, **options):
        codec, speed = "libx264", {}
        if gpu.index is None:
            codec, speed = "libvpx-vp9", {"deadline": "realtime", "cpu-used": "8"}
        settings = speed | {"g": "12", "crf": "16"}
        write_video(tmp_path / name, probes.footage(frames), 10, codec, settings, **options)
        return tmp_path / name

    return write


def read(decoder, path, preprocess=CROP, count=5, known=()):
    requests = {"frames": FrameRequest((Sampling(count),), preprocess, known)}
    windows, chunks = decoder.decode(str(path), stamp_file(str(path)), requests)
    [window] = windows["frames"][Sampling(count)]
    frames = {
        time: pixels.cpu().numpy()
        for chunk in list(chunks)  # all at once: a later call must not write over an earlier one
        for time, pixels in zip(chunk.times_us, torch.from_dlpack(chunk.pixels), strict=True)
    }
    return np.stack([frames[time] for time in window.times_us if time not in known])


def levels(got, want):
    assert got.shape == want.shape
    return np.abs(got.astype(int) - want).mean(axis=(1, 2, 3)).max()


def test_every_turn_crop_and_matrix_comes_out_as_in_pyav(dali, pyav, write):
    for bt709 in (False, True):
        path = write(bt709=bt709)
        data = bytearray(path.read_bytes())
        for a, b, c, d in TURNS:
            struct.pack_into(
                ">5i", data, data.rindex(b"tkhd") + 44, *np.array([a, b, 0, c, d]) << 16
            )
            path.write_bytes(data)
            for preprocess in (CROP, SQUASH):
                assert levels(read(dali, path, preprocess), read(pyav, path, preprocess)) < 2
    assert dali.frames_given == 2 * len(TURNS) * 2 * 5


def test_many_frames_come_in_several_calls_and_known_ones_are_spared(dali, pyav, write):
    path, known = write(frames=80), {0, 100_000}
    got, want = (read(decoder, path, count=80, known=known) for decoder in (dali, pyav))
    assert levels(got, want) < 2
    assert dali.frames_given == 78


def test_pyav_takes_over_when_dali_is_wrong_or_fails(dali, pyav, write, monkeypatch):
    from reelvec.media import _dali

    path, inputs = write(), _dali.graph_inputs
    want = read(pyav, path)
    for fault in (np.eye(3, dtype=np.float32)[::-1].copy(), np.zeros((2, 2), np.float32)):
        with monkeypatch.context() as patch:
            patch.setattr(_dali, "graph_inputs", lambda *a, m=fault: inputs(*a) | {"colour": [m]})
            assert np.array_equal(read(dali, path), want)
        assert dali.frames_given == 0
    assert levels(read(dali, path), want) < 2
    assert dali.frames_given == 5


def test_a_bad_file_fails_alone_in_a_mixed_run(dali, write, tiny, videos):
    whole = write("videos/whole.mkv")
    whole.with_stem("cut").write_bytes(whole.read_bytes()[: whole.stat().st_size // 2])
    with Engine(model=tiny, runtime="torch", decoder="dali") as fast:
        assert fast.plan.decoder.name == "dali+pyav", fast.plan.decoder.reason
        got = fast.embed([whole, videos])
        decoders = fast._files.pipeline(fast.loader.latest())._decoders
        assert sum(getattr(decoder, "frames_given", 0) for decoder in decoders) >= 16
    want = Engine(model=tiny, device="cpu").embed([whole, videos])
    assert (got.paths, got.failed) == (want.paths, want.failed)
    assert "truncated" in got.failed[0].reason
    assert cosines(got.vectors, want.vectors).min() > EXACT


@stand_in_only
def test_named_it_runs_on_a_cpu_and_never_serves_an_exact_run(dali, write, tiny, tmp_path):
    clip, options = write(), {"model": tiny, "frames": 3, "device": "cpu"}
    for decoder, encoded in [("dali", 3), ("dali", 0), ("auto", 3)]:
        with Engine(tmp_path / "store", decoder=decoder, **options) as engine:
            assert engine.index(clip).frames_encoded == encoded


@stand_in_only
def test_a_trial_sees_a_missing_colour_correction(dali, gpu, tiny, monkeypatch):
    monkeypatch.setattr("reelvec.media._dali._BT709_MEND", np.eye(3))
    assert not verdicts.run_trial("dali", Backend("torch", gpu=gpu), tiny).passed


@stand_in_only
def test_the_graph_for_a_gpu_is_well_formed(dali, monkeypatch):
    from reelvec.media import _dali as _dali_graph

    make = _dali_graph.Pipeline  # with a device's number, it would ask for the driver
    monkeypatch.setattr(_dali_graph, "Pipeline", lambda a, b, _, **rest: make(a, b, None, **rest))
    assert b"mixed" in _dali_graph.build_graph(CROP, 0).serialize()


@stand_in_only
def test_the_media_checks_pass(dali, ffmpeg, tmp_path, monkeypatch):
    """All the awkward files, and those that are H.264 once more as VP9, which DALI reads here."""
    encode, vp9 = make_media.encode, {"rotate", "variable", "bt709", "anamorphic", "edit", "cover"}

    def as_vp9(case, codec=make_media.H264, *rest, **options):
        if case.path.stem.partition("_")[0] in vp9 | {"whole", "plain"}:
            codec = codec.replace(make_media.H264, f"{make_media.VP9} -f mp4")
        return encode(case, codec, *rest, **options)

    monkeypatch.setattr(make_media, "encode", as_vp9)
    make_media.generate(tmp_path, 1)
    by_dali = set()
    for name, want in json.loads((tmp_path / "expected.json").read_bytes())["files"].items():
        if want["kind"] == "broken":
            with pytest.raises(MediaError):
                read(dali, tmp_path / name)
            continue
        before, frames = dali.frames_given, read(dali, tmp_path / name, count=len(want["samples"]))
        by_dali |= {name} if dali.frames_given > before else set()
        for frame, accepted in zip(frames, want["samples"], strict=True):
            marks = make_media.read_marks(frame)
            assert marks["frame"] in accepted and marks["upright"], name
            assert marks["aspect"] == pytest.approx(1, abs=0.08), name
            colour = pytest.approx(want["colour"] or marks["colour"], abs=7)
            assert list(marks["colour"]) == colour, name
    assert by_dali == {
        *("vp9_no_duration.webm", "mjpeg.avi", "odd_size.webm", "full_range.webm", "bt709.mp4"),
        *("rotate_90.mov", "rotate_180.mov", "rotate_270.mov", "variable_rate.mp4"),
        "anamorphic.mp4",
    }
