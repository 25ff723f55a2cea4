"""The kernel's own C++ checks: nvcc compiles it, and its source runs on the CPU."""

import subprocess
from pathlib import Path

import pytest

from support.programs import program


@pytest.mark.slow
def test_the_kernel_compiles_and_its_source_passes_on_the_cpu():
    for name in ("nvcc", "cmake", "g++"):
        program(name)
    subprocess.run([program("make"), "kernel-check"], cwd=Path(__file__).parents[2], check=True)
