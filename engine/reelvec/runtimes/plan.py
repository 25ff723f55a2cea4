"""Choose the backends for this machine, and keep the reasons."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from reelvec.errors import ModelError
from reelvec.machine import installed_version, usable_cores
from reelvec.runtimes.base import Backend, Precision
from reelvec.runtimes.gpus import Gpu, NoGpu
from reelvec.runtimes.request import Request, missing_module
from reelvec.runtimes.verdicts import Subject, Verdict

Judge = Callable[[Subject, Backend], Verdict]
_RIVAL_MARGIN = 0.95  # to displace torch, which starts sooner, a rival must take less of its time


@dataclass(frozen=True)
class Choice:
    name: str
    reason: str


@dataclass(frozen=True)
class Plan:
    """The backends of an `Engine`. `backends` has the encoder of each device in use."""

    device: Choice
    runtime: Choice
    decoder: Choice
    scorer: Choice
    search: Choice
    cores: int
    backends: tuple[Backend, ...]

    @property
    def scoring_gpu(self) -> str | None:
        """torch's name for the device of the fused kernel, if it is used."""
        gpu = self.backends[0].gpu
        return gpu.device if gpu and self.scorer.name == "fused" else None


def make_plan(
    request: Request, judge: Judge, find_fault: Callable[[Backend], str | None] = lambda _: None
) -> Plan:
    """Imports no backend. `judge` is asked only if there is a GPU.

    A verdict is for a kind of GPU. `find_fault` says why one of that kind cannot work just now.
    """
    try:
        gpus = request.gpus()
    except NoGpu as error:
        return cpu_plan(request, str(error))
    picks = {gpu: _choose_encoder(request, gpu, judge) for gpu in gpus}
    for gpu, (backend, _) in picks.items():
        if backend and (fault := find_fault(backend)):
            picks[gpu] = None, fault
    backends = tuple(backend for backend, _ in picks.values() if backend)
    faults = [f"{gpu.device} is ruled out: {why}" for gpu, (pick, why) in picks.items() if not pick]
    if faults and request.needs_gpu and (not backends or ":" in request.device):
        raise ModelError(f"cannot use CUDA: {faults[0]}; `reelvec doctor --retry` tries again")
    if not backends:
        return cpu_plan(request, "; ".join(faults))

    def tried(subject: Subject, fast: str, plain: Choice) -> Choice:
        verdicts = [judge(subject, Backend("torch", gpu=backend.gpu)) for backend in backends]
        for verdict in verdicts:
            if not verdict.passed:
                return replace(plain, reason=f"{subject} is ruled out: {verdict.detail}")
        return Choice(fast, verdicts[0].detail)

    plain = cpu_plan(replace(request, decoder="auto"), "")
    decoder, search = plain.decoder, plain.search
    # Only when named: its pixels are not PyAV's, and a file that crashes it ends the run.
    if request.decoder == "dali":
        decoder = tried("dali", "dali+pyav", decoder)
        if decoder.name == "pyav":
            raise ModelError(f"cannot use DALI: {decoder.reason}")
    if installed_version("faiss-gpu"):
        search = tried("faiss", "faiss-gpu", search)
    used = [gpu for gpu in gpus if picks[gpu][0]]
    names = [f"{gpu.device} is {gpu.name}" for gpu in used]
    return Plan(
        device=Choice("cuda", "; ".join(names + faults)),
        runtime=Choice(backends[0].runtime, picks[used[0]][1]),
        decoder=decoder,
        scorer=tried("kernel", "fused", plain.scorer),
        search=search,
        cores=plain.cores,
        backends=backends,
    )


def cpu_plan(request: Request, reason: str) -> Plan:
    runtime = Choice(request.runtime, "asked for")
    if request.runtime == "auto":
        runtime = Choice("onnxruntime", "starts without importing torch once the model is exported")
        if absent := missing_module("onnxruntime"):
            runtime = Choice("torch", f"the cpu extra is not installed (missing: {absent})")
    decoder = Choice("pyav", "PyAV for video and Pillow for images, in child processes")
    if request.decoder == "dali":
        decoder = Choice("dali", "asked for; PyAV takes the files that it cannot read")
    search = Choice("faiss", "exact in a small store, and rescored in a large one")
    if missing_module("faiss"):
        search = Choice("numpy", "exact search; FAISS comes with the cpu extra")
    scorer = Choice("numpy", "the plain fp32 reference")
    backends = (Backend(runtime.name),)
    return Plan(Choice("cpu", reason), runtime, decoder, scorer, search, usable_cores(), backends)


def _choose_encoder(request: Request, gpu: Gpu, judge: Judge) -> tuple[Backend | None, str]:
    """Take each runtime at its first precision that is right, and of those the fastest."""
    runtimes: list[str] = [request.runtime]
    if request.runtime == "auto":
        runtimes = ["torch"]
        runtimes += [] if missing_module("tensorrt") else ["tensorrt"]
        runtimes += ["onnxruntime"] if installed_version("onnxruntime-gpu") else []
    best, best_seconds, notes = None, math.inf, []
    for runtime in runtimes:
        for precision in _precisions(runtime, gpu)[: 1 if request.image_onnx else None]:
            backend = Backend(runtime, precision, gpu, request.image_onnx)
            verdict = judge("encoder", backend)
            notes.append(f"{backend.name}: {verdict.detail}")
            if verdict.passed:
                if verdict.seconds < best_seconds * _RIVAL_MARGIN:
                    best, best_seconds = backend, verdict.seconds
                break
    return best, "; ".join(notes)


def _precisions(runtime: str, gpu: Gpu) -> list[Precision]:
    """fp16 is the more exact of the halves, unless it overflows. bf16 needs Ampere."""
    if runtime.startswith("torch") and float(gpu.capability) >= 8:
        return ["fp16", "bf16", "fp32"]
    return ["fp16", "fp32"]
