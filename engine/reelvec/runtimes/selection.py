"""Choosing the backends: from what a user asks for (`Request`) to what will run (`Plan`).

A backend that the user names runs or raises. `auto` takes the fastest one that has passed its
trial on this machine, and the plan keeps the reason for each choice. This module imports no
backend and runs no trial: it asks a `Judge`, which is `verdicts.VerdictCache` outside the tests.

A plan is made in two steps. `make_plan` picks the devices and all that runs on them.
`precisions.with_cpu_encoder` then picks the backends of a CPU's towers. That needs trials of the
image tower, which work on texts alone should not wait for.
"""

import json
import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from reelvec.errors import InputError, ModelError, first_line
from reelvec.models.card import ModelCard
from reelvec.runtimes import Backend, Precision, Subject, Verdict
from reelvec.runtimes.gpus import Gpu, NoGpu, find_gpus
from reelvec.system import installed_version, usable_cores

RuntimeName = Literal["auto", "onnxruntime", "torch", "torch-compile", "tensorrt", "openvino"]
PrecisionName = Literal["auto", "fp32", "bf16", "fp16", "int8"]
Preset = Literal["exact", "fast"]
DecoderName = Literal["auto", "pyav", "dali"]
Judge = Callable[[Subject, Backend], Verdict]

_RIVAL_MARGIN = 0.95  # to displace torch, which starts sooner, a rival must take less of its time
_DEVICE = re.compile(r"auto|cpu|cuda(:\d{1,3}(,\d{1,3})*)?")
_CPU_PRECISIONS = {  # by runtime
    "torch": ("fp32",),
    "onnxruntime": ("fp32", "int8"),
    "openvino": ("fp32", "bf16", "int8"),
}
_GPU_PRECISIONS: dict[str, tuple[Precision, ...]] = {  # in the order in which they are tried
    "torch": ("fp16", "bf16", "fp32"),  # fp16 is more exact than bf16, unless it overflows
    "torch-compile": ("fp16", "bf16", "fp32"),
    "onnxruntime": ("fp16", "fp32"),
    "tensorrt": ("fp16", "fp32"),
}
_REQUIRED_MODULES: dict[str, tuple[str, ...]] = {
    "onnxruntime": ("onnxruntime",),
    "openvino": ("openvino", "onnxruntime"),
    "tensorrt": ("tensorrt", "onnxruntime"),
    "dali": ("nvidia", "nvidia.dali"),
    "faiss": ("faiss",),
}
_EXPORTING_MODULES = ("onnx", "onnxscript")
_EXTRAS = {  # that bring those modules, for each runtime and decoder
    "onnxruntime": "cpu extra or its gpu extra",
    "openvino": "cpu extra or its gpu extra",
    "tensorrt": "tensorrt extra",
    "dali": "gpu extra",
}
RETRY_HINT = "`reelvec doctor --retry` tries again"


@dataclass(frozen=True)
class Request:
    """The backends that a user asks for.

    Making one raises if the options do not go together, if a named backend is not installed, or
    if it needs a GPU that is not there.

    Attributes:
        device: "auto", "cpu", "cuda", or numbered GPUs such as "cuda:0,2".
        runtime: What runs the image tower.
        decoder: What decodes video.
        image_onnx: The user's own ONNX file of the image tower, for TensorRT.
        one_query: Start a text search sooner, and take longer over each query.
        preset: With "fast", a CPU's vectors may be further from those of fp32.
        precision: The arithmetic for a video's frames.
        texts_apart: Give a CPU's texts threads of their own, so that frames never hold them up.
    """

    device: str = "auto"
    runtime: RuntimeName = "auto"
    decoder: DecoderName = "auto"
    image_onnx: str | None = None
    one_query: bool = False
    preset: Preset = "exact"
    precision: PrecisionName = "auto"
    texts_apart: bool = False

    def __post_init__(self) -> None:
        self._check_names()
        self._check_combination()
        self._check_machine()

    @property
    def needs_gpu(self) -> bool:
        return self.device.startswith("cuda") or not self.runtimes(on_gpu=False)

    @property
    def needs_cpu(self) -> bool:
        return self.device == "cpu" or not self.runtimes(on_gpu=True)

    @property
    def names_backend(self) -> bool:
        return (self.device, self.runtime, self.precision) != ("auto", "auto", "auto")

    def runtimes(self, on_gpu: bool) -> list[str]:
        """Return the runtimes that may be used on one kind of device, and have the precision."""
        precisions = _GPU_PRECISIONS if on_gpu else _CPU_PRECISIONS
        allowed = [name for name in precisions if self.runtime in ("auto", name)]
        return [name for name in allowed if self.precision in ("auto", *precisions[name])]

    def gpus(self) -> list[Gpu]:
        """Return the GPUs that may be used, or raise `NoGpu`."""
        if self.needs_cpu:
            raise NoGpu("asked for")
        found = find_gpus()
        _, _, numbers = self.device.partition(":")
        if not numbers:
            return list(found)
        named = dict.fromkeys(int(number) for number in numbers.split(","))
        if max(named) >= len(found):
            raise NoGpu(f"there is no GPU {max(named)}; they are numbered 0 to {len(found) - 1}")
        return [found[index] for index in named]

    def _check_names(self) -> None:
        if not _DEVICE.fullmatch(self.device):
            forms = "auto, cpu, cuda, or numbered GPUs such as cuda:1 or cuda:0,2"
            raise InputError(f"unknown device {self.device!r}: choose from {forms}")
        check_option("runtime", self.runtime, get_args(RuntimeName))
        check_option("decoder", self.decoder, get_args(DecoderName))
        check_option("preset", self.preset, get_args(Preset))
        check_option("precision", self.precision, get_args(PrecisionName))

    def _check_combination(self) -> None:
        if self.needs_cpu and self.needs_gpu:
            raise InputError(self._conflict())
        if self.preset == "fast" and self.decoder == "dali":
            raise InputError(
                "the preset fast needs the decoder pyav; for dali, name the preset exact"
            )
        if self.image_onnx is not None and self.runtime != "tensorrt":
            raise InputError("an image tower's own ONNX file needs the runtime tensorrt")
        if self.image_onnx is not None and self.precision != "auto":
            raise InputError("an image tower's own ONNX file brings its own precision")

    def _conflict(self) -> str:
        """Say why no device has both the runtime and the precision."""
        runs_on_cpu = self.runtimes(on_gpu=False)
        if not runs_on_cpu and not self.runtimes(on_gpu=True):
            return f"the runtime {self.runtime} has no precision {self.precision}"
        options = {"runtime": self.runtime, "precision": self.precision}
        named = " at ".join(f"the {key} {name}" for key, name in options.items() if name != "auto")
        place = "the CPU, not on a GPU" if runs_on_cpu else "a GPU, not on the CPU"
        return f"{named} runs only on {place}"

    def _check_machine(self) -> None:
        if self.image_onnx is not None and not os.path.isfile(self.image_onnx):
            raise InputError(f"cannot read the image tower {self.image_onnx}: no such file")
        if self.needs_gpu:
            try:
                self.gpus()
            except NoGpu as error:
                raise ModelError(f"cannot use CUDA: {error}") from None
        for name in (self.runtime, self.decoder):
            if absent := missing_module(name):
                extra = _EXTRAS[name]
                raise ModelError(f"{name} needs {absent}: install reelvec with its {extra}")


@dataclass(frozen=True)
class Choice:
    """What was chosen for one stage of the work.

    Attributes:
        name: What runs the stage, such as "openvino".
        reason: Why it was chosen, with the outcome of any trials.
    """

    name: str
    reason: str


@dataclass(frozen=True)
class Plan:
    """What runs each stage of an `Engine`'s work on this machine, and why.

    Attributes:
        device: Where the model runs: "cpu" or "cuda".
        runtime: What runs the image tower.
        precision: The arithmetic for a video's frames. Its reason has that for photos and texts.
        decoder: What decodes files: "pyav", "dali" or "dali+pyav".
        scorer: What pools frames and ranks labels: "numpy" or "fused".
        search: What searches a store: "numpy" or "faiss", or "torch" if a GPU does exact search.
        cores: The number of CPU cores that the process may use.
        backends: The runtime, precision and GPU of each device in use.
        photo_backend: What encodes photos on a CPU, if they need more precision than videos do.
    """

    device: Choice
    runtime: Choice
    precision: Choice
    decoder: Choice
    scorer: Choice
    search: Choice
    cores: int
    backends: tuple[Backend, ...]
    photo_backend: Backend | None = None

    @property
    def image_backends(self) -> list[str]:
        """The names of all the backends that may encode a frame."""
        backends = filter(None, [*self.backends, self.photo_backend])
        return sorted({backend.name for backend in backends})

    @property
    def scoring_gpu(self) -> str | None:
        """torch's name for the device of the fused kernel, if it is used."""
        gpu = self.backends[0].gpu
        return gpu.device if gpu and self.scorer.name == "fused" else None


class _GpuPick(NamedTuple):
    """The backend that was chosen for one GPU. With none, the GPU is ruled out."""

    gpu: Gpu
    backend: Backend | None
    reason: str


def missing_module(backend: str) -> str | None:
    """Name a module that a runtime, decoder or index needs and that is not installed."""
    required = _REQUIRED_MODULES.get(backend, ())
    if "onnxruntime" in required and find_spec("torch"):  # without torch, nothing is exported
        required += _EXPORTING_MODULES
    return next((name for name in required if not find_spec(name)), None)


def check_option(option: str, value: str, allowed: tuple[str, ...]) -> None:
    """Raise `InputError` unless an option has one of its allowed values."""
    if value not in allowed:
        raise InputError(f"unknown {option} {value!r}: choose from {', '.join(allowed)}")


def recipe_of(
    card: ModelCard, image_onnx: str | None = None, decoder: str = "auto", preset: str = "exact"
) -> str:
    """Return the recipe of the vectors that a model gives with these options.

    An option that may not be exact changes the recipe, so its vectors never serve an exact run.
    """
    parts = json.loads(card.recipe_for(preset))
    if decoder == "dali":
        parts["decoder"] = decoder
    if image_onnx is not None:
        from reelvec_export.onnx import onnx_digest

        try:
            parts["image"] = onnx_digest(Path(image_onnx))
        except (OSError, ValueError) as error:
            cause = first_line(error)
            raise InputError(f"cannot read the image tower {image_onnx}: {cause}") from error
    return json.dumps(parts, sort_keys=True)


def make_plan(
    request: Request, judge: Judge, find_fault: Callable[[Backend], str | None] = lambda _: None
) -> Plan:
    """Plan for the GPUs that are allowed and that work, or else for the CPU.

    `judge` is asked only if there is a GPU, and its verdict holds for all GPUs of that kind.
    `find_fault` says why one GPU of a kind that has passed cannot work just now.
    """
    try:
        gpus = request.gpus()
    except NoGpu as error:
        return cpu_plan(request, str(error))
    picks = [_pick_gpu_encoder(request, gpu, judge) for gpu in gpus]
    for position, pick in enumerate(picks):
        fault = find_fault(pick.backend) if pick.backend else None
        if fault:
            picks[position] = _GpuPick(pick.gpu, None, fault)

    usable = [pick for pick in picks if pick.backend]
    faults = [
        f"{pick.gpu.device} is ruled out: {pick.reason}" for pick in picks if not pick.backend
    ]
    needs_every_gpu = ":" in request.device  # they were named by number
    if faults and request.needs_gpu and (needs_every_gpu or not usable):
        raise ModelError(f"cannot use CUDA: {faults[0]}; {RETRY_HINT}")
    if not usable:
        return cpu_plan(request, "; ".join(faults))
    return _gpu_plan(request, judge, usable, faults)


def check_suits_export(request: Request, name: str) -> None:
    """Raise `ModelError` unless an exported model can run here, and as it is asked to."""
    if request.needs_gpu or request.runtime == "torch":
        raise ModelError(
            f"{name} is an export, which runs on a CPU with onnxruntime or openvino: "
            "for torch or a GPU, name the model that it came from"
        )
    if absent := missing_module("onnxruntime"):
        extra = "cpu" if find_spec("torch") else "slim"
        raise ModelError(
            f"the export {name} needs {absent}: install reelvec with its {extra} extra"
        )


def cpu_plan(request: Request, reason: str) -> Plan:
    """Plan for the CPU, with no trial. `reason` says why no GPU is used."""
    if request.runtime != "auto":
        runtime = Choice(request.runtime, "asked for")
    elif absent := missing_module("onnxruntime"):
        runtime = Choice("torch", f"the cpu extra is not installed (missing: {absent})")
    else:
        runtime = Choice("onnxruntime", "starts without importing torch once the model is exported")

    if request.decoder == "dali":
        decoder = Choice("dali", "asked for; PyAV takes the files that it cannot read")
    else:
        decoder = Choice("pyav", "PyAV for video and Pillow for images, in child processes")

    if missing_module("faiss"):
        search = Choice("numpy", "exact search; FAISS comes with the cpu extra")
    else:
        search = Choice("faiss", "exact in a small store, and rescored in a large one")

    return Plan(
        device=Choice("cpu", reason),
        runtime=runtime,
        precision=Choice("fp32", "the reference"),
        decoder=decoder,
        scorer=Choice("numpy", "the plain fp32 reference"),
        search=search,
        cores=usable_cores(),
        backends=(Backend(runtime.name),),
    )


def _pick_gpu_encoder(request: Request, gpu: Gpu, judge: Judge) -> _GpuPick:
    """Take each runtime at its first precision that passes, and of those the fastest."""
    best = None
    best_seconds = math.inf
    notes = []
    for runtime in _gpu_runtimes(request):
        for precision in _gpu_precisions(request, runtime, gpu):
            backend = Backend(runtime, precision, gpu, request.image_onnx)
            verdict = judge("encoder", backend)
            notes.append(f"{backend.name}: {verdict.detail}")
            if verdict.passed:
                if verdict.seconds < best_seconds * _RIVAL_MARGIN:
                    best = backend
                    best_seconds = verdict.seconds
                break
    return _GpuPick(gpu, best, "; ".join(notes))


def _gpu_runtimes(request: Request) -> list[str]:
    if request.runtime != "auto":
        return [request.runtime]
    runtimes = ["torch"]
    if not missing_module("tensorrt"):
        runtimes.append("tensorrt")
    if installed_version("onnxruntime-gpu"):
        runtimes.append("onnxruntime")
    return [runtime for runtime in runtimes if runtime in request.runtimes(on_gpu=True)]


def _gpu_precisions(request: Request, runtime: str, gpu: Gpu) -> list[Precision]:
    """List the precisions to try, in order."""
    if request.image_onnx:  # the file brings its own, so another try would change nothing
        return ["fp16"]
    if request.precision != "auto":
        return [request.precision]
    has_bf16 = float(gpu.capability) >= 8  # Ampere or later
    return [name for name in _GPU_PRECISIONS[runtime] if has_bf16 or name != "bf16"]


def _gpu_plan(request: Request, judge: Judge, usable: list[_GpuPick], faults: list[str]) -> Plan:
    """Choose the other stages for GPUs whose encoders are chosen. Each can stay on the CPU."""
    on_cpu = cpu_plan(replace(request, decoder="auto"), "")
    gpus = [pick.gpu for pick in usable]
    backends = tuple(pick.backend for pick in usable if pick.backend)

    decoder = on_cpu.decoder
    # Only when named: its pixels are not PyAV's, and a file that crashes it ends the run.
    if request.decoder == "dali":
        decoder = _choose_stage(judge, gpus, "dali", "dali+pyav", fallback=on_cpu.decoder)
        if decoder.name == "pyav":
            raise ModelError(f"cannot use DALI: {decoder.reason}")
    search = _choose_stage(judge, gpus, "search", "torch", fallback=on_cpu.search)
    scorer = _choose_stage(judge, gpus, "kernel", "fused", fallback=on_cpu.scorer)

    names = [f"{gpu.device} is {gpu.name}" for gpu in gpus]
    return Plan(
        device=Choice("cuda", "; ".join(names + faults)),
        runtime=Choice(backends[0].runtime, usable[0].reason),
        precision=Choice(backends[0].precision, "for videos, photos and texts"),
        decoder=decoder,
        scorer=scorer,
        search=search,
        cores=on_cpu.cores,
        backends=backends,
    )


def _choose_stage(
    judge: Judge, gpus: Sequence[Gpu], subject: Subject, name: str, fallback: Choice
) -> Choice:
    """Choose `name` if `subject` passes its trial on every GPU, and `fallback` otherwise."""
    verdicts = [judge(subject, Backend("torch", gpu=gpu)) for gpu in gpus]
    for verdict in verdicts:
        if not verdict.passed:
            return Choice(fallback.name, f"{subject} is ruled out: {verdict.detail}")
    return Choice(name, verdicts[0].detail)
