"""/v1/embeddings and /classify give what the engine gives."""

import numpy as np
import openai
import pytest

from reelvec.serve import embedding_routes


@pytest.fixture(scope="module")
def client(site):
    return openai.OpenAI(base_url=f"{site.url}/v1", api_key="none", http_client=site.http)


@pytest.fixture
def upload(site):
    """b.mp4 as a form's file, under a name that must not be taken for a path."""
    return "file", ("../../b.mp4", (site.videos / "b.mp4").read_bytes())


@pytest.mark.parametrize("encoding", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_the_openai_client_gets_texts_and_files_in_their_order(site, client, encoding):
    video = site.videos / "a.mp4"
    video_url = site.data_url(video, "video/mp4")
    image_url = site.data_url(site.red_image, "image/png")
    inputs = ["a dog", video_url, "视频", image_url]
    reply = client.embeddings.create(model="any", input=inputs, **encoding)

    expected = np.empty((4, 24))
    expected[::2] = site.engine.embed_texts(["a dog", "视频"])
    expected[1::2] = site.engine.embed([video, site.red_image]).vectors
    assert np.allclose([item.embedding for item in reply.data], expected, atol=1e-3)
    assert reply.usage.prompt_tokens > 2


@pytest.mark.parametrize(
    "fields",
    [{"input": [[1, 2]]}, {"input": ""}, {"input": "a", "dimensions": 8}],
    ids=["token ids", "an empty text", "another width"],
)
def test_the_openai_client_understands_a_refusal(client, fields):
    with pytest.raises(openai.BadRequestError):
        client.embeddings.create(model="any", **fields)


def test_only_the_served_model_may_be_named(client):
    [served_model] = client.models.list().data
    for name in ("any", served_model.id):
        assert client.embeddings.create(model=name, input="a").model == served_model.id
    with pytest.raises(openai.NotFoundError, match=served_model.id):
        client.embeddings.create(model="text-embedding-3-small", input="a")


def test_an_upload_is_embedded_after_the_texts_of_its_form(site, upload):
    reply = site.http.post("/v1/embeddings", data={"input": "a dog"}, files=[upload]).json()
    [expected] = site.engine.embed(site.videos / "b.mp4").vectors
    assert np.allclose(reply["data"][1]["embedding"], expected, atol=1e-3)


def test_a_broken_upload_is_called_by_its_own_name(site, upload):
    message = site.refusal("POST", "/v1/embeddings", files=[upload, ("file", ("cut.mp4", b"junk"))])
    assert "'cut.mp4'" in message
    assert "/tmp" not in message


def test_the_media_type_of_a_data_url_does_not_matter(site):
    media_types = ("image/png", "None", "binary/octet-stream")
    inputs = [site.data_url(site.red_image, media_type) for media_type in media_types]
    reply = site.http.post("/v1/embeddings", json={"input": inputs}).json()
    vectors = [item["embedding"] for item in reply["data"]]
    assert vectors == [vectors[0]] * 3


@pytest.mark.parametrize("cached_prompts", [99, 2], ids=["all labels cached", "some evicted"])
def test_an_upload_is_classified(site, upload, app_client, monkeypatch, cached_prompts):
    monkeypatch.setattr(embedding_routes, "_CACHED_PROMPTS", cached_prompts)
    http = app_client(site.engine)
    labels = ["Surfing", "a cat", "HorseRace"]
    [expected] = site.engine.classify(site.videos / "b.mp4", labels, k=2).files
    for _ in range(2):  # the second time, the labels' vectors come from the cache
        [reply] = http.post("/classify", data={"labels": labels, "k": 2}, files=[upload]).json()
        assert reply["labels"] == [
            {"label": best.label, "score": pytest.approx(best.score, abs=1e-3)}
            for best in expected.labels
        ]
