"""Choose the backends for this machine, and keep the reasons."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Literal, get_args

from reelvec.errors import InputError, ModelError
from reelvec.machine import usable_cores
from reelvec.models.model import Model
from reelvec.progress import Progress
from reelvec.runtimes.base import Runtime

DeviceName = Literal["auto", "cpu", "cuda"]
RuntimeName = Literal["auto", "onnxruntime", "torch"]
_ONNX_PACKAGES = ("onnxruntime", "onnx", "onnxscript")


@dataclass(frozen=True)
class Choice:
    name: str
    reason: str


@dataclass(frozen=True)
class Plan:
    """The backends of an `Engine`. Making one imports none of them."""

    device: Choice
    runtime: Choice
    decoder: Choice
    search: Choice
    cores: int

    @property
    def backend(self) -> str:
        """The name that a store records beside each frame vector."""
        return f"{self.runtime.name}/{self.device.name}/fp32"


def make_plan(device: DeviceName, runtime: RuntimeName) -> Plan:
    check_option("device", device, get_args(DeviceName))
    check_option("runtime", runtime, get_args(RuntimeName))
    if device == "cuda":
        raise ModelError("this version of reelvec has no CUDA backend; use the device cpu")
    search = Choice("faiss", "exact inner-product search")
    if not find_spec("faiss"):
        search = Choice("numpy", "exact search; FAISS comes with the cpu extra")
    return Plan(
        device=Choice("cpu", "asked for" if device == "cpu" else "the only device supported"),
        runtime=_choose_runtime(runtime),
        decoder=Choice("pyav", "PyAV for video and Pillow for images, in child processes"),
        search=search,
        cores=usable_cores(),
    )


def check_option(option: str, value: str, allowed: tuple[str, ...]) -> None:
    if value not in allowed:
        raise InputError(f"unknown {option} {value!r}: choose from {', '.join(allowed)}")


def _choose_runtime(asked: RuntimeName) -> Choice:
    missing = ", ".join(package for package in _ONNX_PACKAGES if not find_spec(package))
    if asked == "onnxruntime" and missing:
        raise ModelError(f"ONNX Runtime needs {missing}: install reelvec with its cpu extra")
    if asked != "auto":
        return Choice(asked, "asked for")
    if missing:
        return Choice("torch", f"the cpu extra is not installed (missing: {missing})")
    return Choice("onnxruntime", "starts without importing torch once the model is exported")


def open_runtime(plan: Plan, model: Model, progress: Progress) -> Runtime:
    if plan.runtime.name == "torch":
        from reelvec.runtimes._torch import TorchRuntime

        return TorchRuntime(model, plan.cores)
    from reelvec.runtimes._onnxruntime import OnnxRuntime

    return OnnxRuntime(model, plan.cores, progress)
