"""The part of `cluster` that imports Ray: a pipeline whose files are read by a pool of actors.

Ray Data hands each actor tasks of several files, and retries the task of an actor that dies.
Each actor has a `LocalPipeline`. Its lookups go through one more actor, the exchange, to a thread
of the driver, which alone can read the stores.
"""

import asyncio
import logging
import os
import pickle
import threading
from collections import Counter, defaultdict
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import ray
import ray.data
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from reelvec.errors import MediaError, ModelError, ReelvecError, first_line
from reelvec.media.files import is_url
from reelvec.models.card import ModelCard
from reelvec.models.model import EmbeddingModel
from reelvec.pipeline import FileRequest, FileResult, Lookup, Update
from reelvec.pipeline.run import LocalPipeline
from reelvec.progress import Progress
from reelvec.runtimes.encoder import Encoder
from reelvec.runtimes.selection import Request
from reelvec.system import usable_cores

_CPU_ACTOR_CORES = 8
_FILES_PER_CORE = 8  # in one task: an actor idles a little at the end of each
_TASKS_PER_WAVE = 4096  # Ray Data holds all of a dataset's input at once
_TRIES = 3  # of a task; Ray itself would never give up
_DIED = f"its worker died {_TRIES} times while reading it"


class _RayTask(NamedTuple):
    """The files that one actor takes at once."""

    number: int
    requests: list[FileRequest]


class _RayTaskDone(NamedTuple):
    """An actor's answer to a task."""

    number: int
    update: Update  # with every file of the task


class _LookupCall(NamedTuple):
    """The arguments of one call of `Lookup.claim`, and the task that made it."""

    task: int
    path: str
    digest: bytes
    is_new_hash: bool


class _ActorPool(NamedTuple):
    """How many actors a run has, and what each one reserves."""

    actors: int
    cores_each: int
    gpus_each: int


class RayPipeline:
    """A `Pipeline` in the driver, which hands out the tasks. It stays connected until closed."""

    def __init__(self, address: str, cards: Mapping[str, ModelCard], request: Request) -> None:
        self._cards = cards
        self._request = request
        self._connection = ExitStack()
        self._connection.enter_context(_connected(address))
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = False
        context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)

    def close(self) -> None:
        self._connection.close()

    def run(self, requests: Sequence[FileRequest], lookup: Lookup) -> Generator[Update, None, None]:
        """Finish every file once.

        The files of a task that keeps dying go again, a task each, so that the culprit fails alone.
        """
        pool = self._size_pool()
        largest_task = _FILES_PER_CORE * pool.cores_each
        task_size = max(1, min(largest_task, len(requests) // (4 * pool.actors)))
        suspects: set[str] = set()
        for update in self._run_in_waves(requests, lookup, task_size):
            if task_size > 1 and any(map(_has_died, update.finished)):
                suspects.update(file.path for file in update.finished)
            else:
                yield update
        retried = [request for request in requests if request.path in suspects]
        yield from self._run_in_waves(retried, lookup, task_size=1)

    def _run_in_waves(
        self, requests: Sequence[FileRequest], lookup: Lookup, task_size: int
    ) -> Iterator[Update]:
        starts = range(0, len(requests), task_size)
        for first in range(0, len(starts), _TASKS_PER_WAVE):
            wave = starts[first : first + _TASKS_PER_WAVE]
            tasks = [_RayTask(start, list(requests[start : start + task_size])) for start in wave]
            yield from self._run_wave(tasks, lookup)

    def _run_wave(self, tasks: list[_RayTask], lookup: Lookup) -> Iterator[Update]:
        pool = self._size_pool()
        actors = min(pool.actors, len(tasks))
        rows = [pickle.dumps(task) for task in tasks]
        with _answering(lookup) as exchange:
            worker_arguments = {
                "exchange": exchange,
                "cards": self._cards,
                "request": self._request,
                "cores": pool.cores_each,
                "folder": os.getcwd(),
                "saves_frames": lookup.saves_frames,
            }
            dataset = ray.data.from_items(rows, override_num_blocks=len(rows)).map_batches(
                _RayWorker,
                batch_size=1,  # a row is a task. Without a size, Ray refuses to use GPUs
                fn_constructor_kwargs=worker_arguments,
                compute=ray.data.ActorPoolStrategy(
                    min_size=1, max_size=actors, initial_size=actors
                ),
                num_cpus=pool.cores_each,
                num_gpus=pool.gpus_each,
            )
            yield from _read_updates(dataset)

    def _size_pool(self) -> _ActorPool:
        """Fit as many actors as possible: one for each GPU, if there are any."""
        resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        nodes = [
            (int(node["CPU"]), int(node.get("GPU", 0))) for node in resources if node.get("CPU")
        ]
        if not nodes:
            raise ReelvecError("the Ray cluster has no node with a CPU to work on")
        stays_on_cpu = self._request.needs_cpu
        gpu_nodes = [(cpus, gpus) for cpus, gpus in nodes if gpus and not stays_on_cpu]
        if gpu_nodes:
            cores = max(1, min(cpus // gpus for cpus, gpus in gpu_nodes))
            return _ActorPool(sum(gpus for _, gpus in gpu_nodes), cores, gpus_each=1)
        cores = max(1, min(_CPU_ACTOR_CORES, *(cpus for cpus, _ in nodes)))
        return _ActorPool(max(1, sum(cpus // cores for cpus, _ in nodes)), cores, gpus_each=0)


def _has_died(file: FileResult) -> bool:
    return file.error is not None and file.error.reason == _DIED


def _read_updates(dataset: Any) -> Iterator[Update]:
    """Yield each task's update once, though Ray may have run the task twice."""
    seen: set[int] = set()
    try:
        for batch in dataset.iter_batches(batch_size=None, prefetch_batches=0):
            for result in map(pickle.loads, batch["result"]):
                if isinstance(result, ReelvecError):
                    raise result
                if result.number not in seen:
                    seen.add(result.number)
                    yield result.update
    except ray.exceptions.RayError as error:
        cause = str(error).strip().splitlines()[-1]
        raise ReelvecError(f"the Ray job failed, and finished work is kept: {cause}") from error


class _RayWorker:
    """The actor that runs tasks. `folder` is the driver's, from which relative paths start."""

    def __init__(
        self,
        exchange: Any,
        cards: Mapping[str, ModelCard],
        request: Request,
        cores: int,
        folder: str,
        saves_frames: bool,
    ) -> None:
        os.environ["REELVEC_CORES"] = str(cores)
        self._exchange = exchange
        self._cards = cards
        self._request = request
        self._folder = folder
        self._saves_frames = saves_frames
        self._pipeline: LocalPipeline | None = None

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        """Run one task. Our errors go back as values: Ray would wrap them, or try for ever."""
        [task] = map(pickle.loads, batch["item"])
        result: _RayTaskDone | ReelvecError
        try:
            is_given_up = ray.get(self._exchange.count_try.remote(task.number)) > _TRIES
            result = _RayTaskDone(task.number, _give_up(task) if is_given_up else self._run(task))
        except ReelvecError as error:
            result = error
        return {"result": np.array([pickle.dumps(result)], object)}

    def _run(self, task: _RayTask) -> Update:
        self._pipeline = self._pipeline or LocalPipeline(self._load_encoders())
        requests = [each._replace(path=self._absolute(each.path)) for each in task.requests]
        lookup = _RemoteLookup(self._exchange, task.number, self._saves_frames)
        whole = Update(files_done=len(requests))
        with closing(self._pipeline.run(requests, lookup)) as updates:
            for update in updates:
                whole.frames += update.frames
                whole.finished += update.finished
        spellings = defaultdict(list)  # one file may have been named in several ways
        for request in task.requests:
            spellings[self._absolute(request.path)].append(request.path)
        for file in whole.finished:
            file.path = spellings[file.path].pop()
        return whole

    def _load_encoders(self) -> dict[str, Encoder]:
        encoders = {}
        for name, card in self._cards.items():
            model = EmbeddingModel(card.pinned_name, Progress())
            if model.card.recipe != card.recipe:
                raise ModelError(f"a worker has other weights under the name {card.name}")
            encoders[name] = Encoder(model, self._request, Progress())
        return encoders

    def _absolute(self, path: str) -> str:
        return path if is_url(path) else os.path.normpath(os.path.join(self._folder, path))


def _give_up(task: _RayTask) -> Update:
    failed = [
        FileResult.of(request, MediaError(request.path, _DIED, lasting=False))
        for request in task.requests
    ]
    return Update(finished=failed, files_done=len(failed))


class _RemoteLookup(NamedTuple):
    """A worker's `Lookup`, which asks the driver's."""

    exchange: Any
    task: int
    saves_frames: bool

    def claim(self, path: str, digest: bytes, is_new_hash: bool) -> dict[str, set[int]] | None:
        call = _LookupCall(self.task, path, digest, is_new_hash)
        reply = ray.get(self.exchange.ask.remote(call))
        answer: dict[str, set[int]] | Exception | None = pickle.loads(reply)
        if isinstance(answer, Exception):
            raise answer
        return answer


class _Exchange:
    """The actor that holds workers' lookups until the driver, which cannot be called, asks."""

    def __init__(self) -> None:
        self._calls: asyncio.Queue[_LookupCall] = asyncio.Queue()
        self._waiting: dict[_LookupCall, list[asyncio.Future[bytes]]] = {}
        self._tries = Counter[int]()

    async def count_try(self, task: int) -> int:
        self._tries[task] += 1
        return self._tries[task]

    async def ask(self, call: _LookupCall) -> bytes:
        answer = asyncio.Future[bytes]()
        self._waiting.setdefault(call, []).append(answer)
        self._calls.put_nowait(call)
        return await answer

    async def swap(self, answers: dict[_LookupCall, bytes]) -> list[_LookupCall]:
        """Deliver the driver's answers, and return the next calls, or none after a short wait."""
        for call, answer in answers.items():
            for waiter in self._waiting.pop(call, ()):
                waiter.set_result(answer)
        with suppress(TimeoutError):
            first = await asyncio.wait_for(self._calls.get(), 0.2)
            return [first, *(self._calls.get_nowait() for _ in range(self._calls.qsize()))]
        return []


@contextmanager
def _answering(lookup: Lookup) -> Iterator[Any]:
    """Yield an exchange, and answer its calls. A retried task gets its first try's answers."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    options = {"num_cpus": 0, "max_concurrency": 10**6, "scheduling_strategy": here}
    exchange: Any = ray.remote(_Exchange).options(**options).remote()
    given: dict[_LookupCall, bytes] = {}
    stop = threading.Event()

    def answer(call: _LookupCall) -> bytes:
        if call not in given:
            try:
                given[call] = pickle.dumps(lookup.claim(call.path, call.digest, call.is_new_hash))
            except Exception as error:  # noqa: BLE001 (it comes back as the task's result)
                return pickle.dumps(ReelvecError(first_line(error)))
        return given[call]

    def serve() -> None:
        answers: dict[_LookupCall, bytes] = {}
        with suppress(ray.exceptions.RayError):
            while not stop.is_set():
                calls = ray.get(exchange.swap.remote(answers))
                answers = {call: answer(call) for call in calls}

    thread = threading.Thread(target=serve, daemon=True)
    thread.start()
    try:
        yield exchange
    finally:
        stop.set()
        thread.join()
        ray.kill(exchange)


@contextmanager
def without_dashboard() -> Iterator[None]:
    """Keep a head node that starts within the block from starting its dashboard.

    The dashboard polls the clouds' metadata services, even with `include_dashboard=False` and usage
    reports off.
    """
    with patch("ray._private.node.Node.start_api_server"):
        yield


@contextmanager
def _connected(address: str) -> Iterator[None]:
    """Join or start a cluster. A connection that the program has made is used, and left open."""
    if ray.is_initialized():
        yield
        return
    if address.startswith("ray://"):
        raise ReelvecError(
            "Ray Data cannot use a ray:// address: give the head's HOST:PORT, or auto"
        )
    options = {"num_cpus": usable_cores(), "include_dashboard": False} if address == "local" else {}
    try:
        with without_dashboard():
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise ReelvecError(f"cannot reach Ray at {address}: {first_line(error)}") from error
    try:
        yield
    finally:
        ray.shutdown()
