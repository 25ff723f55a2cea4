"""Rules of the source's layout that import-linter cannot check."""

import ast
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
