"""Random histories of a small library, against a plain model in which each file carries its facts.

Between two runs of `index`, the rules leave out what no program could tell apart, such as an
editor's save from a new photo under the name of a deleted one.
"""

import os
import shutil
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import count

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from reelvec import Engine, maintenance
from reelvec.media.files import birth_of
from reelvec.store.filters import NO_FILTER, list_items
from reelvec.store.reader import snapshot
from support.stores import next_tick, problems, save_photo, write_photo

HISTORIES = int(os.environ.get("REELVEC_LIVES", "6"))
NAMES = [f"{folder}/{number}.png" for folder in "ab" for number in range(4)]
picks = st.integers(0, 23)  # which of the names that a rule allows to take


@dataclass
class ModelFile:
    """What is true of one file, wherever it moves."""

    content: int
    metadata: dict = field(default_factory=dict)
    is_removed: bool = False
    is_removed_from_merged: bool = False
    indexed_name: str = ""  # its name at the last index
    events: set = field(default_factory=set)  # what has happened to it since

    @property
    def is_removed_anywhere(self):
        return self.is_removed or self.is_removed_from_merged


class Library(RuleBasedStateMachine):
    """One engine for each shard indexes the folder, and their stores are merged into `merged`."""

    def __init__(self, home, engines):
        super().__init__()
        self.engines = engines
        self.is_sharded = len(engines) > 1
        self.stores = [engine.store for engine in engines]
        self.root = home / "photos"
        self.merged = home / "merged"
        self.exported = home / "vectors.parquet"
        for folder in (self.root, self.merged, *self.stores):
            shutil.rmtree(folder, ignore_errors=True)
        self.files = {}  # by name
        self.numbers = count(1)
        self.vacated = set()  # the names whose file was deleted since the last index
        self.removed_contents = set()
        self.copied_contents = set()
        self.described_contents = set()  # those that had metadata at the last index
        self.metadata_ever_given = {}  # by content

    @initialize()
    def start(self):
        for name in NAMES[::2]:
            self.create_file(name)
        self.index()
        for pick in range(3):
            self.describe(pick)

    # What happens to the folder.

    @rule(target_pick=picks)
    def add(self, target_pick):
        if name := choose(target_pick, self.free_names()):
            self.create_file(name)

    @rule(pick=picks, target_pick=picks)
    def copy(self, pick, target_pick):
        names = self.names_without("new", "edited")
        names = [name for name in names if self.files[name].content not in self.removed_contents]
        name = choose(pick, names)
        if not name or self.is_sharded:
            return
        file = self.files[name]
        target = choose(target_pick, self.free_names() - {file.indexed_name})
        if not target:
            return
        shutil.copy2(self.root / name, self.make_room(target))
        file.events.add("copied")
        if "imported" in file.events:
            file.events.add("new")
        self.copied_contents.add(file.content)
        self.files[target] = ModelFile(file.content, events={"new"})

    @rule(pick=picks, target_pick=picks, across_disks=st.booleans())
    def move(self, pick, target_pick, across_disks):
        name = choose(pick, self.names_without("new", "edited"))
        if not name:
            return
        target = choose(target_pick, set(NAMES) - {name})
        if target in self.files:
            if not self.may_delete(target):
                return
            self.delete_file(target)
        is_traceable = self.is_only_copy(name) and not self.files[name].is_removed_anywhere
        if across_disks and is_traceable and not self.is_sharded:
            shutil.copy2(self.root / name, self.make_room(target))
            (self.root / name).unlink()
        else:
            (self.root / name).rename(self.make_room(target))
        self.note_move(name, target)

    @rule(pick=picks, other_pick=picks)
    def swap(self, pick, other_pick):
        names = set(self.names_without("new", "edited"))
        one = choose(pick, names)
        other = choose(other_pick, names - {one})
        if not other:
            return
        for old, new in ((one, "spare"), (other, one), ("spare", other)):
            (self.root / old).rename(self.root / new)
            self.note_move(old, new)

    @rule(pick=picks, in_place=st.booleans())
    def edit(self, pick, in_place):
        if in_place:
            names = self.names_without("moved", "new")
        else:
            names = self.names_without("moved", "new", "copied")
        name = choose(pick, [name for name in names if not self.is_bare_copy(name)])
        if not name:
            return
        file = self.files[name]
        file.content = next(self.numbers)
        file.events.add("edited")
        self.metadata_ever_given[file.content] = [file.metadata]
        write = write_photo if in_place else save_photo
        write(self.root / name, file.content)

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
        if name := choose(pick, self.unremoved_names()):
            self.index_paths(self.root, metadata={name: self.give_new_metadata(name)})

    @rule(pick=picks)
    def remove(self, pick):
        self.index()
        if name := choose(pick, self.unremoved_names()):
            for store in self.stores:
                maintenance.remove(store, self.root / name)
            self.files[name].is_removed = True
            self.removed_contents.add(self.files[name].content)

    @rule(pick=picks)
    def remove_from_merged(self, pick):
        self.merge(anew=False)
        if name := choose(pick, filter(self.is_only_copy, self.unremoved_names())):
            maintenance.remove(self.merged, self.root / name)
            self.files[name].is_removed_from_merged = True
            self.removed_contents.add(self.files[name].content)

    @rule(pick=picks)
    def name_a_removed_file(self, pick):
        self.index()
        names = [
            name
            for name, file in self.files.items()
            if file.is_removed and not file.is_removed_from_merged
        ]
        if name := choose(pick, names):
            self.files[name].is_removed = False
            path = str(self.root / name)
            self.index_paths(path, metadata={path: self.give_new_metadata(name)})

    @rule(pick=picks)
    def compact(self, pick):
        stores = [*self.stores, self.merged] if self.merged.exists() else self.stores
        maintenance.compact(stores[pick % len(stores)])

    @rule()
    def export_and_import(self):
        """Replace the store by its export, which has neither removals nor history."""
        self.index()
        if self.removed_contents or self.is_sharded:
            return
        [store] = self.stores
        maintenance.export_vectors(store, self.exported)
        shutil.rmtree(store)
        shutil.rmtree(self.merged, ignore_errors=True)
        assert not maintenance.import_vectors(store, self.exported).failed
        self.check(store)
        for name, file in self.files.items():  # nor can it tell one copy from another
            file.events = {"imported"} if self.is_only_copy(name) else {"new"}

    @rule(anew=st.booleans())
    def merge(self, anew):
        self.index()
        if anew:
            shutil.rmtree(self.merged, ignore_errors=True)
            for file in self.files.values():
                file.is_removed_from_merged = False
        assert not maintenance.merge(self.merged, self.stores).failed
        self.check(self.merged)

    @rule()
    def merge_and_verify(self):
        self.merge(anew=False)
        assert problems(self.merged) == []

    # Checking a store against the model.

    def index_paths(self, paths, **options):
        next_tick()
        for number, engine in enumerate(self.engines):
            shard = f"{number}/{len(self.engines)}"
            assert not engine.index(paths, shard=shard, prune=True, **options).failed
        self.vacated.clear()
        self.described_contents &= {file.content for file in self.files.values()}
        for name, file in self.files.items():
            file.indexed_name = name
            file.events.clear()
            if file.metadata:
                self.described_contents.add(file.content)
            if file.is_removed_anywhere:
                self.removed_contents.add(file.content)
        if not self.is_sharded:
            self.check(self.stores[0])

    def check(self, store):
        with snapshot(store) as reader:
            items = list_items(reader, NO_FILTER, after=0, limit=100)
        found = {os.path.relpath(item.path, self.root): item.metadata for item in items}
        expected = self.files_in(store)
        assert sorted(found) == sorted(expected)
        for name, file in expected.items():
            allowed = [file.metadata]
            if self.is_bare_copy(name):
                allowed += self.metadata_ever_given.get(file.content, [])
            assert found[name] in allowed, name
        for content in self.described_contents - self.removed_contents:
            copies = [found[name] for name, file in expected.items() if file.content == content]
            if copies:
                assert any(copies), "the metadata is on none of the copies"

    def files_in(self, store):
        files = {name: file for name, file in self.files.items() if not file.is_removed}
        if store == self.merged:
            return {name: file for name, file in files.items() if not file.is_removed_from_merged}
        return files

    # Questions to the model.

    def names_without(self, *events):
        return [name for name, file in self.files.items() if file.events.isdisjoint(events)]

    def unremoved_names(self):
        return [name for name, file in self.files.items() if not file.is_removed]

    def free_names(self):
        return set(NAMES) - set(self.files) - self.vacated

    def is_only_copy(self, name):
        return self.files[name].content not in self.copied_contents

    def is_bare_copy(self, name):
        """Say whether it is a copy with no metadata, which gets another copy's when that goes."""
        return not self.files[name].metadata and not self.is_only_copy(name)

    def may_delete(self, name):
        """If a new file has taken its indexed name, that would pass for an edit of it."""
        successor = self.files.get(self.files[name].indexed_name)
        return not (successor and "new" in successor.events)

    # Changes to the folder and the model together.

    def create_file(self, name):
        content = next(self.numbers)
        write_photo(self.root / name, content)
        self.files[name] = ModelFile(content, events={"new"})

    def delete_file(self, name):
        (self.root / name).unlink()
        file = self.files.pop(name)
        self.vacated |= {name, file.indexed_name}

    def note_move(self, old, new):
        self.files[new] = self.files.pop(old)
        self.files[new].events.add("moved")

    def give_new_metadata(self, name):
        file = self.files[name]
        file.metadata = {"row": next(self.numbers)}
        self.metadata_ever_given.setdefault(file.content, []).append(file.metadata)
        return file.metadata

    def make_room(self, name):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        return self.root / name


def choose(pick, names):
    """Return one of some names, or None if there is none."""
    listed = sorted(names)
    return listed[pick % len(listed)] if listed else None


@pytest.mark.slow
@pytest.mark.parametrize("shards", [1, 2])
def test_each_file_keeps_its_presence_and_its_metadata(tiny, tmp_path, monkeypatch, shards):
    if birth_of(str(tmp_path)) is None:
        pytest.skip("this file system does not say when a file was created")
    monkeypatch.setattr("reelvec.pipeline.run.usable_cores", lambda: 1)
    options = settings(
        max_examples=HISTORIES,
        stateful_step_count=25,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],
    )
    with ExitStack() as stack:
        engines = [
            stack.enter_context(Engine(tmp_path / f"shard{number}", model=tiny, frames=1))
            for number in range(shards)
        ]
        run_state_machine_as_test(lambda: Library(tmp_path, engines), settings=options)
