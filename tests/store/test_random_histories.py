"""Random lives of a small library, against a plain model in which each file carries its own facts.

Between two runs of `index`, the rules leave out what no program could tell apart, such as an
editor's save from a new photo under the name of a deleted one.
"""

import os
import shutil
import time
from dataclasses import dataclass, field
from itertools import count

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
from PIL import Image

from reelvec import Engine, maintenance
from reelvec.media.files import birth_of
from reelvec.store.filters import ALL, list_items
from reelvec.store.integrity import find_problems
from reelvec.store.reader import snapshot

LIVES = int(os.environ.get("REELVEC_LIVES", "6"))
NAMES = [f"{folder}/{number}.png" for folder in "ab" for number in range(4)]
picks = st.integers(0, 23)


@dataclass
class File:
    content: int
    metadata: dict = field(default_factory=dict)
    is_removed: bool = False
    is_removed_from_merged: bool = False
    indexed_name: str = ""
    since_index: set = field(default_factory=set)

    @property
    def is_removed_anywhere(self):
        return self.is_removed or self.is_removed_from_merged


class Library(RuleBasedStateMachine):
    """One engine for each shard indexes the folder, and their stores are merged into `merged`."""

    def __init__(self, home, engines):
        super().__init__()
        self.engines = engines
        self.root = home / "photos"
        self.merged = home / "merged"
        self.exported = home / "vectors.parquet"
        for folder in (self.root, self.merged, *(engine.store for engine in engines)):
            shutil.rmtree(folder, ignore_errors=True)
        self.files = {}
        self.numbers = count(1)
        self.vacated = set()  # names whose file was deleted since the last index
        self.removed_contents = set()
        self.copied_contents = set()
        self.ever_given = {}  # by content
        self.described = set()  # the contents that had metadata at the last index

    @initialize()
    def start(self):
        for name in NAMES[::2]:
            self.write(name, content := next(self.numbers))
            self.files[name] = File(content)
        self.index()
        for number in range(3):
            self.describe(number)

    # What happens to the folder.

    @rule(target_pick=picks)
    def add(self, target_pick):
        if name := choose(target_pick, set(NAMES) - {*self.files} - self.vacated):
            self.write(name, content := next(self.numbers))
            self.files[name] = File(content, since_index={"new"})

    @rule(pick=picks, target_pick=picks)
    def copy(self, pick, target_pick):
        names = [
            name
            for name in self.names_without("new", "edited")
            if self.files[name].content not in self.removed_contents
        ]
        if not (name := choose(pick, names)) or len(self.engines) > 1:
            return
        taken = {*self.files, *self.vacated, self.files[name].indexed_name}
        if target := choose(target_pick, set(NAMES) - taken):
            shutil.copy2(self.root / name, self.make_room(target))
            events = self.files[name].since_index
            events |= {"copied", "new"} if "imported" in events else {"copied"}
            self.copied_contents.add(self.files[name].content)
            self.files[target] = File(self.files[name].content, since_index={"new"})

    @rule(pick=picks, target_pick=picks, across_disks=st.booleans())
    def move(self, pick, target_pick, across_disks):
        if not (name := choose(pick, self.names_without("new", "edited"))):
            return
        target = choose(target_pick, set(NAMES) - {name})
        if target in self.files:
            if not self.may_delete(target):
                return
            self.delete_file(target)
        is_traceable = self.is_only_copy(name) and not self.files[name].is_removed_anywhere
        if across_disks and len(self.engines) == 1 and is_traceable:
            shutil.copy2(self.root / name, self.make_room(target))
            (self.root / name).unlink()
        else:
            (self.root / name).rename(self.make_room(target))
        self.files[target] = self.files.pop(name)
        self.files[target].since_index.add("moved")

    @rule(pick=picks, other_pick=picks)
    def swap(self, pick, other_pick):
        names = set(self.names_without("new", "edited"))
        if (one := choose(pick, names)) and (other := choose(other_pick, names - {one})):
            for old, new in ((one, "spare"), (other, one), ("spare", other)):
                (self.root / old).rename(self.root / new)
                self.files[new] = self.files.pop(old)
                self.files[new].since_index.add("moved")

    @rule(pick=picks, in_place=st.booleans())
    def edit(self, pick, in_place):
        names = self.names_without("moved", "new", *(() if in_place else ("copied",)))
        if name := choose(pick, [name for name in names if not self.is_bare_copy(name)]):
            file = self.files[name]
            file.content = next(self.numbers)
            file.since_index.add("edited")
            self.ever_given[file.content] = [file.metadata]
            self.write(name if in_place else "draft.png", file.content)
            if not in_place:
                (self.root / "draft.png").replace(self.root / name)

    @rule(pick=picks)
    def delete(self, pick):
        if name := choose(pick, filter(self.may_delete, self.files)):
            self.delete_file(name)

    # What is done to the stores.

    @rule()
    def index(self):
        self.index_paths(self.root)

    @rule(pick=picks)
    def describe(self, pick):
        if name := choose(pick, [name for name, file in self.files.items() if not file.is_removed]):
            file = self.files[name]
            file.metadata = {"row": next(self.numbers)}
            self.ever_given.setdefault(file.content, []).append(file.metadata)
            self.index_paths(self.root, metadata={name: file.metadata})

    @rule(pick=picks)
    def remove(self, pick):
        self.index()
        if name := choose(pick, [name for name, file in self.files.items() if not file.is_removed]):
            for engine in self.engines:
                maintenance.remove(engine.store, self.root / name)
            self.files[name].is_removed = True
            self.removed_contents.add(self.files[name].content)

    @rule(pick=picks)
    def remove_from_merged(self, pick):
        self.merge(anew=False)
        names = [name for name, file in self.files.items() if not file.is_removed]
        if name := choose(pick, filter(self.is_only_copy, names)):
            maintenance.remove(self.merged, self.root / name)
            self.files[name].is_removed_from_merged = True
            self.removed_contents.add(self.files[name].content)

    @rule(pick=picks)
    def name_a_removed_file(self, pick):
        self.index()
        names = [name for name, file in self.files.items() if not file.is_removed_from_merged]
        if name := choose(pick, [name for name in names if self.files[name].is_removed]):
            file = self.files[name]
            file.is_removed = False
            file.metadata = {"row": next(self.numbers)}
            self.ever_given.setdefault(file.content, []).append(file.metadata)
            self.index_paths(self.root / name, metadata={str(self.root / name): file.metadata})

    @rule(pick=picks)
    def compact(self, pick):
        stores = [engine.store for engine in self.engines] + [self.merged] * self.merged.exists()
        maintenance.compact(stores[pick % len(stores)])

    @rule()
    def export_and_import(self):
        """Each store is replaced by its export, which has neither removals nor history."""
        self.index()
        if self.removed_contents or len(self.engines) > 1:
            return
        store = self.engines[0].store
        maintenance.export_vectors(store, self.exported)
        shutil.rmtree(store)
        shutil.rmtree(self.merged, ignore_errors=True)
        assert not maintenance.import_vectors(store, self.exported).failed
        self.check(store)
        for name, file in self.files.items():  # nor can it tell one copy from another
            file.since_index = {"imported"} if self.is_only_copy(name) else {"new"}

    @rule(anew=st.booleans())
    def merge(self, anew):
        self.index()
        if anew:
            shutil.rmtree(self.merged, ignore_errors=True)
            for file in self.files.values():
                file.is_removed_from_merged = False
        stores = [engine.store for engine in self.engines]
        assert not maintenance.merge(self.merged, stores).failed
        self.check(self.merged)

    @rule()
    def finish(self):
        self.merge(anew=False)
        with snapshot(self.merged) as reader:
            assert find_problems(reader) == []

    def index_paths(self, paths, **options):
        next_tick()
        for number, engine in enumerate(self.engines):
            shard = f"{number}/{len(self.engines)}"
            assert not engine.index(paths, shard=shard, prune=True, **options).failed
        self.vacated.clear()
        self.described &= {file.content for file in self.files.values()}
        self.described |= {file.content for file in self.files.values() if file.metadata}
        for name, file in self.files.items():
            file.indexed_name = name
            file.since_index.clear()
            self.removed_contents |= {file.content} if file.is_removed_anywhere else set()
        if len(self.engines) == 1:
            self.check(self.engines[0].store)

    def check(self, store):
        with snapshot(store) as reader:
            items = list_items(reader, ALL, 0, 100)
        found = {os.path.relpath(item.path, self.root): item.metadata for item in items}
        expected = {name: file for name, file in self.files.items() if not file.is_removed}
        if store == self.merged:
            expected = {name: f for name, f in expected.items() if not f.is_removed_from_merged}
        assert sorted(found) == sorted(expected)
        for name, file in expected.items():
            further = self.ever_given.get(file.content, []) if self.is_bare_copy(name) else []
            assert found[name] in [file.metadata, *further], name
        for content in self.described - self.removed_contents:
            copies = [found[name] for name, file in expected.items() if file.content == content]
            assert any(copies) or not copies, "the metadata is on none of the copies"

    def names_without(self, *events):
        return [name for name, file in self.files.items() if not file.since_index & {*events}]

    def is_only_copy(self, name):
        return self.files[name].content not in self.copied_contents

    def is_bare_copy(self, name):
        """Such a file gets the metadata of another with its content when that goes."""
        return not (self.files[name].metadata or self.is_only_copy(name))

    def may_delete(self, name):
        successor = self.files.get(self.files[name].indexed_name)
        return not (successor and "new" in successor.since_index)

    def delete_file(self, name):
        (self.root / name).unlink()
        self.vacated |= {name, self.files.pop(name).indexed_name}

    def make_room(self, name):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        return self.root / name

    def write(self, name, content):
        next_tick()
        Image.new("RGB", (8, 8), (content, 40, 200)).save(self.make_room(name))


def next_tick():
    """A file system's clock moves in steps."""
    time.sleep(0.012)


def choose(pick, names):
    listed = sorted(names)
    return listed[pick % len(listed)] if listed else None


@pytest.mark.parametrize("shards", [1, 2])
def test_each_file_keeps_its_presence_and_its_metadata(tiny, tmp_path, monkeypatch, shards):
    if birth_of(str(tmp_path)) is None:
        pytest.skip("this file system does not say when a file was created")
    monkeypatch.setattr("reelvec.pipeline.run.usable_cores", lambda: 1)
    engines = [Engine(tmp_path / f"shard{n}", model=tiny, frames=1) for n in range(shards)]
    options = settings(
        max_examples=LIVES,
        stateful_step_count=25,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],
    )
    try:
        run_state_machine_as_test(lambda: Library(tmp_path, engines), settings=options)
    finally:
        for engine in engines:
            engine.close()
