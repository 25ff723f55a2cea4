"""Texts to unit vectors, by the cheapest exact way that the model's text tower allows."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from reelvec.errors import ModelError
from reelvec.models.model import Model
from reelvec.progress import Advance
from reelvec.runtimes.base import Runtime
from reelvec.runtimes.packing import Packing, Tokens, pack
from reelvec.runtimes.pool import RuntimePool
from reelvec_kernels import unit_length

if TYPE_CHECKING:
    from reelvec.runtimes._torch_causal import CausalTower

PADDED_BATCH = 16
_ANSWER_BLOCK = 32
_TOKENS_PER_CALL = {"cpu": 2048, "cuda": 1 << 16}
_TOKENS_PER_TEXT = 16  # about


class TextEncoder:
    """With `packed`, a causal tower runs in torch and computes no padding.

    That is several times faster for each text, and takes seconds longer to start.
    """

    def __init__(self, model: Model, runtimes: RuntimePool, packed: bool = False) -> None:
        self._model, self._runtimes, self._packed = model, runtimes, packed
        self._endings = lru_cache(maxsize=2)(self._pack_endings)

    @property
    def causal(self) -> "CausalTower | None":
        return self._runtimes.causal() if self._packed else None

    @property
    def batch_size(self) -> int:
        if self.causal:
            return _TOKENS_PER_CALL[self.causal.device.type] // _TOKENS_PER_TEXT
        return max(PADDED_BATCH, self._runtimes.for_texts().batch_size)

    def embed(self, texts: Sequence[str], advance: Advance = lambda _: None) -> NDArray[np.float32]:
        """Return [N, D]. `advance` is told of each batch, and may raise to stop."""
        rows = {text: row for row, text in enumerate(dict.fromkeys(texts))}
        distinct, step = list(rows), self.batch_size if texts else 1
        vectors = np.empty((len(distinct), self._model.card.dimension), np.float32)
        for start in range(0, len(distinct), step):
            batch = distinct[start : start + step]
            vectors[start : start + step] = self._encode(batch, self._runtimes.for_texts)
            advance(len(batch))
        return vectors[[rows[text] for text in texts]]

    def embed_query(self, text: str) -> NDArray[np.float32]:
        vector: NDArray[np.float32] = self._encode([text], self._runtimes.for_query)[0]
        return vector

    def embed_answers(
        self, leads: Sequence[str], answers: Sequence[str], advance: Advance = lambda _: None
    ) -> Iterator[Any]:
        """Yield, for each lead, the vectors [answers, D] of "LEAD ANSWER".

        They are a NumPy array, or a torch tensor if they are on a GPU.
        """
        causal = self.causal
        if causal is None:
            yield from (self.embed(_joined(lead, answers), advance) for lead in leads)
            return
        endings, packing = self._endings(tuple(answers))
        step = max(1, _TOKENS_PER_CALL[causal.device.type] // packing.tokens.size)
        # A word's tokens do not depend on its neighbours, but a text cleaner's mending may.
        odd = {text: endings[text] for text in answers if text == answers[0] or not _is_plain(text)}
        longest = max(map(len, endings.values()))
        for start in range(0, len(leads), step):
            batch = leads[start : start + step]
            prefixes = {
                lead: prefix
                for lead, prefix in zip(batch, (t[:-1] for t in self._tokens(batch)), strict=True)
                if len(prefix) + longest <= self._model.card.text.length
                and self._tokens(_joined(lead, list(odd))) == [prefix + end for end in odd.values()]
            }
            shared = dict(zip(prefixes, self._share(list(prefixes.values()), packing), strict=True))
            for lead in batch:
                if lead in shared:
                    advance(len(answers))
                yield (
                    shared[lead] if lead in shared else self.embed(_joined(lead, answers), advance)
                )

    def _encode(self, texts: list[str], runtime: Callable[[], Runtime]) -> NDArray[np.float32]:
        vectors = (self.causal or runtime()).encode_tokens(self._model.tokenize(texts))
        self._check(np.isfinite(vectors).all())
        return unit_length(vectors)

    def _share(self, prefixes: list[Tokens], packing: Packing) -> Any:
        if not prefixes:
            return []
        assert self.causal
        vectors = self.causal.encode(prefixes, packing)
        vectors = vectors / vectors.norm(dim=2, keepdim=True)
        self._check(vectors.isfinite().all())
        return vectors if vectors.is_cuda else vectors.numpy()

    def _pack_endings(self, answers: tuple[str, ...]) -> tuple[dict[str, Tokens], Packing]:
        endings = [tokens[1:] for tokens in self._tokens(answers)]
        return dict(zip(answers, endings, strict=True)), pack(endings, _ANSWER_BLOCK)

    def _tokens(self, texts: Sequence[str]) -> list[Tokens]:
        assert self.causal
        return self.causal.trim(self._model.tokenize(texts))

    def _check(self, finite: object) -> None:
        if not finite:
            raise ModelError(f"model {self._model.name!r} gave a text vector that is not finite")


def _joined(lead: str, answers: Sequence[str]) -> list[str]:
    return [f"{lead} {answer}".strip() for answer in answers]


def _is_plain(text: str) -> bool:
    return text.isascii() and text.replace(" ", "").isalnum()
