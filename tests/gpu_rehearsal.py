"""Rehearse gpu_check.py on the CPU, with only the packages that it may count on importable."""

import subprocess
import sys
import sysconfig
from importlib.metadata import distribution
from pathlib import Path
from tempfile import TemporaryDirectory

from packaging.requirements import Requirement

ALLOWED = "torch transformers av numpy pillow filelock platformdirs psutil typer pytest hypothesis"
ALLOWED += " webencodings xxhash"


def with_dependencies(names):
    found, waiting = {}, list(map(Requirement, names))
    while waiting:
        wanted = waiting.pop()
        key, extras = (wanted.name, *sorted(wanted.extras)), ["", *wanted.extras]
        if key not in found:
            found[key] = distribution(wanted.name)
            for need in map(Requirement, found[key].requires or []):
                if not need.marker or any(need.marker.evaluate({"extra": x}) for x in extras):
                    waiting.append(need)
    return found.values()


def link(package, site):
    """Link each folder of the package. In `nvidia` and `cuda`, which several share, go deeper."""
    for parts in {
        file.parts[: 1 + (file.parts[0] in ("nvidia", "cuda"))] for file in package.files
    }:
        place = site.joinpath(*parts)
        if parts[0] not in ("..", "__pycache__") and not place.is_symlink():
            place.parent.mkdir(exist_ok=True)
            place.symlink_to(package.locate_file(Path(*parts)))


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
        for package in with_dependencies(ALLOWED.split()):
            link(package, Path(sysconfig.get_path("purelib", vars={"base": folder})))
        script = Path(__file__).with_name("gpu_check.py")
        command = [f"{folder}/bin/python", "-P", script, f"{folder}/out", "--rehearse"]
        sys.exit(subprocess.run(command, check=False).returncode)
