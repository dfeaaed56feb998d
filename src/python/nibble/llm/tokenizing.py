"""The routes that show the tokenizer's work, as vLLM has them. They run no model."""

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse

from nibble import Error
from nibble.llm import protocol
from nibble.llm.logprobs import Echo
from nibble.llm.orders import Orders
from nibble.llm.text import Vocabulary


def tokenizer_routes(vocabulary: Vocabulary, orders: Orders, context: int) -> APIRouter:
    router, library = APIRouter(), vocabulary.tokenizer.library

    @router.post("/tokenize")
    def tokenize(request: protocol.TokenizeRequest) -> Response:
        if request.image_urls:
            raise Error("/tokenize takes no pictures")
        if request.prompt is None:
            tokens = orders.encode_chat(request)
        else:
            tokens = vocabulary.encode(request.prompt, request.add_special_tokens)
        pieces = list(map(library.id_to_token, tokens)) if request.return_token_strs else None
        return JSONResponse({"count": len(tokens), "max_model_len": context, "tokens": tokens, "token_strs": pieces})

    @router.post("/detokenize")
    def detokenize(request: protocol.DetokenizeRequest) -> Response:
        if unknown := [token for token in set(request.tokens) if library.id_to_token(token) is None]:
            raise Error(f"token {min(unknown)} is outside the tokenizer's vocabulary")
        return JSONResponse({"prompt": Echo.of(vocabulary, request.tokens).text})

    @router.get("/tokenizer_info")
    def tokenizer_info() -> Response:
        template = vocabulary.template
        return JSONResponse({**vocabulary.named_tokens, "chat_template": template and template.source})

    return router
