import pytest
from PIL import Image

from reelvec import Engine, ModelError, read_frames
from reelvec.progress import Progress
from reelvec.runtimes.captioner import Captioner
from reelvec.runtimes.selection import Request
from support.captioners import plain_caption, save_captioner
from support.commands import cli_json


@pytest.mark.parametrize("family", ["blip2", "instructblip", "pix2struct"])
def test_frames_are_pooled_before_decoding_alone_or_in_a_batch(family, videos, tmp_path):
    folder = save_captioner(family, tmp_path / family)
    Image.effect_noise((40, 90), 80).save(videos / "d.png")
    frames = [read_frames(path, 3).pixels for path in sorted(videos.iterdir())]
    want = [plain_caption(folder, video) for video in frames]
    assert want != [plain_caption(folder, video[:1]) for video in frames]
    assert [file.caption for file in Engine(frames=3).caption(videos, folder).files] == want
    assert Captioner(folder, Request(), Progress()).write(frames) == want


def test_the_command_lists_bad_files(videos, tmp_path):
    (videos / "b.mp4").write_text("not a video")
    folder = save_captioner("blip2", tmp_path / "model")
    files = cli_json("caption", videos, "--model", folder, "--frames", 1, status=3)
    assert [(file["path"][-5:], bool(file["caption"])) for file in files] == [
        ("a.mp4", True),
        ("c.mp4", True),
    ]


def test_what_cannot_caption_is_named(tiny, videos):
    for model, message in [(tiny, "cannot write captions"), ("OFA", "OFA is missing")]:
        with pytest.raises(ModelError, match=message):
            Engine().caption(videos, model)
