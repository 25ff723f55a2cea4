"""A fault while a file is decoded costs that file alone, and decoders wait for the encoder."""

import os
import sys
import time

import numpy as np
import pytest

from reelvec import Engine
from reelvec.media import decoder
from reelvec.pipeline.batching import Batcher
from support.clips import write_clip
from support.stores import IndexCounts, counts, next_tick


@pytest.mark.parametrize("fault", ["empty", "changing"])
def test_a_file_that_is_indexed_while_it_is_saved_keeps_its_metadata(
    engine, videos, monkeypatch, fault
):
    engine.index(videos, metadata={"a.mp4": {"album": "Lisbon"}})
    path = write_clip(videos / "a.mp4", seed=8)
    decode = decoder.Decoder.decode

    def touch_and_decode(*arguments, **options):
        os.utime(path)
        return decode(*arguments, **options)

    with monkeypatch.context() as patch:
        if fault == "empty":
            path.write_bytes(b"")
        patch.setattr(decoder.Decoder, "decode", touch_and_decode)
        next_tick()
        assert len(engine.index(videos).failed) == 1
    write_clip(path, seed=9)
    assert counts(engine.index(videos)) == IndexCounts(added=1, unchanged=2, frames_encoded=4)
    assert [hit.path for hit in engine.search("a", where={"album": "Lisbon"})] == [str(path)]


# A decoder process that runs FAULT at the third picture of a file with "fault" in its name.
FAULTY_DECODER = """
import os, time
from reelvec.media import chunking, worker
chunking._FRAMES_PER_CHUNK = 1
opener = worker.open_media
resize = chunking.resize
def open_media(path, beat):
    rasters = []
    def resize_or_fail(raster, preprocess):
        rasters.append(raster)
        if len(rasters) == 3 and "fault" in os.path.basename(path):
            FAULT
        return resize(raster, preprocess)
    chunking.resize = resize_or_fail
    return opener(path, beat)
worker.open_media = open_media
worker.main()
"""


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("os.kill(os.getpid(), 9)", "the decoder crashed"),
        pytest.param("time.sleep(600)", "the decoder stalled", marks=pytest.mark.slow),
        ("os.utime(path, (1, 1))", "changed while it was being read"),
    ],
)
def test_a_fault_in_the_decoder_costs_that_file_alone(engine, videos, monkeypatch, fault, reason):
    for seed in (5, 6):
        write_clip(videos / f"a_fault{seed}.mp4", seed)
    engine.close()  # so that its decoders start anew
    with monkeypatch.context() as patch:
        script = FAULTY_DECODER.replace("FAULT", fault)
        patch.setattr(decoder, "_COMMAND", [sys.executable, "-c", script])
        patch.setattr(decoder, "STALL_SECONDS", 4)
        report = engine.index(videos)
        engine.close()
    assert report.added == 3
    assert len(report.failed) == 2
    for failure in report.failed:
        assert reason in failure.reason
    assert counts(engine.index(videos)) == IndexCounts(
        added=2, unchanged=3, frames_encoded=4
    )  # tried again, from where it stopped


class SlowRuntime:
    """A runtime that is slow to load, and records the size of each batch."""

    batch_size = 6
    concurrency = 1

    def __init__(self):
        self.batches = []

    def load_image_tower(self):
        time.sleep(2)  # lets the decoders run as far ahead as they can

    def encode_images(self, *parts):
        pixels = np.concatenate(parts)
        self.batches.append(len(pixels))
        return np.ones((len(pixels), 24), np.float32)


@pytest.mark.slow
def test_batches_span_files_and_decoders_wait_for_the_encoder(tiny, tmp_path, monkeypatch):
    paths = [write_clip(tmp_path / f"{seed}.mp4", seed) for seed in range(40)]
    runtime = SlowRuntime()
    queue_sizes = []
    put = Batcher.put

    def put_and_measure(batcher, file, chunk):
        put(batcher, file, chunk)
        queue_sizes.append(batcher._queued_frames)

    monkeypatch.setattr("reelvec.runtimes.encoder.open_runtime", lambda *_: runtime)
    monkeypatch.setattr("reelvec.pipeline.run.usable_cores", lambda: 2)
    monkeypatch.setattr(Batcher, "put", put_and_measure)
    with Engine(model=tiny, frames=4) as engine:
        assert len(engine.embed(paths).paths) == 40
    assert sum(runtime.batches) == 160
    assert max(runtime.batches) == 6
    assert max(queue_sizes) < 32 + 4
