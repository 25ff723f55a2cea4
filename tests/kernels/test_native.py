import subprocess
from pathlib import Path

from support.programs import program


def test_the_kernel_compiles_and_its_source_passes_on_the_cpu():
    for name in ("nvcc", "cmake", "g++"):
        program(name)
    subprocess.run([program("make"), "kernel-check"], cwd=Path(__file__).parents[2], check=True)
