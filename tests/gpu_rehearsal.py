"""Rehearse gpu_check.py on the CPU, with only the packages that it may count on importable.

It makes an empty environment, and links those packages and their dependencies into it.
"""

import subprocess
import sys
import sysconfig
from importlib.metadata import distribution
from pathlib import Path
from tempfile import TemporaryDirectory

from packaging.requirements import Requirement

ALLOWED = (
    *("torch", "transformers", "av", "numpy", "pillow", "filelock", "platformdirs", "psutil"),
    *("typer", "cykooz-resizer", "webencodings", "xxhash", "pytest", "hypothesis"),
)
SHARED_FOLDERS = ("nvidia", "cuda")  # several packages install into each of these


def with_dependencies(names):
    """Return the installed distributions of these names, and of all that they require."""
    found = {}
    waiting = [Requirement(name) for name in names]
    while waiting:
        wanted = waiting.pop()
        key = (wanted.name, *sorted(wanted.extras))
        if key in found:
            continue
        found[key] = distribution(wanted.name)
        requirements = map(Requirement, found[key].requires or [])
        waiting += [each for each in requirements if applies(each, wanted.extras)]
    return found.values()


def applies(requirement, extras):
    if not requirement.marker:
        return True
    return any(requirement.marker.evaluate({"extra": extra}) for extra in ("", *extras))


def link(package, site):
    """Link a package's top folders and files into `site`. In a shared folder, go one deeper."""
    tops = set()
    for file in package.files:
        first = file.parts[0]
        if first not in ("..", "__pycache__"):
            depth = 2 if first in SHARED_FOLDERS else 1
            tops.add(Path(*file.parts[:depth]))
    for top in tops:
        place = site / top
        if not place.is_symlink():
            place.parent.mkdir(exist_ok=True)
            place.symlink_to(package.locate_file(top))


def main():
    with TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
        site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
        for package in with_dependencies(ALLOWED):
            link(package, site)
        script = Path(__file__).with_name("gpu_check.py")
        command = [f"{folder}/bin/python", "-P", script, f"{folder}/out", "--rehearse"]
        return subprocess.run(command, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
