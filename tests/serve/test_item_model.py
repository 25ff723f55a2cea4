"""Random adds, replacements, patches, deletes and searches agree with a dict, by Python and HTTP.

`REELVEC_MODEL_STEPS` sets how many steps each run takes, and `REELVEC_MODEL_SEED` which.
"""

import io
import json
import os
import random
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image

from reelvec import maintenance
from reelvec.errors import UnknownItem
from reelvec.search import approximate, searcher
from reelvec.store.reader import snapshot
from reelvec_bench.benchmarks.search import write_parquet
from reelvec_bench.fixtures.models import TINY_WIDTH
from support.clips import write_clip

STEPS = int(os.environ.get("REELVEC_MODEL_STEPS", "60"))
SEED = int(os.environ.get("REELVEC_MODEL_SEED", "1"))
IDS = ["v-1", "v-10", "V-1", "a/b", "a/../b", "/etc/a.mp4", "<b>&amp;", "视频 1"]
TENANTS = ["acme", "acme-2", "zenith"]


class PythonDriver:
    def __init__(self, engine):
        self.engine = engine

    def put(self, id, media, metadata):
        self.engine.add(id, media, metadata)

    def patch(self, id, changes):
        try:
            return self.engine.update(id, changes)
        except UnknownItem:
            return None

    def delete(self, id):
        self.engine.remove(id)

    def metadata(self, id):
        item = self.engine.item(id)
        return item.metadata if item else None

    def search(self, vector, where, k):
        hits = self.engine.search(vector=vector, where=where, k=k)
        return [(hit.path, hit.score, hit.metadata) for hit in hits]


class HttpDriver:
    def __init__(self, http):
        self.http = http

    def put(self, id, media, metadata):
        form = {"files": {"file": media}, "data": {"metadata": json.dumps(metadata)}}
        assert self._call("PUT", id, **form) == metadata

    def patch(self, id, changes):
        return self._call("PATCH", id, json={"metadata": changes})

    def delete(self, id):
        assert self.http.delete(f"/items/{quote(id, safe='')}").status_code == 204

    def metadata(self, id):
        return self._call("GET", id)

    def search(self, vector, where, k):
        reply = self.http.post("/search", json={"vector": vector.tolist(), "where": where, "k": k})
        return [(hit["path"], hit["score"], hit["metadata"]) for hit in checked(reply)]

    def _call(self, method, id, **options):
        reply = self.http.request(method, f"/items/{quote(id, safe='')}", **options)
        return None if reply.status_code == 404 else checked(reply)["metadata"]


def checked(reply):
    assert reply.is_success, reply.text
    return reply.json()


class Machine:
    """Takes each step on both the driver and the model, which is two dicts by id."""

    def __init__(self, driver, scenes_by_media, seed):
        self.driver = driver
        self.scenes_by_media = scenes_by_media
        self.random = random.Random(seed)
        self.media = {}
        self.metadata = {}
        self.hits_checked = 0

    def step(self):
        id = self.random.choice(IDS)
        [action] = self.random.choices([self.put, self.patch, self.delete], [4, 4, 2])
        action(id)
        assert self.driver.metadata(id) == self.metadata.get(id)
        self.search()

    def put(self, id):
        self.media[id] = self.random.choice(list(self.scenes_by_media))
        self.metadata[id] = self._random_metadata()
        self.driver.put(id, self.media[id], self.metadata[id])

    def patch(self, id):
        key, value = self.random.choice(list(self._random_metadata().items()))
        changes = {key: self.random.choice([value, value, None])}
        if id in self.metadata:
            merged = self.metadata[id] | changes
            self.metadata[id] = {key: value for key, value in merged.items() if value is not None}
        assert self.driver.patch(id, changes) == self.metadata.get(id)

    def delete(self, id):
        self.driver.delete(id)
        self.metadata.pop(id, None)

    def search(self):
        """Search by some upload's own vector, so that other tenants' copies would come first."""
        tenant = self.random.choice(TENANTS)
        least_views = self.random.choice([None, 9, 100])
        where = {"tenant": tenant} | ({"views": {"gte": least_views}} if least_views else {})
        vector = self.random.choice(list(self.scenes_by_media.values()))[0]
        k = self.random.choice([1, 2, 20])
        scores = {
            id: float(max(self.scenes_by_media[self.media[id]] @ vector))
            for id, metadata in self.metadata.items()
            if metadata.get("tenant") == tenant and metadata.get("views", 0) >= (least_views or 0)
        }

        hits = self.driver.search(vector, where, k)
        assert len({id for id, _, _ in hits}) == len(hits)
        for id, score, metadata in hits:
            assert id in scores
            assert (score, metadata) == (pytest.approx(scores[id], abs=1e-4), self.metadata[id])
        best_scores = sorted(scores.values(), reverse=True)[:k]
        assert [score for _, score, _ in hits] == pytest.approx(best_scores, abs=1e-4)
        self.hits_checked += len(hits)

    def _random_metadata(self):
        return {"tenant": self.random.choice(TENANTS), "views": self.random.choice([5, 20, 100])}


@pytest.fixture
def scenes_by_media(engine, tmp_path):
    """The bytes of a clip and three photos, with their scenes' vectors."""
    media = [write_clip(tmp_path / "clip.mp4").read_bytes()]
    for colour in ("red", "green", "blue"):
        Image.new("RGB", (64, 48), colour).save(png := io.BytesIO(), "PNG")
        media.append(png.getvalue())
    return {data: np.array([scene.vector for scene in engine.scenes(data)]) for data in media}


def add_approximate_index(engine, model, folder):
    """Import rows of no tenant, so that the store gets an index, which covers the uploads too."""
    vectors = np.random.default_rng(0).standard_normal((600, TINY_WIDTH), np.float32)
    rows = write_parquet(folder / "rows.parquet", iter([vectors]))
    maintenance.import_vectors(engine.store, rows, model)
    with snapshot(engine.store) as reader:
        assert reader.index_record()


@pytest.mark.parametrize("way", ["Python", "HTTP"])
def test_items_agree_with_a_plain_model_before_and_after_an_approximate_index(
    way, engine, tiny, app_client, scenes_by_media, tmp_path, monkeypatch
):
    monkeypatch.setattr(approximate, "MIN_WINDOWS", 500)
    monkeypatch.setattr(searcher, "_MANY_ITEMS", 3)  # so that some filters count as broad
    engine.items.create_store()
    is_http = way == "HTTP"
    driver = HttpDriver(app_client(engine, writable=True)) if is_http else PythonDriver(engine)
    machine = Machine(driver, scenes_by_media, SEED)
    for step in range(STEPS):
        if step == STEPS // 2:
            add_approximate_index(engine, tiny, tmp_path)
        machine.step()
    assert machine.hits_checked > STEPS / 2
    assert [driver.metadata(id) for id in IDS] == [machine.metadata.get(id) for id in IDS]
