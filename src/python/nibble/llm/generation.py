"""The routes that generate text."""

import asyncio
import contextlib
import functools
from dataclasses import dataclass, replace

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import StreamingResponse

from nibble import Error
from nibble.llm import protocol
from nibble.llm.delivery import ShuttingDown, chunks, whole_reply
from nibble.llm.embeddings import CLIENT_LEFT
from nibble.llm.engine import Engine, Job, QueueFull, Sampling
from nibble.llm.fields import UnknownFields
from nibble.llm.guard import too_large
from nibble.llm.logprobs import Speller
from nibble.llm.mailroom import Letter, Mailroom
from nibble.llm.masks import GrammarConstraint, Masks
from nibble.llm.monitor import account_of
from nibble.llm.orders import Order, Orders
from nibble.llm.replies import Choice, Reply

# Each holds its pictures' files while it waits for the vision model.
MOST_WAITING_WITH_PICTURES = 64


@dataclass(frozen=True)
class _Post:
    mailroom: Mailroom
    events: "asyncio.Queue[Letter]"


def _make_masks(engine: Engine, orders: Orders) -> Masks:
    """It takes a second or two in which no other thread runs, so it cannot wait for the first grammar."""
    ends, tags = set(engine.vocabulary.end_tokens), []
    with contextlib.suppress(Error):  # A broken template leaves /v1/completions.
        ends, tags = ends.union(orders.dialect.end_tokens), list(orders.dialect.tokens.values())
    return Masks(engine.vocabulary.tokenizer, engine.vocabulary_size, ends, tags)


class Generation:
    def __init__(
        self, engine: Engine, orders: Orders, model_name: str, sampling: Sampling, most_bytes: int, picture_bytes: int
    ) -> None:
        """The limits are the Guard's, which cannot tell text from pictures."""
        self._most_bytes, self._picture_bytes = most_bytes, picture_bytes
        self._turn_for_pictures, self._with_pictures = asyncio.Lock(), 0
        self._engine, self._orders, self._model_name, self._sampling = engine, orders, model_name, sampling
        self._speller, self._unknown_fields = Speller(engine.vocabulary), UnknownFields()
        self._watchers: dict[asyncio.Task[None], list[Job]] = {}
        self._mailroom_of = functools.cache(Mailroom)
        self._ending = False
        self._masks = _make_masks(engine, orders)
        self.router = APIRouter()
        self.router.add_api_route("/v1/completions", self.completions, methods=["POST"])
        self.router.add_api_route("/v1/chat/completions", self.chat_completions, methods=["POST"])

    @property
    def load(self) -> int:
        return self._engine.load + self._with_pictures

    @property
    def failure(self) -> str | None:
        return self._engine.failure

    def end_answers(self) -> None:
        """Ends every answer, now and from then on, with an error event."""
        self._ending = True
        for jobs in self._watchers.values():
            jobs[0].emit(ShuttingDown())
            for job in jobs:
                self._engine.cancel(job)
            if jobs[0].flush:
                jobs[0].flush()

    async def completions(self, request: protocol.CompletionRequest, connection: Request) -> Response:
        return await self._respond(connection, request, await asyncio.to_thread(self._orders.completion, request))

    async def chat_completions(self, request: protocol.ChatRequest, connection: Request) -> Response:
        has_pictures = bool(request.image_urls)
        if len(await connection.body()) > self._most_bytes and not (
            has_pictures and len(str(request.model_dump(exclude_unset=True))) <= self._most_bytes
        ):
            raise too_large(self._most_bytes, self._picture_bytes)
        order = self._look_at(request, connection) if has_pictures else asyncio.to_thread(self._orders.chat, request)
        return await self._respond(connection, request, await order)

    async def _look_at(self, request: protocol.ChatRequest, connection: Request) -> Order:
        """Requests with pictures take turns, which bounds their memory and leaves threads for the others."""
        if self._with_pictures >= MOST_WAITING_WITH_PICTURES:
            raise QueueFull(f"the queue is full: {self._with_pictures} requests are waiting for the vision model")
        self._with_pictures += 1
        try:
            async with self._turn_for_pictures:
                if self._ending:
                    raise ShuttingDown()
                if await connection.is_disconnected():
                    raise HTTPException(CLIENT_LEFT, "the client has left")
                return await asyncio.to_thread(self._orders.chat, request)
        finally:
            self._with_pictures -= 1

    def _jobs(
        self, request: protocol.Request, order: Order, constraint: GrammarConstraint | None, post: _Post
    ) -> list[Job]:
        sampling = request.sampling(self._sampling)
        if order.bans:
            sampling = sampling.but(logit_bias=(request.logit_bias or {}) | order.bans)
        jobs: list[Job] = []
        for prompt in order.prompts:
            for number in range(request.n):
                job = Job(
                    prompt,
                    sampling if sampling.seed is None else replace(sampling, seed=sampling.seed + number),
                    request.stops,
                    functools.partial(post.mailroom.post, post.events, len(jobs)),
                    text_options=order.text_options,
                    flush=post.mailroom.flush,
                    constraint=constraint and constraint.copy(),
                    logprobs=order.logprobs,
                    prompt_logprobs=order.logprobs if order.echoes else None,
                    embeddings=order.embeddings,
                )
                jobs.append(job)
        return jobs

    def _reply(self, request: protocol.Request, order: Order, jobs: list[Job]) -> Reply:
        chat, speller = isinstance(request, protocol.ChatRequest), None if order.logprobs is None else self._speller
        choices = []
        for index, job in enumerate(jobs):
            choices.append(
                Choice(chat, order.expected, speller, order.echoes[index // request.n] if order.echoes else None)
            )
            choices[-1].enough = functools.partial(self._engine.cancel, job)
        return Reply(self._model_name, chat, choices, request.n)

    async def _cancel_on_disconnect(self, connection: Request, jobs: list[Job]) -> None:
        # The message also comes once the reply is complete, and then cancels what a failure has left running.
        while (await connection.receive())["type"] != "http.disconnect":
            pass
        for job in jobs:
            self._engine.cancel(job)

    async def _respond(self, connection: Request, request: protocol.Request, order: Order) -> Response:
        self._unknown_fields.log(request.model_extra or {})
        constraint = await asyncio.wrap_future(self._masks.constrain(order.grammar)) if order.grammar else None
        if self._ending:
            raise ShuttingDown()
        post = _Post(self._mailroom_of(asyncio.get_running_loop()), asyncio.Queue())
        jobs = self._jobs(request, order, constraint, post)
        if len(jobs) == 1:
            self._engine.submit(jobs[0])
        else:
            await asyncio.to_thread(self._engine.submit, *jobs)
        watcher = asyncio.create_task(self._cancel_on_disconnect(connection, jobs))
        self._watchers[watcher] = jobs
        watcher.add_done_callback(self._watchers.pop)
        reply, account = self._reply(request, order, jobs), account_of(connection)
        account.reply, account.jobs, account.prompt_tokens = reply, jobs, sum(map(len, order.prompts))
        if not request.stream:
            return await whole_reply(post.events, reply)
        with_usage = request.stream_options is not None and request.stream_options.include_usage
        return StreamingResponse(chunks(post.events, reply, with_usage), media_type="text/event-stream")
