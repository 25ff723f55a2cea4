"""A model's card, which holds all that reelvec needs to know of it besides its weights.

The card says how frames are resized and how texts become token ids. With it, and with the copy of
the tokenizer that is built here, a run needs neither torch nor transformers, which take seconds
to import. `loading` compares that copy with the library's tokenizer, id for id, before it is used.

SigLIP2's tokenizer, which is Gemma's, has 256,000 pieces. The `tokenizers` library takes over a
second and 300 MB to load them, so that tokenizer also has a *quick copy*, on SentencePiece.
"""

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

from reelvec.media.preprocess import Preprocess

Tokenize = Callable[[Sequence[str]], NDArray[np.int64]]  # N texts to padded ids [N, length]
LOWER_CASE = "lower_case"  # the name of a text cleaner that changes nothing but the case
_Encode = Callable[[str], list[int]]  # a cleaned text to its ids, with no padding

CARD_FILE = "card.json"
TOKENIZER_FILE = "tokenizer"  # beside a card: the data of its tokenizer's copy
QUICK_TOKENIZER_FILE = "quick-tokenizer"  # and of the quick copy, if there is one

_GEMMA_NORMALIZER = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_GEMMA_END = "<eos>"
_FIRST_BYTE = "<0x00>"  # of the 256 pieces that spell a character which has no piece
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_OPEN_CLIP_CLEANERS: dict[str, Callable[[str], str]] = {
    "whitespace": lambda text: " ".join(text.split()),
    "lower": lambda text: " ".join(text.split()).lower(),
    "canonicalize": lambda text: _bare_words(text.replace("_", " ")),
}


@dataclass(frozen=True)
class TextFormat:
    """How a text becomes the token ids that a text tower takes.

    Attributes:
        kind: What runs the tokenizer's copy: the `tokenizers` library, or SentencePiece for
            "siglip". With "own" there is no faithful copy, and the model's library is used.
        length: The number of ids that each text is cut or padded to.
        pad_id: The id that pads a short text.
        clean: The text cleaner that runs first: `LOWER_CASE`, or the name of one of open_clip's.
    """

    kind: Literal["tokenizers", "siglip", "own"]
    length: int
    pad_id: int = 0
    clean: str | None = None

    @property
    def is_siglip(self) -> bool:
        """Whether the format alone shows that the model is SigLIP or SigLIP2."""
        return self.kind == "siglip" or self.clean == LOWER_CASE


@dataclass(frozen=True)
class ModelCard:
    """The description of an embedding model, as the model cache and each store keep it.

    Attributes:
        name: The model's canonical name.
        pinned_name: The name with the hub revision that was loaded, where there is one.
        fingerprint: A key of the files that `name` stood for when the card was made.
        space: A hash of the weights and the architecture. Vectors compare only within one space.
        dimension: The number of values in a vector.
        preprocess: How a frame is resized, cropped and normalised.
        text: How a text becomes token ids.
    """

    name: str
    pinned_name: str
    fingerprint: str
    space: str
    dimension: int
    preprocess: Preprocess
    text: TextFormat

    @property
    def recipe(self) -> str:
        """All that decides a frame's vector, as JSON. Every exact backend shares it."""
        return self.recipe_for("exact")

    def recipe_for(self, preset: str) -> str:
        """Return the recipe of the vectors that are made under a preset."""
        parts = {"space": self.space, "preprocess": asdict(self.preprocess), "preset": preset}
        return json.dumps(parts, sort_keys=True)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "ModelCard":
        fields: dict[str, Any] = json.loads(text)
        preprocess = fields["preprocess"]
        preprocess["mean"] = tuple(preprocess["mean"])
        preprocess["std"] = tuple(preprocess["std"])
        fields["preprocess"] = Preprocess(**preprocess)
        fields["text"] = TextFormat(**fields["text"])
        return cls(**fields)


def read_card(folder: Path) -> ModelCard:
    return ModelCard.from_json((folder / CARD_FILE).read_text(encoding="utf-8"))


def portable_tokenizer(text_format: TextFormat, data: bytes) -> Tokenize:
    """Build the torch-free copy of a tokenizer.

    `data` is a tokenizer.json or, for the kind "siglip", a SentencePiece model. Raises `KeyError`
    for a text cleaner that has no copy here.
    """
    if text_format.kind == "siglip":
        return _cleaned_and_padded(text_format, _siglip_encoder(data, text_format.length))
    return _cleaned_and_padded(text_format, _tokenizers_encoder(data, text_format.length))


def quick_tokenizer(text_format: TextFormat, data: bytes) -> Tokenize:
    """Build the quick copy of a tokenizer, from what `quick_tokenizer_data` gave."""
    from sentencepiece import SentencePieceProcessor

    header, _, model = data.partition(b"\n")
    added_ids: dict[str, int] = json.loads(header)
    pieces = SentencePieceProcessor(model_proto=model)
    longest_first = sorted(added_ids, key=len, reverse=True)
    added_token = re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    def encode(text: str) -> list[int]:
        ids: list[int] = []
        for part in added_token.split(text):
            ids += [added_ids[part]] if part in added_ids else pieces.encode(part)
        return [*ids[: text_format.length - 1], added_ids[_GEMMA_END]]

    return _cleaned_and_padded(text_format, encode)


def quick_tokenizer_data(tokenizer_json: bytes) -> bytes | None:
    """Convert a tokenizer.json for `quick_tokenizer`. Return None unless it is like Gemma's.

    The result is a line of JSON and then a SentencePiece model. The line has the ids of the added
    tokens, such as "<eos>", which are cut out of a text before the rest is split into pieces.
    """
    tokenizer = json.loads(tokenizer_json)
    bpe = tokenizer["model"]
    added_ids = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    is_like_gemma = (
        bpe["type"] == "BPE"
        and bpe["byte_fallback"]
        and tokenizer["normalizer"] == _GEMMA_NORMALIZER
        and _GEMMA_END in added_ids
        and _FIRST_BYTE in bpe["vocab"]
        and _merges_every_pair(bpe)
    )
    if not is_like_gemma:
        return None
    return json.dumps(added_ids).encode() + b"\n" + _sentencepiece_model(bpe)


def _merges_every_pair(bpe: dict[str, Any]) -> bool:
    """Say whether a BPE model merges any two pieces that spell a third, as SentencePiece does."""
    vocabulary = bpe["vocab"]
    pair_count = sum(
        piece[:cut] in vocabulary and piece[cut:] in vocabulary
        for piece in vocabulary
        for cut in range(1, len(piece))
    )
    return pair_count == len(bpe["merges"])


def _sentencepiece_model(bpe: dict[str, Any]) -> bytes:
    """Serialise a tokenizer.json's BPE model as SentencePiece's, with the same ids."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec

    model = ModelProto()
    model.trainer_spec.model_type = TrainerSpec.BPE
    model.trainer_spec.byte_fallback = True
    model.normalizer_spec.add_dummy_prefix = False
    model.normalizer_spec.remove_extra_whitespaces = False

    ids = bpe["vocab"]
    # Of the merges that are possible, SentencePiece makes the one whose result scores highest.
    scores = {left + right: -rank for rank, (left, right) in enumerate(bpe["merges"])}
    for piece in sorted(ids, key=ids.get):
        model.pieces.add(piece=piece, score=scores.get(piece, 0))
    model.pieces[ids[bpe["unk_token"]]].type = ModelProto.SentencePiece.UNKNOWN
    for byte in range(256):
        byte_piece = model.pieces[ids[_FIRST_BYTE] + byte]
        byte_piece.piece = f"<0x{byte:02X}>"  # the tokenizer.json spells <0x09> as a tab
        byte_piece.type = ModelProto.SentencePiece.BYTE
    return bytes(model.SerializeToString())


def _cleaned_and_padded(text_format: TextFormat, encode: _Encode) -> Tokenize:
    clean = _text_cleaner(text_format.clean)

    def tokenize(texts: Sequence[str]) -> NDArray[np.int64]:
        ids = np.full((len(texts), text_format.length), text_format.pad_id, np.int64)
        for row, text in zip(ids, texts, strict=True):
            tokens = encode(clean(text))
            row[: len(tokens)] = tokens
        return ids

    return tokenize


def _text_cleaner(name: str | None) -> Callable[[str], str]:
    if name is None:
        return str
    if name == LOWER_CASE:
        return str.lower
    import ftfy

    finish = _OPEN_CLIP_CLEANERS[name]

    def clean_as_open_clip_does(text: str) -> str:
        mended = ftfy.fix_text(text)
        return finish(html.unescape(html.unescape(mended)))

    return clean_as_open_clip_does


def _bare_words(text: str) -> str:
    """Return a text in lower case, with no punctuation and with single spaces."""
    return " ".join(text.translate(_NO_PUNCTUATION).lower().split())


def _tokenizers_encoder(data: bytes, length: int) -> _Encode:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_buffer(data)
    tokenizer.no_padding()
    tokenizer.enable_truncation(length)
    return lambda text: list(tokenizer.encode(text).ids)


def _siglip_encoder(data: bytes, length: int) -> _Encode:
    """Follow transformers' `SiglipTokenizer` step by step, on SentencePiece alone.

    SigLIP's tokenizer.json will not do: it keeps "/", "<" and ">", which the real tokenizer drops.
    """
    from sentencepiece import SentencePieceProcessor

    pieces = SentencePieceProcessor(model_proto=data)
    special_ids = {name: pieces.piece_to_id(name) for name in ("</s>", "<unk>")}
    end_id = special_ids["</s>"]
    space_id = pieces.piece_to_id("▁")
    # A throwaway first word keeps SentencePiece from adding a space of its own.
    throwaway = "<unk>"
    throwaway_length = len(pieces.encode(throwaway))

    def encode(text: str) -> list[int]:
        ids: list[int] = []
        for part in re.split("(</s>|<unk>)", "▁" + text.replace("▁", " ")):
            if part in special_ids:
                if ids == [space_id]:
                    ids.clear()
                ids.append(special_ids[part])
            else:
                words = " ".join(part.lower().translate(_NO_PUNCTUATION).split())
                ids += pieces.encode(throwaway + words)[throwaway_length:]
        ids = ids[: length - 1]
        if ids[-1:] != [end_id]:
            ids.append(end_id)
        return ids

    return encode
