"""Threads that take waiting jobs, drive a decoder each, and fill a bounded queue."""

import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from queue import Full, Queue

from reelvec.errors import MediaError
from reelvec.media.decoder import Decoder
from reelvec.media.remote import local_copy
from reelvec.pipeline.jobs import Admit, Job, Message

_STOP_SECONDS = 30  # a thread that is stuck inside DALI cannot be ended, and is left behind
Feed = Queue[Message | Exception]


@dataclass(frozen=True)
class Work:
    """What all the decoders of a run share. `wake` is set whenever there is news for the caller."""

    waiting: deque[Job]
    admit: Admit
    wake: threading.Event = field(default_factory=threading.Event)


class _Stopped(Exception):
    pass


@contextmanager
def decoding(work: Work, decoders: Sequence[Decoder], encoders: int) -> Iterator[list[Feed]]:
    """Yield a queue for each encoder. Every job ends in each of them."""
    feeds = [Feed(max(32, 4 * len(decoders))) for _ in range(encoders)]
    stop = threading.Event()

    def put(feed: Feed, message: Message | Exception) -> None:
        while not stop.is_set():
            with suppress(Full):
                feed.put(message, timeout=0.1)
                return work.wake.set()
        raise _Stopped

    def decode(job: Job, decoder: Decoder) -> None:
        if orders := work.admit(job, lambda: decoder.digest(*job.local)):
            job.windows, chunks = decoder.decode(*job.local, orders)
            pairs = zip(orders, job.windows, strict=True)
            job.frames_due = sum(len(order.due(own)) for order, own in pairs if order.preprocess)
            for chunk in chunks:
                if orders[chunk.order].preprocess:
                    put(feeds[chunk.order], (job, chunk))
                else:
                    job.pictures.update(zip(chunk.times_us, chunk.pixels, strict=True))

    def drive(decoder: Decoder) -> None:
        with suppress(_Stopped, IndexError):  # the latter when no job is waiting
            while job := work.waiting.popleft():
                try:
                    with local_copy(job.path, job.stamp) as job.copy:
                        decode(job, decoder)
                except MediaError as error:
                    job.error = error.with_traceback(None)
                except Exception as error:  # noqa: BLE001 (raised again by the caller's thread)
                    put(feeds[0], error)
                job.ends_due = len(feeds)
                for feed in feeds:
                    put(feed, (job, None))

    threads = [threading.Thread(target=drive, args=(d,), daemon=True) for d in decoders]
    for thread in threads:
        thread.start()
    try:
        yield feeds
    finally:
        stop.set()
        deadline = time.monotonic() + _STOP_SECONDS
        for decoder, thread in zip(decoders, threads, strict=True):
            while thread.is_alive() and time.monotonic() < deadline:
                decoder.abort()
                thread.join(0.1)
