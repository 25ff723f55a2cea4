"""Chunks become batches and come back as their own files' vectors, with no help from the caller."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reelvec.media.files import Stamp
from reelvec.media.requests import Chunk
from reelvec.pipeline import FileResult
from reelvec.pipeline.batching import Batcher, Stopped
from reelvec.pipeline.ledger import Ledger, OpenFile
from reelvec.runtimes import Backend


class EchoRuntime:
    """A runtime whose vector for a frame is that frame's pixels."""

    def __init__(self, batch_size, concurrency=1):
        self.batch_size = batch_size
        self.concurrency = concurrency
        self.batches = []

    def load_image_tower(self):
        pass

    def encode_images(self, *parts):
        self.batches.append(sum(map(len, parts)))
        return np.concatenate(parts).astype(np.float32)


def encode(runtime, chunks_by_file):
    """Return the one update of a run whose caller takes none until all is encoded."""
    ledger = Ledger(len(chunks_by_file))
    batcher = Batcher(SimpleNamespace(runtime=lambda _: runtime), Backend("echo"), ledger)
    try:
        for number, chunks in enumerate(chunks_by_file):
            file = OpenFile(FileResult(str(number), Stamp(1, 1), None), sum(map(len, chunks)))
            for rows in chunks:
                batcher.put(file, Chunk("model", [time for _, time in rows], np.array(rows)))
                batcher.start_if_needed()
            ledger.end_decoding(file)
        batcher.stop_lingering()
        while not ledger.is_complete:
            assert ledger.wake.wait(30)
            ledger.wake.clear()
    finally:
        batcher.stop()
        batcher.join()
    return ledger.take_update()


@given(
    st.lists(st.lists(st.integers(1, 16), max_size=4), min_size=1, max_size=6),
    st.integers(1, 40),
    st.integers(1, 3),
)
def test_each_frame_comes_back_once_with_its_own_vector(chunk_sizes, batch_size, threads):
    chunks_by_file = [
        [[(file, 100 * chunk + row) for row in range(size)] for chunk, size in enumerate(sizes)]
        for file, sizes in enumerate(chunk_sizes)
    ]
    runtime = EchoRuntime(batch_size, threads)
    update = encode(runtime, chunks_by_file)
    got = []
    for part in update.frames:
        assert part.vectors.tolist() == [[int(part.file.path), time] for time in part.times_us]
        got += map(tuple, part.vectors.tolist())
    assert sorted(got) == [row for chunks in chunks_by_file for rows in chunks for row in rows]
    assert sorted(int(file.path) for file in update.finished) == list(range(len(chunk_sizes)))
    assert update.files_done == pytest.approx(len(chunk_sizes))
    assert max(runtime.batches, default=0) <= batch_size


def test_a_vector_that_cannot_be_stored_fails_its_file_alone():
    update = encode(EchoRuntime(8), [[[(1, 0)]], [[(1e6, 0)]], [[(np.nan, 0)]]])
    assert [file.path for file in update.finished if not file.error] == ["0"]
    assert update.frame_count == 1


def test_a_runtimes_error_reaches_the_caller():
    runtime = EchoRuntime(8)
    runtime.encode_images = lambda *parts: 1 / 0
    with pytest.raises(ZeroDivisionError):
        encode(runtime, [[[(0, 0)]]])


def test_a_stopped_batcher_takes_no_frames():
    batcher = Batcher(None, Backend("echo"), Ledger(1))
    batcher.stop()
    with pytest.raises(Stopped):
        batcher.put(OpenFile(None), Chunk("model", [0], np.zeros((1, 2))))
