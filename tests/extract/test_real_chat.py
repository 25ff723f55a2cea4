"""A small real model, in this process and behind `transformers serve`."""

import io
import itertools
import threading
from concurrent.futures import Future
from functools import partial

import pytest
from PIL import Image

from reelvec.extract import Model, Settings
from reelvec.extract.chat.local import LocalRequest
from reelvec.extract.images import EncodedImage
from reelvec_bench.fixtures.servers import save_unsplit, transformers_server
from support.products import run, write_products

pytestmark = pytest.mark.real_model


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    return save_unsplit("HuggingFaceTB/SmolVLM-256M-Instruct", tmp_path_factory.mktemp("smol"))


def request_about(colour, question):
    data = io.BytesIO()
    Image.new("RGB", (64, 64), colour).save(data, "PNG")
    return LocalRequest([EncodedImage("image/png", data.getvalue()), question], None, Future())


def test_a_batch_answers_as_single_requests_do(small_model):
    from reelvec.extract.chat._transformers import TransformersRunner

    runner = TransformersRunner(small_model, Settings(max_tokens=12), threading.Event())
    red = request_about("red", "What colour is it?")
    blue = request_about("blue", "Name the colour of this image.")
    [(_, red_reply)] = runner.step([red])
    [(_, blue_reply)] = runner.step([blue])
    assert "red" in red_reply.text.lower()
    assert "blue" in blue_reply.text.lower()
    runner.batch_size = 2
    assert [reply for _, reply in runner.step([red, blue])] == [red_reply, blue_reply]


def test_a_loop_is_ended_and_the_rest_of_its_batch_is_not(small_model, monkeypatch):
    from reelvec.extract.chat._transformers import TransformersRunner

    runner = TransformersRunner(small_model, Settings(max_tokens=40), threading.Event())
    runner.batch_size = 2
    network = runner._model.network
    steps = itertools.count()

    def first_row_loops(tokens, scores):
        step = next(steps)
        scores[0, 1000 + step % 2] = scores[1, 1000 + step] = 1e9
        return scores

    generate = partial(network.generate, logits_processor=[first_row_loops])
    monkeypatch.setattr(network, "generate", generate)
    batch = [request_about("red", "Go on."), request_about("blue", "Go on.")]
    [(_, loop), (_, other)] = runner.step(batch)
    assert (loop.cut_off, loop.looped, loop.output_tokens) == (True, True, 32)
    assert (other.cut_off, other.looped, other.output_tokens) == (True, False, 40)


def test_a_real_server_and_this_process_give_the_same_row(small_model, tmp_path):
    folder = write_products(tmp_path / "products", 1, images=1)
    options = {"max_tokens": 12, "follow_ups": 0}
    with transformers_server(tmp_path / "server.log") as url:
        served = run(folder, models=[Model(small_model, url)], **options)
    local = run(folder, models=[Model(small_model)], **options)
    assert local.report.usage.requests > 0
    assert served.report.usage.requests == local.report.usage.requests
    for key in ("outcome", "prediction_cpv_results", "raw_output"):
        assert served.rows["P0"].get(key) == local.rows["P0"].get(key)
    assert "request_failed" not in str(local.rows)
