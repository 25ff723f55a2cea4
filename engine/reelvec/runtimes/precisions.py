"""The fidelity rule, and the choice of the fastest backends that hold it on this CPU.

By default a file's vector has a cosine of at least 0.999 to the model's own fp32 code, and so has
a text's. A video's frames keep a mean of 0.9995, and none is under 0.995. Their errors partly
cancel when they are pooled. A photo's do not, so photos may need a more exact backend than videos.

The bounds here are for the trials' drawn inputs, and are stricter than the rule. Real frames have
about the same mean error, but the worst of many dark or blurred photos has up to nine times the
error of a trial's worst picture.
"""

import platform
import sys
from dataclasses import replace

from reelvec.errors import ModelError
from reelvec.models.card import ModelCard
from reelvec.runtimes import Backend, Verdict
from reelvec.runtimes.selection import RETRY_HINT, Choice, Judge, Plan, Request, missing_module
from reelvec_export import Fidelity

MIN_POOLED_FRAMES = 4  # a file with fewer distinct frames counts as a photo

CPU_BACKENDS = (
    Backend("openvino", "fp32"),
    Backend("openvino", "bf16"),
    Backend("openvino", "int8"),
    Backend("onnxruntime", "int8"),
    Backend("openvino", "int8+bf16"),
)
_REFERENCE = Backend("onnxruntime")  # needs no trial, as its export was checked against torch
_FASTER_MARGIN = 0.93  # to displace a more exact backend, one must take less of its time
_MIN_DIMENSION = 128  # a model with narrower vectors is too small to gain from fewer bits

# The least fidelity that a trial must show.
_VIDEO_BOUND = Fidelity(mean=0.99955, lowest=0.997)
_PHOTO_BOUND = Fidelity(mean=0.99995, lowest=0.9999)
_TEXT_BOUND = Fidelity(mean=0.99988, lowest=0.9995)
_FAST_BOUND = Fidelity(mean=0.998, lowest=0.98)  # for videos and photos under the preset fast


def suited_to(card: ModelCard, request: Request) -> Request:
    """Return a request for a CPU that spares a tiny model the trials of lower precisions."""
    is_tiny = card.dimension < _MIN_DIMENSION
    if is_tiny and request.precision == "auto" and not request.needs_gpu:
        return replace(request, precision="fp32")
    return request


def with_cpu_encoder(plan: Plan, request: Request, judge: Judge) -> Plan:
    """Return a CPU's plan with the fastest backends that hold the bounds. Others stay as they are.

    A precision that is named is for videos. Photos take it if it holds their bound and beats fp32.
    """
    stays_on_torch = plan.runtime.name == "torch" and _REFERENCE.has_precision(request.precision)
    if plan.backends[0].gpu or stays_on_torch:
        return plan
    is_fast = request.preset == "fast"
    verdicts = {backend: judge("encoder", backend) for backend in _candidates(request)}
    notes = "; ".join(f"{backend.name}: {verdict.detail}" for backend, verdict in verdicts.items())
    named = {
        backend: verdicts[backend]
        for backend in verdicts
        if backend.has_precision(request.precision)
    }
    video = _fastest(named, _FAST_BOUND if is_fast else _VIDEO_BOUND)
    photo = _fastest(verdicts, _FAST_BOUND if is_fast else _PHOTO_BOUND)
    can_fall_back = request.runtime != "openvino"
    if video is None and not (can_fall_back and _REFERENCE.has_precision(request.precision)):
        raise ModelError(_refusal(request, named))
    if photo is None and not can_fall_back:
        raise ModelError(_refusal(replace(request, precision="auto"), verdicts))
    video = video or _REFERENCE
    photo = photo or _REFERENCE
    text = cpu_text_backend(request, judge)
    uses = f"{video.name} for videos, {photo.name} for photos, {text.name} for texts"
    return replace(
        plan,
        runtime=Choice(video.runtime, notes or plan.runtime.reason),
        precision=Choice(video.precision, uses),
        backends=(video,),
        photo_backend=None if photo == video else photo,
    )


def cpu_text_backend(request: Request, judge: Judge) -> Backend:
    """Return what encodes texts on a CPU: the fastest backend that holds the bound.

    OpenVINO takes longer to start than it saves on one query, and its towers share their threads.
    """
    if request.runtime == "torch" or missing_module("onnxruntime"):
        return Backend("torch")
    avoids_openvino = request.one_query or request.texts_apart
    runtimes = ["onnxruntime"] if avoids_openvino else _runtimes(request)
    in_int8 = [Backend(runtime, "int8") for runtime in runtimes]
    named = [backend for backend in in_int8 if backend.has_precision(request.precision)]
    verdicts = {backend: judge("text", backend) for backend in named}
    return _fastest(verdicts, _TEXT_BOUND) or _REFERENCE


def _candidates(request: Request) -> list[Backend]:
    """List the backends to try for the image tower. Photos may always need fp32."""
    runtimes = _runtimes(request)
    return [
        backend
        for backend in CPU_BACKENDS
        if backend.runtime in runtimes
        and (backend.precision == "fp32" or backend.has_precision(request.precision))
    ]


def _runtimes(request: Request) -> list[str]:
    if request.runtime != "auto":
        return [request.runtime]
    runtimes = ["onnxruntime"]
    # A program that imported OpenVINO itself may generate kernels while we do, which gives wrong
    # vectors: see `_openvino._Turns`.
    is_shared = "openvino" in sys.modules and "reelvec.runtimes._openvino" not in sys.modules
    if platform.machine() in ("x86_64", "AMD64") and not is_shared:
        runtimes.append("openvino")
    return [runtime for runtime in runtimes if not missing_module(runtime)]


def _holds(verdict: Verdict, bound: Fidelity) -> bool:
    return verdict.passed and verdict.fidelity.holds(bound)


def _fastest(verdicts: dict[Backend, Verdict], bound: Fidelity) -> Backend | None:
    """Return the fastest backend that holds a bound, or of a near tie the more exact."""
    holding = [backend for backend, verdict in verdicts.items() if _holds(verdict, bound)]
    holding.sort(key=lambda backend: verdicts[backend].fidelity.lowest, reverse=True)
    best = None
    for backend in holding:
        if best is None or verdicts[backend].seconds < verdicts[best].seconds * _FASTER_MARGIN:
            best = backend
    return best


def _refusal(request: Request, verdicts: dict[Backend, Verdict]) -> str:
    """Say why nothing that was asked for can encode videos, and what to do."""
    what = "OpenVINO" if request.precision in ("auto", "fp32") else request.precision
    if not verdicts:
        return f"cannot use {what}: no runtime here has it; the cpu extra brings them"
    details = "; ".join(f"{backend.name}: {verdicts[backend].detail}" for backend in verdicts)
    if _fastest(verdicts, _FAST_BOUND):
        return f"{what} is not exact enough for this model ({details}); the preset fast allows it"
    return f"cannot use {what}: {details}; {RETRY_HINT}"
