"""The further steps of the paper's annotation pipeline: identify, filter and audit."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from reelvec.extract import prompts
from reelvec.extract.answers import json_answer
from reelvec.extract.chat import Chat, Question, Reply, Unanswered
from reelvec.extract.chat.client import ChatClient
from reelvec.extract.claims import Claim, Findings
from reelvec.extract.images import Tile
from reelvec.extract.products import Product


class Annotator:
    """A step that fails is a problem of the product. It drops no image, and passes no value."""

    def __init__(self, chat: Chat, asker: ChatClient) -> None:
        self._chat, self._asker = chat, asker

    async def identify(
        self, product: Product, tiles: Sequence[Tile], findings: Findings
    ) -> Product:
        question = prompts.identify_question(product, tiles[:1])
        name = await self._field(question, "product", str, findings)
        return replace(product, entity=name.strip()[:200]) if name else product

    async def filter(
        self, product: Product, tiles: Sequence[Tile], findings: Findings
    ) -> list[Tile]:
        questions = [prompts.filter_question(product, tile) for tile in tiles]
        verdicts = await asyncio.gather(
            *(self._field(q, "useful", bool, findings) for q in questions)
        )
        kept = [tile for tile, useful in zip(tiles, verdicts, strict=True) if useful is not False]
        for page in {tile.page for tile in tiles} - {tile.page for tile in kept}:
            findings.skipped[page.name] = "the model found nothing about the product in it"
        return kept

    async def audit(self, product: Product, findings: Findings) -> None:
        by_source: dict[frozenset[Tile], list[Claim]] = {}
        for claim in findings.claims:
            if not claim.held:
                by_source.setdefault(frozenset(claim.tiles), []).append(claim)
        await asyncio.gather(*(self._audit(product, own, findings) for own in by_source.values()))

    async def _audit(self, product: Product, claims: list[Claim], findings: Findings) -> None:
        pairs = list(dict.fromkeys(map(_pair, claims)))
        question = prompts.audit_question(product, claims[0].tiles, pairs)
        right = await self._field(question, "right", list, findings)
        passed = {pair for number, pair in enumerate(pairs, 1) if str(number) in (right or ())}
        for claim in claims:
            if _pair(claim) not in passed:
                claim.held = "the audit failed" if right is None else "the auditor rejects it"

    async def _field(self, question: Question, key: str, kind: type, findings: Findings) -> Any:
        def field(reply: Reply) -> Any:
            answer = json_answer(reply.text)
            value = answer.get(key) if isinstance(answer, dict) else None
            return value if isinstance(value, kind) else None

        findings.requests += 1
        try:
            reply = await self._asker.ask(self._chat, question, lambda r: field(r) is not None)
        except Unanswered as error:
            findings.add_problem("request_failed", question.tiles, error)
            return None
        findings.seconds += reply.seconds
        if field(reply) is None:
            cause = f"the answer has no `{key}`"
            findings.add_problem("output_parse_failed", question.tiles, cause, reply.text)
        return field(reply)


def _pair(claim: Claim) -> tuple[str, ...]:
    return claim.name, claim.value, *filter(None, [claim.variant])
