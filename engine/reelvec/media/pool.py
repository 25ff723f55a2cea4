"""Decoder processes that answer one small question of many files, which takes no model."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import TypeVar

from reelvec.errors import MediaError
from reelvec.media.decoder import Decoder
from reelvec.media.files import Stamp
from reelvec.media.remote import local_copy

AnswerT = TypeVar("AnswerT")


class DecoderPool:
    """Some decoders, each with a thread. A process starts only when there is work for it."""

    def __init__(self, size: int) -> None:
        self._decoders = [Decoder() for _ in range(size)]
        self._threads = ThreadPoolExecutor(size)
        self._idle = SimpleQueue[Decoder]()
        for decoder in self._decoders:
            self._idle.put(decoder)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for decoder in self._decoders:
            decoder.abort()
        self._threads.shutdown()
        for decoder in self._decoders:
            decoder.close()

    def ask(
        self, question: Callable[[Decoder, str, Stamp], AnswerT], files: Iterable[tuple[str, Stamp]]
    ) -> list[AnswerT | MediaError]:
        """Return what a method of `Decoder` says of each file or URL, or why it says nothing."""

        def ask_one(file: tuple[str, Stamp]) -> AnswerT | MediaError:
            decoder = self._idle.get()
            try:
                with local_copy(*file) as copy:
                    return question(decoder, *(copy or file))
            except MediaError as error:
                return error
            finally:
                self._idle.put(decoder)

        return list(self._threads.map(ask_one, files))
