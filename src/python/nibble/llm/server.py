"""OpenAI's routes for one model."""

import asyncio
import functools
import gc
import json
import sys
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException

from nibble import Error
from nibble.llm import connections, protocol
from nibble.llm.engine import Engine, Event, Job, PromptTooLong, QueueFull, Sampling, Summary
from nibble.llm.fields import UnknownFields
from nibble.llm.guard import Guard, refusal
from nibble.llm.mailroom import Mailroom
from nibble.llm.protocol import Json
from nibble.llm.text import Vocabulary

# How long the engine's thread waits for the GIL, while the device runs out of work. Python's default is 5 ms.
GIL_SWITCH_SECONDS = 0.0003


class ShuttingDown(Error):
    def __init__(self) -> None:
        super().__init__("the server is shutting down")


@dataclass(frozen=True)
class Settings:
    model_name: str
    sampling: Sampling
    api_key: str | None
    max_request_bytes: int
    request_timeout: float = 20
    """The seconds in which a request must have arrived."""
    shutdown_timeout: float = 5
    """The seconds that answers get to finish after SIGTERM."""


def event_line(body: Json) -> str:
    return f"data: {json.dumps(body)}\n\n"


def status_and_code(error: Exception) -> tuple[int, str]:
    return (503, "shutting_down") if isinstance(error, ShuttingDown) else (500, "generation_failed")


async def whole_reply(events: "asyncio.Queue[Event]", reply: protocol.Reply) -> Response:
    pieces = []
    while isinstance(event := await events.get(), str):
        pieces.append(event)
    if isinstance(event, Summary):
        return JSONResponse(reply.whole("".join(pieces), event))
    status, code = status_and_code(event)
    return refusal(status, str(event), code)


async def chunks(events: "asyncio.Queue[Event]", reply: protocol.Reply, with_usage: bool) -> AsyncIterator[str]:
    yield event_line(reply.chunk("", first=True))
    # Chunks differ only in their text, which is their last string.
    before, _, after = event_line(reply.chunk("?")).rpartition('"?"')
    event: Event = ""
    while isinstance(event, str):
        # When the loop or the client falls behind, one chunk takes all the text that has come.
        text, event = "", await events.get()
        while isinstance(event, str):
            text += event
            if events.empty():
                break
            event = events.get_nowait()
        if text:
            yield before + json.dumps(text) + after
    if isinstance(event, Summary):
        yield event_line(reply.chunk("", event)) + (event_line(reply.usage_chunk(event)) if with_usage else "")
    else:
        status, code = status_and_code(event)
        yield event_line(protocol.failure(str(event), code, status))
    yield "data: [DONE]\n\n"


async def explain_refusal(_: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        causes = [f"{'.'.join(map(str, entry['loc']))}: {entry['msg']}" for entry in error.errors()[:4]]
        return refusal(400, "; ".join(causes), "invalid_request")
    if isinstance(error, HTTPException):
        return refusal(error.status_code, error.detail, "invalid_request")
    if isinstance(error, QueueFull):
        return refusal(503, str(error), "queue_full", {"Retry-After": "1"})
    return refusal(
        400, str(error), "context_length_exceeded" if isinstance(error, PromptTooLong) else "invalid_request"
    )


def encode_chat(vocabulary: Vocabulary, request: protocol.ChatRequest) -> list[int]:
    if vocabulary.template and (unread := request.template_features.keys() - vocabulary.template.variables):
        raise Error(f"{min(unread)} is not supported: the model's chat template does not read it")
    return vocabulary.encode_chat([message.for_template() for message in request.messages], request.template_variables)


def make_app(engine: Engine, settings: Settings) -> FastAPI:
    """`app.state.end_answers()` ends every answer, now and from then on, with an error event."""
    app = FastAPI(title="Nibble", docs_url=None, redoc_url=None)
    app.add_middleware(Guard, api_key=settings.api_key, most_bytes=settings.max_request_bytes)
    for kind in RequestValidationError, HTTPException, Error:
        app.add_exception_handler(kind, explain_refusal)
    card = {"id": settings.model_name, "object": "model", "created": int(time.time()), "owned_by": "nibble"}
    unknown_fields = UnknownFields()
    watchers: dict[asyncio.Task[None], Job] = {}
    mailroom_of = functools.cache(Mailroom)
    ending = False

    def end_answers() -> None:
        nonlocal ending
        ending = True
        for job in watchers.values():
            job.emit(ShuttingDown())
            engine.cancel(job)
            if job.flush:
                job.flush()

    app.state.end_answers = end_answers

    async def cancel_on_disconnect(connection: Request, job: Job) -> None:
        # The message also comes once the reply is complete, and then cancels nothing.
        while (await connection.receive())["type"] != "http.disconnect":
            pass
        engine.cancel(job)

    async def respond(connection: Request, request: protocol.Request, prompt: list[int]) -> Response:
        if ending:
            return refusal(503, str(ShuttingDown()), "shutting_down")
        unknown_fields.log(request.model_extra or {})
        mailroom = mailroom_of(asyncio.get_running_loop())
        events: asyncio.Queue[Event] = asyncio.Queue()
        sampling, emit = request.sampling(settings.sampling), functools.partial(mailroom.post, events)
        job = Job(prompt, sampling, request.stops, emit, text_options=request.text_options, flush=mailroom.flush)
        engine.submit(job)
        watcher = asyncio.create_task(cancel_on_disconnect(connection, job))
        watchers[watcher] = job
        watcher.add_done_callback(watchers.pop)
        reply = protocol.Reply(settings.model_name, isinstance(request, protocol.ChatRequest))
        if not request.stream:
            return await whole_reply(events, reply)
        with_usage = request.stream_options is not None and request.stream_options.include_usage
        return StreamingResponse(chunks(events, reply, with_usage), media_type="text/event-stream")

    @app.get("/health")
    async def health(response: Response) -> Json:
        if (failure := engine.failure) is not None:
            response.status_code = 503
            return {"status": "unavailable", "requests": engine.load} | protocol.failure(failure, "device_lost", 503)
        return {"status": "ok", "requests": engine.load}

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        if name != settings.model_name:
            raise HTTPException(404, f"the only model here is {settings.model_name}")
        return card

    @app.post("/v1/completions")
    async def completions(request: protocol.CompletionRequest, connection: Request) -> Response:
        given = request.prompt[0] if isinstance(request.prompt, tuple) else request.prompt
        if isinstance(given, str):
            given = await asyncio.to_thread(engine.vocabulary.encode, given, request.add_special_tokens)
        return await respond(connection, request, given)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: protocol.ChatRequest, connection: Request) -> Response:
        return await respond(connection, request, await asyncio.to_thread(encode_chat, engine.vocabulary, request))

    return app


def serve(engine: Engine, settings: Settings, host: str, port: int) -> None:
    listener = connections.listen(host, port)
    address = f"{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
    app = make_app(engine, settings)
    sys.setswitchinterval(GIL_SWITCH_SECONDS)
    gc.freeze()  # A full collection would walk the imported modules, and hold up every answer for several steps.
    print(f"Serving {settings.model_name} on {engine.device} at http://{address}/v1", file=sys.stderr, flush=True)
    connections.Server(app, settings.request_timeout, settings.shutdown_timeout, app.state.end_answers).run([listener])
