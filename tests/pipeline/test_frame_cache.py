"""The frame cache encodes each missing frame once, and nothing else."""

import shutil
from contextlib import ExitStack, closing

import numpy as np
import pytest

from reelvec.media.files import stamp_file
from reelvec.media.requests import FrameRequest
from reelvec.media.sampling import Sampling
from reelvec.pipeline import WHOLE_PICTURES, FileRequest
from reelvec.pipeline.frame_cache import FrameCache
from reelvec.pipeline.loader import EncoderLoader
from reelvec.pipeline.run import LocalPipeline
from reelvec.progress import Progress
from reelvec.store.frames import StoredFrames
from reelvec.store.writer import open_writer
from support.reference import SAME, cosines

ONE, THREE = Sampling(1), Sampling(3)  # the middle frame is in both


@pytest.fixture(scope="module")
def encoders(tiny, other_tiny):
    models = {"first": tiny, "second": other_tiny}
    return {
        name: EncoderLoader(None, Progress(), model=model).current()
        for name, model in models.items()
    }


@pytest.fixture(scope="module")
def pipeline(encoders):
    with closing(LocalPipeline(encoders)) as pipeline:
        yield pipeline


@pytest.fixture
def stores(encoders, tmp_path):
    with ExitStack() as stack:
        stores = {}
        for name, encoder in encoders.items():
            writer = stack.enter_context(open_writer(tmp_path / name))
            stores[name] = stack.enter_context(closing(StoredFrames(writer, encoder.recipe)))
        yield stores


@pytest.fixture
def cache(pipeline, stores):
    return FrameCache(pipeline, stores, Progress(), saves_frames=True)


@pytest.fixture
def request_for(encoders):
    def request_for(path, digest=None, **samplings):
        frames = {
            name: FrameRequest((sampling,), encoders[name].card.preprocess)
            for name, sampling in samplings.items()
        }
        return FileRequest(str(path), stamp_file(str(path)), digest, frames)

    return request_for


def ensure(cache, *requests):
    """Return the finished files, and the encoder's name for each frame that was encoded."""
    updates = list(cache.ensure(requests))
    files = [file for update in updates for file in update.finished]
    parts = [frames for update in updates for frames in update.frames]
    return files, sorted(part.encoder for part in parts for _ in part.times_us)


def test_each_encoder_gets_the_frames_of_its_own_request(cache, request_for, videos):
    _, encoded = ensure(cache, request_for(videos / "a.mp4", second=THREE, first=ONE))
    assert encoded == ["first", "second", "second", "second"]


def test_only_missing_frames_are_encoded(cache, request_for, videos):
    [file], _ = ensure(cache, request_for(videos / "a.mp4", first=ONE))
    _, encoded = ensure(cache, request_for(file.path, file.digest, first=THREE, second=ONE))
    assert encoded == ["first", "first", "second"]


def test_a_known_content_under_a_new_name_comes_back_undecoded(cache, request_for, videos):
    [original], _ = ensure(cache, request_for(videos / "a.mp4", first=ONE))
    copy = shutil.copy(videos / "a.mp4", videos / "copy.mp4")
    [file], encoded = ensure(cache, request_for(copy, first=THREE))
    assert file.digest == original.digest
    assert not file.windows
    assert not encoded


def test_of_two_copies_in_one_call_one_is_decoded(cache, request_for, videos):
    copy = shutil.copy(videos / "a.mp4", videos / "copy.mp4")
    requests = [request_for(path, first=THREE) for path in (videos / "a.mp4", copy)]
    files, encoded = ensure(cache, *requests)
    assert sorted(bool(file.windows) for file in files) == [False, True]
    assert len(encoded) == 3


def test_copies_of_a_bad_file_all_fail_by_the_second_call(cache, request_for, tmp_path):
    paths = [tmp_path / f"{number}.mp4" for number in range(5)]
    for path in paths:
        path.write_text("no video")
    files, _ = ensure(cache, *(request_for(path, first=ONE) for path in paths))
    again = [request_for(file.path, file.digest, first=ONE) for file in files if not file.error]
    files, _ = ensure(cache, *again)
    assert [bool(file.error) for file in files] == [True] * 4


def test_whole_pictures_share_the_decode(cache, request_for, videos):
    request = request_for(videos / "a.mp4", first=ONE)
    frames = request.frames | {WHOLE_PICTURES: FrameRequest((THREE,), None)}
    [file], encoded = ensure(cache, request._replace(frames=frames))
    assert len(file.sampled_pictures(THREE)) == 3
    assert encoded == ["first"]


def test_a_cache_that_does_not_save_joins_stored_frames_with_new_ones(
    cache, pipeline, stores, request_for, videos
):
    def vectors(stores, digest):
        reading = FrameCache(pipeline, stores, Progress(), saves_frames=False)
        for update in reading.ensure([request_for(videos / "a.mp4", digest, first=THREE)]):
            if update.finished:
                return reading.vectors(update.finished[0], "first", THREE)
        return np.empty(0)

    [file], _ = ensure(cache, request_for(videos / "a.mp4", first=ONE))
    assert cosines(vectors(stores, file.digest), vectors({}, None)).min() > SAME
    assert len(stores["first"].times(file.digest)) == 1
