import os
import shutil
import signal
from pathlib import Path

import pytest
from hypothesis import settings

import reelvec
from support.clips import write_clip
from support.kept import exported_tiny_clip, kept_folder
from support.programs import program

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
# A background job starts with Ctrl-C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # spinning takes the other worker's core
if not os.environ.get("REELVEC_GPU_CHECK"):  # or `auto` would move the CPU's tests to a GPU
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(scope="session", autouse=True)
def model_cache(tmp_path_factory):
    """This worker's own model cache, which tests may fill or damage."""
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REELVEC_CACHE", str(folder))
        yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module", autouse=True)
def real_model_cache(request, model_cache):
    """Keep real models' exports, which take a minute each, from one run to the next."""
    with pytest.MonkeyPatch.context() as patch:
        if request.node.get_closest_marker("real_model"):
            patch.setenv("REELVEC_CACHE", str(kept_folder() / "real"))
        yield


@pytest.fixture(scope="session")
def tiny(model_cache):
    """The folder of a tiny random CLIP that has been exported already. Tests must not change it."""
    return exported_tiny_clip(0, model_cache)


@pytest.fixture(scope="session")
def other_tiny(model_cache):
    return exported_tiny_clip(1, model_cache)


@pytest.fixture
def videos(tmp_path):
    """A folder of three different two-second clips: a.mp4, b.mp4 and c.mp4."""
    for seed, name in enumerate("abc"):
        write_clip(tmp_path / "videos" / f"{name}.mp4", seed)
    return tmp_path / "videos"


@pytest.fixture
def engine(tiny, tmp_path):
    with reelvec.Engine(tmp_path / "store", model=tiny, frames=4) as engine:
        yield engine


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("REELVEC_TEST_DATA", "unset"))
    if not (folder / "ucf101").is_dir():
        pytest.skip("REELVEC_TEST_DATA names no folder of real clips")
    return folder.resolve()


@pytest.fixture(scope="session")
def ffmpeg():
    program("ffmpeg")
    from support.make_media import ffmpeg

    return ffmpeg
