"""Keeps a run's requests to one server within what that server allows.

A rate limit is one on the whole run, so the run waits as one, and then sends less at a time.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable

from reelvec.extract.chat import ChatStopped, RateLimited, Reply

_FIRST_PAUSE_SECONDS = 1.0  # doubled for each pause in a row, unless the server names one
_LONGEST_OWN_PAUSE_SECONDS = 60
_LONGEST_NAMED_PAUSE_SECONDS = 600  # a longer one is a limit for the hour or the day
_MAX_PAUSES_IN_A_ROW = 12
_MAX_TRIES = 30  # of one request, which may be larger than the limit itself


class Throttle:
    """A limit on open requests, which halves at a rate limit and grows back to `concurrency`."""

    def __init__(self, concurrency: int) -> None:
        self._concurrency = concurrency
        self._limit = float(concurrency)
        self._open = 0
        self._pause_count = 0
        self._pauses_in_a_row = 0  # with no reply between them
        self._resume_time = 0.0
        self._has_room = asyncio.Condition()

    async def send(self, request: Callable[[], Awaitable[Reply]]) -> Reply:
        """Make a request when there is room, and again for as long as it meets a rate limit."""
        tries = 0
        while True:
            await self._take_slot()
            pauses_before = self._pause_count
            tries += 1
            try:
                reply = await request()
            except RateLimited as error:
                if self._pause_count == pauses_before:  # or its pause has been made already
                    self._pause(error)
                if tries == _MAX_TRIES:
                    raise
            else:
                self._pauses_in_a_row = 0
                self._limit = min(self._limit + 1 / self._limit, self._concurrency)
                return reply
            finally:
                await self._free_slot()

    def _pause(self, error: RateLimited) -> None:
        """Hold every request back for a while, or raise `ChatStopped` if waiting is hopeless."""
        own_seconds = _FIRST_PAUSE_SECONDS * 2**self._pauses_in_a_row
        seconds = error.wait_seconds or min(own_seconds, _LONGEST_OWN_PAUSE_SECONDS)
        if seconds > _LONGEST_NAMED_PAUSE_SECONDS:
            raise ChatStopped(f"{error} (it asks for a pause of {math.ceil(seconds / 60)} minutes)")
        if self._pauses_in_a_row == _MAX_PAUSES_IN_A_ROW:
            raise ChatStopped(f"{error} (still so after {_MAX_PAUSES_IN_A_ROW} pauses)")
        self._pause_count += 1
        self._pauses_in_a_row += 1
        self._limit = max(1, min(self._limit, self._open) / 2)
        self._resume_time = time.monotonic() + seconds

    async def _take_slot(self) -> None:
        while True:
            async with self._has_room:
                await self._has_room.wait_for(lambda: self._open < int(self._limit))
                pause_seconds = self._resume_time - time.monotonic()
                if pause_seconds <= 0:
                    self._open += 1
                    return
            await asyncio.sleep(pause_seconds)

    async def _free_slot(self) -> None:
        self._open -= 1
        async with self._has_room:
            self._has_room.notify_all()
