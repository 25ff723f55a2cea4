"""OpenVINO with no telemetry. Its import reports to Intel, unless it finds this package missing."""

import sys
from importlib import import_module
from typing import Any

sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
openvino: Any = import_module("openvino")
core = openvino.Core()  # one, and kept: its plug-in and threads then stay loaded
