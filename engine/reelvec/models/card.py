"""Everything that reelvec needs to know about a model besides its weights."""

import html
import json
import re
import string
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from reelvec.errors import InputError, first_line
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


# MERGED: A model's tokenizer without torch or transformers, which take seconds to import.
# MERGED:
# MERGED: `loading` compares each copy with the original, id for id, before it is used.
# MERGED:

Tokenize = Callable[[Sequence[str]], NDArray[np.int64]]  # N texts to [N, length]

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_OPEN_CLIP_CLEANERS: dict[str, Callable[[str], str]] = {
    "whitespace": lambda text: " ".join(text.split()),
    "lower": lambda text: " ".join(text.split()).lower(),
    "canonicalize": lambda text: _canonical(text.replace("_", " ")),
}


def portable_tokenizer(form: TextFormat, data: bytes) -> Tokenize:
    """`data` is a tokenizer.json or, for the kind "siglip", a SentencePiece model."""
    encode = (_siglip if form.kind == "siglip" else _tokenizers)(data, form.length)
    clean = _cleaner(form.clean)

    def tokenize(texts: Sequence[str]) -> NDArray[np.int64]:
        ids = np.full((len(texts), form.length), form.pad_id, np.int64)
        for row, text in zip(ids, texts, strict=True):
            tokens = encode(clean(text))
            row[: len(tokens)] = tokens
        return ids

    return tokenize


def _canonical(text: str) -> str:
    return " ".join(text.translate(_NO_PUNCTUATION).lower().split())


def _cleaner(name: str | None) -> Callable[[str], str]:
    if name is None:
        return str
    if name == LOWER_CASE:
        return str.lower
    import ftfy

    finish = _OPEN_CLIP_CLEANERS[name]
    return lambda text: finish(html.unescape(html.unescape(ftfy.fix_text(text))))


def _tokenizers(data: bytes, length: int) -> Callable[[str], list[int]]:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_buffer(data)
    tokenizer.no_padding()
    tokenizer.enable_truncation(length)
    return lambda text: list(tokenizer.encode(text).ids)


def _siglip(data: bytes, length: int) -> Callable[[str], list[int]]:
    """SigLIP's tokenizer.json keeps "/", "<" and ">", which its real tokenizer drops."""
    from sentencepiece import SentencePieceProcessor

    pieces = SentencePieceProcessor(model_proto=data)
    special = {name: pieces.piece_to_id(name) for name in ("</s>", "<unk>")}
    end, lead = special["</s>"], len(pieces.encode("<unk>"))
    lone_space = [pieces.piece_to_id("▁")]

    def encode(text: str) -> list[int]:
        ids: list[int] = []
        for part in re.split("(</s>|<unk>)", "▁" + text.replace("▁", " ")):
            if part in special:
                if ids == lone_space:
                    ids.clear()
                ids.append(special[part])
            else:
                # A throwaway first word keeps SentencePiece from adding a space of its own.
                words = " ".join(part.lower().translate(_NO_PUNCTUATION).split())
                ids += pieces.encode("<unk>" + words)[lead:]
        ids = ids[: length - 1]
        return ids if ids[-1:] == [end] else [*ids, end]

    return encode


def recipe_of(
    card: ModelCard, image_onnx: str | None = None, decoder: str = "auto", preset: str = "exact"
) -> str:
    """Options that may not be exact get recipes of their own, which never serve an exact run."""
    parts = json.loads(card.recipe_for(preset))
    if decoder == "dali":
        parts["decoder"] = decoder
    if image_onnx is not None:
        from reelvec_export.onnx import onnx_digest

        try:
            parts["image"] = onnx_digest(Path(image_onnx))
        except (OSError, ValueError) as error:
            cause = first_line(error)
            raise InputError(f"cannot read the image tower {image_onnx}: {cause}") from error
    return json.dumps(parts, sort_keys=True)
