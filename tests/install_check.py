"""Install reelvec in new environments outside the checkout, then index and search with each.

Covers a built wheel and a git URL of the last commit, with the cpu extra and with the torch extra.
The docs' examples then run on the first of these. Last, the Dockerfile's steps are followed without
a container. `--image` does only that, and exports with the environment that runs this script.
"""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.request import Request, urlopen

ROOT = Path(__file__).resolve().parents[1]
MAX_SLIM_MB = 700
KEY = "a key for this check"


class Installation:
    """A new environment in a folder, with a model cache of its own."""

    def __init__(self, folder, requirement):
        self.folder = folder
        self.bin = folder / "venv/bin"
        self.environment = os.environ | {"REELVEC_CACHE": str(folder / "cache"), "PYTHONPATH": ""}
        subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
        self.run("pip", "install", "--quiet", requirement)

    def run(self, program, *words):
        command = [self.bin / program, *words]
        return subprocess.check_output(command, cwd=self.folder, env=self.environment)

    def index_and_search(self, *index_options):
        """Search the demo's clips, and return the backends that encoded them."""
        self.run("python", "-c", "from reelvec.cli.demo import *; draw_clips(Path('clips'))")
        options = ("--store", "store", "--json")
        report = json.loads(self.run("reelvec", "index", "clips", *index_options, *options))
        assert report["added"] == 4, report
        hits = json.loads(self.run("reelvec", "search", "a snowman", *options))
        assert hits[0]["path"].endswith("snowman.mp4"), hits
        return json.loads(self.run("reelvec", "store", "info", *options))["backends"]


def check(requirement, runtime, with_docs=False):
    with TemporaryDirectory() as folder:
        installation = Installation(Path(folder), requirement)
        backends = installation.index_and_search("--frames", "2")
        assert backends == [f"{runtime}/cpu/fp32"], backends
        if with_docs:
            installation.run("pip", "install", "--quiet", requirement.replace("[cpu]", "[bench]"))
            there = os.environ | {"REELVEC_TEST_BIN": str(installation.bin)}
            subprocess.run(
                [sys.executable, "-m", "pytest", "tests/docs"], env=there, check=True, cwd=ROOT
            )
    print(f"ok: {requirement} on {runtime}", flush=True)


def check_image():
    """Export the default model, then index, search and serve with it in the slim installation."""
    with TemporaryDirectory() as name:
        folder = Path(name)
        export = [sys.executable, "-P", "-m", "reelvec", "export", "--output", folder / "model"]
        subprocess.run(export, check=True)
        copy_build_context(folder / "source")
        slim = Installation(folder, f"{folder / 'source'}[slim]")
        slim.environment |= {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "no-hub")}

        packages = json.loads(slim.run("pip", "list", "--format", "json"))
        assert not {"torch", "transformers"} & {package["name"] for package in packages}
        size = megabytes(folder / "venv")
        assert size < MAX_SLIM_MB, size
        slim.run("reelvec", "doctor", "--model", "model")
        backends = slim.index_and_search("--model", "model", "--frames", "8")
        with serving(slim) as url:
            ask(url, "GET", "/livez")
            ask(url, "PUT", "/items/v-1", (folder / "clips/snowman.mp4").read_bytes())
            hits = ask(url, "GET", "/search?q=a+snowman")
            assert hits[0]["path"] == "v-1", hits
            ask(url, "GET", "/healthz")
        sizes = f"{size} MB and a model of {megabytes(folder / 'model')} MB"
    print(f"ok: the image's steps, in {sizes}, on {', '.join(backends)}", flush=True)


def copy_build_context(target):
    """Copy what .dockerignore lets through."""
    target.mkdir()
    for line in (ROOT / ".dockerignore").read_text().splitlines():
        if line.startswith("!"):
            path = line.removeprefix("!")
            copy = shutil.copytree if (ROOT / path).is_dir() else shutil.copy
            copy(ROOT / path, target / path)


def megabytes(folder):
    """Return the disk space that a folder takes, in millions of bytes."""
    return round(sum(path.lstat().st_blocks for path in folder.rglob("*")) * 512 / 1e6)


@contextmanager
def serving(installation):
    """Run the Dockerfile's command, on loopback and in the installation's folder. Yield its URL."""
    _, _, listed = (ROOT / "Dockerfile").read_text().rpartition("\nCMD ")
    words = [word.removeprefix("/").replace("0.0.0.0", "127.0.0.1") for word in json.loads(listed)]
    (installation.folder / "data").mkdir()
    with subprocess.Popen(
        [installation.bin / "reelvec", *words, "--port", "0", "--json"],
        cwd=installation.folder,
        env=installation.environment | {"REELVEC_API_KEY": KEY},
        stdout=subprocess.PIPE,
    ) as server:
        try:
            yield json.loads(server.stdout.readline())["url"].rstrip("/")
        finally:
            server.terminate()


def ask(url, method, path, body=None):
    headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/octet-stream"}
    with urlopen(Request(url + path, body, headers, method=method), timeout=300) as reply:
        return json.load(reply)


def check_packages():
    with TemporaryDirectory() as dist:
        subprocess.run([sys.executable, "-m", "build", "-q", "-o", dist, ROOT], check=True)
        [wheel] = Path(dist).glob("*.whl")
        # Older versions of pip refuse a git URL that has no host.
        for source in (wheel.as_uri(), f"git+file://localhost{ROOT}"):
            check(f"reelvec[cpu] @ {source}", "openvino", with_docs=source.endswith(".whl"))
            check(f"reelvec[torch] @ {source}", "torch")


if __name__ == "__main__":
    if sys.argv[1:] != ["--image"]:
        check_packages()
    check_image()
