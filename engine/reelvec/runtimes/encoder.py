"""`Encoder`, the one owner of a loaded model and of the backends that run it."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reelvec.errors import InputError, ModelError
from reelvec.media.requests import FrameRequest
from reelvec.media.sampling import Sampling
from reelvec.models.card import ModelCard
from reelvec.models.model import EmbeddingModel, require_torch
from reelvec.progress import Progress
from reelvec.runtimes import Backend, Runtime
from reelvec.runtimes.gpus import Gpu, free_bytes
from reelvec.runtimes.precisions import cpu_text_backend, suited_to, with_cpu_encoder
from reelvec.runtimes.prompts import check_text
from reelvec.runtimes.selection import (
    Plan,
    Request,
    check_suits_export,
    cpu_plan,
    make_plan,
    missing_module,
    recipe_of,
)
from reelvec.runtimes.text import PADDED_BATCH, PackedTextEncoder, TextEncoder
from reelvec.runtimes.verdicts import VerdictCache
from reelvec.system import usable_cores
from reelvec_kernels.reference import (
    check_offsets,
    score_videos,
)

_AMPLE_BYTES = 16 << 30  # the largest CLIP takes 10 GB in fp32


class Encoder:
    """An image-text model on the backends that were chosen for it.

    The backends are chosen, and each tower is loaded, when first needed. Threads may share it.
    """

    def __init__(
        self, model: EmbeddingModel, request: Request, progress: Progress, retry: bool = False
    ) -> None:
        """With `retry`, the backends are tried again, whatever is remembered of them."""
        if model.exported:
            check_suits_export(request, model.name)
        self.model = model
        self.request = request
        self._progress = progress
        self._verdicts = VerdictCache(model, progress, retry)
        self._device_plan: Plan | None = None
        self._plan: Plan | None = None
        self._runtimes: dict[Backend, Runtime] = {}
        self._lock = threading.RLock()
        self._cpu_trial_lock = threading.Lock()  # apart, so that texts do not wait for a trial

    @property
    def name(self) -> str:
        """The model's canonical name."""
        return self.model.name

    @property
    def card(self) -> ModelCard:
        return self.model.card

    @property
    def recipe(self) -> str:
        """All that decides a frame's vector. Stored vectors are reused under the same recipe."""
        request = self.request
        return recipe_of(self.card, request.image_onnx, request.decoder, request.preset)

    @property
    def plan(self) -> Plan:
        """The backend of each stage. On a CPU, a model's first use runs trials to find it."""
        with self._cpu_trial_lock:
            if self._plan is None:
                request = suited_to(self.card, self.request)
                self._plan = with_cpu_encoder(self.device_plan, request, self._verdicts)
            return self._plan

    @property
    def device_plan(self) -> Plan:
        """`plan` before the CPU's trials, which change only the towers' backends."""
        with self._lock:
            if self._device_plan is None and self.model.exported:
                self._device_plan = cpu_plan(self.request, "an exported model runs on the CPU")
            if self._device_plan is None:
                self._device_plan = make_plan(self.request, self._verdicts, self._find_gpu_fault)
            return self._device_plan

    @property
    def text_backend(self) -> Backend:
        """What encodes texts. On a CPU, a model's first use runs a trial to find it."""
        backend = self.device_plan.backends[0]
        return backend if backend.gpu else self._cpu_text_backend

    def frame_request(self, *samplings: Sampling) -> FrameRequest:
        """Return what to ask a decoder for. A named fp32 is the reference, with no shortcut."""
        is_reference = self.request.precision == "fp32"
        return FrameRequest(samplings, self.card.preprocess, at_full_size=is_reference)

    def runtime(self, backend: Backend) -> Runtime:
        """Return the model's runtime on one backend."""
        with self._lock:
            if backend not in self._runtimes:
                runtime = open_runtime(backend, self.model, usable_cores(), self._progress)
                self._runtimes[backend] = runtime
            return self._runtimes[backend]

    def search_gpu(self) -> Gpu | None:
        """Return the GPU on which exact search runs, if it runs on one."""
        plan = self.device_plan
        return plan.backends[0].gpu if plan.search.name == "torch" else None

    def text_encoder(self, *, packed: bool = False) -> TextEncoder:
        """Return the text tower.

        With `packed`, a causal tower runs in torch and computes no padding. That is several times
        faster for each text, and takes seconds longer to start.
        """
        with self._lock:
            if packed and self._packed_text_encoder:
                return self._packed_text_encoder
            return self._padded_text_encoder(self.text_backend)

    def embed_texts(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """Return unit vectors, float32 [N, D]. Text past the model's context is cut off."""
        for text in texts:
            check_text(text, "a text", blank=True)
        if not texts:
            return np.empty((0, self.card.dimension), np.float32)
        count = len(set(texts))
        progress = self._progress if count > PADDED_BATCH else Progress()
        with progress.stage("Encoding texts", count, "texts") as advance:
            return self.text_encoder().embed(texts, advance)

    def embed_query(self, text: str) -> NDArray[np.float32]:
        """Return one search text's unit vector, float32 [D], by the way that starts soonest."""
        self.check_query(text)
        backend = replace(self._query_backend(), quick_start=self.request.one_query)
        vector: NDArray[np.float32] = self._padded_text_encoder(backend).embed([text])[0]
        return vector

    def check_query(self, text: str) -> None:
        """Raise `InputError` for a text that cannot be searched for."""
        check_text(text, "the query", blank=False)
        ids, ids_of_nothing = self.model.tokenize([text, ""])
        if np.array_equal(ids, ids_of_nothing):
            raise InputError(f"the query {text[:40]!r} is empty to this model: use words")

    def count_tokens(self, texts: Sequence[str]) -> list[int]:
        """Return how many tokens of each text the model reads."""
        is_token = self.model.tokenize(texts) != self.card.text.pad_id
        counts: list[int] = np.maximum(is_token.sum(axis=1), 1).tolist()
        return counts

    def _query_backend(self) -> Backend:
        """Return the backend that encodes one query.

        It is the CPU, which is done before a GPU has started, unless the user named a backend, a
        plan is made already, or ONNX Runtime is missing.
        """
        may_choose = not self.request.names_backend and self._device_plan is None
        if may_choose and not missing_module("onnxruntime"):
            return self._cpu_text_backend
        return self.text_backend

    @cached_property
    def _cpu_text_backend(self) -> Backend:
        return cpu_text_backend(suited_to(self.card, self.request), self._verdicts)

    def _padded_text_encoder(self, backend: Backend) -> TextEncoder:
        runtime = self.runtime(backend)
        return TextEncoder(self.model, runtime, runtime.batch_size)

    @cached_property
    def _packed_text_encoder(self) -> PackedTextEncoder | None:
        if self.card.text.is_siglip:  # not causal, which is known without loading it
            return None
        if self.model.exported:  # packing runs in torch, on the model's own weights
            return None
        from reelvec.runtimes._torch import open_causal

        tower = open_causal(self.device_plan.backends[0], self.model)
        return PackedTextEncoder(self.model, tower) if tower else None

    def _find_gpu_fault(self, backend: Backend) -> str | None:
        """Say why the model does not fit on a GPU that others have filled, by encoding a frame."""
        assert backend.gpu
        if free_bytes(backend.gpu.index) >= _AMPLE_BYTES:
            return None
        size = self.card.preprocess
        frame = np.zeros((1, size.height, size.width, 3), np.uint8)
        try:
            self.runtime(backend).encode_images(frame)
        except ModelError as error:
            self._runtimes.pop(backend, None)
            return str(error)
        return None


def open_runtime(
    backend: Backend, model: EmbeddingModel, cores: int, progress: Progress
) -> Runtime:
    """Return a new runtime for a model on a backend, and import that backend's library."""
    if backend.gpu or backend.runtime == "torch":
        require_torch(f"the backend {backend.name}")
    if backend.gpu:
        from reelvec.runtimes._gpu import GpuRuntime

        return GpuRuntime(backend, model, progress)
    if backend.runtime == "torch":
        from reelvec.runtimes._torch import TorchRuntime

        return TorchRuntime(model, cores)
    if backend.runtime == "openvino":
        from reelvec.runtimes._openvino import OpenVinoRuntime

        return OpenVinoRuntime(backend, model, cores, progress)
    from reelvec.runtimes.onnx_runtime import OnnxRuntime

    return OnnxRuntime(backend, model, cores, progress)


_Ranking = tuple[NDArray[np.float32], NDArray[np.int64]]  # the best scores, and their texts' rows


Scorer = Callable[[NDArray[np.floating[Any]], NDArray[np.int64]], _Ranking]  # frames, offsets


def open_scorer(
    texts: Any, k: int, gpu: str | None = None, normalise_frames: bool = False
) -> Scorer:
    """Return `score_videos` for fixed texts, as a function of NumPy frames and offsets.

    `texts` is an array or a tensor. If `gpu` names a torch device, the fused kernel runs there.
    """
    if gpu is None:
        on_host = texts if isinstance(texts, np.ndarray) else texts.cpu().numpy()
        return partial(score_videos, texts=on_host, k=k, normalise_frames=normalise_frames)
    import torch

    from reelvec_kernels import fused

    texts_on_gpu = torch.tensor(texts, device=gpu) if isinstance(texts, np.ndarray) else texts

    def score(frames: NDArray[np.floating[Any]], offsets: NDArray[np.int64]) -> _Ranking:
        check_offsets(offsets, len(frames))
        scores, rows = fused.score_videos(
            torch.tensor(frames, device=gpu),
            torch.tensor(offsets, device=gpu),
            texts_on_gpu,
            k,
            normalise_frames=normalise_frames,
        )
        return scores.cpu().numpy(), rows.cpu().numpy()

    return score
