"""The cache of verdicts: whether a fast backend can be trusted here is tried once, and remembered.

Each trial runs in a child process, so that a backend that crashes, hangs or spoils the CUDA
context is only ruled out. `trials` is that process's program.
"""

import json
import pickle
import signal
import subprocess
import sys
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from reelvec import __version__
from reelvec.errors import first_line
from reelvec.models.model import CacheError, EmbeddingModel, cached_folder
from reelvec.models.names import digest_of
from reelvec.progress import Progress
from reelvec.runtimes import Backend, Subject, Verdict
from reelvec.runtimes.exports import export_towers
from reelvec.runtimes.gpus import Gpu
from reelvec.runtimes.quantised import PASS_VERSION, Tower, can_have_int8, has_vnni, int8_graph
from reelvec.runtimes.selection import recipe_of
from reelvec.system import child_environment, cpu_name, installed_version
from reelvec_export import ParityError

DAY_SECONDS = 24 * 3600
_TRIAL_COMMAND = [sys.executable, "-P", "-W", "ignore", "-m", "reelvec.runtimes.trials"]
_TRIAL_SECONDS = 30 * 60  # time enough to export a large model and build its engine
_SIGKILL = 9  # Windows has no name for it
_NO_INT8 = Verdict(
    False, "the model was not exported in eight bits for this CPU, and the cpu extra is missing"
)
# A new version of any of these calls for new trials on a GPU. Their order is part of the key.
_GPU_PACKAGES = (
    "torch",
    "transformers",
    "open-clip-torch",
    "timm",
    "triton",
    "onnxruntime",
    "onnxruntime-gpu",
    "tensorrt",
    "tensorrt-cu13",
    "nvidia-dali-cuda130",
    "cuda-bindings",
    "av",
)


class VerdictCache:
    """The verdicts on one model's backends. Calling it returns one, after a trial if need be.

    GPUs of one kind share a verdict. With `retry`, each trial is run again, once, and so is the
    quantising before it.
    """

    def __init__(self, model: EmbeddingModel, progress: Progress, retry: bool = False) -> None:
        self._model = model
        self._progress = progress
        self._retry = retry
        self._tried_on: dict[str, Gpu | None] = {}  # by key, for the trials that this object ran
        self._quantised: dict[Tower, Verdict | None] = {}  # with any failure

    def __call__(self, subject: Subject, backend: Backend) -> Verdict:
        if backend.is_int8 and not can_have_int8(self._model, _tower_of(subject)):
            return _NO_INT8  # not kept, since another installation may share the cache
        try:
            return self._current_verdict(subject, backend)
        except CacheError as error:
            if backend.gpu:
                raise
            if backend.precision != "fp32":  # its trial is too slow to repeat in every run
                return Verdict(False, str(error))
            export_towers(self._model, self._progress)  # a read-only cache may have this much
            return run_trial(subject, backend, self._model.card.pinned_name)

    def _current_verdict(self, subject: Subject, backend: Backend) -> Verdict:
        key = self._key(subject, backend)
        must_retry = self._retry and key not in self._tried_on
        verdict = self._read(key, subject, backend, force=must_retry)
        # A failure that has just happened stands, but one GPU being full says nothing of the next.
        was_just_tried = key in self._tried_on and self._tried_on[key] == backend.gpu
        if verdict.has_lapsed and not was_just_tried:
            return self._read(key, subject, backend, force=True)
        return verdict

    def _key(self, subject: Subject, backend: Backend) -> str:
        """Hash all that could change a verdict: the backend, the software and the model."""
        kind = replace(backend, image_onnx=None)  # the recipe has the file's hash, not its path
        if backend.gpu:
            kind = replace(kind, gpu=replace(backend.gpu, index=0))
            versions = [__version__, *map(installed_version, _GPU_PACKAGES)]
        else:
            versions = [__version__, installed_version(backend.runtime), cpu_name()]
            versions.append(f"pass {PASS_VERSION}, VNNI {has_vnni()}")
        recipe = recipe_of(self._model.card, backend.image_onnx)
        return digest_of([subject, asdict(kind), versions, recipe])

    def _read(self, key: str, subject: Subject, backend: Backend, force: bool) -> Verdict:
        """Return the cached verdict, after running the trial if there is none or with `force`."""
        build = partial(self._try_and_write, key, subject, backend)
        folder = cached_folder("verdicts", key, build, force)
        return Verdict.from_json((folder / "verdict.json").read_bytes())

    def _try_and_write(self, key: str, subject: Subject, backend: Backend, folder: Path) -> None:
        verdict = None
        if not backend.gpu:  # its files are made here, where they show progress
            export_towers(self._model, self._progress)  # whose errors are no verdict
            if backend.is_int8:
                verdict = self._quantise(_tower_of(subject))
        if verdict is None:
            name = {"encoder": backend.name, "text": f"{backend.name} on texts"}.get(subject)
            with self._progress.stage(f"Trying {name or subject} (once)", 1, "trial") as advance:
                verdict = run_trial(subject, backend, self._model.card.pinned_name)
                advance(1)
        (folder / "verdict.json").write_text(json.dumps(asdict(verdict)), encoding="utf-8")
        self._tried_on[key] = backend.gpu

    def _quantise(self, tower: Tower) -> Verdict | None:
        """Make sure of a tower in eight bits, and return the verdict if that fails."""
        if tower not in self._quantised:
            try:
                int8_graph(self._model, tower, self._progress, force=self._retry)
                self._quantised[tower] = None
            except ParityError as error:
                self._quantised[tower] = Verdict(False, str(error))
            except Exception as error:  # noqa: BLE001 (whatever it is, fp32 may still work)
                self._quantised[tower] = Verdict.temporary_failure(first_line(error), DAY_SECONDS)
        return self._quantised[tower]


def _tower_of(subject: Subject) -> Tower:
    return "text" if subject == "text" else "image"


def run_trial(subject: Subject, backend: Backend, model_name: str) -> Verdict:
    """Run one trial in a child process. A crash or a hang rules the backend out for a day."""
    try:
        child = subprocess.run(
            _TRIAL_COMMAND,
            input=pickle.dumps((subject, backend, model_name)),
            capture_output=True,
            env=child_environment(),
            timeout=_TRIAL_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return Verdict.temporary_failure(f"it did not finish in {_TRIAL_SECONDS} s", DAY_SECONDS)
    if child.returncode or not child.stdout:
        was_stopped_from_outside = -child.returncode in (signal.SIGINT, signal.SIGTERM, _SIGKILL)
        detail = f"it crashed (exit status {child.returncode})"
        return Verdict.temporary_failure(detail, 0 if was_stopped_from_outside else DAY_SECONDS)
    return Verdict.from_json(child.stdout)
