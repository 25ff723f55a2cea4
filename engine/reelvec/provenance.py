"""What every report says of where it was made."""

import platform
from datetime import UTC, datetime
from typing import Any

from reelvec import __version__
from reelvec.machine import cpu_name, installed_version, usable_cores

_PACKAGES = (
    "av numpy nvidia-dali-cuda130 onnxruntime onnxruntime-gpu open-clip-torch openvino "
    "tensorrt-cu13 torch torchcodec transformers"
)


def describe_machine() -> dict[str, Any]:
    versions = {name: found for name in _PACKAGES.split() if (found := installed_version(name))}
    return {
        "date": datetime.now(UTC).date().isoformat(),
        "machine": {"cpu": cpu_name(), "cores": usable_cores(), "system": platform.system()},
        "versions": {"python": platform.python_version(), "reelvec": __version__} | versions,
    }
