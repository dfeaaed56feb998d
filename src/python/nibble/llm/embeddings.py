"""The route /v1/embeddings."""

import asyncio
import base64
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from nibble import Error
from nibble.llm import protocol
from nibble.llm.delivery import ShuttingDown
from nibble.llm.embedder import Embedder
from nibble.llm.engine import PromptTooLong, QueueFull
from nibble.llm.fields import UnknownFields
from nibble.llm.guard import refusal
from nibble.llm.monitor import account_of

CLIENT_LEFT = 499


class Embeddings:
    """Requests take turns on the device, a batch at a time, so a short one never waits for all of a long one."""

    failure = None
    """As for an Engine. An embedding's failure does not tell whether the device is lost."""

    def __init__(self, embedder: Embedder, model_name: str, capacity: int) -> None:
        self._embedder, self._model_name, self._capacity = embedder, model_name, capacity
        self._device, self._unknown_fields = ThreadPoolExecutor(1), UnknownFields()
        self._ending = False
        self.load = 0
        self.router = APIRouter()
        self.router.add_api_route("/v1/embeddings", self.embeddings, methods=["POST"])

    def end_answers(self) -> None:
        self._ending = True

    def _tokens(self, number: int, given: str | list[int], cut_to: int | None) -> list[int]:
        embedder, tokenizer = self._embedder, self._embedder.vocabulary.tokenizer
        if not given:
            raise Error(f"input {number} is empty")
        tokens = embedder.vocabulary.encode(given) if isinstance(given, str) else given
        if cut_to and len(tokens) > (most := embedder.context if cut_to < 0 else cut_to):
            # The model expects the token that its tokenizer ends every text with.
            end = tokens[-1:] if tokens[-1] in tokenizer.special else []
            tokens = tokens[: most - len(end)] + end
        if len(tokens) > embedder.context:
            raise PromptTooLong(f"input {number} has {len(tokens)} tokens, and the model takes {embedder.context}")
        size = embedder.vocabulary_size or 2**31
        if not tokens or not all(
            0 <= token < size and tokenizer.library.id_to_token(token) is not None for token in set(tokens)
        ):
            raise Error(f"input {number} has no tokens, or one outside the model's vocabulary")
        return tokens

    def _texts(self, request: protocol.EmbeddingRequest) -> list[list[int]]:
        if (request.dimensions or 0) > self._embedder.width:
            raise Error(f"dimensions is {request.dimensions}, and the model has {self._embedder.width}")
        given = protocol.each_text(request.input)
        return [self._tokens(number, text, request.truncate_prompt_tokens) for number, text in enumerate(given)]

    async def embeddings(self, request: protocol.EmbeddingRequest, connection: Request) -> Response:
        if self.load >= self._capacity:
            raise QueueFull(f"the queue is full: {self.load} requests are running or waiting")
        self._unknown_fields.log((request.model_extra or {}).keys() - {"user"})
        self.load += 1
        try:
            return await self._respond(request, connection)
        finally:
            self.load -= 1

    async def _respond(self, request: protocol.EmbeddingRequest, connection: Request) -> Response:
        texts, embedder = await asyncio.to_thread(self._texts, request), self._embedder
        tokens = account_of(connection).prompt_tokens = sum(map(len, texts))
        vectors = np.empty((len(texts), request.dimensions or embedder.width), "<f4")
        for places in embedder.batches(texts):
            if self._ending:
                raise ShuttingDown()
            if await connection.is_disconnected():
                return Response(status_code=CLIENT_LEFT)
            batch = self._device.submit(embedder.embed, [texts[place] for place in places], request.dimensions)
            try:
                vectors[places] = await asyncio.wrap_future(batch)
            except Error as error:
                return refusal(500, str(error), "embedding_failed")
        as_text = request.encoding_format == "base64"
        spelled = (base64.b64encode(vector.tobytes()).decode() if as_text else vector.tolist() for vector in vectors)
        data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(spelled)]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return JSONResponse({"object": "list", "data": data, "model": self._model_name, "usage": usage})
