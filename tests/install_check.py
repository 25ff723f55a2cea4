"""Install reelvec in new environments outside the checkout, then index and search with each.

Covers a built wheel and a git URL of the last commit, with the cpu extra and with none. The docs'
examples then run on the first of these.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parents[1]


def check(requirement, runtime, with_docs=False):
    with TemporaryDirectory() as folder:
        environment = os.environ | {"REELVEC_CACHE": f"{folder}/cache"}

        def run(program, *words):
            command = [f"{folder}/venv/bin/{program}", *words]
            return subprocess.check_output(command, cwd=folder, env=environment)

        subprocess.run([sys.executable, "-m", "venv", f"{folder}/venv"], check=True)
        run("pip", "install", "--quiet", requirement)
        run("python", "-c", "from reelvec.cli.demo import *; draw_clips(Path('clips'))")
        options = ("--store", "store", "--json")
        report = json.loads(run("reelvec", "index", "clips", "--frames", "2", *options))
        hits = json.loads(run("reelvec", "search", "a snowman", *options))
        info = json.loads(run("reelvec", "store", "info", *options))
        if with_docs:
            there = os.environ | {"REELVEC_TEST_BIN": f"{folder}/venv/bin"}
            subprocess.run(
                [sys.executable, "-m", "pytest", "tests/docs"], env=there, check=True, cwd=ROOT
            )
    assert report["added"] == 4, report
    assert hits[0]["path"].endswith("snowman.mp4"), hits
    assert info["backends"] == [f"{runtime}/cpu/fp32"], info
    print(f"ok: {requirement} on {runtime}", flush=True)


if __name__ == "__main__":
    with TemporaryDirectory() as dist:
        subprocess.run([sys.executable, "-m", "build", "-q", "-o", dist, ROOT], check=True)
        [wheel] = Path(dist).glob("*.whl")
        # Older versions of pip refuse a git URL that has no host.
        for source in (wheel.as_uri(), f"git+file://localhost{ROOT}"):
            check(f"reelvec[cpu] @ {source}", "openvino", with_docs=source.endswith(".whl"))
            check(f"reelvec @ {source}", "torch")
