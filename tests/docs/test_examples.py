"""The docs' shell and Python blocks run as they are written, with tiny models under real names.

`REELVEC_TEST_BIN` names the `bin` folder of another installation to run them on.
"""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from PIL import Image

from reelvec.models.names import DEFAULT_MODEL
from support.clips import write_clip
from support.commands import parse
from support.hub import offline_hub

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BIN = Path(os.environ.get("REELVEC_TEST_BIN") or Path(sys.executable).parent)
# These are only parsed or compiled. Other tests run what can run here.
NOT_RUN = {
    "it installs or builds": r"^(make|pip) ",
    "it takes minutes": r"reelvec bench (?!catalogue)",
    "it needs a GPU": r"tensorrt|fused|vllm serve|^reelvec doctor",
    "it needs a cluster": r"--ray|\$SLURM|\$shard|/data/shards",
    "it needs a large model": r"--url|url=|caption\b|blip2",
}


def steps(page):
    """Yield the language and the text of each Python block, and of each shell command."""
    for language, block in re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.M | re.S):
        lines = block.replace("\\\n", " ").splitlines() if language == "sh" else [block]
        yield from ((language, line) for line in lines if line and not line.startswith("#"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_lead_somewhere(page):
    for language, text in steps(page):
        if language == "python":
            compile(text, page.name, "exec")
        elif text.startswith("reelvec "):
            parse(text)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        titles = re.findall(r"^#+ (.*)", path.read_text(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


@pytest.fixture(scope="module")
def newcomer(tiny, other_tiny, tmp_path_factory):
    """Return a folder with the files that the docs name, and the environment to run in."""
    folder = tmp_path_factory.mktemp("docs")
    rivals = ["openai/clip-vit-base-patch32", "google/siglip-base-patch16-224"]
    models = {DEFAULT_MODEL: tiny} | dict.fromkeys(rivals, other_tiny)
    environment = os.environ | offline_hub(folder / "hub", models)
    environment |= {"REELVEC_CACHE": str(folder / "cache"), "PATH": f"{BIN}:{os.environ['PATH']}"}
    home = folder / "home"
    clips = ["clip.mp4", "videos/2024/a.mp4", "camera-roll/IMG_0001.MOV"]
    clips += [f"clips/{label}/{number}.mp4" for label in ("Surfing", "Skiing") for number in "12"]
    for seed, name in enumerate(clips):
        write_clip(home / name, seed)
    for name in ("photo.jpg", "photos/a.png", "camera-roll/IMG_0002.JPG"):
        (home / name).parent.mkdir(exist_ok=True)
        Image.effect_noise((64, 48), 50).convert("RGB").save(home / name)
    shutil.copytree(home / "clips", home / "data/ucf101")
    (home / "data/ucf101/testlist01.txt").write_text("Surfing/1.avi\nSkiing/2.avi\n")
    (home / "data/ucf101/trainlist01.txt").write_text("Surfing/2.avi 1\nSkiing/1.avi 2\n")
    for name in ("labels.txt", "answers.txt"):
        (home / name).write_text("Surfing\nSkiing\n")
    command = [BIN / "reelvec", "index", "videos", "--store", "library", "--json"]
    assert json.loads(subprocess.check_output(command, cwd=home, env=environment))["added"] == 1
    return home, environment


@contextmanager
def serving(line, port, **options):
    with subprocess.Popen(["bash", "-c", f"exec {line}"], **options) as server:
        try:
            while not is_listening(port):
                assert server.poll() is None
                time.sleep(0.1)
            yield
        finally:
            server.terminate()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def runnable(page):
    return [step for step in steps(page) if not re.search("|".join(NOT_RUN.values()), step[1])]


@pytest.mark.slow
@pytest.mark.parametrize("page", [*filter(runnable, PAGES)], ids=lambda page: page.name)
def test_a_pages_examples_run(page, newcomer, tmp_path):
    home, environment = newcomer
    options = {"cwd": shutil.copytree(home, tmp_path / "home"), "env": environment}
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with ExitStack() as servers:
        for language, text in runnable(page):
            text = text.replace("8000", str(port))
            if text.startswith("reelvec serve"):
                servers.close()
                line = f"{text.partition('#')[0]} --port {port}"
                servers.enter_context(serving(line, port, **options))
                continue
            shell = [BIN / "python", "-c"] if language == "python" else ["bash", "-ec"]
            text = text.replace("curl ", "curl --fail ")
            done = subprocess.run([*shell, text], capture_output=True, timeout=300, **options)
            assert done.returncode == 0, (text, done.stderr.decode()[-2000:])
