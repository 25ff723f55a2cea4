"""Texts that tokenizers disagree on."""

import random
import string

_PIECES = [
    *string.punctuation,
    *"  \t\n\u00a0\u3000▁",
    *["dog", "The", "NASA", "it's", "I'LL", "3.14", "42", "naïve", "ÉCOLE", "ß", "İ", "ΟΣ", "ﬁ"],
    *["e\u0301", "视频", "犬が走る", "한국어", "。", "，", "ＡＢ", "🐕", "&amp;", "</s>", "<unk>"],
]

# What Gemma's tokenizer takes as tokens of their own, and what can be merged in several ways.
_GEMMA_PIECES = ["<eos>", "<pad>", "<b>", "<0x41>", *" \t\n\0.-=!a▁", "ha", "哈", "\U000e0041"]


def awkward_texts(count=400):
    """Return some fixed hard cases, and `count` random mixtures of hard pieces."""
    rng = random.Random(0)
    mixed = ["".join(rng.choices(_PIECES, k=rng.randint(1, 14))) for _ in range(count)]
    marks = [f"A{mark}b {mark}" for mark in string.punctuation]
    return ["AC/DC concert", "", "word " * 300, *marks, *mixed]


def repetitive_texts(count):
    """Return random mixtures of runs, such as "hahaha....", and of Gemma's added tokens."""
    rng = random.Random(0)
    runs = [piece * length for piece in _GEMMA_PIECES for length in (1, 2, 3, 5, 7, 12, 40)]
    return ["".join(rng.choices(runs, k=3)) for _ in range(count)]
