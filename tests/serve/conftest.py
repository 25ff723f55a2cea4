import os
import shutil
from types import SimpleNamespace

import httpx2
import pytest
from PIL import Image

import reelvec
from reelvec.media.writing import write_video
from reelvec_bench.fixtures.servers import served
from support.browser import open_page
from support.clips import write_clip

AWKWARD = '<img src=x onerror="document.title=1">&amp; 视频.mp4'


@pytest.fixture(scope="module")
def site(tiny, tmp_path_factory):
    """A server on a store with clips, an image, a long video that turns red, and an old codec."""
    folder = tmp_path_factory.mktemp("site")
    for seed, name in enumerate(["a.mp4", "b.mp4", "sub/c.mp4", AWKWARD]):
        write_clip(folder / "videos" / name, seed)
    red, blue = (Image.new("RGB", (64, 48), colour) for colour in ("red", "blue"))
    write_video(folder / "videos/long.mp4", [red if 66 <= s < 96 else blue for s in range(128)], 1)
    green = Image.new("RGB", (64, 48), "green")
    write_video(folder / "videos/old.avi", [green] * 30, 10, "mpeg4")
    Image.new("RGB", (50, 70), "orange").save(folder / "videos/still.png")
    red.save(folder / "red.png")
    with reelvec.Engine(folder / "store", model=tiny, frames=4) as engine:
        engine.index(folder / "videos", metadata={"a.mp4": {"camera": "one", "tags": ["x", "y"]}})
        with (
            served("--store", engine.store, "--max-body-mb", 2) as server,
            httpx2.Client(base_url=server.url, trust_env=False, timeout=60) as client,
        ):
            yield SimpleNamespace(
                folder=folder, engine=engine, url=server.url, http=client, awkward=AWKWARD
            )


@pytest.fixture
def odd_names(site):
    """More files in the store, by the names that the API gives them."""
    names = {name: name for name in ("-a [1] (2) #3 100%+.mp4", "旅行 1/海边.mp4")}
    names[r"caf\xe9/\xca\xd3.mp4"] = os.fsdecode(b"caf\xe9/\xca\xd3.mp4")
    names[r"caf\x5cxe9/a\b.mp4"] = r"caf\xe9/a\b.mp4"
    folder = site.folder / "videos/odd"
    files = {
        f"{folder}/{shown}": write_clip(folder / name, seed)
        for seed, (shown, name) in enumerate(names.items(), 20)
    }
    site.engine.index(site.folder / "videos")
    yield files
    shutil.rmtree(folder)
    site.engine.index(site.folder / "videos")


@pytest.fixture(scope="module")
def browser_page():
    with open_page() as page:
        yield page


@pytest.fixture
def blank_page(browser_page):
    """A new tab, which must raise no error and call no other machine."""
    faults, urls = [], []
    page = browser_page.context.new_page()
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda request: urls.append(request.url))
    yield page
    page.close()
    assert faults == []
    assert all(url.startswith("http://127.0.0.1:") for url in urls)
