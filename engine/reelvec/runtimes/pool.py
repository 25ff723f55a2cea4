"""An engine's plan and its runtimes, each made when it is first needed."""

import threading
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from reelvec.errors import ModelError
from reelvec.machine import usable_cores
from reelvec.models.model import Model
from reelvec.progress import Progress
from reelvec.runtimes.base import Backend, Runtime
from reelvec.runtimes.cpu_choice import with_cpu_encoder
from reelvec.runtimes.gpus import free_bytes
from reelvec.runtimes.plan import Plan, make_plan
from reelvec.runtimes.request import Request, missing_module
from reelvec.runtimes.verdicts import Verdicts

if TYPE_CHECKING:
    from reelvec.runtimes._torch_causal import CausalTower

_AMPLE_BYTES = 16 << 30  # the largest CLIP takes 10 GB in fp32


class RuntimePool:
    def __init__(self, request: Request, model: Model, progress: Progress) -> None:
        self._request, self._model, self._progress = request, model, progress
        self._judge = Verdicts(model, progress)
        self._device_plan: Plan | None = None
        self._plan: Plan | None = None
        self._runtimes: dict[Backend, Runtime] = {}
        self._lock, self._trial_lock = threading.RLock(), threading.Lock()

    @property
    def plan(self) -> Plan:
        with self._trial_lock:  # texts need not wait for it
            if self._plan is None:
                self._plan = with_cpu_encoder(self.device_plan, self._request, self._judge)
            return self._plan

    @property
    def device_plan(self) -> Plan:
        """The plan for all but frames, which on a CPU needs no trial."""
        with self._lock:
            if self._device_plan is None:
                self._device_plan = make_plan(self._request, self._judge, self._find_fault)
            return self._device_plan

    def opener(self, backend: Backend) -> Callable[[], Runtime]:
        return partial(self._runtime, backend)

    def for_texts(self) -> Runtime:
        return self._runtime(self.device_plan.backends[0])

    def for_query(self) -> Runtime:
        """Left to choose, one query runs on the CPU, in less time than a GPU takes to start."""
        free = (self._request.device, self._request.runtime) == ("auto", "auto")
        is_idle = free and self._device_plan is None and not missing_module("onnxruntime")
        backend = Backend("onnxruntime") if is_idle else self.device_plan.backends[0]
        return self._runtime(replace(backend, quick_start=self._request.one_query))

    def causal(self) -> "CausalTower | None":
        with self._lock:
            return self._causal

    @cached_property
    def _causal(self) -> "CausalTower | None":
        if self._model.card.text.kind == "siglip":  # known without loading it
            return None
        from reelvec.runtimes._torch_causal import open_causal

        return open_causal(self.device_plan.backends[0], self._model)

    def _find_fault(self, backend: Backend) -> str | None:
        """Only encoding a frame shows whether the model fits on a GPU that others have filled."""
        assert backend.gpu
        if free_bytes(backend.gpu.index or 0) >= _AMPLE_BYTES:
            return None
        size = self._model.card.preprocess
        frame = np.zeros((1, size.height, size.width, 3), np.uint8)
        try:
            self._runtime(backend).encode_images(frame)
        except ModelError as error:
            self._runtimes.pop(backend, None)
            return str(error)
        return None

    def _runtime(self, backend: Backend) -> Runtime:
        with self._lock:
            if backend not in self._runtimes:
                opened = open_runtime(backend, self._model, usable_cores(), self._progress)
                self._runtimes[backend] = opened
            return self._runtimes[backend]


def open_runtime(backend: Backend, model: Model, cores: int, progress: Progress) -> Runtime:
    if backend.gpu:
        from reelvec.runtimes._gpu import GpuRuntime

        return GpuRuntime(backend, model, progress)
    if backend.runtime == "torch":
        from reelvec.runtimes._torch import TorchRuntime

        return TorchRuntime(model, cores)
    if backend.runtime == "openvino":
        from reelvec.runtimes._openvino import OpenVinoRuntime

        return OpenVinoRuntime(backend, model, cores, progress)
    from reelvec.runtimes._onnxruntime import OnnxRuntime

    return OnnxRuntime(model, cores, progress, backend.quick_start)
