"""What every report says of where it was made."""

import platform
import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from reelvec import __version__
from reelvec.machine import installed_version, usable_cores

_PACKAGES = (
    "av numpy nvidia-dali-cuda130 onnxruntime onnxruntime-gpu open-clip-torch tensorrt-cu13 "
    "torch torchcodec transformers"
)


def describe_machine() -> dict[str, Any]:
    versions = {name: found for name in _PACKAGES.split() if (found := installed_version(name))}
    return {
        "date": datetime.now(UTC).date().isoformat(),
        "machine": {"cpu": _cpu(), "cores": usable_cores(), "system": platform.system()},
        "versions": {"python": platform.python_version(), "reelvec": __version__} | versions,
    }


def _cpu() -> str:
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    fields = dict(re.findall(r"^(model name|cpu family)\s*: (.*)$", text, re.MULTILINE))
    if len(fields) < 2:
        return platform.processor() or platform.machine()
    return f"{fields['model name']} (family {fields['cpu family']})"
