"""A named model whose card and tokenizer come from the cache, and whose weights load on demand."""

import hashlib
import json
import logging
import os
import shutil
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock
from xxhash import xxh3_64

from reelvec.errors import ModelError
from reelvec.models.card import ModelCard, Tokenize, portable_tokenizer
from reelvec.models.names import canonical_name, find_source, fingerprint
from reelvec.progress import Progress
from reelvec.system import cache_folder

if TYPE_CHECKING:
    from reelvec.models.loading import LoadedModel

CACHE_VERSION = "v1"  # raise it when cards, tokenizers or exported graphs change their meaning
_CARDS = "cards-2"
_EARLIER_CARDS = "cards"  # their text rules are incomplete, but they still pin a revision


class CacheError(ModelError):
    """The model cache cannot be written."""


class Model:
    """A hub id stays at the revision that was first loaded, until `refresh`."""

    def __init__(self, name: str, progress: Progress, known: ModelCard | None = None) -> None:
        """`known` is a card kept elsewhere. It is used if it still describes `name`."""
        self.name = canonical_name(name)
        self._progress = progress
        self._lock = threading.RLock()
        self._loaded: LoadedModel | None = None
        self._card: ModelCard | None = None
        if known and known.name == self.name and known.fingerprint == fingerprint(self.name):
            self._card = known

    @property
    def card(self) -> ModelCard:
        with self._lock:
            if self._card is None:
                try:
                    self._card = _read_card(self._described(self.name))
                except CacheError:
                    if (earlier := _earlier_card(self.name)) is None:
                        raise
                    self._card = earlier
            return self._card

    @cached_property
    def tokenize(self) -> Tokenize:
        """The text rules are the cache's: a card that a store has kept may be older."""
        try:
            folder = self._described(self.card.pinned_name)
        except CacheError:  # a search must not need a disk to write to
            return self.load().library_tokenize
        form = _read_card(folder).text
        if form.kind == "own":
            return self.load().library_tokenize
        return portable_tokenizer(form, (folder / "tokenizer").read_bytes())

    def load(self) -> "LoadedModel":
        """Return the torch model, which stays in memory until `unload`."""
        with self._lock:
            return self._load(self._card.pinned_name if self._card else self.name)

    def _load(self, name: str) -> "LoadedModel":
        with self._lock:
            if self._loaded is None:
                source = find_source(name)
                with self._progress.stage(f"Loading {self.name}", 1, "model") as advance:
                    from reelvec.models.loading import load_model

                    loaded = load_model(name, source)
                    advance(1)
                if self._card and loaded.card.recipe != self._card.recipe:
                    raise ModelError(
                        f"model {self.name!r} has changed since it was first used; "
                        "run `reelvec export --force` with it, and index into a new store"
                    )
                self._loaded = loaded
            return self._loaded

    def unload(self) -> None:
        self._loaded = None

    def refresh(self) -> None:
        """Read the model again, at its newest revision."""
        with self._lock:
            self._card = self._loaded = None
            self._described(self.name, force=True)

    def _described(self, name: str, force: bool = False) -> Path:
        def describe(folder: Path) -> None:
            loaded = self._load(name if force else _as_first_loaded(name))
            card = replace(loaded.card, name=name, fingerprint=fingerprint(name))
            (folder / "card.json").write_text(card.to_json(), encoding="utf-8")
            (folder / "tokenizer").write_bytes(loaded.tokenizer_data)

        folder = cached_folder(_CARDS, fingerprint(name), describe, force)
        # A store asks by the pinned name, and should not have to load the model for that.
        if self._loaded and (pinned := self._loaded.card.pinned_name) != name:
            self._described(pinned, force)
        return folder


def _read_card(folder: Path) -> ModelCard:
    return ModelCard.from_json((folder / "card.json").read_text(encoding="utf-8"))


def _as_first_loaded(name: str) -> str:
    """Return a name with the revision at which an earlier card pinned it, if there is one."""
    earlier = _earlier_card(name)
    return earlier.pinned_name if earlier else name


def _earlier_card(name: str) -> ModelCard | None:
    folder = cache_folder() / CACHE_VERSION / _EARLIER_CARDS / fingerprint(name)
    return _read_card(folder) if is_whole(folder) else None


def cached_folder(
    kind: str, key: str, build: Callable[[Path], None], force: bool = False, prefix: str = ""
) -> Path:
    """Return a folder of the model cache, after building it if it is missing or damaged."""
    try:
        folder = cache_folder() / CACHE_VERSION / kind / key
        return ensure(folder, build, force=force, prefix=prefix)
    except OSError as error:
        raise CacheError(
            f"cannot write to the model cache {cache_folder()}: {error.strerror or error}; "
            "free some space, or set REELVEC_CACHE to another folder"
        ) from error


# MERGED: Folders of derived files that appear whole or not at all.

_MANIFEST = "checksums.json"


def is_whole(folder: Path, prefix: str = "") -> bool:
    """Say whether `folder` was finished, and its files that start with `prefix` are unchanged."""
    try:
        sums = json.loads((folder / _MANIFEST).read_bytes()).items()
        return all(_checksum(folder / name) == own for name, own in sums if name.startswith(prefix))
    except (OSError, ValueError, AttributeError):
        return False


def ensure(
    folder: Path, build: Callable[[Path], None], *, force: bool = False, prefix: str = ""
) -> Path:
    """Return `folder`, after having `build` fill a stand-in for it unless it is whole already.

    Of several processes, one builds and the others wait. If `build` fails, nothing changes.
    """
    if not force and is_whole(folder, prefix):
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if force or not is_whole(folder, prefix):
            if not force and (folder / _MANIFEST).exists():
                logging.getLogger(__name__).warning("%s is damaged, and is made again", folder)
            draft = Path(f"{folder}.partial")
            shutil.rmtree(draft, ignore_errors=True)  # left by a killed build
            draft.mkdir()
            try:
                build(draft)
                _seal(draft)
                shutil.rmtree(folder, ignore_errors=True)
                draft.rename(folder)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
    return folder


def _seal(folder: Path) -> None:
    sums = {file.name: _checksum(file) for file in folder.iterdir()}
    (folder / _MANIFEST).write_text(json.dumps(sums), encoding="utf-8")
    for file in folder.iterdir():
        with file.open("r+b") as handle:
            os.fsync(handle.fileno())


def _checksum(path: Path) -> str:
    """It is fast enough to run whenever a tower is loaded: about 7 GB/s."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxh3_64).hexdigest()
