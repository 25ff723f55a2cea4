"""A named embedding model, and the cache on disk that lets it start without its weights.

Loading weights takes seconds, so what is derived from them is kept in the model cache: the card
and tokenizer here, and the ONNX exports, TensorRT engines and trial verdicts of `runtimes`. Each
entry is a folder with a list of checksums. It appears whole or not at all, and is built again if
it is found damaged. An exported model brings its card and towers with it: see `exported`.
"""

import logging
import shutil
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from reelvec.errors import ModelError
from reelvec.models.card import (
    CARD_FILE,
    QUICK_TOKENIZER_FILE,
    TOKENIZER_FILE,
    ModelCard,
    Tokenize,
    portable_tokenizer,
    quick_tokenizer,
    read_card,
)
from reelvec.models.checksums import CHECKSUMS, is_whole, seal
from reelvec.models.exported import ExportedModel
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


class EmbeddingModel:
    """A named embedding model, whose weights are loaded only when something needs them.

    Its card and tokenizer come from the model cache. A hub id stays at the revision that was first
    loaded, until `refresh`. Threads may share it.

    Attributes:
        name: The model's canonical name.
        exported: Its files, if it is a folder from `reelvec export`. That has no weights to load.
    """

    def __init__(self, name: str, progress: Progress, known: ModelCard | None = None) -> None:
        """`known` is a card kept elsewhere, as in a store. It is used if it still fits `name`."""
        self.name = canonical_name(name)
        self.exported = ExportedModel.find(self.name)
        self._progress = progress
        self._lock = threading.RLock()
        self._loaded: LoadedModel | None = None
        self._card: ModelCard | None = None
        if known and known.name == self.name and known.fingerprint == fingerprint(self.name):
            self._card = known

    @property
    def card(self) -> ModelCard:
        """The model's card. On a model's first use, the weights are loaded to make it."""
        with self._lock:
            if self._card is None and self.exported:
                self._card = self.exported.card()
            if self._card is None:
                try:
                    self._card = read_card(self._card_folder(self.name))
                except CacheError:
                    earlier = _earlier_card(self.name)
                    if earlier is None:
                        raise
                    self._card = earlier
            return self._card

    @property
    def has_been_used(self) -> bool:
        """Whether the model cache has its card, which means that it has been downloaded."""
        return (cache_folder() / CACHE_VERSION / _CARDS / fingerprint(self.name)).exists()

    @cached_property
    def tokenize(self) -> Tokenize:
        """The function from texts to padded token ids.

        It follows the text rules of the cached card, since a card that a store kept may be older.
        """
        try:
            folder = self.card_folder()
        except CacheError:  # a search must not need a disk to write to
            return self.load().original_tokenize
        text_format = read_card(folder).text
        if text_format.kind == "own":
            return self.load().original_tokenize
        if (folder / QUICK_TOKENIZER_FILE).exists():
            return quick_tokenizer(text_format, (folder / QUICK_TOKENIZER_FILE).read_bytes())
        return portable_tokenizer(text_format, (folder / TOKENIZER_FILE).read_bytes())

    def card_folder(self) -> Path:
        """Return the folder that has the card and the tokenizer's copy."""
        if self.exported:
            return self.exported.card_folder()
        return self._card_folder(self.card.pinned_name)

    def load(self) -> "LoadedModel":
        """Return the torch model, which stays in memory until `unload`."""
        with self._lock:
            return self._load(self._card.pinned_name if self._card else self.name)

    def unload(self) -> None:
        """Let go of the weights. They are loaded again if they are needed."""
        self._loaded = None

    def refresh(self) -> None:
        """Read the model again, at its newest revision."""
        with self._lock:
            self._card = None
            self._loaded = None
            if not self.exported:
                self._card_folder(self.name, force=True)

    def _load(self, name: str) -> "LoadedModel":
        with self._lock:
            if self._loaded is not None:
                return self._loaded
            if self.exported:
                raise ModelError(
                    f"{self.name} is an export, and this needs the model's own code: name the "
                    "model that it came from, with reelvec's cpu extra or its gpu extra installed"
                )
            require_torch(f"the model {self.name!r}", "name a folder from `reelvec export`")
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
            return loaded

    def _card_folder(self, name: str, force: bool = False) -> Path:
        """Return the cache entry with the card and the tokenizer, after making it if need be."""

        def write_card(folder: Path) -> None:
            loaded = self._load(name if force else _as_first_loaded(name))
            card = replace(loaded.card, name=name, fingerprint=fingerprint(name))
            (folder / CARD_FILE).write_text(card.to_json(), encoding="utf-8")
            (folder / TOKENIZER_FILE).write_bytes(loaded.tokenizer_data)
            if loaded.quick_copy:
                (folder / QUICK_TOKENIZER_FILE).write_bytes(loaded.quick_copy)

        folder = cached_folder(_CARDS, fingerprint(name), write_card, force)
        # A store asks by the pinned name, and should not have to load the model for that.
        loaded = self._loaded
        if loaded and loaded.card.pinned_name != name:
            self._card_folder(loaded.card.pinned_name, force)
        return folder


def require_torch(what: str, alternative: str | None = None) -> None:
    """Raise `ModelError`, with what to install, unless torch and transformers are installed."""
    for module in ("torch", "transformers"):
        if not find_spec(module):
            advice = "install reelvec with its cpu extra or its gpu extra"
            if alternative:
                advice += f", or {alternative}"
            raise ModelError(f"{what} needs {module}: {advice}")


def _as_first_loaded(name: str) -> str:
    """Return a name with the revision at which an earlier card pinned it, if there is one."""
    earlier = _earlier_card(name)
    return earlier.pinned_name if earlier else name


def _earlier_card(name: str) -> ModelCard | None:
    """Return the card that an earlier version of reelvec cached, if there is one."""
    folder = cache_folder() / CACHE_VERSION / _EARLIER_CARDS / fingerprint(name)
    return read_card(folder) if is_whole(folder) else None


def cached_folder(
    kind: str,
    key: str,
    build: Callable[[Path], None],
    force: bool = False,
    unchecked: tuple[str, ...] = (),
) -> Path:
    """Return an entry of the model cache, after building it if it is missing or damaged.

    Of several processes that want an entry, one builds it and the others wait.

    Args:
        kind: The folder that holds entries of this kind, such as "onnx".
        key: The entry's name, which must change with all that decides its content.
        build: Fills an empty folder. If it fails, the cache stays as it was.
        force: Build the entry even if it is whole.
        unchecked: How the names of some files start, which the caller checks or does not read.
    """
    try:
        folder = cache_folder() / CACHE_VERSION / kind / key
        if not force and is_whole(folder, unchecked):
            return folder
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if not force and is_whole(folder, unchecked):  # another process has just built it
                return folder
            if not force and (folder / CHECKSUMS).exists():
                logging.getLogger(__name__).warning("%s is damaged, and is made again", folder)
            _build_atomically(folder, build)
        return folder
    except OSError as error:
        raise CacheError(
            f"cannot write to the model cache {cache_folder()}: {error.strerror or error}; "
            "free some space, or set REELVEC_CACHE to another folder"
        ) from error


def _build_atomically(folder: Path, build: Callable[[Path], None]) -> None:
    draft = Path(f"{folder}.partial")
    shutil.rmtree(draft, ignore_errors=True)  # left by a killed build
    draft.mkdir()
    try:
        build(draft)
        seal(draft)
        shutil.rmtree(folder, ignore_errors=True)
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
