"""Puts the routes for one model together, and serves them."""

import gc
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from nibble import Error
from nibble.llm import connections
from nibble.llm.delivery import ShuttingDown, chunks, event_line, whole_reply
from nibble.llm.embedder import Embedder
from nibble.llm.embeddings import Embeddings
from nibble.llm.engine import Engine, PromptTooLong, QueueFull, Sampling
from nibble.llm.generation import Generation
from nibble.llm.guard import Guard, refusal
from nibble.llm.monitor import Monitor, Monitored
from nibble.llm.orders import Orders
from nibble.llm.replies import Json, failure
from nibble.llm.tokenizing import tokenizer_routes
from nibble.llm.vision import TEXT_ONLY, Vision

__all__ = ["Settings", "chunks", "event_line", "explain_refusal", "make_app", "serve", "whole_reply"]

# How long the engine's thread waits for the GIL, while the device runs out of work. Python's default is 5 ms.
GIL_SWITCH_SECONDS = 0.0003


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
    reasoning_content: bool = False
    """Whether reasoning leaves a chat's content for a field of its own."""
    tool_format: str | None = None
    cors_origins: Sequence[str] = ()
    log_requests: bool = True
    max_embedding_requests: int = 288
    vision: Vision | str = TEXT_ONLY
    """Or why pictures are refused."""


async def explain_refusal(_: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        causes = [f"{'.'.join(map(str, entry['loc']))}: {entry['msg']}" for entry in error.errors()[:4]]
        return refusal(400, "; ".join(causes), "invalid_request")
    if isinstance(error, HTTPException):
        return refusal(error.status_code, error.detail, "invalid_request")
    if isinstance(error, QueueFull):
        return refusal(503, str(error), "queue_full", {"Retry-After": "1"})
    if isinstance(error, ShuttingDown):
        return refusal(503, str(error), "shutting_down")
    return refusal(
        400, str(error), "context_length_exceeded" if isinstance(error, PromptTooLong) else "invalid_request"
    )


def _refuse_routes(app: FastAPI, paths: Sequence[str], cause: str) -> None:
    async def refuse() -> None:
        raise Error(cause)

    for path in paths:
        app.add_api_route(path, refuse, methods=["POST"], include_in_schema=False)


def _add_model_routes(app: FastAPI, name: str, context: int) -> None:
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "nibble", "max_model_len": context}

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{wanted:path}")
    async def model(wanted: str) -> Json:
        if wanted != name:
            raise HTTPException(404, f"the only model here is {name}")
        return card


def make_app(engine: Engine | Embedder, settings: Settings) -> FastAPI:
    """`app.state.end_answers()` ends every answer, now and from then on, with an error event."""
    app, name = FastAPI(title="Nibble", docs_url=None, redoc_url=None), settings.model_name
    orders = Orders(engine.vocabulary, settings.tool_format, settings.reasoning_content, settings.vision)
    picture_bytes = 0 if isinstance(settings.vision, str) else settings.vision.options.most_bytes
    service: Embeddings | Generation
    if isinstance(engine, Embedder):
        service = Embeddings(engine, name, settings.max_embedding_requests)
        _refuse_routes(app, ["/v1/completions", "/v1/chat/completions"], f"{name} only answers /v1/embeddings")
    else:
        service = Generation(engine, orders, name, settings.sampling, settings.max_request_bytes, picture_bytes)
        _refuse_routes(
            app, ["/v1/embeddings"], f"{name} generates text. Serve an export with --task feature-extraction"
        )
    app.include_router(service.router)
    app.include_router(tokenizer_routes(engine.vocabulary, orders, engine.context))
    _add_model_routes(app, name, engine.context)
    app.state.end_answers = service.end_answers

    @app.get("/health")
    async def health(response: Response) -> Json:
        if (cause := service.failure) is not None:
            response.status_code = 503
            return {"status": "unavailable", "requests": service.load} | failure(cause, "device_lost", 503)
        return {"status": "ok", "requests": service.load}

    monitor = Monitor(None if isinstance(engine, Embedder) else engine.statistics, settings.log_requests)
    app.add_api_route("/metrics", monitor.metrics)
    for kind in RequestValidationError, HTTPException, Error:
        app.add_exception_handler(kind, explain_refusal)
    # The last is the outermost. A browser sends no key when it asks whether it may, and has to see a 401 too.
    app.add_middleware(
        Guard, api_key=settings.api_key, most_bytes=settings.max_request_bytes, picture_bytes=picture_bytes
    )
    if settings.cors_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.cors_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After"],
        )
    app.add_middleware(Monitored, monitor=monitor)
    return app


def serve(engine: Engine | Embedder, settings: Settings, host: str, port: int) -> None:
    app = make_app(engine, settings)
    listener = connections.listen(host, port)
    address = f"{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
    sys.setswitchinterval(GIL_SWITCH_SECONDS)
    gc.freeze()  # A full collection would walk the imported modules, and hold up every answer for several steps.
    print(f"Serving {settings.model_name} on {engine.device} at http://{address}/v1", file=sys.stderr, flush=True)
    connections.Server(app, settings.request_timeout, settings.shutdown_timeout, app.state.end_answers).run([listener])
