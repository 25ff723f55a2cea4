"""A model's tokenizer without torch or transformers, which take seconds to import.

`loading` compares each copy with the original, id for id, before it is used.
"""

import html
import re
import string
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from reelvec.models.card import LOWER_CASE, TextFormat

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
