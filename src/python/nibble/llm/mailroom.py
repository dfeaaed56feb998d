"""Carries jobs' events from the engine's thread to an event loop."""

import asyncio
import contextlib
from collections import deque

from nibble.llm.engine import Event

Letter = Event | tuple[int, Event]
"""An event of a reply's first choice, or another choice's number and event."""


class Mailroom:
    """Wakes the loop once for all the events of a step, since each waking costs the engine's thread the GIL."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._mail: deque[tuple[asyncio.Queue[Letter], Letter]] = deque()
        self._woken = False

    def post(self, queue: "asyncio.Queue[Letter]", choice: int, event: Event) -> None:
        """From any thread. The event reaches the queue after the next `flush` at the latest."""
        self._mail.append((queue, (choice, event) if choice else event))

    def flush(self) -> None:
        if self._mail and not self._woken:
            self._woken = True
            with contextlib.suppress(RuntimeError):  # The loop has closed, as the server shuts down.
                self._loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._woken = False
        for _ in range(len(self._mail)):
            queue, event = self._mail.popleft()
            queue.put_nowait(event)
