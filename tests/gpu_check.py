"""Everything that needs a GPU, offline and in under eight minutes: tests, sanitizer, benchmarks.

Usage: gpu_check.py OUT [--rehearse]
It writes OUT/gpu-check.json and a log for each step. A rehearsal puts the CPU in the GPU's place.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
SECONDS = {"all": 465, "tests": 170, "sanitizer": 50}
PYTHON = [sys.executable, "-P"]
OFTEN_MISSING = ("av", "cykooz_resizer", "platformdirs", "webencodings", "xxhash")
KERNEL_TESTS = ["tests/gpu/test_kernel.py", "-k", "equal_the_reference or wild_offsets"]
REHEARSED_BENCH = """
import pathlib, sys, pytest
from reelvec_bench.benchmarks.gpu import run_gpu
from reelvec_bench.benchmarks.gpu_compute import GpuSizes
from reelvec_bench.fixtures.models import TINY_VISION
from support.stand_in import stand_in
stand_in(pytest.MonkeyPatch())
sizes = GpuSizes(
    TINY_VISION, width=24, batches=2, files=3, large_files=1, large_seconds=1, matrix_side=64,
    scored_videos=3, pooled_videos=9, text_counts=(7,), launches=1, repeats=1,
)
run_gpu("cuda", [], sizes, pathlib.Path(sys.argv[1]))
"""


class Check:
    """The steps of one check. They share a time limit, and each runs in a process of its own."""

    def __init__(self, out, scratch, rehearse):
        self.out = out
        self.rehearse = rehearse
        self.start = time.monotonic()
        self.pytest = [*PYTHON, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
        self.pytest += ["-m", "stand_in" if rehearse else "gpu"]
        folders = [ROOT / name for name in ("engine", "kernels", "export", "bench", "tests")]
        if install_missing_packages(scratch / "site"):
            folders.append(scratch / "site")
        folders += filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        self.environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, folders)),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "HF_HUB_OFFLINE": "1",
            "REELVEC_CACHE": str(scratch / "cache"),
            "REELVEC_GPU_CHECK": "1",
        }
        if rehearse:  # compiling for the CPU is slow, and proves nothing
            self.environment["TORCHDYNAMO_DISABLE"] = "1"

    def run(self, name, command, seconds=SECONDS["all"], **environment):
        """Run a command with its output in NAME.log, and return how it ended."""
        began = time.monotonic()
        seconds_left = SECONDS["all"] - (began - self.start)
        seconds = SECONDS["all"] if self.rehearse else min(seconds, seconds_left)
        with (self.out / f"{name}.log").open("wb") as log:
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env=self.environment | environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            try:
                state = "failed" if process.wait(seconds) else "passed"
            except subprocess.TimeoutExpired:
                state = "out of time"
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
        return {"state": state, "seconds": round(time.monotonic() - began, 1)}

    def tests(self):
        file = self.out / "tests.xml"
        file.unlink(missing_ok=True)
        command = [*self.pytest, "tests/gpu", f"--junitxml={file}"]
        result = self.run("tests", command, SECONDS["tests"])
        if file.exists():
            result |= read_cases(file, result["state"])
        return result

    def sanitize(self, tool):
        program = shutil.which("compute-sanitizer")
        if self.rehearse or not program:
            return {"state": "absent", "absent": ["compute-sanitizer"]}
        options = ["--tool", tool, "--error-exitcode", "9", "--kernel-name", "kns=reelvec"]
        options += ["--report-api-errors", "no"]  # torch makes calls whose errors it handles
        command = [program, *options, *self.pytest, *KERNEL_TESTS]
        # With torch's allocator, a stray read would land in memory that the process owns.
        result = self.run(tool, command, SECONDS["sanitizer"], PYTORCH_NO_CUDA_MEMORY_CACHING="1")
        if b"Device not supported" in (self.out / f"{tool}.log").read_bytes():
            result["state"] = "refused"
        return result

    def bench(self):
        file = self.out / "bench-gpu.json"
        file.unlink(missing_ok=True)
        if self.rehearse:
            command = [*PYTHON, "-c", REHEARSED_BENCH, file]
        else:
            command = [*PYTHON, "-m", "reelvec", "bench", "gpu", "-o", file]
        result = self.run("bench", command)
        if file.exists():
            result["report"] = json.loads(file.read_bytes())
        return result


def install_missing_packages(folder):
    """Install the wheels of `make gpu-wheels` if this Python needs them, and say whether it did."""
    wheels = sorted(ROOT.glob(".whl/*.whl"))
    has_all = all(map(find_spec, OFTEN_MISSING))
    if has_all or not wheels:
        return False
    pip = [*PYTHON, "-m", "pip", "install", "-q", "--no-index", "--no-deps"]
    subprocess.run([*pip, "--target", folder, *wheels], check=True)
    return True


def read_cases(file, state):
    """Sum up a JUnit file. A skip counts as a failure, unless a backend is not installed."""
    passed = 0
    failed = []
    absent = set()
    for case in ElementTree.parse(file).iter("testcase"):
        outcomes = [child for child in case if child.tag in ("failure", "error", "skipped")]
        if not outcomes:
            passed += 1
            continue
        message = outcomes[0].get("message", "")
        if outcomes[0].tag == "skipped" and message.startswith("absent: "):
            absent.add(message.removeprefix("absent: "))
        else:
            failed.append(f"{case.get('name')}: {message[:200]}")
    if failed or not passed:
        state = "failed"
    return {"passed": passed, "failed": failed, "absent": sorted(absent), "state": state}


def print_step(name, result, log):
    print(name, {key: value for key, value in result.items() if key != "report"})
    if result["state"] != "passed" and log.exists():
        print(log.read_text(errors="replace")[-2000:])


def main():
    out = Path(sys.argv[1]).resolve()
    rehearse = "--rehearse" in sys.argv
    out.mkdir(parents=True, exist_ok=True)
    steps = {}
    with TemporaryDirectory() as scratch:
        check = Check(out, Path(scratch), rehearse)
        runners = {
            "tests": check.tests,
            "memcheck": lambda: check.sanitize("memcheck"),
            "racecheck": lambda: check.sanitize("racecheck"),
            "bench": check.bench,
        }
        for name, run_step in runners.items():
            steps[name] = run_step()
            report = {"rehearsal": rehearse, "steps": steps}
            (out / "gpu-check.json").write_text(json.dumps(report, indent=2) + "\n")
            print_step(name, steps[name], out / f"{name}.log")
    for name, result in steps["bench"].get("report", {}).get("scenarios", {}).items():
        print(name, result.get("targets", result))
    return any(step["state"] in ("failed", "out of time") for step in steps.values())


if __name__ == "__main__":
    sys.exit(main())
