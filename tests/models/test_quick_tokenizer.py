"""The SentencePiece copy of a tokenizer like Gemma's, against the `tokenizers` library."""

import io
import json

import numpy as np
import pytest
import sentencepiece
import transformers

from reelvec.models.card import (
    LOWER_CASE,
    TextFormat,
    portable_tokenizer,
    quick_tokenizer,
    quick_tokenizer_data,
)
from support.texts import awkward_texts, repetitive_texts

FORMAT = TextFormat("tokenizers", length=64, clean=LOWER_CASE)


def train_vocabulary():
    """Return the ids of a small BPE model's pieces."""
    model_file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(awkward_texts() + repetitive_texts(100)),
        model_writer=model_file,
        model_type="bpe",
        byte_fallback=True,
        vocab_size=600,
        eos_piece="<eos>",
        minloglevel=2,
    )
    model = sentencepiece.SentencePieceProcessor(model_proto=model_file.getvalue())
    return {model.id_to_piece(number): number for number in range(len(model))}


@pytest.fixture(scope="module")
def tokenizer_json():
    ids = train_vocabulary()
    pairs = [(piece[:cut], piece[cut:]) for piece in ids for cut in range(1, len(piece))]
    merges = [(left, right) for left, right in pairs if left in ids and right in ids]
    tokenizer = transformers.GemmaTokenizer(ids, merges, add_bos_token=False, add_eos_token=True)
    tokenizer.add_tokens(["<b>", "\n", "\n\n"])
    return tokenizer.backend_tokenizer.to_str().encode()


@pytest.mark.parametrize("texts", [awkward_texts(), repetitive_texts(400)], ids=["mixed", "runs"])
def test_the_copy_gives_the_same_ids(tokenizer_json, texts):
    copy = quick_tokenizer(FORMAT, quick_tokenizer_data(tokenizer_json))
    original = portable_tokenizer(FORMAT, tokenizer_json)
    assert np.array_equal(copy(texts), original(texts))


def test_a_tokenizer_that_lacks_a_merge_has_no_copy(tokenizer_json):
    tokenizer = json.loads(tokenizer_json)
    tokenizer["model"]["merges"].pop()
    assert quick_tokenizer_data(json.dumps(tokenizer).encode()) is None


def test_a_tokenizer_that_normalises_otherwise_has_no_copy(tokenizer_json):
    tokenizer = json.loads(tokenizer_json) | {"normalizer": {"type": "NFKC"}}
    assert quick_tokenizer_data(json.dumps(tokenizer).encode()) is None
