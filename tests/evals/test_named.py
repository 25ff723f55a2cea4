"""What the user names is used or refused, and kept work follows the readers."""

import pytest

from reelvec import InputError
from reelvec.evals.video import contents
from reelvec.media import CURRENT_REVISION, FIRST_REVISION
from reelvec.media.decoder import Decoder


def test_no_default_stands_in_for_a_captioner_on_a_qa_row(run, blip2):
    with pytest.raises(InputError, match="cannot do msvd-qa, which needs a dual encoder"):
        run("msvd-qa", models=[blip2])


def test_no_default_stands_in_for_a_dual_encoder_on_a_caption_row(run):
    with pytest.raises(InputError, match="cannot do msvd-caption, which needs a captioner"):
        run("msvd-qa", "msvd-caption")


def test_a_second_model_with_no_row_is_not_dropped(run, tiny, blip2):
    with pytest.raises(InputError, match=f"{blip2} cannot do msvd-qa"):
        run("msvd-qa", models=[tiny, blip2])


def test_an_unknown_model_on_a_caption_row_is_called_unknown(run):
    [line] = run("msvd-caption", models=["nonsense"]).rows
    assert "unknown model 'nonsense'" in line["problem"]


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        ({"options": ["dual-softmax"]}, "dual-softmax is for retrieval rows"),
        ({"answers": 2}, "--answers is for open QA"),
        ({"split": "2"}, "--split is for ucf101 and hmdb51"),
    ],
)
def test_an_option_that_changes_no_row_is_refused(run, asked, cause):
    with pytest.raises(InputError, match=cause):
        run("msrvtt-mc", **asked)


def test_only_a_video_whose_pictures_changed_is_encoded_again(run, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(contents, "CURRENT_REVISION", FIRST_REVISION)
        for module in ("frames", "writer"):
            earlier.setattr(f"reelvec.store.{module}.CURRENT_REVISION", FIRST_REVISION)
        assert run("msrvtt-mc", frames=[2]).work["frames_encoded"] == 8

    def revision(decoder, path, stamp):
        return CURRENT_REVISION if "7011" in path else FIRST_REVISION

    monkeypatch.setattr(Decoder, "revision", revision)
    assert run("msrvtt-mc", frames=[2]).work["frames_encoded"] == 2
    assert run("msrvtt-mc", frames=[2]).work["videos_decoded"] == 0
