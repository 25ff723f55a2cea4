"""Ray Data hands files to a pool of actors, and retries those of one that dies."""

import asyncio
import logging
import os
import pickle
import threading
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import ray
import ray.data
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from reelvec.cluster.worker import Outcome, Task, Worker
from reelvec.errors import MediaError, ReelvecError, first_line
from reelvec.media.files import is_url
from reelvec.models.card import ModelCard
from reelvec.pipeline.jobs import Admit, Frame, Handover, Job
from reelvec.runtimes.request import Request

_CPU_ACTOR_CORES = 8
_FILES_PER_CORE = 8  # in one task: an actor idles a little at the end of each
_TASKS_PER_WAVE = 4096  # Ray Data holds all of a dataset's input at once
_TRIES = 3  # of a task; Ray itself would never give up
_DIED = f"its worker died {_TRIES} times while reading it"


class _Exchange:
    """Carries the workers' questions to the driver, which is no actor and cannot be called."""

    def __init__(self) -> None:
        self._questions: asyncio.Queue[tuple[int, bytes]] = asyncio.Queue()
        self._waiting: dict[int, list[asyncio.Future[bytes]]] = {}
        self._tries = Counter[int]()

    async def count_try(self, number: int) -> int:
        self._tries[number] += 1
        return self._tries[number]

    async def ask(self, number: int, digest: bytes) -> bytes:
        self._waiting.setdefault(number, []).append(answer := asyncio.Future[bytes]())
        self._questions.put_nowait((number, digest))
        return await answer

    async def swap(self, answers: dict[int, bytes]) -> list[tuple[int, bytes]]:
        for number, answer in answers.items():
            for waiter in self._waiting.pop(number, ()):
                waiter.set_result(answer)
        with suppress(TimeoutError):
            first = await asyncio.wait_for(self._questions.get(), 0.2)
            return [first, *(self._questions.get_nowait() for _ in range(self._questions.qsize()))]
        return []


class _Actor:
    def __init__(self, exchange: Any, *arguments: Any) -> None:
        self._exchange, self._arguments = exchange, arguments
        self._worker: Worker | None = None

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        """A fault of ours goes back as a value. Raised, Ray would wrap it, or try for ever."""
        result: list[Outcome] | ReelvecError
        tasks = [task for blob in batch["item"] for task in pickle.loads(blob)]
        try:
            if ray.get(self._exchange.count_try.remote(tasks[0].number)) > _TRIES:
                result = [
                    Outcome(task.number, None, MediaError(task.path, _DIED, lasting=False), [])
                    for task in tasks
                ]
            else:
                self._worker = self._worker or Worker(*self._arguments)
                result = self._worker.work(tasks, self._ask)
        except ReelvecError as error:
            result = error
        return {"result": np.array([pickle.dumps(result)], object)}

    def _ask(self, number: int, digest: bytes) -> Any:
        answer = pickle.loads(ray.get(self._exchange.ask.remote(number, digest)))
        if isinstance(answer, Exception):
            raise answer
        return answer


class RayRunner:
    def __init__(self, cards: Sequence[ModelCard], request: Request) -> None:
        self._cards, self._request = list(cards), request
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)

    def run(self, jobs: Sequence[Job], admit: Admit) -> Generator[Handover, None, None]:
        """The files of a task that keeps dying go again, a task each, so that one fails alone."""
        actors, cores, _ = self._shape()
        size = max(1, min(_FILES_PER_CORE * cores, len(jobs) // (4 * actors)))
        suspects: list[Job] = []
        for handover in self._run(jobs, admit, size):
            if size > 1:
                suspects += filter(_is_suspect, handover.finished)
                handover.finished = [job for job in handover.finished if not _is_suspect(job)]
                handover.files_done = len(handover.finished)
            yield handover
        yield from self._run(suspects, admit, 1)

    def _run(self, jobs: Sequence[Job], admit: Admit, size: int) -> Iterator[Handover]:
        actors, cores, gpus = self._shape()
        step = size * _TASKS_PER_WAVE
        for start in range(0, len(jobs), step):
            wave = jobs[start : start + step]
            tasks = [
                Task(n, _absolute(job.path), job.stamp, job.digest) for n, job in enumerate(wave)
            ]
            blobs = [pickle.dumps(tasks[at : at + size]) for at in range(0, len(tasks), size)]
            pool = min(actors, len(blobs))
            with _answering(wave, admit) as exchange:
                dataset = ray.data.from_items(blobs, override_num_blocks=len(blobs)).map_batches(
                    _Actor,
                    batch_size=1,  # a row is a task. Without a size, Ray refuses to use GPUs
                    fn_constructor_args=(exchange, self._cards, self._request, cores),
                    compute=ray.data.ActorPoolStrategy(
                        min_size=1, max_size=pool, initial_size=pool
                    ),
                    num_cpus=cores,
                    num_gpus=gpus,
                )
                yield from _handovers(dataset, wave)

    def _shape(self) -> tuple[int, int, int]:
        """Return how many actors fit, and the cores and GPUs of each: one GPU, if there are any."""
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        sizes = [
            (int(own.get("CPU", 0)), int(own.get("GPU", 0))) for own in nodes if own.get("CPU")
        ]
        on_cpu = self._request.device == "cpu" or self._request.runtime == "openvino"
        with_gpus = [(cpus, gpus) for cpus, gpus in sizes if gpus and not on_cpu]
        if with_gpus:
            cores = max(1, min(cpus // gpus for cpus, gpus in with_gpus))
            return sum(gpus for _, gpus in with_gpus), cores, 1
        if not sizes:
            raise ReelvecError("the Ray cluster has no node with a CPU to work on")
        cores = max(1, min(_CPU_ACTOR_CORES, *(cpus for cpus, _ in sizes)))
        return max(1, sum(cpus // cores for cpus, _ in sizes)), cores, 0


def _is_suspect(job: Job) -> bool:
    return job.error is not None and job.error.reason == _DIED


def _handovers(dataset: Any, jobs: Sequence[Job]) -> Iterator[Handover]:
    finished: set[int] = set()
    try:
        for batch in dataset.iter_batches(batch_size=None, prefetch_batches=0):
            handover = Handover()
            for result in map(pickle.loads, batch["result"]):
                if isinstance(result, ReelvecError):
                    raise result
                for outcome in (own for own in result if own.number not in finished):
                    finished.add(outcome.number)
                    job = jobs[outcome.number]
                    job.windows, job.error = outcome.windows, outcome.error
                    handover.frames += [Frame(job, *frame) for frame in outcome.frames]
                    handover.finished.append(job)
            handover.files_done = len(handover.finished)
            yield handover
    except ray.exceptions.RayError as error:
        cause = str(error).strip().splitlines()[-1]
        raise ReelvecError(f"the Ray job failed, and finished work is kept: {cause}") from error


@contextmanager
def _answering(jobs: Sequence[Job], admit: Admit) -> Iterator[Any]:
    """Yield the exchange. A task that is retried gets the answer that its first try got."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    options = {"num_cpus": 0, "max_concurrency": 10**6, "scheduling_strategy": here}
    exchange: Any = ray.remote(_Exchange).options(**options).remote()
    given: dict[int, bytes] = {}
    stop = threading.Event()

    def answer(number: int, digest: bytes) -> bytes:
        if number not in given:
            try:
                given[number] = pickle.dumps(admit(jobs[number], lambda: digest))
            except Exception as error:  # noqa: BLE001 (it comes back as the task's result)
                return pickle.dumps(ReelvecError(first_line(error)))
        return given[number]

    def serve() -> None:
        answers: dict[int, bytes] = {}
        with suppress(ray.exceptions.RayError):
            while not stop.is_set():
                questions = ray.get(exchange.swap.remote(answers))
                answers = {number: answer(number, digest) for number, digest in questions}

    thread = threading.Thread(target=serve, daemon=True)
    thread.start()
    try:
        yield exchange
    finally:
        stop.set()
        thread.join()
        ray.kill(exchange)


def _absolute(path: str) -> str:
    return path if is_url(path) else os.path.abspath(path)
