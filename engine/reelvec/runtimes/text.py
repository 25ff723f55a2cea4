"""Encoding texts as unit vectors, by the cheapest exact way that the model's text tower allows.

`TextEncoder` pads every text to the model's length, which any tower can take. In a causal tower a
token depends only on those before it, so `PackedTextEncoder` computes no padding, and tokens with
which several texts start only once. `pack` lays the texts out for that.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from reelvec.errors import ModelError
from reelvec.models.model import EmbeddingModel
from reelvec.progress import Advance
from reelvec_kernels import unit_length

Tokens = tuple[int, ...]  # the token ids of a text or of a part of one, with no padding

PADDED_BATCH = 16
_ANSWER_BLOCK = 32  # slots
_TOKENS_PER_CALL = {"cpu": 2048, "cuda": 1 << 16}
_TYPICAL_TOKENS_PER_TEXT = 16
_NO_PARENT = -1


@dataclass(frozen=True)
class Packing:
    """Token sequences as prefix trees, in blocks that have equally many slots.

    A slot holds one token. Sequences that start alike share those slots, and each lies within one
    block, so attention need not look outside a block.

    Attributes:
        tokens: Each slot's token id, [blocks, size].
        positions: Each token's position in its sequence, [blocks, size].
        sees: For each slot, which slots of its block lead up to it, itself included,
            [blocks, size, size].
        ends: For each sequence, the slot of its last token, counted over all the blocks.
    """

    tokens: NDArray[np.int64]
    positions: NDArray[np.int64]
    sees: NDArray[np.bool_]
    ends: NDArray[np.int64]


class _TokenEncoder(Protocol):
    """A text tower that takes padded token ids, such as any `Runtime`."""

    def encode_tokens(self, ids: NDArray[np.int64]) -> NDArray[np.float32]: ...


class _CausalEncoder(_TokenEncoder, Protocol):
    """A text tower that also takes prefixes and packed endings: see `_torch.CausalTower`."""

    device: Any

    def trim(self, ids: NDArray[np.int64]) -> list[Tokens]: ...

    def encode(self, prefixes: Sequence[Tokens], endings: Packing) -> Any: ...


class TextEncoder:
    """A text tower that takes each text whole, padded to the model's length."""

    def __init__(self, model: EmbeddingModel, tower: _TokenEncoder, batch_size: int) -> None:
        self.batch_size = max(PADDED_BATCH, batch_size)
        self._model = model
        self._tower = tower

    def embed(self, texts: Sequence[str], advance: Advance = lambda _: None) -> NDArray[np.float32]:
        """Return unit vectors [N, D]. `advance` is told of each batch, and may raise to stop."""
        distinct = list(dict.fromkeys(texts))
        vectors = np.empty((len(distinct), self._model.card.dimension), np.float32)
        for start in range(0, len(distinct), self.batch_size):
            batch = distinct[start : start + self.batch_size]
            raw = self._tower.encode_tokens(self._model.tokenize(batch))
            self._check_finite(np.isfinite(raw).all())
            vectors[start : start + len(batch)] = unit_length(raw)
            advance(len(batch))
        rows = {text: row for row, text in enumerate(distinct)}
        return vectors[[rows[text] for text in texts]]

    def embed_answers(
        self, questions: Sequence[str], answers: Sequence[str], advance: Advance = lambda _: None
    ) -> Iterator[Any]:
        """Yield, for each question, the unit vectors [answers, D] of "QUESTION ANSWER".

        They are a NumPy array, or a torch tensor if they are on a GPU.
        """
        for question in questions:
            yield self.embed(_joined(question, answers), advance)

    def _check_finite(self, is_finite: object) -> None:
        if not is_finite:
            raise ModelError(f"model {self._model.name!r} gave a text vector that is not finite")


class PackedTextEncoder(TextEncoder):
    """A causal text tower that computes no padding, and a question only once for all answers."""

    def __init__(self, model: EmbeddingModel, tower: _CausalEncoder) -> None:
        self._causal = tower
        self._tokens_per_call = _TOKENS_PER_CALL[tower.device.type]
        self._packed_answers = lru_cache(maxsize=2)(self._pack_answers)
        super().__init__(model, tower, self._tokens_per_call // _TYPICAL_TOKENS_PER_TEXT)

    def embed_answers(
        self, questions: Sequence[str], answers: Sequence[str], advance: Advance = lambda _: None
    ) -> Iterator[Any]:
        endings, packing = self._packed_answers(tuple(answers))
        batch_size = max(1, self._tokens_per_call // packing.tokens.size)
        longest_ending = max(map(len, endings.values()))
        # A word's tokens do not depend on its neighbours, but a text cleaner's mending may. So the
        # first answer, and each that is not plain, is tokenized beside the question as a check.
        checks = {
            answer: endings[answer]
            for answer in answers
            if answer == answers[0] or not _is_plain(answer)
        }
        for start in range(0, len(questions), batch_size):
            batch = questions[start : start + batch_size]
            prefixes = self._shareable_prefixes(batch, checks, longest_ending)
            shared = self._encode_packed(prefixes, packing)
            for question in batch:
                if question in shared:
                    advance(len(answers))
                    yield shared[question]
                else:
                    yield self.embed(_joined(question, answers), advance)

    def _shareable_prefixes(
        self, questions: Sequence[str], checks: dict[str, Tokens], longest_ending: int
    ) -> dict[str, Tokens]:
        """Return the tokens of each question that every answer's tokens can simply follow."""
        prefixes = {}
        for question, tokens in zip(questions, self._tokens(questions), strict=True):
            prefix = tokens[:-1]  # less the end token
            if len(prefix) + longest_ending > self._model.card.text.length:
                continue
            expected = [prefix + ending for ending in checks.values()]
            if self._tokens(_joined(question, list(checks))) == expected:
                prefixes[question] = prefix
        return prefixes

    def _encode_packed(self, prefixes: dict[str, Tokens], packing: Packing) -> dict[str, Any]:
        """Return the unit vectors [answers, D] of each question."""
        if not prefixes:
            return {}
        raw = self._causal.encode(list(prefixes.values()), packing)
        vectors = raw / raw.norm(dim=2, keepdim=True)
        self._check_finite(vectors.isfinite().all())
        if not vectors.is_cuda:
            vectors = vectors.numpy()
        return dict(zip(prefixes, vectors, strict=True))

    def _pack_answers(self, answers: tuple[str, ...]) -> tuple[dict[str, Tokens], Packing]:
        """Return each answer's tokens as the ending of a text, and the packing of them all."""
        endings = [tokens[1:] for tokens in self._tokens(answers)]  # less the start token
        return dict(zip(answers, endings, strict=True)), pack(endings, _ANSWER_BLOCK)

    def _tokens(self, texts: Sequence[str]) -> list[Tokens]:
        return self._causal.trim(self._model.tokenize(texts))


def _joined(question: str, answers: Sequence[str]) -> list[str]:
    return [f"{question} {answer}".strip() for answer in answers]


def _is_plain(text: str) -> bool:
    """Say whether a text has only ASCII letters, digits and spaces, which no cleaner mends."""
    return text.isascii() and text.replace(" ", "").isalnum()


def pack(sequences: Sequence[Tokens], size: int) -> Packing:
    """Pack sequences, none of them empty, into blocks of `size` slots or of the longest one's."""
    size = max(size, *map(len, sequences))
    slots = _TokenSlots(size)
    ends = np.empty(len(sequences), np.int64)
    previous: Tokens = ()
    path: list[int] = []  # the slots of `previous`
    # In sorted order, a sequence shares the most with the one before it.
    for number in sorted(range(len(sequences)), key=sequences.__getitem__):
        sequence = sequences[number]
        shared = _common_prefix_length(previous, sequence)
        if len(sequence) - shared > slots.room():  # in a new block it can share nothing
            slots.finish_block()
            shared = 0
        del path[shared:]
        for position in range(shared, len(sequence)):
            parent = path[-1] if path else _NO_PARENT
            path.append(slots.add(sequence[position], position, parent))
        ends[number] = path[-1]
        previous = sequence
    slots.finish_block()
    return Packing(
        tokens=np.array(slots.tokens, np.int64).reshape(-1, size),
        positions=np.array(slots.positions, np.int64).reshape(-1, size),
        sees=_ancestors(np.array(slots.parents, np.int64), size).reshape(-1, size, size),
        ends=ends,
    )


class _TokenSlots:
    """The slots of a packing while it is made. A slot's parent holds the token before its own."""

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.parents: list[int] = []

    def add(self, token: int, position: int, parent: int) -> int:
        """Fill the next slot, and return its number."""
        self.tokens.append(token)
        self.positions.append(position)
        self.parents.append(parent)
        return len(self.tokens) - 1

    def room(self) -> int:
        """Return how many slots are left in the last block that has been started."""
        used = len(self.tokens) % self._block_size
        return self._block_size - used if used else 0

    def finish_block(self) -> None:
        for _ in range(self.room()):
            self.add(token=0, position=0, parent=_NO_PARENT)


def _common_prefix_length(first: Tokens, second: Tokens) -> int:
    for position, (token, other) in enumerate(zip(first, second, strict=False)):
        if token != other:
            return position
    return min(len(first), len(second))


def _ancestors(parents: NDArray[np.int64], size: int) -> NDArray[np.bool_]:
    """Mark, for each slot, itself and its ancestors among its block's slots: [slots, size]."""
    marks = np.zeros((len(parents), size), bool)
    rows = np.arange(len(parents))
    reached = rows  # all slots climb towards their roots together, one step in each round
    while len(rows):
        marks[rows, reached % size] = True
        has_parent = parents[reached] != _NO_PARENT
        rows = rows[has_parent]
        reached = parents[reached[has_parent]]
    return marks
