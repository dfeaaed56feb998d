"""uvicorn, with a deadline for a client that stalls and a shutdown that lets answers end properly."""

import asyncio
import json
import math
import socket
from collections.abc import Callable

import h11
import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from nibble import Error
from nibble.llm.replies import failure

SECONDS_FOR_LAST_EVENTS = 2


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise Error(f"cannot listen on {host}, port {port}: {error}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class Connection(H11Protocol):
    """Closed when a request takes `patience` seconds to arrive, or a reply lies unread for as long.

    uvicorn itself only times the silence between requests, and an application never sees unfinished headers.
    """

    patience: float
    _timer: asyncio.TimerHandle | None = None

    def _is_receiving(self) -> bool:
        return self.conn.their_state in (h11.IDLE, h11.SEND_BODY)

    def _watch(self) -> None:
        waits = (self._is_receiving() or self.flow.write_paused) and self in self.connections
        if waits and self._timer is None:
            self._timer = self.loop.call_later(self.patience, self._give_up)
        elif not waits and self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _give_up(self) -> None:
        has_begun = self.conn.their_state is h11.SEND_BODY or self.conn.trailing_data[0]
        if has_begun and self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            body = json.dumps(failure(f"the request did not arrive within {self.patience:g} s", "timeout", 408))
            headers = f"content-type: application/json\r\ncontent-length: {len(body)}\r\nconnection: close"
            self.transport.write(f"HTTP/1.1 408 Request Timeout\r\n{headers}\r\n\r\n{body}".encode())
        self.transport.abort()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watch()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._watch()

    def handle_events(self) -> None:
        super().handle_events()
        self._watch()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._watch()


class Server(uvicorn.Server):
    def __init__(self, app: ASGIApp, patience: float, grace: float, end_answers: Callable[[], None]) -> None:
        """After a signal, answers get `grace` seconds to finish, and then `end_answers` is called."""
        connection = type("Connection", (Connection,), {"patience": patience})
        limit = math.ceil(grace) + 2 * SECONDS_FOR_LAST_EVENTS
        # uvicorn would take uvloop if it is installed. asyncio hands the GIL to the engine's thread at every write.
        config = uvicorn.Config(
            app, loop="asyncio", http=connection, ws="none", log_level="warning", timeout_graceful_shutdown=limit
        )
        super().__init__(config)
        self._grace, self._end_answers = grace, end_answers

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        draining = asyncio.create_task(super().shutdown(sockets))
        await asyncio.wait([draining], timeout=self._grace)
        self._end_answers()
        if self.server_state.tasks:
            await asyncio.wait(self.server_state.tasks, timeout=SECONDS_FOR_LAST_EVENTS)
        # Those that are left have stalled.
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await draining
