"""The real DALI graph, against PyAV.

On the CPU, DALI reads VP8, VP9 and MJPEG, so the stand-in's clips are VP9. A GPU's are H.264.
"""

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
from reelvec.runtimes import Backend
from reelvec.runtimes.trials import try_backend
from support import make_media
from support.reference import EXACT, cosines
from support.stand_in import STAND_IN

CROP = Preprocess(96, 96, 96, False, "bicubic", (0.5,) * 3, (0.5,) * 3)
SQUASH = replace(CROP, height=64, short_edge=None, resample="bilinear")
# The 2x2 part of a display matrix: the four turns, and two mirrorings.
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
def write_clip(gpu, tmp_path):
    """A function that writes a clip in a codec that DALI reads on this device."""

    def write(name="clip.mp4", frames=30, **options):
        codec = "libx264"
        settings = {"g": "12", "crf": "16"}
        if gpu is STAND_IN:
            codec = "libvpx-vp9"
            settings |= {"deadline": "realtime", "cpu-used": "8"}
        write_video(tmp_path / name, probes.footage(frames), 10, codec, settings, **options)
        return tmp_path / name

    return write


def read(decoder, path, preprocess=CROP, count=5, known_us=()):
    """Return the sampled frames, but for those at the times `known_us`."""
    sampling = Sampling(count)
    requests = {"frames": FrameRequest((sampling,), preprocess, known_us)}
    windows, chunks = decoder.decode(str(path), stamp_file(str(path)), requests)
    frames = {}
    for chunk in list(chunks):  # all at once: a later call must not write over an earlier one
        pixels = torch.from_dlpack(chunk.pixels).cpu().numpy()
        frames.update(zip(chunk.times_us, pixels, strict=True))
    [window] = windows["frames"][sampling]
    return np.stack([frames[time_us] for time_us in window.times_us if time_us not in known_us])


def levels_apart(got, want):
    """Return the mean difference of the pixels, in the frame where it is largest."""
    assert got.shape == want.shape
    return np.abs(got.astype(int) - want).mean(axis=(1, 2, 3)).max()


def set_display_matrix(path, turn):
    a, b, c, d = turn
    data = bytearray(path.read_bytes())
    fixed_point = np.array([a, b, 0, c, d]) << 16
    struct.pack_into(">5i", data, data.rindex(b"tkhd") + 44, *fixed_point)
    path.write_bytes(data)


@pytest.mark.parametrize("bt709", [False, True])
def test_every_turn_and_crop_comes_out_as_in_pyav(dali, pyav, write_clip, bt709):
    path = write_clip(bt709=bt709)
    for turn in TURNS:
        set_display_matrix(path, turn)
        for preprocess in (CROP, SQUASH):
            assert levels_apart(read(dali, path, preprocess), read(pyav, path, preprocess)) < 2
    assert dali.frames_given == len(TURNS) * 2 * 5


def test_many_frames_come_in_several_calls_and_known_ones_are_spared(dali, pyav, write_clip):
    path = write_clip(frames=80)
    got = read(dali, path, count=80, known_us={0, 100_000})
    want = read(pyav, path, count=80, known_us={0, 100_000})
    assert levels_apart(got, want) < 2
    assert dali.frames_given == 78


@pytest.mark.parametrize(
    "colour_matrix",
    [
        pytest.param(np.eye(3, dtype=np.float32)[::-1].copy(), id="wrong colours"),
        pytest.param(np.zeros((2, 2), np.float32), id="an error"),
    ],
)
def test_pyav_takes_over_while_dali_is_at_fault(dali, pyav, write_clip, monkeypatch, colour_matrix):
    from reelvec.media import _dali

    path = write_clip()
    want = read(pyav, path)
    graph_inputs = _dali.graph_inputs

    def faulty_inputs(*arguments):
        return graph_inputs(*arguments) | {"colour": [colour_matrix]}

    with monkeypatch.context() as patch:
        patch.setattr(_dali, "graph_inputs", faulty_inputs)
        assert np.array_equal(read(dali, path), want)
    assert dali.frames_given == 0

    assert levels_apart(read(dali, path), want) < 2
    assert dali.frames_given == 5


@pytest.mark.slow
def test_a_bad_file_fails_alone_in_a_mixed_run(dali, write_clip, tiny, videos):
    whole = write_clip("videos/whole.mkv")
    data = whole.read_bytes()
    whole.with_stem("cut").write_bytes(data[: len(data) // 2])
    with Engine(model=tiny, runtime="torch", decoder="dali") as engine:
        assert engine.plan.decoder.name == "dali+pyav", engine.plan.decoder.reason
        got = engine.embed([whole, videos])
        decoders = engine._files.pipeline(engine.loader.latest())._decoders
        assert sum(getattr(decoder, "frames_given", 0) for decoder in decoders) >= 16
    want = Engine(model=tiny, device="cpu").embed([whole, videos])
    assert got.paths == want.paths
    assert got.failed == want.failed
    assert "truncated" in got.failed[0].reason
    assert cosines(got.vectors, want.vectors).min() > EXACT


@stand_in_only
def test_named_it_runs_on_a_cpu_and_never_serves_an_exact_run(dali, write_clip, tiny, tmp_path):
    clip = write_clip()

    def frames_encoded(decoder):
        options = {"model": tiny, "frames": 3, "device": "cpu", "decoder": decoder}
        with Engine(tmp_path / "store", **options) as engine:
            return engine.index(clip).frames_encoded

    assert frames_encoded("dali") == 3
    assert frames_encoded("dali") == 0
    assert frames_encoded("auto") == 3


@stand_in_only
def test_a_trial_sees_a_missing_colour_correction(dali, gpu, model, monkeypatch):
    monkeypatch.setattr("reelvec.media._dali._BT709_MEND", np.eye(3))
    verdict = try_backend("dali", Backend("torch", gpu=gpu), model)
    assert not verdict.passed
    assert "other pixels than PyAV" in verdict.detail


@stand_in_only
def test_the_graph_for_a_gpu_is_well_formed(dali, monkeypatch):
    from reelvec.media import _dali

    pipeline_class = _dali.Pipeline

    def without_device(batch_size, threads, device_id, **options):
        return pipeline_class(batch_size, threads, None, **options)  # or it asks for the driver

    monkeypatch.setattr(_dali, "Pipeline", without_device)
    assert b"mixed" in _dali.build_graph(CROP, 0).serialize()


@pytest.fixture
def awkward_media(ffmpeg, tmp_path, monkeypatch):
    """What to expect of each awkward file. Some that are H.264 elsewhere are VP9 here, for DALI."""
    encode = make_media.encode
    as_vp9 = {"rotate", "variable", "bt709", "anamorphic", "edit", "cover", "whole", "plain"}

    def encode_for_dali(case, codec=make_media.H264, *arguments, **options):
        kind, _, _ = case.path.stem.partition("_")
        if kind in as_vp9:
            codec = codec.replace(make_media.H264, f"{make_media.VP9} -f mp4")
        return encode(case, codec, *arguments, **options)

    monkeypatch.setattr(make_media, "encode", encode_for_dali)
    make_media.generate(tmp_path, 1)
    files = json.loads((tmp_path / "expected.json").read_bytes())["files"]
    return {tmp_path / name: expected for name, expected in files.items()}


def assert_frames_are_as_expected(frames, expected, name):
    for frame, accepted_numbers in zip(frames, expected["samples"], strict=True):
        marks = make_media.read_marks(frame)
        assert marks["frame"] in accepted_numbers, name
        assert marks["upright"], name
        assert marks["aspect"] == pytest.approx(1, abs=0.08), name
        if expected["colour"]:
            assert list(marks["colour"]) == pytest.approx(expected["colour"], abs=7), name


@pytest.mark.slow
@stand_in_only
def test_the_media_checks_pass(dali, awkward_media):
    read_by_dali = set()
    for path, expected in awkward_media.items():
        if expected["kind"] == "broken":
            with pytest.raises(MediaError):
                read(dali, path)
            continue
        given_before = dali.frames_given
        frames = read(dali, path, count=len(expected["samples"]))
        assert_frames_are_as_expected(frames, expected, path.name)
        if dali.frames_given > given_before:
            read_by_dali.add(path.name)
    assert read_by_dali == {
        "anamorphic.mp4",
        "bt709.mp4",
        "full_range.webm",
        "mjpeg.avi",
        "odd_size.webm",
        "rotate_90.mov",
        "rotate_180.mov",
        "rotate_270.mov",
        "variable_rate.mp4",
        "vp9_no_duration.webm",
    }
