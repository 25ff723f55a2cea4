"""`store verify` names each kind of damage to a store's rows."""

import shutil

import pytest

from reelvec import Engine
from support.clips import write_clip
from support.commands import cli
from support.stores import execute


@pytest.fixture(scope="module")
def sound_store(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    with Engine(folder / "store", model=tiny, frames=4) as engine:
        engine.index(write_clip(folder / "a.mp4"))
    return engine.store


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        ("UPDATE frames SET vector = zeroblob(48) WHERE id = 1", "has changed"),
        ("UPDATE frames SET vector = zeroblob(48), checksum = NULL WHERE id = 1", "not the mean"),
        ("UPDATE frames SET vector = x'00' WHERE id = 1", "cut short"),
        ("DELETE FROM frames WHERE id = 1", "has lost one of its frames"),
        ("DELETE FROM windows WHERE id = 1", "has no windows"),
        ("DELETE FROM samplings WHERE id = 1", "missing row of samplings"),
    ],
)
def test_verify_finds_damage(sound_store, tmp_path, damage, problem):
    store = shutil.copytree(sound_store, tmp_path / "store")
    execute(store, damage)
    assert problem in cli("store", "verify", "--store", store, status=1).stdout
