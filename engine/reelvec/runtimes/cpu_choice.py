"""Which runtime and precision encode frames on this CPU."""

import platform
import sys
from dataclasses import replace

from reelvec.errors import ModelError
from reelvec.runtimes.base import Backend, Precision
from reelvec.runtimes.plan import Choice, Judge, Plan
from reelvec.runtimes.request import Request, missing_module

LOSSY: tuple[Precision, ...] = ("bf16", "int8")  # the more exact first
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
    for precision in LOSSY if request.preset == "fast" else ():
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
    is_shared = "openvino" in sys.modules and "reelvec.runtimes._openvino_import" not in sys.modules
    is_x86 = platform.machine() in ("x86_64", "AMD64")
    return is_x86 and not is_shared and not missing_module("openvino")
