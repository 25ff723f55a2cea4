"""Rules of the source's layout that import-linter cannot check."""

import ast
import sys
import threading
import tomllib
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MAX_LOOSE_MODULES = 8


@pytest.fixture(scope="module")
def modules():
    folders = ("engine", "bench", "export", "kernels")
    files = [file for folder in folders for file in (ROOT / folder).rglob("*.py")]
    return {str(file.relative_to(ROOT)): ast.parse(file.read_bytes()) for file in files}


def classes(module):
    return [node for node in ast.walk(module) if isinstance(node, ast.ClassDef)]


def test_few_modules_lie_outside_the_packages():
    assert len(list((ROOT / "engine/reelvec").glob("*.py"))) <= MAX_LOOSE_MODULES


def test_a_class_name_means_one_thing(modules):
    homes = defaultdict(list)
    for path, module in modules.items():
        for node in classes(module):
            homes[node.name.lstrip("_")].append(path)
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}


def test_every_module_and_class_says_what_it_is(modules):
    silent = [
        f"{path}:{getattr(node, 'name', '')}"
        for path, module in modules.items()
        for node in [module, *classes(module)]
        if not ast.get_docstring(node)
    ]
    assert silent == []


def layer_depths():
    """Return each package's place in import-linter's layers, with 0 at the top."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    layers = project["tool"]["importlinter"]["contracts"][0]["layers"]
    return {name: depth for depth, layer in enumerate(layers) for name in layer.split(" | ")}


def test_no_call_goes_back_up_a_layer_during_index(engine, videos):
    depths = layer_depths()
    calls = set()

    def package_of(frame):
        return ".".join(frame.f_globals.get("__name__", "").split(".")[:2])

    def note_call(frame, event, _):
        if event == "call" and frame.f_back:
            calls.add((package_of(frame.f_back), package_of(frame)))

    threading.setprofile(note_call)
    sys.setprofile(note_call)
    try:
        engine.index(videos, metadata={"a.mp4": {"camera": "north"}})
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    ours = [(caller, callee) for caller, callee in set(calls) if {caller, callee} <= depths.keys()]
    assert ("reelvec.pipeline", "reelvec.store") in ours
    assert [(caller, callee) for caller, callee in ours if depths[callee] < depths[caller]] == []
