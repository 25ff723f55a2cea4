"""A small real model, in this process and behind `transformers serve`."""

import io
import threading
from concurrent.futures import Future
from types import SimpleNamespace

import pytest
from PIL import Image

from reelvec.extract import Model, Settings
from reelvec.extract.chat.local import LocalRequest
from reelvec.extract.images import EncodedImage
from reelvec_bench.fixtures import servers as serving
from support.products import run, write_products

pytestmark = pytest.mark.real_model


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    return serving.save_unsplit(name, tmp_path_factory.mktemp("smol"))


def test_a_batch_answers_as_single_requests_do(small):
    from reelvec.extract.chat._transformers import TransformersRunner

    jobs = []
    for colour, words in (
        ("red", "What colour is it?"),
        ("blue", "Name the colour of this image."),
    ):
        Image.new("RGB", (64, 64), colour).save(data := io.BytesIO(), "PNG")
        jobs.append(
            LocalRequest([EncodedImage("image/png", data.getvalue()), words], None, Future())
        )
    runner = TransformersRunner(small, Settings(max_tokens=12), threading.Event())
    alone = [reply for job in jobs for _, reply in runner.step([job])]
    runner.batch_size = 2
    assert [reply for _, reply in runner.step(jobs)] == alone
    assert ("red" in alone[0].text.lower(), "blue" in alone[1].text.lower()) == (True, True)


def test_a_real_server_and_this_process_give_the_same_row(small, tmp_path):
    folder = write_products(tmp_path / "products", 1, images=1)
    options = {"max_tokens": 12, "follow_ups": 0}
    with serving.transformers_server(tmp_path / "server.log") as url:
        served = run(folder, SimpleNamespace(url=url), models=[Model(small, url)], **options)
    local = run(folder, SimpleNamespace(url=None), models=[Model(small)], **options)
    assert served[0].usage.requests == local[0].usage.requests > 0
    keys = ("outcome", "prediction_cpv_results", "raw_output")
    assert [served[1]["P0"].get(key) for key in keys] == [local[1]["P0"].get(key) for key in keys]
    assert "request_failed" not in str(local[1])
