"""Tiny random captioners, against each one's pooling written out plainly."""

import pytest
from PIL import Image

from reelvec import Engine, ModelError, read_frames
from reelvec.progress import Progress
from reelvec.runtimes.captioner import Captioner
from reelvec.runtimes.selection import Request
from support.captioners import plain_caption, save_captioner
from support.commands import cli_json


@pytest.mark.parametrize(
    "family",
    [
        "blip2",
        pytest.param("instructblip", marks=pytest.mark.slow),
        pytest.param("pix2struct", marks=pytest.mark.slow),
    ],
)
def test_frames_are_pooled_before_decoding_alone_or_in_a_batch(family, videos, tmp_path):
    folder = save_captioner(family, tmp_path / family)
    Image.effect_noise((40, 90), 80).save(videos / "d.png")
    frames_by_file = [read_frames(path, 3).pixels for path in sorted(videos.iterdir())]
    want = [plain_caption(folder, frames) for frames in frames_by_file]
    from_first_frames = [plain_caption(folder, frames[:1]) for frames in frames_by_file]
    assert want != from_first_frames  # or this test could not tell whether frames are pooled

    one_at_a_time = Engine(frames=3).caption(videos, folder).files
    assert [file.caption for file in one_at_a_time] == want
    assert Captioner(folder, Request(), Progress()).write(frames_by_file) == want


def test_the_command_captions_all_but_the_bad_files(videos, tmp_path):
    (videos / "b.mp4").write_text("not a video")
    folder = save_captioner("blip2", tmp_path / "model")
    files = cli_json("caption", videos, "--model", folder, "--frames", 1, status=3)
    assert [file["path"] for file in files] == [str(videos / "a.mp4"), str(videos / "c.mp4")]
    assert all(file["caption"] for file in files)


def test_weights_are_read_only_by_load(tmp_path):
    folder = save_captioner("blip2", tmp_path / "model")
    (tmp_path / "model/model.safetensors").unlink()
    captioner = Captioner(folder, Request(), Progress())
    with pytest.raises(ModelError, match="cannot load model"):
        captioner.load()


def test_what_cannot_caption_is_named(tiny, videos):
    for model, message in [(tiny, "cannot write captions"), ("OFA", "OFA is missing")]:
        with pytest.raises(ModelError, match=message):
            Engine().caption(videos, model)
