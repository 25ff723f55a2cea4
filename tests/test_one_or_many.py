"""Settings that take a list take a lone value too."""

from pathlib import Path

from reelvec.evals.video.suite import Suite
from reelvec.extract.settings import Model, Settings


def test_a_lone_frame_count():
    assert Suite(datasets="mine.csv", frames=4).frames == [4]


def test_a_lone_reading_model():
    model = Model("some", url="http://127.0.0.1:1/v1")
    assert Settings(models=model).models == [model]


def test_a_lone_path_in_bytes():
    assert Suite(datasets=b"mine.csv").datasets == [Path("mine.csv")]
