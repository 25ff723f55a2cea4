"""Whether a fast backend can be trusted on this machine: tried once, and remembered.

Each trial runs in a child process, so that a backend that crashes, hangs or spoils the CUDA
context is only ruled out.
"""

import json
import pickle
import signal
import subprocess
import sys
import time
from dataclasses import asdict, replace
from pathlib import Path

from reelvec import __version__
from reelvec.models.card import recipe_of
from reelvec.models.model import CacheError, Model, cached_folder
from reelvec.models.names import digest_of
from reelvec.progress import Progress
from reelvec.runtimes.base import Backend, Subject, Verdict
from reelvec.runtimes.gpus import Gpu
from reelvec.runtimes.onnx_runtime import export_towers
from reelvec.system import child_environment, cpu_name, installed_version

_COMMAND = [sys.executable, "-P", "-W", "ignore", "-m", "reelvec.runtimes.trials"]
_TRIAL_SECONDS = 30 * 60  # time enough to export a large model and build its engine
_PACKAGES = (
    "torch transformers open-clip-torch timm triton onnxruntime onnxruntime-gpu tensorrt "
    "tensorrt-cu13 nvidia-dali-cuda130 faiss-gpu cuda-bindings av"
)
DAY_SECONDS = 24 * 3600


class VerdictCache:
    """GPUs of one kind share a verdict. With `retry`, each is tried again once."""

    def __init__(self, model: Model, progress: Progress, retry: bool = False) -> None:
        self._model, self._progress, self._retry = model, progress, retry
        self._fresh: dict[str, Gpu | None] = {}  # where each verdict of this run was reached

    def __call__(self, subject: Subject, backend: Backend) -> Verdict:
        key, card = self._key(subject, backend), self._model.card

        def decide(folder: Path) -> None:
            if not backend.gpu:  # here, where it shows progress and its errors are not a verdict
                export_towers(self._model, self._progress)
            title = f"Trying {backend.name if subject == 'encoder' else subject} (once)"
            with self._progress.stage(title, 1, "trial") as advance:
                verdict = run_trial(subject, backend, card.pinned_name)
                advance(1)
            (folder / "verdict.json").write_text(json.dumps(asdict(verdict)), encoding="utf-8")
            self._fresh[key] = backend.gpu

        def recall(force: bool) -> Verdict:
            folder = cached_folder("verdicts", key, decide, force)
            return Verdict(**json.loads((folder / "verdict.json").read_bytes()))

        try:
            verdict = recall(self._retry and key not in self._fresh)
        except CacheError:
            if backend.gpu:
                raise
            export_towers(self._model, self._progress)  # a read-only cache may have this much
            return run_trial(subject, backend, card.pinned_name)
        lapsed = verdict.expires is not None and verdict.expires <= time.time()
        # That one GPU is full says nothing of the next.
        is_fresh = key in self._fresh and self._fresh[key] == backend.gpu
        return recall(True) if lapsed and not is_fresh else verdict

    def _key(self, subject: Subject, backend: Backend) -> str:
        kind = replace(backend, gpu=backend.gpu and replace(backend.gpu, index=0), image_onnx=None)
        versions = [__version__, *map(installed_version, _PACKAGES.split())]
        if not backend.gpu:
            versions = [__version__, installed_version("openvino"), cpu_name()]
        recipe = recipe_of(self._model.card, backend.image_onnx)
        return digest_of([subject, asdict(kind), versions, recipe])


def run_trial(subject: Subject, backend: Backend, model: str) -> Verdict:
    try:
        done = subprocess.run(
            _COMMAND,
            input=pickle.dumps((subject, backend, model)),
            capture_output=True,
            env=child_environment(),
            timeout=_TRIAL_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return Verdict.passing_fault(f"it did not finish in {_TRIAL_SECONDS} s", DAY_SECONDS)
    if done.returncode or not done.stdout:
        stopped = -done.returncode in (signal.SIGINT, signal.SIGTERM, 9)  # from outside
        detail = f"it crashed (exit status {done.returncode})"
        return Verdict.passing_fault(detail, 0 if stopped else DAY_SECONDS)
    return Verdict(**json.loads(done.stdout))
