"""Find the stored files that today's readers show otherwise than those that encoded them."""

from collections import defaultdict
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from queue import SimpleQueue

from reelvec.errors import MediaError
from reelvec.machine import usable_cores
from reelvec.media.decoder import Decoder
from reelvec.media.remote import local_copy
from reelvec.pipeline import Job
from reelvec.store.outdated import revise
from reelvec.store.writer import Writer

_FILES_PER_BLOCK = 64
_MAX_DECODERS = 32
Answer = tuple[Job, int | MediaError]


def check_contents(store: Writer, jobs: Sequence[Job]) -> Generator[list[Job], None, None]:
    """Check each of the jobs' contents once, and set aside the vectors of those that have changed.

    Yields the jobs in blocks. That of a file which cannot be read has its error.
    """
    copies = defaultdict(list)
    for job in jobs:
        copies[job.digest].append(job)
    with closing(_read_revisions([first for first, *_ in copies.values()])) as blocks:
        for block in blocks:
            with store.transaction():
                for first, answer in block:
                    assert first.digest
                    if isinstance(answer, MediaError):
                        for job in copies[first.digest]:
                            job.error = answer
                    else:
                        revise(store, first.digest, answer > store.revision(first.digest))
            yield [job for first, _ in block for job in copies[first.digest]]


def _read_revisions(jobs: Sequence[Job]) -> Generator[list[Answer], None, None]:
    """Yield each file's `Media.revision`, or why it has none, in blocks. It takes no model."""
    decoders = [Decoder() for _ in range(min(usable_cores(), _MAX_DECODERS))]
    idle = SimpleQueue[Decoder]()
    for decoder in decoders:
        idle.put(decoder)

    def ask(job: Job) -> Answer:
        decoder = idle.get()
        try:
            with local_copy(job.path, job.stamp) as copy:
                return job, decoder.revision(*(copy or job.local))
        except MediaError as error:
            return job, error
        finally:
            idle.put(decoder)

    threads = ThreadPoolExecutor(len(decoders))
    waiting = iter(jobs)
    try:
        while block := list(islice(waiting, _FILES_PER_BLOCK)):
            yield list(threads.map(ask, block))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        for decoder in decoders:
            decoder.abort()
        threads.shutdown()
        for decoder in decoders:
            decoder.close()
