"""Token sequences as prefix trees in fixed blocks: no padding to speak of, and no prefix twice."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from reelvec.errors import ModelError
from reelvec.models.model import Model
from reelvec.progress import Advance
from reelvec_kernels import unit_length

if TYPE_CHECKING:
    from reelvec.runtimes._torch import CausalTower

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class Packing:
    """A slot holds a token, its position, and which slots of its block lead up to it."""

    tokens: NDArray[np.int64]  # [blocks, size]
    positions: NDArray[np.int64]  # [blocks, size]
    sees: NDArray[np.bool_]  # [blocks, size, size]; every slot sees itself
    ends: NDArray[np.int64]  # for each sequence, its last token's slot among all the blocks'


def pack(sequences: Sequence[Tokens], size: int) -> Packing:
    """No sequence may be empty. Blocks grow to hold the longest one."""
    size = max(size, *map(len, sequences))
    slots: list[tuple[int, int, int]] = []  # token, position, and the slot before it or -1
    ends = np.empty(len(sequences), np.int64)
    previous: Tokens = ()
    path: list[int] = []  # the slots of `previous`
    for number in sorted(range(len(sequences)), key=sequences.__getitem__):
        sequence = sequences[number]
        pairs = zip(sequence, previous, strict=False)
        shared = next((at for at, (a, b) in enumerate(pairs) if a != b), len(previous))
        if len(sequence) - shared > (room := -len(slots) % size):
            slots += [(0, 0, -1)] * room
            shared = 0
        del path[shared:]
        for position in range(shared, len(sequence)):
            slots.append((sequence[position], position, path[-1] if path else -1))
            path.append(len(slots) - 1)
        ends[number], previous = path[-1], sequence
    slots += [(0, 0, -1)] * (-len(slots) % size)

    tokens, positions, before = np.array(slots, np.int64).T
    sees, rows = np.zeros((len(slots), size), bool), np.arange(len(slots))
    reached = rows
    while len(rows):
        sees[rows, reached % size] = True
        going = before[reached] >= 0
        rows, reached = rows[going], before[reached[going]]
    shape = (-1, size)
    return Packing(
        tokens.reshape(shape), positions.reshape(shape), sees.reshape(*shape, size), ends
    )


# MERGED: Texts to unit vectors, by the cheapest exact way that the model's text tower allows.

PADDED_BATCH = 16
_ANSWER_BLOCK = 32
_TOKENS_PER_CALL = {"cpu": 2048, "cuda": 1 << 16}
_TYPICAL_TOKENS_PER_TEXT = 16


class _TokenEncoder(Protocol):
    def encode_tokens(self, ids: NDArray[np.int64]) -> NDArray[np.float32]: ...


class TextEncoder:
    """A text tower that takes each text whole, padded to the model's length."""

    def __init__(self, model: Model, tower: _TokenEncoder, batch_size: int) -> None:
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

    def __init__(self, model: Model, tower: "CausalTower") -> None:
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
        if not prefixes:
            return {}
        raw = self._causal.encode(list(prefixes.values()), packing)
        vectors = raw / raw.norm(dim=2, keepdim=True)
        self._check_finite(vectors.isfinite().all())
        return dict(zip(prefixes, vectors if vectors.is_cuda else vectors.numpy(), strict=True))

    def _pack_answers(self, answers: tuple[str, ...]) -> tuple[dict[str, Tokens], Packing]:
        endings = [tokens[1:] for tokens in self._tokens(answers)]  # less the start token
        return dict(zip(answers, endings, strict=True)), pack(endings, _ANSWER_BLOCK)

    def _tokens(self, texts: Sequence[str]) -> list[Tokens]:
        return self._causal.trim(self._model.tokenize(texts))


def _joined(question: str, answers: Sequence[str]) -> list[str]:
    return [f"{question} {answer}".strip() for answer in answers]


def _is_plain(text: str) -> bool:
    return text.isascii() and text.replace(" ", "").isalnum()
