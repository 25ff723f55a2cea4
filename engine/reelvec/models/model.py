"""A named model whose card and tokenizer come from the cache, and whose weights load on demand."""

import threading
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from reelvec.errors import ModelError
from reelvec.machine import cache_folder
from reelvec.models.card import ModelCard
from reelvec.models.names import canonical_name, fingerprint
from reelvec.models.sources import find_source
from reelvec.models.tokenizer import Tokenize, portable_tokenizer
from reelvec.progress import Progress
from reelvec_export import cache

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
            return self.load().own_tokenize
        form = _read_card(folder).text
        if form.kind == "own":
            return self.load().own_tokenize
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

        folder = cached(_CARDS, fingerprint(name), describe, force)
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
    return _read_card(folder) if cache.is_whole(folder) else None


def cached(
    kind: str, key: str, build: Callable[[Path], None], force: bool = False, prefix: str = ""
) -> Path:
    """Return a folder of the model cache, after building it if it is missing or damaged."""
    try:
        folder = cache_folder() / CACHE_VERSION / kind / key
        return cache.ensure(folder, build, force=force, prefix=prefix)
    except OSError as error:
        raise CacheError(
            f"cannot write to the model cache {cache_folder()}: {error.strerror or error}; "
            "free some space, or set REELVEC_CACHE to another folder"
        ) from error
