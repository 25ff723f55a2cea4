"""Which model, preset and frame count apply: those named, or the store's, or the defaults."""

import threading
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import cast

from reelvec.media.sampling import DEFAULT_FRAMES, Sampling
from reelvec.models.model import EmbeddingModel
from reelvec.models.names import DEFAULT_MODEL
from reelvec.progress import Progress
from reelvec.runtimes.encoder import Encoder
from reelvec.runtimes.selection import Preset, Request
from reelvec.store.reader import snapshot_if_any
from reelvec.store.records import StoreSettings


@dataclass(eq=False)
class EncoderLoader:
    """Keeps the `Encoder` that suits a store, whose settings another process may change.

    `model`, `frames` and `preset` are what the user named. Threads may share a loader.
    """

    store: Path | None
    progress: Progress
    request: Request = field(default_factory=Request)
    model: str | None = None
    frames: int | None = None
    preset: Preset | None = None

    def __post_init__(self) -> None:
        self._encoder: Encoder | None = None
        self._lock = threading.Lock()

    def unload(self) -> None:
        with self._lock:
            self._encoder = None

    def keep_texts_apart(self) -> None:
        """Load the model anew when it is next needed, with `Request.texts_apart`."""
        self.request = replace(self.request, texts_apart=True)
        self.unload()

    def current(self) -> Encoder:
        """Return the encoder for the store as it is now."""
        with snapshot_if_any(self.store) as reader:
            return self.for_settings(reader.settings() if reader else None)

    def latest(self) -> Encoder:
        """Return the encoder that was last used. The store is opened only if none has been."""
        return self._encoder or self.current()

    def for_settings(self, settings: StoreSettings | None) -> Encoder:
        """Return the encoder for a store's settings. Raises if it was built with another model."""
        preset = self._preset(settings)
        with self._lock:
            if self._encoder is None or self._encoder.request.preset != preset:
                model = self._encoder.model if self._encoder else self._find_model(settings)
                self._encoder = Encoder(model, replace(self.request, preset=preset), self.progress)
            encoder = self._encoder
        if settings and self.store:
            settings.check_space(encoder.card, self.store)
        return encoder

    def sampling(self, settings: StoreSettings | None) -> Sampling:
        frames = self.frames or (settings.frames if settings else DEFAULT_FRAMES)
        return Sampling(frames, fast=self._preset(settings) == "fast")

    def _preset(self, settings: StoreSettings | None) -> Preset:
        return self.preset or cast(Preset, settings.preset if settings else "exact")

    def _find_model(self, settings: StoreSettings | None) -> EmbeddingModel:
        stored_card = settings.card if settings else None
        name = self.model or (stored_card.name if stored_card else DEFAULT_MODEL)
        return EmbeddingModel(name, self.progress, stored_card)
