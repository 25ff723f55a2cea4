"""What this process may use: cores, packages and a cache folder."""

import math
import os
import platform
import re
import sys
import threading
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from reelvec import __version__


def usable_cores() -> int:
    """Count the cores left to this process by its affinity mask and its cgroup's CPU quota.

    `REELVEC_CORES` takes the mask's place, for a process that shares its machine.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cores = int(os.environ.get("REELVEC_CORES") or cores or 1)
    return min([max(cores, 1), *cgroup_quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))])


def cgroup_quotas(membership: Path, root: Path) -> list[int]:
    """Return the CPU quotas, in whole cores, of this process's cgroup and those above it."""
    limits = [_words(root / "cpu/cpu.cfs_quota_us") + _words(root / "cpu/cpu.cfs_period_us")]
    for line in _words(membership):
        if line.startswith("0::/"):
            group = Path(line.removeprefix("0::/"))
            limits += [_words(root / level / "cpu.max") for level in (group, *group.parents)]
    return [
        math.ceil(int(limit[0]) / int(limit[1]))
        for limit in limits
        if len(limit) == 2 and limit[0].isdigit()
    ]


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    fields = dict(re.findall(r"^(model name|cpu family)\s*: (.*)$", text, re.MULTILINE))
    if len(fields) < 2:
        return platform.processor() or platform.machine()
    return f"{fields['model name']} (family {fields['cpu family']})"


def lower_priority() -> None:
    """Lower the priority of this thread, and of the threads and processes that it starts."""
    if sys.platform == "linux":  # where a thread has a priority of its own
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 15)


def cache_folder() -> Path:
    """Return where exported models are kept. Everything in it can be rebuilt."""
    return Path(os.environ.get("REELVEC_CACHE") or user_cache_path("reelvec")).absolute()


def installed_version(distribution: str) -> str | None:
    from importlib.metadata import PackageNotFoundError, version

    try:
        return version(distribution)
    except PackageNotFoundError:
        return None


def child_environment() -> dict[str, str]:
    """Return an environment in which `python -P` imports what this process does."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}


# MERGED: What every report says of where it was made.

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
