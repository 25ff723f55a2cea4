"""Resolve each set of extras that the README and the docs name, and fail on a conflict.

uv does this from the packages' metadata, for Linux on x86-64. Nothing is installed or built.
"""

import ast
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CURRENT_PYTHON = "3.14"  # the newest that vLLM runs on
PLATFORM = "x86_64-manylinux_2_34"  # glibc 2.28 is too old for a wheel that vLLM needs
# These have no wheels on PyPI, and their source archives state their requirements.
SOURCE_ONLY = ("tensorrt-cu13", "tensorrt-cu13-libs")
UV_VARIABLES = {"index-url": "UV_DEFAULT_INDEX", "cert": "SSL_CERT_FILE"}  # by pip's setting
PIP_SECTIONS = ("global", "install", ":env:")  # a later one overrides an earlier one

IN_BRACKETS = re.compile(r"(?:\breelvec|[\s\"'`]\.)\[([\w, -]+)\](?!\()")  # as in ".[cpu,ray]"
IN_PROSE = re.compile(r"(?:`[\w-]+`,?\s+(?:and\s+|or\s+)?)+extras?\b")  # as in "the `cpu` extra"


def sets_of_extras(text):
    """Return the sets that a text names, each as a sorted tuple. Prose names extras one by one."""
    found = set()
    for names in IN_BRACKETS.findall(text):
        found.add(tuple(sorted(names.replace(",", " ").split())))
    for phrase in IN_PROSE.findall(text):
        found.update((name,) for name in re.findall(r"`([\w-]+)`", phrase))
    return found


def pip_settings_for_uv():
    """Return pip's index and certificates as uv's variables, since uv does not read pip's files."""
    listing = subprocess.check_output([sys.executable, "-m", "pip", "config", "list"], text=True)
    settings = dict(line.split("=", 1) for line in listing.splitlines())
    return {
        variable: ast.literal_eval(settings[f"{section}.{name}"])
        for section in PIP_SECTIONS
        for name, variable in UV_VARIABLES.items()
        if f"{section}.{name}" in settings
    }


def resolve(extras, python, environment):
    """Say whether a set of extras resolves. If it does not, uv prints why."""
    command = [sys.executable, "-m", "uv", "pip", "compile", "--quiet", "pyproject.toml"]
    command += ["--python-version", python, "--python-platform", PLATFORM, "--no-python-downloads"]
    command += [f"--extra={extra}" for extra in extras]
    command += ["--only-binary=:all:", *(f"--no-binary={name}" for name in SOURCE_ONLY)]
    command += ["--no-build-isolation"]  # so a build would fail, and not fetch gigabytes
    child = subprocess.run(
        command, cwd=ROOT, env=environment, stdout=subprocess.DEVNULL, check=False
    )
    return child.returncode == 0


def main():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    oldest_python = project["requires-python"].removeprefix(">=")
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    documented = sets_of_extras("\n".join(page.read_text("utf-8") for page in pages))
    environment = pip_settings_for_uv() | dict(os.environ)
    outcomes = []
    for extras in sorted(documented):
        for python in (oldest_python, CURRENT_PYTHON):
            resolves = resolve(extras, python, environment)
            outcomes.append(resolves)
            outcome = "ok" if resolves else "FAILED"
            print(f"{outcome}: [{','.join(extras)}] on Python {python}", flush=True)
    return 0 if outcomes and all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
