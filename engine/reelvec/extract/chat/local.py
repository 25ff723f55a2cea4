"""A model in this process, on a thread of its own. It loads when the first question comes."""

import asyncio
import queue
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import NamedTuple, Protocol

from reelvec.errors import first_line
from reelvec.extract.chat import ChatStopped, JsonSchema, Reply, Unanswered
from reelvec.extract.images import EncodedImage
from reelvec.models.names import fingerprint


class LocalRequest(NamedTuple):
    parts: Sequence[str | EncodedImage]
    format: JsonSchema | None
    outcome: Future[Reply]


class LocalBackend(Protocol):
    def step(self, new: list[LocalRequest]) -> Iterable[tuple[LocalRequest, Reply | Unanswered]]:
        """Take on new jobs, do some work, and return the jobs that ended."""


class LocalChat:
    """`load` is given an event that is set when the run ends."""

    def __init__(
        self, name: str, library: str, load: Callable[[threading.Event], LocalBackend]
    ) -> None:
        self.name, self.identity, self.place = name, f"{library} {fingerprint(name)}", name
        self._load, self._closing = load, threading.Event()
        self._jobs: queue.SimpleQueue[LocalRequest | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    async def reply(self, parts: Sequence[str | EncodedImage], format: JsonSchema | None) -> Reply:
        job = LocalRequest(parts, format, Future())
        job.outcome.set_running_or_notify_cancel()
        self._jobs.put(job)
        return await asyncio.wrap_future(job.outcome)

    async def close(self) -> None:
        self._closing.set()
        self._jobs.put(None)
        self._thread.join(30)

    def _serve(self) -> None:
        runner, broken = None, ""
        running: set[Future[Reply]] = set()
        while not self._closing.is_set():
            taken = [] if running else [self._jobs.get()]
            taken += [self._jobs.get() for _ in range(self._jobs.qsize())]
            new = [job for job in taken if job]
            running.update(job.outcome for job in new)
            try:
                if running and not broken:
                    runner = runner or self._load(self._closing)
                    for job, result in runner.step(new):
                        running.remove(job.outcome)
                        if isinstance(result, Reply):
                            job.outcome.set_result(result)
                        else:
                            job.outcome.set_exception(result)
            except Exception as error:  # noqa: BLE001  the libraries raise every kind
                broken = f"cannot {'run' if runner else 'load'} {self.name}: {first_line(error)}"
            while broken and running:
                running.pop().set_exception(ChatStopped(broken))
