"""Texts that tokenizers disagree on."""

import random
import string

_PIECES = [
    *string.punctuation,
    *"  \t\n\u00a0\u3000▁",
    *["dog", "The", "NASA", "it's", "I'LL", "3.14", "42", "naïve", "ÉCOLE", "ß", "İ", "ΟΣ", "ﬁ"],
    *["e\u0301", "视频", "犬が走る", "한국어", "。", "，", "ＡＢ", "🐕", "&amp;", "</s>", "<unk>"],
]


def awkward_texts(count=400):
    """Return some fixed hard cases, and `count` random mixtures of hard pieces."""
    rng = random.Random(0)
    mixed = ["".join(rng.choices(_PIECES, k=rng.randint(1, 14))) for _ in range(count)]
    marks = [f"A{mark}b {mark}" for mark in string.punctuation]
    return ["AC/DC concert", "", "word " * 300, *marks, *mixed]
