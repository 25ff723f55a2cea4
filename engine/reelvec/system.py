"""The machine and the installation that this process runs on: cores, packages and a cache folder.

Every command imports this module, so it imports nothing that is slow to load.
"""

import math
import os
import platform
import re
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from reelvec import __version__

_LOW_PRIORITY = 15  # as for `nice`
_REPORTED_PACKAGES = (
    "av",
    "numpy",
    "nvidia-dali-cuda130",
    "onnxruntime",
    "onnxruntime-gpu",
    "open-clip-torch",
    "openvino",
    "tensorrt-cu13",
    "torch",
    "torchcodec",
    "transformers",
)


def usable_cores() -> int:
    """Count the cores left to this process by its affinity mask and its cgroup's CPU quota.

    `REELVEC_CORES` takes the mask's place, for a process that shares its machine.
    """
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cores = int(os.environ.get("REELVEC_CORES") or allowed or 1)
    quotas = cgroup_quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))
    return min([max(cores, 1), *quotas])


def cgroup_quotas(membership: Path, root: Path) -> list[int]:
    """Return the CPU quotas, rounded up to whole cores, of this process's cgroup and its parents.

    `membership` is the file that lists the process's cgroups, and `root` is where they are mounted.
    """
    # A limit is two words: the CPU time that may be used in a period, and that period.
    version_1_limit = [
        *_read_words(root / "cpu/cpu.cfs_quota_us"),
        *_read_words(root / "cpu/cpu.cfs_period_us"),
    ]
    limits = [version_1_limit]
    for line in _read_words(membership):
        if line.startswith("0::/"):  # the process's cgroup of version 2
            group = Path(line.removeprefix("0::/"))
            limits += [_read_words(root / level / "cpu.max") for level in (group, *group.parents)]
    quotas = []
    for limit in limits:
        match limit:
            case [quota, period] if quota.isdigit():  # "max" and "-1" mean no limit
                quotas.append(math.ceil(int(quota) / int(period)))
    return quotas


def _read_words(path: Path) -> list[str]:
    """Return the words in a file, or none if it cannot be read."""
    try:
        return path.read_text().split()
    except OSError:
        return []


def cpu_name() -> str:
    """Return the CPU's model name and family, or else whatever the platform calls it."""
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
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), _LOW_PRIORITY)


def cache_folder() -> Path:
    """Return where exported models are kept. Everything in it can be rebuilt."""
    return Path(os.environ.get("REELVEC_CACHE") or user_cache_path("reelvec")).absolute()


def child_environment() -> dict[str, str]:
    """Return an environment in which a child `python -P` imports what this process does."""
    folders = [folder for folder in sys.path if folder]
    return os.environ | {"PYTHONPATH": os.pathsep.join(folders)}


def installed_version(distribution: str) -> str | None:
    """Return a package's version without importing it, or `None` if it is not installed."""
    from importlib.metadata import PackageNotFoundError, version

    try:
        return version(distribution)
    except PackageNotFoundError:
        return None


def describe_machine() -> dict[str, Any]:
    """Return what every report says of how it was made: the date, the machine and the versions."""
    from datetime import UTC, datetime

    versions = {"python": platform.python_version(), "reelvec": __version__}
    for package in _REPORTED_PACKAGES:
        if version := installed_version(package):
            versions[package] = version
    return {
        "date": datetime.now(UTC).date().isoformat(),
        "machine": {"cpu": cpu_name(), "cores": usable_cores(), "system": platform.system()},
        "versions": versions,
    }
