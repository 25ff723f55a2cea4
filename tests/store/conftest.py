import shutil

import pytest

from reelvec import Engine
from reelvec.media.files import birth_of
from support.stores import PUBLIC, module_engine, warm_engine, write_photo  # noqa: F401


@pytest.fixture(scope="module")
def photo_engine(tiny, tmp_path_factory):
    """One engine for a module's tests, so that its model and its decoders start only once."""
    with Engine(tmp_path_factory.mktemp("library") / "store", model=tiny, frames=1) as engine:
        yield engine


@pytest.fixture(params=["births"])
def library(request, photo_engine, tmp_path, monkeypatch):
    """An engine whose new store has lib/1.png, which is `PUBLIC`, and lib/2.png."""
    monkeypatch.chdir(tmp_path)
    if request.param == "no births":
        for module in ("run", "absent"):
            monkeypatch.setattr(f"reelvec.indexing.{module}.birth_of", lambda _: None)
    elif birth_of(".") is None:
        pytest.skip("this file system does not say when a file was created")
    shutil.rmtree(photo_engine.store, ignore_errors=True)
    write_photo("lib/1.png", 1)
    write_photo("lib/2.png", 2)
    photo_engine.index("lib", metadata={"1.png": PUBLIC})
    return photo_engine
