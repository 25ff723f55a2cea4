"""The backends that a user asks for, checked without importing any."""

import math
import os
import platform
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Literal, get_args

from reelvec.errors import InputError, ModelError
from reelvec.runtimes.base import Backend, Precision, Subject, Verdict
from reelvec.runtimes.gpus import Gpu, NoGpu, find_gpus
from reelvec.system import installed_version, usable_cores

RuntimeName = Literal["auto", "onnxruntime", "torch", "torch-compile", "tensorrt", "openvino"]
Preset = Literal["exact", "fast"]
DecoderName = Literal["auto", "pyav", "dali"]
_DEVICE = re.compile(r"auto|cpu|cuda(:\d{1,3}(,\d{1,3})*)?")
_GPU_ONLY = ("torch-compile", "tensorrt")
_MODULES = {
    "onnxruntime": ("onnxruntime", "onnx", "onnxscript"),
    "openvino": ("openvino", "onnxruntime", "onnx", "onnxscript"),
    "tensorrt": ("tensorrt", "onnxruntime", "onnx", "onnxscript"),
    "dali": ("nvidia", "nvidia.dali"),
    "faiss": ("faiss",),
}


@dataclass(frozen=True)
class Request:
    """Making one raises if a named backend is not installed, or needs a GPU that is not there."""

    device: str = "auto"
    runtime: RuntimeName = "auto"
    decoder: DecoderName = "auto"
    image_onnx: str | None = None
    one_query: bool = False
    preset: Preset = "exact"

    def __post_init__(self) -> None:
        if not _DEVICE.fullmatch(self.device):
            forms = "auto, cpu, cuda, or numbered GPUs such as cuda:1 or cuda:0,2"
            raise InputError(f"unknown device {self.device!r}: choose from {forms}")
        check_option("runtime", self.runtime, get_args(RuntimeName))
        check_option("decoder", self.decoder, get_args(DecoderName))
        check_option("preset", self.preset, get_args(Preset))
        if self.runtime == "openvino" and self.needs_gpu:
            raise InputError("the runtime openvino runs only on the CPU, not on a GPU")
        if self.preset == "fast" and self.decoder == "dali":
            raise InputError(
                "the preset fast needs the decoder pyav; for dali, name the preset exact"
            )
        if self.runtime in _GPU_ONLY and self.device == "cpu":
            raise InputError(f"the runtime {self.runtime} runs only on a GPU, not on the CPU")
        if self.image_onnx is not None and self.runtime != "tensorrt":
            raise InputError("an image tower's own ONNX file needs the runtime tensorrt")
        if self.image_onnx is not None and not os.path.isfile(self.image_onnx):
            raise InputError(f"cannot read the image tower {self.image_onnx}: no such file")
        if self.needs_gpu:
            try:
                self.gpus()
            except NoGpu as error:
                raise ModelError(f"cannot use CUDA: {error}") from None
        for name in (self.runtime, self.decoder):
            if absent := missing_module(name):
                in_both = name in ("onnxruntime", "openvino")
                extra = "cpu extra or its gpu extra" if in_both else "gpu extra"
                raise ModelError(f"{name} needs {absent}: install reelvec with its {extra}")

    @property
    def needs_gpu(self) -> bool:
        return self.device.startswith("cuda") or self.runtime in _GPU_ONLY

    def gpus(self) -> list[Gpu]:
        """Return the GPUs that may be used, or raise `NoGpu`."""
        if self.device == "cpu" or self.runtime == "openvino":
            raise NoGpu("asked for")
        found, (_, _, numbers) = find_gpus(), self.device.partition(":")
        named = dict.fromkeys(map(int, numbers.split(","))) if numbers else range(len(found))
        if max(named) >= len(found):
            raise NoGpu(f"there is no GPU {max(named)}; they are numbered 0 to {len(found) - 1}")
        return [found[index] for index in named]


def missing_module(backend: str) -> str | None:
    return next((name for name in _MODULES.get(backend, ()) if not find_spec(name)), None)


def check_option(option: str, value: str, allowed: tuple[str, ...]) -> None:
    if value not in allowed:
        raise InputError(f"unknown {option} {value!r}: choose from {', '.join(allowed)}")


# MERGED: Choose the backends for this machine, and keep the reasons.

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


# MERGED: Which runtime and precision encode frames on this CPU.

LOSSY_PRECISIONS: tuple[Precision, ...] = ("bf16", "int8")  # the more exact first
_LOSSY_MARGIN = 0.87  # a lossier precision must take less than this of the time


def with_cpu_encoder(plan: Plan, request: Request, judge: Judge) -> Plan:
    """Move the image tower to OpenVINO if that is right. Any other plan comes back as it is."""
    if plan.backends[0].gpu or not _may_use_openvino(request):
        return plan
    best = Backend("openvino")
    leader = judge("encoder", best)
    if not leader.passed:
        if request.runtime == "openvino":
            raise ModelError(
                f"cannot use OpenVINO: {leader.detail}; `reelvec doctor --retry` tries again"
            )
        return replace(plan, runtime=replace(plan.runtime, reason=f"{best.name}: {leader.detail}"))
    notes = [f"{best.name}: {leader.detail}"]
    for precision in LOSSY_PRECISIONS if request.preset == "fast" else ():
        backend = Backend("openvino", precision)
        verdict = judge("encoder", backend)
        notes.append(f"{backend.name}: {verdict.detail}")
        if verdict.passed and verdict.seconds < leader.seconds * _LOSSY_MARGIN:
            best, leader = backend, verdict
    return replace(plan, runtime=Choice("openvino", "; ".join(notes)), backends=(best,))


def _may_use_openvino(request: Request) -> bool:
    if request.runtime != "auto":
        return request.runtime == "openvino"
    # A program that imported OpenVINO itself may run it beside ours: see `_openvino._ALONE`.
    is_shared = "openvino" in sys.modules and "reelvec.runtimes._openvino" not in sys.modules
    is_x86 = platform.machine() in ("x86_64", "AMD64")
    return is_x86 and not is_shared and not missing_module("openvino")
