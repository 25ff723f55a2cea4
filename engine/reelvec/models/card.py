"""Everything that reelvec needs to know about a model besides its weights."""

import json
from dataclasses import asdict, dataclass
from typing import Any, Literal

from reelvec.media.preprocess import Preprocess

LOWER_CASE = "lower_case"  # a text cleaner that changes nothing but the case


@dataclass(frozen=True)
class TextFormat:
    """How text becomes the `length` token ids that the text tower takes."""

    kind: Literal["tokenizers", "siglip", "own"]  # "own" has no torch-free copy
    length: int
    pad_id: int = 0
    clean: str | None = None  # `LOWER_CASE`, or the name of an open_clip text cleaner


@dataclass(frozen=True)
class ModelCard:
    """`space` hashes the weights and the architecture: vectors compare only within one space."""

    name: str
    pinned_name: str  # with the hub revision, where there is one
    fingerprint: str  # of `name`, when the card was made
    space: str
    dimension: int
    preprocess: Preprocess
    text: TextFormat

    @property
    def recipe(self) -> str:
        """All that decides a frame's vector, as JSON. Every exact backend shares it."""
        return self.recipe_for("exact")

    def recipe_for(self, preset: str) -> str:
        parts = {"space": self.space, "preprocess": asdict(self.preprocess), "preset": preset}
        return json.dumps(parts, sort_keys=True)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "ModelCard":
        fields: dict[str, Any] = json.loads(text)
        pixels = fields["preprocess"]
        pixels |= {"mean": tuple(pixels["mean"]), "std": tuple(pixels["std"])}
        fields |= {"preprocess": Preprocess(**pixels), "text": TextFormat(**fields["text"])}
        return cls(**fields)
