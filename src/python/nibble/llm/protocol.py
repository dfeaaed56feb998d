"""The requests and replies of OpenAI's API."""

import json
import time
import uuid
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictInt, model_validator

from nibble.llm.answer import TextOptions
from nibble.llm.engine import Summary
from nibble.llm.fields import UNSUPPORTED, UNSUPPORTED_IN_MESSAGES
from nibble.llm.settings import Sampling, asking_for

Json = dict[str, Any]
Item = TypeVar("Item")
# An error for each of a long list's items would hold up every other request.
Items = Annotated[list[Item], Field(fail_fast=True)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
CountOrOff = Annotated[int, Field(ge=-1, lt=2**31)]
Penalty = Annotated[float, Field(ge=0.01, le=100)]
Stop = Annotated[str, Field(max_length=256)]
# Checking a message takes the time in which no other request is served.
MOST_MESSAGES = 16384


class Fields(BaseModel):
    """A JSON object in which null means "not set"."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def drop_nulls(cls, given: object) -> object:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given

    def refuse(self, unsupported: dict[str, list[object]]) -> None:
        if names := asking_for(self.model_extra or {}, unsupported):
            raise ValueError("; ".join(f"{name} is not supported" for name in names))


class StreamOptions(Fields):
    include_usage: bool = False


class Request(Fields):
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: CountOrOff | None = None
    repetition_penalty: Penalty | None = None
    seed: int | None = None
    stop: Stop | Annotated[Items[Stop], Field(max_length=16)] | None = None
    stream: bool | None = False
    stream_options: StreamOptions | None = None
    # vLLM's.
    ignore_eos: bool = False
    stop_token_ids: Annotated[Items[Count], Field(max_length=256)] = []
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    # llama.cpp's names for max_tokens and repetition_penalty.
    n_predict: CountOrOff | None = None
    repeat_penalty: Penalty | None = None

    @model_validator(mode="after")
    def refuse_unsupported(self) -> "Request":
        self.refuse(UNSUPPORTED)
        return self

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def text_options(self) -> TextOptions:
        return TextOptions(
            self.ignore_eos, self.stop_token_ids, self.include_stop_str_in_output, not self.skip_special_tokens
        )

    def sampling(self, defaults: Sampling) -> Sampling:
        n_predict = None if self.n_predict is None else self.n_predict % 2**31
        return (
            defaults.but(max_new_tokens=n_predict, repetition_penalty=self.repeat_penalty)
            .but(max_new_tokens=self.max_tokens, repetition_penalty=self.repetition_penalty)
            .but(
                max_new_tokens=self.max_completion_tokens,
                temperature=self.temperature,
                top_k=None if self.top_k is None else max(self.top_k, 0),
                top_p=None if self.top_p is None else max(self.top_p, 1e-9),
                seed=self.seed,
            )
        )


class CompletionRequest(Request):
    prompt: str | Items[StrictInt] | tuple[str] | tuple[Items[StrictInt]]
    add_special_tokens: bool = True

    @model_validator(mode="after")
    def refuse_logprobs(self) -> "CompletionRequest":
        # Here it is a count, and 0 asks for the chosen token's.
        if (self.model_extra or {}).get("logprobs", False) is not False:
            raise ValueError("logprobs is not supported")
        return self


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


def _with_parsed_arguments(call: Json) -> Json:
    """The API sends a call's arguments as JSON text, and templates expect an object."""
    try:
        return call | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"])}}
    except (KeyError, TypeError, ValueError, RecursionError):
        return call


class ChatMessage(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[TextPart] | None = None
    tool_calls: Items[Json] | None = None

    @model_validator(mode="after")
    def refuse_unsupported(self) -> "ChatMessage":
        if self.model_extra:
            self.refuse(UNSUPPORTED_IN_MESSAGES)
        return self

    def for_template(self) -> Json:
        """With the message's other fields, such as name and reasoning_content, for the templates that read them."""
        text = "".join(part.text for part in self.content) if isinstance(self.content, list) else self.content or ""
        calls = {"tool_calls": [_with_parsed_arguments(call) for call in self.tool_calls]} if self.tool_calls else {}
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": text, **calls, **(self.model_extra or {})}


class ChatRequest(Request):
    messages: Items[ChatMessage] = Field(min_length=1, max_length=MOST_MESSAGES)
    chat_template_kwargs: Json = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    reasoning_effort: str | None = None
    documents: Items[Json] | None = None

    @model_validator(mode="after")
    def refuse_unsupported_in_chat(self) -> "ChatRequest":
        self.refuse({"add_special_tokens": [False]})
        return self

    @property
    def template_features(self) -> Json:
        """The fields that only a template which reads them can honour."""
        return {name: value for name in ("reasoning_effort", "documents") if (value := getattr(self, name))}

    @property
    def template_variables(self) -> Json:
        flags = self.model_dump(include={"add_generation_prompt", "continue_final_message"}, exclude_none=True)
        return flags | self.template_features | self.chat_template_kwargs


def failure(message: str, code: str, status: int) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def usage(summary: Summary) -> Json:
    return {
        "prompt_tokens": summary.prompt_tokens,
        "completion_tokens": len(summary.times),
        "total_tokens": summary.prompt_tokens + len(summary.times),
        "prompt_tokens_details": {"cached_tokens": summary.reused_tokens},
    }


class Reply:
    """Spells one answer, whole or in chunks."""

    def __init__(self, model: str, chat: bool) -> None:
        self._chat = chat
        self._head = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }

    def _body(self, kind: str, content: Json, summary: Summary | None) -> Json:
        reason = summary and ("length" if summary.reason == "length" else "stop")
        choice = {"index": 0, **content, "logprobs": None, "finish_reason": reason}
        return {**self._head, "object": kind if self._chat else "text_completion", "choices": [choice]}

    def whole(self, text: str, summary: Summary) -> Json:
        content = {"message": {"role": "assistant", "content": text}} if self._chat else {"text": text}
        return self._body("chat.completion", content, summary) | {"usage": usage(summary)}

    def chunk(self, text: str, summary: Summary | None = None, first: bool = False) -> Json:
        delta = {"role": "assistant", "content": text} if first else {"content": text} if text else {}
        return self._body("chat.completion.chunk", {"delta": delta} if self._chat else {"text": text}, summary)

    def usage_chunk(self, summary: Summary) -> Json:
        return self.chunk("") | {"choices": [], "usage": usage(summary)}
