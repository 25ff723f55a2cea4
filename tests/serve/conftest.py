"""Servers on small stores, and a browser, for the server's tests."""

import base64
import os
import shutil
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import httpx2
import pytest
from PIL import Image
from starlette.testclient import TestClient

from reelvec import Engine
from reelvec.media.writing import write_video
from reelvec.serve import ServerSettings
from reelvec.serve.middleware import SESSION_COOKIE, ServerMetrics, session_token
from reelvec.serve.server import make_app
from reelvec.serve.service import Service
from reelvec_bench.fixtures.servers import served
from support.browser import open_page
from support.clips import write_clip
from support.make_media import ffmpeg

NAME_WITH_MARKUP = '<img src=x onerror="document.title=1">&amp; 视频.mp4'


@dataclass
class Site:
    """A server's process, a client of it, and an engine on the same store to compare with."""

    folder: Path
    engine: Engine
    url: str
    http: httpx2.Client
    name_with_markup = NAME_WITH_MARKUP

    @property
    def videos(self):
        return self.folder / "videos"

    @property
    def red_image(self):
        """An image that is not in the store, and looks like long.mp4 from 66 to 96 seconds."""
        return self.folder / "red.png"

    def data_url(self, path, media_type):
        return f"data:{media_type};base64,{base64.b64encode(path.read_bytes()).decode()}"

    def refusal(self, method, url, **options):
        """Send a request that must get a 400, and return the error's message."""
        reply = self.http.request(method, url, **options)
        assert reply.status_code == 400
        return reply.json()["error"]["message"]


@pytest.fixture(scope="session")
def site_folder(tiny, tmp_path_factory):
    """A store of seven files: clips, an image, a long video that turns red, and an old codec.

    A test that changes the store must change it back.
    """
    folder = tmp_path_factory.mktemp("site")
    videos = folder / "videos"
    for seed, name in enumerate(["a.mp4", "b.mp4", "sub/c.mp4", NAME_WITH_MARKUP]):
        write_clip(videos / name, seed)
    red, green, blue = (Image.new("RGB", (64, 48), colour) for colour in ("red", "green", "blue"))
    one_frame_a_second = [red if 66 <= second < 96 else blue for second in range(128)]
    write_video(videos / "long.mp4", one_frame_a_second, 1)
    write_video(videos / "old.avi", [green] * 30, 10, "mpeg4")
    Image.new("RGB", (50, 70), "orange").save(videos / "still.png")
    red.save(folder / "red.png")
    with Engine(folder / "store", model=tiny, frames=4) as engine:
        engine.index(videos, metadata={"a.mp4": {"camera": "one", "tags": ["x", "y"]}})
    return folder


@pytest.fixture(scope="module")
def site(site_folder):
    store = site_folder / "store"
    with (
        Engine(store) as engine,
        served("--store", store, "--max-body-mb", 2) as server,
        httpx2.Client(base_url=server.url, trust_env=False, timeout=60) as client,
    ):
        yield Site(site_folder, engine, server.url, client)


@pytest.fixture
def odd_files(site):
    """Four more files in the site's store, by the paths that the API gives them."""
    names_on_disk = {
        "-a [1] (2) #3 100%+.mp4": "-a [1] (2) #3 100%+.mp4",
        "旅行 1/海边.mp4": "旅行 1/海边.mp4",
        r"caf\xe9/\xca\xd3.mp4": os.fsdecode(b"caf\xe9/\xca\xd3.mp4"),
        r"caf\x5cxe9/a\b.mp4": r"caf\xe9/a\b.mp4",
    }
    folder = site.videos / "odd"
    files = {}
    for seed, (name_in_api, name_on_disk) in enumerate(names_on_disk.items(), 20):
        files[f"{folder}/{name_in_api}"] = write_clip(folder / name_on_disk, seed)
    site.engine.index(site.videos)
    yield files
    shutil.rmtree(folder)
    site.engine.index(site.videos)


@dataclass
class Library:
    """A server with a key, on more than a page of files. A test must undo what it changes.

    Its files are photos of two albums, a clip, and a film whose parts last 32 s and are red, blue,
    green, red and blue. The `late` videos are blue but for seconds 8 to 12, which are green.
    """

    folder: Path
    engine: Engine
    url: str
    key = "k1"
    file_count = 35

    @property
    def media(self):
        return self.folder / "media"

    @property
    def red_image(self):
        """An image that is not in the store, and looks like the film's red parts."""
        return self.folder / "red.png"

    def id_of(self, name):
        [hit] = self.engine.search("a", prefix=str(self.media / name))
        return hit.id


@pytest.fixture(scope="session")
def library(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("library")
    media = folder / "media"
    write_clip(media / "clip.mp4", 0)
    metadata = {"clip.mp4": {"album": "clips"}}
    for number in range(30):
        colour = 8 * number, 255 - 8 * number, 90 * (number % 3)
        Image.new("RGB", (64, 48), colour).save(media / f"{number}.png")
        metadata[f"{number}.png"] = {"album": "first" if number < 3 else "rest"}

    red, green, blue = (Image.new("RGB", (64, 48), colour) for colour in ("red", "green", "blue"))
    red.save(folder / "red.png")
    film = [part for part in (red, blue, green, red, blue) for _ in range(32)]
    write_video(media / "film.mp4", film, 1)
    on_time = folder / "on-time.mp4"
    write_video(on_time, [blue] * 8 + [green] * 4 + [blue] * 4, 1)
    for name in ("late.mkv", "late.mp4"):
        ffmpeg("-i", on_time, "-c copy -output_ts_offset 100", media / name)
    after_sound = "-f lavfi -i anullsrc=d=23 -itsoffset 7 -i"
    ffmpeg(after_sound, on_time, "-c:v copy", media / "late-picture.mp4")

    with Engine(folder / "store", model=tiny, frames=4) as engine:
        engine.index(media, metadata=metadata)
        with_key = os.environ | {"REELVEC_API_KEY": Library.key}
        with served("--store", folder / "store", env=with_key) as server:
            yield Library(folder, engine, server.url)


@pytest.fixture
def app_client():
    """A function that serves an engine in this process, where a test can patch it."""
    with ExitStack() as cleanup:

        def open_client(engine, **options):
            settings = ServerSettings(**options)
            metrics = ServerMetrics()
            service = cleanup.enter_context(closing(Service(engine, settings, metrics)))
            app = make_app(service, settings, metrics)
            return cleanup.enter_context(TestClient(app, "http://localhost"))

        yield open_client


@pytest.fixture(scope="module")
def browser_context():
    with open_page() as page:
        yield page.context


@pytest.fixture
def blank_page(browser_context):
    """A new tab, which must raise no error and call no other machine."""
    errors = []
    urls = []
    browser_context.clear_cookies()
    page = browser_context.new_page()
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: urls.append(request.url))
    yield page
    page.close()
    assert errors == []
    assert [url for url in urls if not url.startswith("http://127.0.0.1:")] == []


@pytest.fixture
def library_page(blank_page, library):
    """A new tab that is signed in to the library."""
    cookie = {"name": SESSION_COOKIE, "value": session_token(library.key), "url": library.url}
    blank_page.context.add_cookies([cookie])
    return blank_page
