"""Read with a chat model: one question for each tile, or one for all, and more if it is cut off."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace

from reelvec.extract.answers import Entry, has_begun, is_unfinished, salvage, whole_entries
from reelvec.extract.chat import Chat, Question, Refused, Reply, Unanswered
from reelvec.extract.chat.client import ChatClient
from reelvec.extract.claims import Claim, Findings
from reelvec.extract.images import Tile
from reelvec.extract.matching import unit_in_name
from reelvec.extract.notation import is_bare
from reelvec.extract.products import Product
from reelvec.extract.prompts import AGAIN, read_question
from reelvec.extract.schema import Property, name_key
from reelvec.extract.settings import Settings

_LOOP = 5  # an answer that gives one value this often is stuck


@dataclass(frozen=True)
class _Task:
    product: Product
    tiles: Sequence[Tile]
    findings: Findings
    only: Sequence[Property] | None = None
    have: Sequence[Claim] = ()
    halvings: int = 0
    continuations: int = 0


class ChatReader:
    def __init__(self, chat: Chat, asker: ChatClient, settings: Settings) -> None:
        self.name, self._chat, self._asker, self._settings = chat.name, chat, asker, settings

    async def read(self, product: Product, tiles: Sequence[Tile], findings: Findings) -> None:
        size = self._settings.max_images if self._settings.strategy == "joint" else 1
        tasks = [
            _Task(product, tiles[at : at + size], findings) for at in range(0, len(tiles), size)
        ]
        findings.claims += await self._all(tasks)

    async def _all(self, tasks: list[_Task]) -> list[Claim]:
        return [claim for own in await asyncio.gather(*map(self._one, tasks)) for claim in own]

    async def _one(self, task: _Task) -> list[Claim]:
        tiles, findings = task.tiles, task.findings
        question = read_question(task.product, tiles, self._settings.prompt, task.only, task.have)
        try:
            reply = await self._ask(question, findings)
            if not _usable(reply) and not reply.cut_off:
                again = question._replace(closing=f"{question.closing} {AGAIN}")
                reply = await self._ask(again, findings)
        except Unanswered as error:
            if isinstance(error, Refused) and len(tiles) > 1:  # too large, or one image is at fault
                halves = tiles[: len(tiles) // 2], tiles[len(tiles) // 2 :]
                return await self._all([replace(task, tiles=half) for half in halves])
            findings.add_problem("request_failed", tiles, error)
            return []
        if (whole := whole_entries(reply.text)) is not None:
            findings.answered += 1
            return self._claims(task, whole)
        if reply.cut_off and not _usable(reply):
            cause = "the tokens ran out before any JSON: raise --max-tokens, or try --no-thinking"
            findings.add_problem("output_truncated", tiles, cause, reply.text)
            return []
        if not _usable(reply):
            cause = "the answer is not JSON" if reply.text.strip() else "the answer is empty"
            findings.add_problem("output_parse_failed", tiles, cause, reply.text)
            return []
        saved = salvage(reply.text)
        findings.answered += bool(saved)
        claims = self._claims(task, saved)
        is_stuck = bool(saved) and saved.count(saved[-1]) >= _LOOP
        if is_stuck or not (more := self._follow_ups(task, claims)):
            cause = "the model repeats itself" if is_stuck else "the answer was cut off"
            findings.add_problem("output_truncated", tiles, cause, reply.text)
            return claims
        return claims + await self._all(more)

    async def _ask(self, question: Question, findings: Findings) -> Reply:
        findings.requests += 1
        reply = await self._asker.ask(self._chat, question, _usable)
        findings.seconds += reply.seconds
        return reply

    def _follow_ups(self, task: _Task, new: list[Claim]) -> list[_Task]:
        """Ask for half of the properties at a time; past that, go on while new values come."""
        wanted, have = task.only or task.product.schema, [*task.have, *new]
        if len(wanted) > 1 and task.halvings < self._settings.follow_ups:
            tasks = []
            for half in (wanted[: len(wanted) // 2], wanted[len(wanted) // 2 :]):
                names = {item.name for item in half}
                own = [claim for claim in have if claim.name in names]
                tasks.append(replace(task, only=half, have=own, halvings=task.halvings + 1))
            return tasks
        if new and task.continuations < self._settings.follow_ups:
            return [replace(task, have=have, continuations=task.continuations + 1)]
        return []

    def _claims(self, task: _Task, found: list[Entry]) -> list[Claim]:
        """Names get the schema's spelling. Values that were given before are left out."""
        schema = task.product.schema
        names = {name_key(word): item.name for item in schema for word in item.aliases}
        names |= {name_key(item.name): item.name for item in schema}
        seen = {(claim.name, claim.value, claim.variant) for claim in task.have}
        claims = []
        for entry in dict.fromkeys(found):
            name, value = names.get(name_key(entry.name)), entry.value
            short, unit = unit_in_name(entry.name)
            if name is None and (name := names.get(name_key(short))):  # "功率(kW)" for "功率"
                value += unit if is_bare(value) else ""
            tiles = list(task.tiles)
            claim = Claim(name or entry.name, value, entry.printed, entry.variant, tiles, self.name)
            if entry.image and entry.image <= len(tiles):
                tiles.insert(0, tiles.pop(entry.image - 1))
                claim.image_is_known = True
            if name is None and self._settings.prompt == "strict":
                claim.held = "the property is not in the schema"
            if (claim.name, value, claim.variant) not in seen:
                claims.append(claim)
        return claims


def _usable(reply: Reply) -> bool:
    is_whole = whole_entries(reply.text) is not None
    return is_whole or (reply.cut_off and has_begun(reply.text)) or is_unfinished(reply.text)
