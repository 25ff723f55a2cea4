"""A store whose files have many alike scenes gives the hits of exact search, through its index."""

import numpy as np
import pytest

from reelvec import Engine
from reelvec.media.files import Stamp
from reelvec.media.sampling import Window
from reelvec.progress import Progress
from reelvec.search import approximate
from reelvec.store.writer import open_writer

SCENE_COUNTS = [400, *[1, 3, 12] * 250]  # of each file
QUERIES = np.random.default_rng(1).normal(size=(20, 24)) + 1


@pytest.fixture(scope="module", params=[1000, 10**9], ids=["shortlists", "codes alone"])
def films(request, tiny, tmp_path_factory):
    """An engine on those files. Every scene has two frames, and every fifth file a copy."""
    random = np.random.default_rng(0)
    with Engine(tmp_path_factory.mktemp("films"), model=tiny) as engine:
        card = engine.card
        with pytest.MonkeyPatch.context() as patch, open_writer(engine.store) as writer:
            with writer.transaction():
                writer.adopt(card, 2)
                for number, count in enumerate(SCENE_COUNTS):
                    frames = random.normal(1, size=24) + random.normal(0, 0.1, (2 * count, 24))
                    put_film(writer, card.recipe, number, frames)
            patch.setattr(approximate, "MIN_WINDOWS", 1000)
            patch.setattr(approximate, "MIN_SHORTLISTED_WINDOWS", request.param)
            patch.setattr(approximate, "_TEST_QUERIES", 50)
            patch.setattr(approximate, "_TRAINING_TEXTS", 20)
            approximate.update_index(writer, engine.loader.current(), Progress())
            assert writer.index_record()
        yield engine


def put_film(writer, recipe, number, frames):
    digest = number.to_bytes(2)
    writer.add_frames(digest, recipe, "test", range(len(frames)), frames)
    scenes = [Window(start, start + 2, (start, start + 1)) for start in range(0, len(frames), 2)]
    sampling = writer.add_sampling(digest, recipe, 2, scenes)
    for path in [f"/films/{number}", f"/copies/{number}"][: 1 if number % 5 else 2]:
        writer.put_item(path, Stamp(1, 1), digest, sampling)
        writer.put_metadata(path, {"third": number % 3})


@pytest.mark.parametrize(
    "options",
    [{}, {"moments": True}, {"k": 60}, {"where": {"third": 0}}, {"prefix": "/copies/"}],
    ids=str,
)
def test_hits_are_those_of_exact_search(films, options):
    found = expected = 0
    for query in QUERIES:
        true_hits = films.search(vector=query, exact=True, **options)
        hits = films.search(vector=query, **options)
        assert len(hits) == len(true_hits)
        found += sum(hit in true_hits for hit in hits)
        expected += len(true_hits)
    assert found / expected >= 0.98


def test_a_long_film_does_not_crowd_other_files_out(films):
    query = np.random.default_rng(0).normal(1, size=24)  # what the long film is like
    hits = films.search(vector=query)
    assert hits[0].path == "/copies/0"
    assert hits == films.search(vector=query, exact=True)


def test_pages_name_each_file_once(films):
    for query in QUERIES[:5]:
        pages = [films.search(vector=query, offset=offset) for offset in range(0, 60, 10)]
        assert len({hit.path for page in pages for hit in page}) == 60
