"""Sends a reply as its jobs' events come: at their end, or as server-sent events."""

import asyncio
import json
from collections.abc import AsyncIterator

from starlette.responses import JSONResponse, Response

from nibble import Error
from nibble.llm.engine import Summary
from nibble.llm.guard import refusal
from nibble.llm.mailroom import Letter
from nibble.llm.replies import Json, Reply, failure
from nibble.llm.scores import ScoredText


class ShuttingDown(Error):
    def __init__(self) -> None:
        super().__init__("the server is shutting down")


def event_line(body: Json) -> str:
    return f"data: {json.dumps(body)}\n\n"


def status_and_code(error: Exception) -> tuple[int, str]:
    return (503, "shutting_down") if isinstance(error, ShuttingDown) else (500, "generation_failed")


async def _gather(events: "asyncio.Queue[Letter]", reply: Reply) -> tuple[list[int], Exception | None]:
    """Hands the choices all that has come, or else the next event. Returns those that have news, and any failure."""
    news: dict[int, None] = {}
    while not (news and events.empty()):
        letter = await events.get()
        index, event = letter if isinstance(letter, tuple) else (0, letter)
        if isinstance(event, Exception):
            reply.failed = True
            return list(news), event
        news[index] = None
        if isinstance(event, ScoredText) and event.prompt:
            await asyncio.to_thread(reply.choices[index].push, event)
        else:
            reply.choices[index].push(event)
    return list(news), None


async def whole_reply(events: "asyncio.Queue[Letter]", reply: Reply) -> Response:
    left = len(reply.choices)
    while left:
        news, error = await _gather(events, reply)
        if error is not None:
            status, code = status_and_code(error)
            return refusal(status, str(error), code)
        left -= sum(isinstance(reply.choices[index].summary, Summary) for index in news)
    return JSONResponse(reply.complete())


async def chunks(events: "asyncio.Queue[Letter]", reply: Reply, with_usage: bool) -> AsyncIterator[str]:
    """When the loop or the client falls behind, one chunk takes all that has come for its choice."""
    left, error = len(reply.choices), None
    yield "".join(event_line(reply.chunk("", first=True, index=index)) for index in range(left))
    # A plain choice's chunks differ only in their text, which is their last string.
    frames = [event_line(reply.chunk("?", index=index)).rpartition('"?"') for index in range(left)]
    while left and error is None:
        news, error = await _gather(events, reply)
        lines = ""
        for index in news:
            choice = reply.choices[index]
            if not choice.plain:
                lines += event_line(reply.chunk_of(index, fields)) if (fields := choice.take(False)) else ""
            elif text := choice.take_text():
                lines += frames[index][0] + json.dumps(text) + frames[index][2]
            if choice.summary:
                lines += event_line(reply.chunk_of(index, {}, choice.finish_reason))
                left -= 1
        if lines:
            yield lines
    if error is not None:
        status, code = status_and_code(error)
        yield event_line(failure(str(error), code, status))
    elif with_usage:
        yield event_line(reply.usage_chunk())
    yield "data: [DONE]\n\n"
